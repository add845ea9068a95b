"""`channels_last`, and resuming under `compile`. The `check_` functions also run on a GPU, from test_cuda.py."""

import functools
import shutil

import pytest
import torch
from torch import nn

import xltrain as xt
from tests.engine.test_processes import train
from tests.ranks import on_ranks
from tests.support import SGD, Net, assert_same, batches, engine, plain_loop, quietly, saved

DATA = batches(range(24), 4)
FUSED = functools.partial(torch.optim.AdamW, lr=0.01, fused=True)
FORMATS = {2: torch.channels_last, 3: torch.channels_last_3d}


def images(ids, axes=2):
    shape = (3, *[4] * axes)
    return torch.sin((ids[:, None] + 1) * torch.arange(3 * 4**axes) / 7).view(-1, *shape)


class Convolves(xt.Task):
    """In fp64, so that the two layouts agree closely on any device, even under Adam."""

    def __init__(self, axes=2):
        super().__init__()
        torch.manual_seed(0)
        convolution = {2: nn.Conv2d, 3: nn.Conv3d}[axes]
        self.net = nn.Sequential(convolution(3, 4, 3), nn.Tanh(), convolution(4, 2, 1)).double()
        self.format, self.laid_out = FORMATS[axes], set()

    def loss(self, batch):
        return (self.net(batch.double()) - 0.5).square().mean()

    def step(self, batch):
        self.laid_out.update(each.is_contiguous(memory_format=self.format) for each in (batch, self.net[0].weight))
        return self.loss(batch)


def check_channels_last_equals_the_plain_loop(accel, axes):
    data, task = [images(ids, axes) for ids in DATA], Convolves(axes)
    engine(accel=accel, optimizer=FUSED, max_epochs=1, gradient_clip_val=0.1, channels_last=True).fit(task, data)
    assert task.laid_out == {True}
    assert_same(task, plain_loop(data, FUSED, clip=0.1, task=Convolves(axes)), 1e-6)


def check_a_resume_may_change_the_layout(accel, folder, before, after):
    def fit(name, steps, channels_last):
        settings = {"optimizer": FUSED, "callbacks": [xt.callbacks.EMA(0.5)], "channels_last": channels_last}
        with quietly(), torch.backends.cudnn.flags(enabled=True, deterministic=True):
            run = engine(accel=accel, max_steps=steps, run_dir=folder / name, **settings)
            run.fit(Convolves(), [images(ids) for ids in DATA], resume="auto")
        state = saved(folder / name)
        moments = state["optimizers"][0]["optimizer"]["state"][0]
        return state["model"] | moments | {f"{name} ema": each for name, each in state["evaluation_weights"].items()}

    assert all(each.is_contiguous() for each in fit("broken", 3, before).values())
    assert_same(fit("broken", 6, after), fit("whole", 6, after), 0 if before == after else 1e-6)


def check_a_compiled_resume_is_exact(accel, folder):
    def fit(name, steps):
        torch.compiler.reset()  # As in a new process.
        task = Net(width=40)
        run = engine(accel=accel, optimizer=SGD, compile=True, max_steps=steps, run_dir=folder / name)
        run.fit(task, batches(range(70), 48), resume="auto")
        return task

    fit("broken", 3)  # The resumed run meets the short batch first.
    assert_same(fit("broken", 8), fit("whole", 8))


@pytest.mark.parametrize("axes", [2, 3])
def test_channels_last_equals_the_plain_loop(axes):
    check_channels_last_equals_the_plain_loop("cpu", axes)


@pytest.mark.parametrize(("before", "after"), [(True, True), (True, False), (False, True)])
def test_a_resume_may_change_the_layout(tmp_path, before, after):
    check_a_resume_may_change_the_layout("cpu", tmp_path, before, after)


@pytest.mark.slow
def test_channels_last_on_two_processes_equals_the_plain_loop():
    data = [images(ids) for ids in DATA]
    expected = plain_loop([data[:2], data[2:4], data[4:]], FUSED, task=Convolves())
    for found, _ in on_ranks(2, train, Convolves, data, optimizer=FUSED, max_epochs=1, channels_last=True):
        assert_same(found, expected, 1e-6)


def test_a_view_that_the_layout_forbids_names_the_setting():
    class Views(Convolves):
        def step(self, batch):
            return self.net(batch.double()).view(len(batch), -1).mean()

    with pytest.raises(xt.ConfigError, match=r"channels_last=true.*reshape"):
        engine(max_epochs=1, channels_last=True).fit(Views(), [images(DATA[0])])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a C++ compiler")
def test_a_compiled_resume_is_exact(tmp_path):
    check_a_compiled_resume_is_exact("cpu", tmp_path)


@pytest.mark.slow
def test_a_few_shapes_get_graphs_of_their_own_and_many_share_one(monkeypatch):
    static, said = [], []

    def backend(graph, inputs):
        static.append(not any(isinstance(each, torch.SymInt) for each in inputs))
        return graph.forward

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    with xt.accel.Cpu().running(xt.accel.RunOptions(say=said.append)) as cpu:
        step = cpu.prepare(lambda batch: batch.sum(), "fp32", compile=True)
    for size in [2, 3, 4, 5, 2, 3]:
        assert step(torch.ones(size)) == size
    assert static == [True] * 4 and not said
    for size in range(6, 30):
        assert step(torch.ones(size)) == size
    assert len(static) <= 7 and not static[-1] and len(said) == 1
