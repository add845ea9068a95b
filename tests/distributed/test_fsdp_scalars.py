"""Scalar parameters and fused optimizers under `parallel=fsdp`, against `replicate`."""

import functools

import pytest
import torch
from torch import nn

import xltrain as xt
from tests.distributed.models import ADAMW, Block, Deep, Routed, fit
from tests.ranks import on_ranks
from tests.support import SGD, At, assert_same
from xltrain.callbacks import EMA, GradientNorms

FUSED_SGD = functools.partial(SGD, momentum=0.9, fused=True)


class Gated(Block):
    def forward(self, x):
        return super().forward(x) * self.gate


class Scaled(Routed):
    """Its first parameter is a scalar, as CLIP's is. Each block has one too, and another is never used."""

    def __init__(self):
        super().__init__()
        self.logit_scale, self.unused = nn.Parameter(torch.tensor(0.3)), nn.Parameter(torch.tensor(1.0))
        for block in self.blocks:
            block.__class__, block.gate = Gated, nn.Parameter(torch.tensor(0.9))

    def forward(self, ids):
        return super().forward(ids) * self.logit_scale.exp()


def clamp(run):
    run.task.logit_scale.data.clamp_(0.25, 0.35)
    run.task.blocks[0].gate.data = run.task.blocks[0].gate.data * 0.99


def train(parallel, task=None, **settings):
    callbacks = [EMA(0.5), At(range(1, 9), clamp), GradientNorms()]
    weights, result = fit(task or Scaled(), parallel=parallel, gradient_clip_val=0.3, callbacks=callbacks, **settings)
    return weights, result.metrics["val/loss"]


def beside_replicate(shards, optimizers):
    for optimizer in optimizers:
        task = Scaled()
        held = task.logit_scale
        found, expected = train(xt.Fsdp(shards), task, optimizer=optimizer), train("replicate", optimizer=optimizer)
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
        xt.Fsdp.gather(task)
        assert task.logit_scale is held and type(held) is nn.Parameter
        assert_same(task, expected[0], 1e-5)


@pytest.mark.parametrize(
    ("world", "shards", "optimizers"),
    [
        (2, None, [ADAMW]),
        pytest.param(4, 2, [ADAMW], marks=pytest.mark.slow),
        pytest.param(2, None, [functools.partial(xt.optim.Muon, lr=1e-5)], marks=pytest.mark.slow),
    ],
)
def test_scalars_train_as_without_sharding(world, shards, optimizers):
    on_ranks(world, beside_replicate, shards, optimizers)


def resumes(folder):
    for index, optimizer in enumerate([ADAMW, functools.partial(torch.optim.NAdam, foreach=True)]):
        expected = train("fsdp", optimizer=optimizer)
        for first, second in [("fsdp", "fsdp"), ("fsdp", "replicate"), ("replicate", "fsdp")][: 1 if index else 3]:
            settings = {"optimizer": optimizer, "run_dir": folder / f"{index}-{first}-{second}"}
            train(first, max_epochs=1, **settings)
            tolerance = 0 if first == second else 1e-5
            torch.testing.assert_close(train(second, resume="auto", **settings), expected, rtol=0, atol=tolerance)
    in_bf16 = [train(each, precision="bf16", optimizer=SGD)[0] for each in ("fsdp", "replicate")]
    assert_same(*in_bf16, 1e-2)
    return expected[0]


@pytest.mark.slow
def test_scalars_resume_under_either_parallel(tmp_path):
    expected, _ = on_ranks(2, resumes, tmp_path)
    assert_same(xt.load(tmp_path / "1-fsdp-fsdp", "last", Scaled()), expected)


def with_scale():
    task = Deep(depth=1)
    task.scale = nn.Parameter(torch.tensor(2.0))
    task.step = lambda batch: Deep.step(task, batch) * task.scale
    return task


def fused():
    for optimizer in (FUSED_SGD, functools.partial(torch.optim.Adagrad, fused=True)):
        found = [fit(with_scale(), val=None, parallel=each, optimizer=optimizer)[0] for each in ("fsdp", "replicate")]
        assert_same(*found, 1e-5)


def test_fused_optimizers_update_the_shards():
    on_ranks(2, fused)


class Late(Deep):
    """Its last block joins in from the third step on."""

    def chosen(self, ids):
        return self.blocks[: 2 + (ids[0] >= 8)]


def test_fused_sgd_starts_the_momentum_of_a_parameter_whose_first_gradient_comes_late():
    options = {"momentum": 0.9, "dampening": 0.5}
    found = [
        fit(Late(), val=None, optimizer=functools.partial(SGD, fused=each, **options))[0] for each in (True, False)
    ]
    assert_same(*found, 1e-6)
