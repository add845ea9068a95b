"""`parallel=fsdp` and `recompute` on XLA's CPU devices."""

import functools
import math

import pytest
import torch

import xltrain as xt
from tests.distributed.models import ADAMW, UNEQUAL, Changing, Deep, Phased, Tied, fit
from tests.support import SGD, At, assert_same
from xltrain.callbacks import EMA

pytestmark = pytest.mark.xla
EVEN = list(torch.arange(16).split(8))


def share_of_a_device(run):
    from torch_xla.core.xla_model import wait_device_ops
    from torch_xla.distributed.spmd import XLAShardedTensor

    wait_device_ops()
    state = [value for entry in run.optimizers[0].state.values() for value in entry.values() if value.dim()]
    tensors = [*run.task.parameters(), *state]
    held = sum(XLAShardedTensor(each.detach()).local_shards[0].data.numel() for each in tensors)
    return held / sum(math.prod(each.shape) for each in tensors)


@pytest.mark.parametrize("optimizer", [ADAMW, functools.partial(SGD, momentum=0.9)])
def test_a_device_holds_an_eighth_and_a_resume_changes_no_bit(tmp_path, optimizer):
    shares = []

    def train(name, epochs):
        callbacks = [EMA(0.5), At((1, 2, 3, 4), lambda run: shares.append(share_of_a_device(run)))]
        settings = {"accel": "xla_cpu", "parallel": "fsdp", "optimizer": optimizer, "callbacks": callbacks}
        return fit(
            Deep(16, depth=1, dropout=0.2), EVEN, None, "auto", run_dir=tmp_path / name, max_epochs=epochs, **settings
        )

    expected, _ = train("whole", 2)
    train("broken", 1)
    assert_same(train("broken", 2)[0], expected)
    assert len(shares) == 8 and max(shares) < 0.15
    assert_same(fit(Deep(16, depth=1), init=tmp_path / "whole", max_steps=0)[0], expected)


def test_a_step_is_one_graph_and_replayed_steps_equal_traced_ones():
    settings = {"accel": "xla_cpu", "parallel": "fsdp", "max_epochs": 4}
    (expected, traced), (found, result) = (
        fit(Deep(16, depth=1), EVEN, None, capture=each, **settings) for each in (False, True)
    )
    assert_same(found, expected, 1e-6)
    assert result.capture["training"]["replayed"] > 0 and traced.compiles <= 1


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_recomputing_draws_the_same_dropout_after_a_frozen_layer(precision):
    found = []
    for recompute in (False, True):
        task = Deep(16, depth=1, dropout=0.5, norm=True)
        task.first.requires_grad_(False)
        settings = {"accel": "xla_cpu", "optimizer": SGD, "precision": precision, "max_steps": 1}
        found.append(fit(task, EVEN, None, recompute=recompute, **settings)[0])
    assert_same(*found, {"fp32": 1e-6, "bf16": 2e-3}[precision])
    assert not torch.equal(found[1]["blocks.0.up.weight"], Deep(16, depth=1).blocks[0].up.weight)


@pytest.mark.parametrize(
    ("build", "shards", "settings"),
    [
        (lambda: Tied(8), 4, {"epoch": xt.Length(), "recompute": True, "val": None}),
        (lambda: Deep(8, depth=1), None, {"epoch": xt.Exhaust(), "gradient_clip_val": 0.3, "nonfinite": "skip"}),
        (lambda: Phased(8, depth=1), None, {"epoch": xt.Steps(2), "recompute": True, "optimizer": SGD, "val": None}),
        (lambda: Changing("place", 8, depth=1), None, {"epoch": xt.Length(), "recompute": True, "val": None}),
    ],
    ids=["tied", "clipped", "phases", "in place"],
)
def test_eight_devices_equal_the_cpu_on_unequal_batches(build, shards, settings):
    train = functools.partial(
        fit, **{"train": UNEQUAL[2:4], "val": UNEQUAL[3:4], **settings}, accumulate_grad_batches=2
    )
    found, result = train(build(), accel="xla_cpu", parallel=xt.Fsdp(shards), callbacks=[EMA(0.5)])
    expected, on_cpu = train(build(), callbacks=[EMA(0.5)], recompute=False)
    assert_same(found, expected, 1e-5)
    assert result.metrics == pytest.approx(on_cpu.metrics, abs=1e-5)
