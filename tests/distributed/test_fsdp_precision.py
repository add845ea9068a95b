"""`parallel=fsdp` under `precision=bf16`, against hand-written FSDP2 and against `replicate`."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import init_device_mesh

import xltrain as xt
from tests.distributed.models import UNEQUAL, Deep, Routed, Tied, fit, own, place, whole
from tests.ranks import on_ranks
from tests.support import SGD, At, assert_same, engine

EQUAL = list(torch.arange(24).view(6, 4))
BF16 = {"parallel": "fsdp", "precision": "bf16", "optimizer": SGD, "max_epochs": 1, "val": None}


def by_hand(task):
    mesh = init_device_mesh("cpu", (2,))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    for block in task.blocks:
        if isinstance(block.norm, nn.BatchNorm1d):
            fully_shard(block.norm, mesh=mesh)
        fully_shard(block, mesh=mesh, mp_policy=policy)
    fully_shard(task, mesh=mesh, mp_policy=policy)
    optimizer = SGD(task.parameters())
    for batch in EQUAL[place()[0] :: 2]:
        with torch.autocast("cpu", torch.bfloat16):
            loss = task.step(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return whole(task)


def beside_hand_written():
    for norm, recompute in ((False, False), (True, True)):
        found, expected = fit(Deep(norm=norm), EQUAL, recompute=recompute, **BF16)[0], by_hand(Deep(norm=norm))
        for name, _ in Deep(norm=norm).named_parameters():
            torch.testing.assert_close(found[name], expected[name], rtol=0, atol=1e-6)


def test_mixed_precision_is_that_of_hand_written_fsdp2():
    on_ranks(2, beside_hand_written)


def frozen_block():
    task = Tied()
    task.blocks[1].down.requires_grad_(False)
    task.blocks[1].up.bias.requires_grad_(False)
    return task


def with_norms():
    task = Deep()
    task.blocks[0].norm = nn.LayerNorm(5)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        nn.utils.parametrizations.spectral_norm(task.blocks[1].up)
    return task


def beside_replicate():
    for make in (frozen_block, Routed, with_norms):
        thaw = At(2, lambda run: run.task.requires_grad_(True))
        found = [
            fit(make(), EQUAL + UNEQUAL[:3], **BF16 | {"parallel": each, "callbacks": [thaw]})[0]
            for each in ("fsdp", "replicate")
        ]
        assert_same(*found, 2e-2)


def outside_steps():
    def call(run):
        plain.load_state_dict(whole(run.task))
        torch.testing.assert_close(run.task(UNEQUAL[0]), plain(UNEQUAL[0]))

    task, plain = Deep(), Deep()
    fit(task, **BF16 | {"val": UNEQUAL}, callbacks=[At((1, 2, 3), call)])
    held = task.last.weight
    plain.load_state_dict(whole(task))
    assert engine(parallel="fsdp").evaluate(task, own(UNEQUAL)) == pytest.approx(engine().evaluate(plain, own(UNEQUAL)))
    assert_same(fit(task, parallel="fsdp", max_epochs=1)[0], fit(plain, max_epochs=1)[0], 1e-5)
    assert_same(fit(task, **BF16)[0], fit(plain, **BF16)[0], 1e-4)
    assert task.last.weight is held


def constants_are_not_rounded():
    frequencies, seen, task = 10_000 ** -torch.linspace(0, 1, 7), [], Deep()
    task.blocks[0].frequencies = nn.Parameter(frequencies.clone(), requires_grad=False)
    task.blocks[0].up.register_forward_hook(lambda *_: seen.append(task.blocks[0].frequencies.clone()))
    fit(task, EQUAL, **BF16)
    assert seen and all(each.dtype == torch.float32 and each.equal(frequencies) for each in seen)


def refusals():
    def clamp(task):
        task.last.weight.data.clamp_(-0.01, 0.01)

    def without_autocast(task):
        with torch.autocast("cpu", enabled=False):
            task.last(torch.ones(1, 5))

    for action, remedy in ((clamp, "changes the parameter last.weight"), (without_autocast, r"to\(x.dtype\)")):
        task = Deep()
        task.register_forward_pre_hook(lambda module, args, action=action: action(module))
        with pytest.raises(xt.ConfigError, match=remedy):
            fit(task, **BF16 | {"parallel": xt.Fsdp(shards=1)})


@pytest.mark.slow
@pytest.mark.parametrize("case", [beside_replicate, outside_steps, constants_are_not_rounded, refusals])
def test_what_works_in_fp32_works_in_mixed_precision(case):
    on_ranks(2, case)
