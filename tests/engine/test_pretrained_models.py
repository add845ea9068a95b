"""Models as they are loaded: in half precision, and in eval mode."""

import functools

import pytest
import torch
from torch import nn

import xltrain as xt
from tests.ranks import on_ranks
from tests.support import At, Net, assert_same, batches, engine, features, plain_loop, saved, told, weights
from xltrain.callbacks import Checkpoint

DATA = batches(range(16), 4)
GENTLE = functools.partial(torch.optim.SGD, lr=1e-4, momentum=0.9)


class Stored(Net):
    def __init__(self, dtype=torch.bfloat16, frozen=False):
        super().__init__()
        self.to(dtype).net[0].requires_grad_(not frozen)

    def loss(self, ids):
        x, y = features(ids)
        return (self.net(x.to(self.net[0].weight.dtype)) - y).square().mean()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("frozen", [False, True])
def test_half_weights_train_as_in_an_fp32_loop(accel, dtype, frozen):
    task = Stored(dtype, frozen)
    assert told(engine(accel=accel, max_epochs=1, optimizer=GENTLE).fit(task, DATA)) == []
    assert_same(task, plain_loop(DATA, GENTLE, task=Stored(dtype, frozen).float()), 1e-6)


def test_under_mixed_precision_too():
    tasks = Stored(), Stored().float()
    for task in tasks:
        engine(max_epochs=1, optimizer=GENTLE, precision="bf16").fit(task, DATA)
    assert_same(*tasks)


def sharded(folder):
    run = engine(max_epochs=1, optimizer=GENTLE, parallel="fsdp", run_dir=folder)
    loss = run.fit(Stored(), batches(range(16), 2), DATA).metrics["val/loss"]
    assert run.evaluate(Stored(), DATA, "last")["test/loss"] == loss


def test_under_fsdp_too(tmp_path):
    on_ranks(2, sharded, tmp_path)
    assert_same(xt.load(tmp_path, task=Stored()), plain_loop(DATA, GENTLE, task=Stored().float()), 1e-6)


@pytest.mark.parametrize("save_frozen", [True, False])
def test_the_updates_survive_a_resume_a_test_and_loading(save_frozen, tmp_path):
    def run(steps):
        return engine(
            max_steps=steps, optimizer=GENTLE, run_dir=tmp_path, callbacks=[Checkpoint(save_frozen=save_frozen)]
        )

    task, fresh = Stored(frozen=True), Stored(frozen=True)
    run(2).fit(Stored(frozen=True), DATA)
    run(4).fit(task, DATA, resume="auto")
    assert_same(task, plain_loop(DATA, GENTLE, task=Stored(frozen=True).float()), 1e-7)
    assert run(4).evaluate(fresh, DATA, "last") == run(4).evaluate(task, DATA)
    assert_same(fresh, Stored())
    assert_same(xt.load(tmp_path, "last", fresh), task)


def test_bf16_true_is_the_plain_bf16_loop(tmp_path):
    task, sgd = Stored(), functools.partial(torch.optim.SGD, lr=0.125)
    engine(max_epochs=1, optimizer=sgd, precision="bf16-true", run_dir=tmp_path).fit(task, DATA)
    assert_same(saved(tmp_path)["model"], plain_loop(DATA, sgd, task=Stored()))
    with pytest.raises(xt.ConfigError, match=r"bf16-true.*\.bfloat16\(\)"):
        engine(max_epochs=1, precision="bf16-true").fit(Net(), DATA)


class Adapted(Stored):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False)
        self.scale = nn.Parameter(torch.ones(()))

    def step(self, ids):
        return self.scale * self.loss(ids)


def test_a_frozen_base_stays_as_it_is_and_is_not_trained_so(tmp_path):
    task, thaw = Adapted(), At(3, lambda run: run.task.requires_grad_())
    with pytest.raises(xt.ConfigError, match=r"net.0.weight was frozen .*bfloat16.*\.float\(\)"):
        engine(max_epochs=1, run_dir=tmp_path, callbacks=[thaw]).fit(task, DATA)
    assert saved(tmp_path)["step"] == 3
    assert_same(weights(task.net), weights(Stored().net))


def test_half_inputs_get_an_explanation():
    task = Stored()
    task.step = lambda ids: task.net(features(ids)[0].bfloat16()).mean()
    with pytest.raises(xt.ConfigError, match="made fp32.*precision=bf16-true"):
        engine(max_epochs=1).fit(task, DATA)


class Tuned(xt.Task):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), nn.Linear(4, 4))
        self.head = nn.Linear(4, 1)

    def step(self, ids):
        return self.head(self.backbone(features(ids)[0])).square().mean()


@pytest.mark.parametrize(
    ("prepare", "named"),
    [
        (lambda task: task.backbone.eval(), "Tuned.backbone is"),
        (lambda task: task.backbone.eval().add_module("1", nn.Linear(4, 4)), "Tuned.backbone.0 is"),
        (lambda task: task.backbone.eval().requires_grad_(False), None),
        (lambda task: task.backbone[0][1].eval(), None),
    ],
    ids=["under a new head", "with a layer replaced", "frozen", "BatchNorm alone"],
)
def test_a_trained_backbone_in_eval_mode_is_warned_of(prepare, named):
    prepare(task := Tuned())
    warned = told(engine(max_epochs=1).fit(task, DATA))
    assert [named in text and "eval()" in text for text in warned] == [True] * bool(named)
