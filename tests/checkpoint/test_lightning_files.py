"""The weights of a Lightning `.ckpt` load, and nothing else in the file is imported or called."""

import argparse
import collections
import copy
import copyreg
import enum
import functools
import importlib
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader

import xltrain as xt
from xltrain._utils.shards import to_full_tensors
from xltrain.checkpoint.formats import read_checkpoint, read_checkpoint_lazily
from xltrain.checkpoint.state import UnreadableCheckpoint

DATA = torch.arange(24.0).reshape(8, 3) / 10


class Colour(enum.Enum):
    RED = 1


class Outer:
    class Inner:
        pass


class Items(list):
    pass


class Marked(torch.Tensor):
    pass


class Calls:
    """Unpickling it calls the function."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def layers():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))


class Net(xt.Task):
    def __init__(self):
        super().__init__()
        self.net = layers()

    def step(self, batch):
        return self.net(batch).square().mean()


def objects():
    return {
        "arguments": argparse.Namespace(lr=0.1, root=Path("data")),
        "config": OmegaConf.create({"sizes": [1, 2], "same": "${sizes}"}),
        "colour": Colour.RED,
        "optimizer": functools.partial(torch.optim.SGD, lr=0.1),
        "own": [Outer(), Outer.Inner(), Outer.Inner, Items([1, 2]), os.path.join, os.getcwd],
        "backbone": nn.TransformerEncoderLayer(2, 1, 2),
        "containers": [collections.defaultdict(list, a=[1]), collections.deque([1]), {Colour.RED}, b"x", range(3)],
        "arrays": [np.arange(3), np.float32(1), np.random.default_rng(0)],
    }


def save(path, weights, **others):
    state = {"epoch": 1, "global_step": 4, "pytorch-lightning_version": "2.6.0", "state_dict": weights}
    torch.save(state | others, path)
    return path


def assert_equal(weights, expected):
    torch.testing.assert_close(dict(weights), dict(expected), rtol=0, atol=0)


def engine(**keywords):
    return xt.Engine(accel="cpu", progress=False, max_steps=1, **keywords)


@pytest.mark.slow
@pytest.mark.parametrize("namespace", ["lightning.pytorch", "pytorch_lightning"])
def test_a_file_that_lightning_wrote(namespace, tmp_path):
    pl = pytest.importorskip(namespace)

    class Module(pl.LightningModule):
        def __init__(self, **keywords):
            super().__init__()
            self.save_hyperparameters(logger=False)
            self.net = layers()

        def training_step(self, batch):
            loss = self.net(batch).square().mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])]

        def on_save_checkpoint(self, checkpoint):
            checkpoint["model"] = {"note": Outer()}

    module, best = Module(**objects()), pl.callbacks.ModelCheckpoint(tmp_path / "checkpoints", monitor="loss")
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, logger=False, callbacks=[best], enable_progress_bar=False)
    trainer.fit(module, DataLoader(DATA, 4))
    file = best.best_model_path
    task = xt.load(file, task=Net())
    assert_equal(task.state_dict(), module.state_dict())
    assert task.run.step == 2
    with pytest.raises(xt.ConfigError, match=r"holds Lightning's checkpoints.* such as .*step=2.ckpt"):
        xt.load(tmp_path, task=Net())
    script = (
        "import sys; from pathlib import Path; from xltrain.checkpoint.formats import read_checkpoint; "
        "assert len(read_checkpoint(Path(sys.argv[1]))['model']) == 9; "
        "assert not {'lightning', 'pytorch_lightning', 'omegaconf'} & set(sys.modules)"
    )
    if namespace == "pytorch_lightning":
        subprocess.run([sys.executable, "-c", script, file], check=True, timeout=100)


@pytest.mark.parametrize("others", [dict, objects])
def test_init_and_checkpoint_take_the_weights_and_resume_is_refused(others, tmp_path):
    trained, task = Net(), Net()
    file = save(tmp_path / "a.ckpt", trained.state_dict(), hyper_parameters=others())
    assert engine().evaluate(task, [DATA], file) == engine().evaluate(trained, [DATA])
    engine().fit(task, [DATA], init=file)
    engine().fit(trained, [DATA])
    assert_equal(task.state_dict(), trained.state_dict())
    with pytest.raises(xt.ConfigError, match="Use init in place of resume"):
        engine().fit(Net(), [DATA], resume=file)


@pytest.mark.parametrize("protocol", [2, 4])
def test_no_pickled_code_runs(protocol, tmp_path, monkeypatch):
    marker, weights = tmp_path / "marker", Net().state_dict()
    (tmp_path / "marking.py").write_text(f"open({str(marker)!r}, 'w').close()\nclass Own: pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    own = importlib.import_module("marking").Own()
    calls = [own, Calls(open, str(marker), "w"), Calls(os.mkdir, str(marker)), Calls(marker.touch), objects()]
    torch.save({"state_dict": weights, "callbacks": calls}, tmp_path / "a.ckpt", pickle_protocol=protocol)
    for index, call in enumerate(calls[:4]):
        save(tmp_path / f"{index}.ckpt", weights | {"net.0.bias": call})
    marker.unlink()
    del sys.modules["marking"]
    assert_equal(xt.load(tmp_path / "a.ckpt", task=Net()).state_dict(), weights)
    for index in range(4):
        with pytest.raises(xt.ConfigError, match=r"its weight net\.0\.bias holds a .*pickled code"):
            xt.load(tmp_path / f"{index}.ckpt", task=Net())
    assert not marker.exists() and "marking" not in sys.modules


def test_a_function_with_an_extension_code_is_not_called_or_replaced(tmp_path):
    extension = (os.mkdir.__module__, "mkdir", 240)
    copyreg.add_extension(*extension)
    try:
        file = save(tmp_path / "a.ckpt", Net().state_dict(), own=Calls(os.mkdir, str(tmp_path / "marker")))
        for _ in range(2):  # The second time, pickle has the function in its cache.
            read_checkpoint(file)
            assert pickle.loads(pickle.dumps(os.mkdir)) is os.mkdir
    finally:
        copyreg.remove_extension(*extension)
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(("read", "own"), [(read_checkpoint, Outer()), (read_checkpoint_lazily, None)])
def test_compressed_tensors_are_not_mapped(read, own, tmp_path):
    file, packed = save(tmp_path / "a.ckpt", Net().state_dict(), own=own), tmp_path / "packed.ckpt"
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name))
    if own is None:
        torch.testing.assert_close(to_full_tensors(read(packed))["model"], read_checkpoint(file)["model"])
    else:
        with pytest.raises(UnreadableCheckpoint, match="compressed"):
            read(packed)


@settings(max_examples=25)
@given(
    dtype=st.sampled_from([torch.float64, torch.bfloat16, torch.bool, torch.cfloat, torch.uint16, torch.float8_e5m2]),
    shape=st.lists(st.integers(0, 3), max_size=3),
    read=st.sampled_from([read_checkpoint, read_checkpoint_lazily]),
)
def test_tensors_come_back_as_torch_loads_them(tmp_path_factory, dtype, shape, read):
    whole = (torch.rand([2, *shape], generator=torch.Generator().manual_seed(0)) * 9).to(dtype)
    noted = whole.clone()
    noted.note = Outer()
    weights = {"whole": whole, "view": whole[1].permute(list(range(len(shape)))[::-1]), "noted": noted}
    weights |= {"parameter": nn.Parameter(whole, False), "subclass": whole.as_subclass(Marked)}
    found = read(save(tmp_path_factory.mktemp("files") / "a.ckpt", weights, own=Outer()))["model"]
    for name, expected in weights.items():
        tensor = to_full_tensors(found[name])
        assert (tensor.dtype, tensor.shape, tensor.tolist()) == (dtype, expected.shape, expected.tolist())


def test_sparse_weights_extra_state_and_module_versions(tmp_path):
    weights = Net().state_dict()
    weights.update({"graph": torch.eye(3).to_sparse(), "_extra_state": {"size": torch.Size([2]), "a": [1.5, None]}})
    found = read_checkpoint(save(tmp_path / "a.ckpt", weights, own=Outer()))["model"]
    assert found["graph"].to_dense().equal(torch.eye(3)) and found["_extra_state"] == weights["_extra_state"]
    assert copy.copy(found)._metadata == weights._metadata


@pytest.mark.parametrize(
    ("inside", "message"),
    [
        (None, "cut short"),
        ("checkpoint/mp_rank_00_model_states.pt", "DeepSpeed .*convert_zero_checkpoint"),
        ("__0_0.distcp", "FSDP .*consolidate_checkpoint"),
    ],
)
def test_what_cannot_be_read_is_named(inside, message, tmp_path):
    path = tmp_path / "last.ckpt"
    if inside is None:
        path.write_bytes(save(path, Net().state_dict(), own=Outer()).read_bytes()[:-200])
    else:
        (path / inside).parent.mkdir(parents=True)
        (path / inside).touch()
    with pytest.raises(xt.ConfigError, match=message):
        xt.load(path, task=Net())
    with pytest.raises(xt.ConfigError, match=message):
        engine().fit(Net(), [DATA], init=path)
