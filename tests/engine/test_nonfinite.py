"""What a `NonFiniteError` names, and the batches that it saves."""

import dataclasses
import math
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import xltrain as xt
from tests.ranks import Ranks
from tests.support import At, Net, engine
from xltrain.engine import nonfinite


class Scaled(Net):
    """A `gain` of 0 spoils the loss, and a `root` of 0 the last bias's gradient alone."""

    def step(self, batch):
        root = (0 * self.net[-1].bias.sum() + batch["root"].min()).sqrt()
        return self.loss(batch["x"][0]) / batch["gain"].min() + root


def data(fault=None, at=5):
    made = [{"x": [torch.arange(8.0) + 8 * n], "gain": torch.ones(8), "root": torch.ones(8)} for n in range(8)]
    if fault == "x":
        made[at]["x"][0][3] = math.nan
    elif fault:
        made[at][fault][3] = 0
    return made


def fit(folder, fault, **settings):
    engine(max_epochs=1, run_dir=folder, **settings).fit(Scaled(), data(fault))


def saved_batches(text):
    return torch.load(re.search(r"are in (\S+)", text)[1])


NAMES = {"x": "batch['x'][0]", "gain": "the loss", "root": "the gradient of net.3.bias"}


@pytest.mark.parametrize("fault", NAMES)
def test_the_first_tensor_is_named_and_the_batches_are_saved(fault, tmp_path):
    with pytest.raises(xt.NonFiniteError, match=f"At step 3, .* is {re.escape(NAMES[fault])}.*, on rank 0") as caught:
        fit(tmp_path, fault, accumulate_grad_batches=2)
    torch.testing.assert_close(saved_batches(str(caught.value)), data(fault)[4:6], equal_nan=True)


def test_a_weight_is_named_before_the_loss_and_a_mask_is_not():
    task, spoils = Scaled(), At(2, lambda run: run.task.net[3].weight.data.fill_(math.nan))
    task.register_buffer("mask", torch.tensor([-math.inf]))
    with pytest.raises(xt.NonFiniteError, match=r"At step 3, .* the weight net.3.weight, on rank 0. With a run_dir"):
        engine(max_epochs=1, callbacks=[spoils]).fit(task, data())
    masked = [{"mask": torch.full((8,), -math.inf), **batch} for batch in data("gain")]
    with pytest.raises(xt.NonFiniteError, match=r"batch\['mask'\].* the next is the loss"):
        engine(max_epochs=1).fit(Scaled(), masked)


@dataclasses.dataclass
class Record:
    ids: torch.Tensor
    extra: np.ndarray
    names: np.ndarray


def test_any_batch_opens_without_unpickling_code(tmp_path):
    task = Net()
    task.step = lambda batch: task.loss(batch.ids) * float(batch.extra.sum())
    with pytest.raises(xt.NonFiniteError, match=r"batch\['extra'\]") as caught:
        batch = Record(torch.arange(2), np.array([1, np.inf]), np.array(["a", "b"]))
        engine(max_epochs=1, run_dir=tmp_path).fit(task, [batch])
    (saved,) = saved_batches(str(caught.value))
    assert saved["extra"].tolist() == [1, math.inf] and saved["names"] == ["a", "b"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parallel", "fault"), [("replicate", "x"), ("replicate", "gain"), ("fsdp", "gain"), ("fsdp", "root")]
)
def test_all_ranks_raise_and_name_the_one_at_fault(parallel, fault, tmp_path):
    first, second = Ranks(2, fit, tmp_path, fault, parallel=parallel).outcomes(60)
    assert first.kind == second.kind == "NonFiniteError" and first.text == second.text
    assert f"is {NAMES[fault]}, on {'ranks 0, 1' if fault == 'root' else 'rank 1.'}" in first.text
    torch.testing.assert_close(saved_batches(first.text), [data(fault)[4 if fault == "root" else 5]], equal_nan=True)


class Deferring(xt.accel.Cpu):
    """Leaves its numbers as tensors until a log, as a GPU does."""

    def keep(self, value):
        return value.detach().reshape(()).clone()

    def norm(self, tensors):
        return torch.nn.utils.get_total_norm(tensors)


@pytest.mark.parametrize("fault", NAMES)
@pytest.mark.parametrize(
    "settings",
    [
        {"accel": Deferring()},
        pytest.param({"accel": "xla_cpu"}, marks=pytest.mark.xla),
        pytest.param({"accel": "xla_cpu", "capture": True}, marks=pytest.mark.xla),
    ],
)
def test_a_late_check_has_the_true_step_and_its_batches(settings, fault, tmp_path):
    name = "a gradient" if fault == "root" else NAMES[fault]
    with pytest.raises(xt.NonFiniteError, match=f"At step 6, .* finite is {re.escape(name)}, on rank 0") as caught:
        fit(tmp_path, fault, **settings)
    torch.testing.assert_close(saved_batches(str(caught.value)), [data(fault)[5]], equal_nan=True)


def test_batches_that_are_gone_are_not_replaced_by_others(tmp_path, monkeypatch):
    monkeypatch.setattr(nonfinite, "MAX_KEPT_BYTES", 1)
    with pytest.raises(xt.NonFiniteError, match="At step 6, .*log_every_n_steps=1"):
        fit(tmp_path, "x", accel=Deferring())
    assert not (tmp_path / "nonfinite").exists()
    with pytest.raises(xt.NonFiniteError, match=r"At step 6, .*batch\['x'\].*step-000000006-rank0.pt"):
        fit(tmp_path / "again", "x", accel=Deferring(), log_every_n_steps=1)


def test_kept_batches_leave_a_small_shared_memory_to_the_workers(monkeypatch):
    """Docker's has 64 MiB, and the processes of 8 GPUs share it."""
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=64 << 20))
    kept = nonfinite._KeptBatches(nonfinite._shared_unit())
    for step in range(8):
        kept.add(step, [{"x": torch.zeros(800 << 10, dtype=torch.uint8).share_memory_()[:10]}])
    assert [step for step in range(8) if kept.of(step)] == [6, 7]
