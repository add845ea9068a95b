"""Ranks that leave the order of blocks which they have kept so far, against `replicate`."""

import random

import pytest
import torch

import xltrain as xt
from tests.distributed.models import Deep, fit, place
from tests.ranks import on_ranks
from tests.support import SGD, assert_same
from xltrain.distributed.fsdp.groups import FSDPGroups

STEPS = 31


def data(steps):
    """A batch's first id is its index. Rank 1 lacks the last."""
    return [torch.tensor([index, index % 7]) for index in range(2 * steps - 1)]


class Straying(Deep):
    """From step 10 on, a rank takes a random way in every third step."""

    def __init__(self, seed, usual):
        super().__init__()
        self.seed, self.usual = seed, usual

    def chosen(self, ids):
        step, chance = int(ids[0]) // 2 + 1, random.Random(100 * self.seed + int(ids[0]))
        strays = step >= 10 and step % 3 == 1 and chance.random() < 0.8
        return [
            self.blocks[each] for each in (chance.choices(range(3), k=chance.randrange(5)) if strays else self.usual)
        ]


def beside_replicate(make, steps, **settings):
    settings = {"val": None, "optimizer": SGD, "max_epochs": 1, "gradient_clip_val": 1.0, **settings}
    assert_same(*(fit(make(), data(steps), parallel=each, **settings)[0] for each in ("fsdp", "replicate")), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "usual", "recompute"), [(0, [0, 1, 2], False), (1, [2, 0, 2], True)])
def test_a_rank_may_leave_the_usual_order(seed, usual, recompute):
    on_ranks(2, straying, seed, usual, recompute)


def straying(seed, usual, recompute):
    beside_replicate(lambda: Straying(seed, usual), STEPS, recompute=recompute)


def gathering_late(where):
    """The first gather of the run comes in a planned pass. `where` names the module after which it does."""
    task = Deep()

    def centre(module, args, output):
        return output - task.run.gather(output).mean(0) / 2 if task.run.step == 10 else output

    task.get_submodule(where).register_forward_hook(centre)
    return task


def late_gathers():
    for where in ("blocks.0", "blocks.1.up"):
        beside_replicate(lambda where=where: gathering_late(where), 13)
    with pytest.raises((xt.ConfigError, xt.PeerError)) as raised:
        fit(gathering_late(f"blocks.{place()[0]}.up"), data(13), val=None, parallel="fsdp", timeout="20s")
    return str(raised.value)


@pytest.mark.slow
def test_a_first_gather_may_come_late_but_not_in_different_blocks():
    assert any("another process does not join" in text for text in on_ranks(2, late_gathers))


def round_trips():
    steps, max_over_ranks, task = [], FSDPGroups.max_over_ranks, Deep()

    def counted(groups, numbers):
        steps.append(task.run.step)
        return max_over_ranks(groups, numbers)

    FSDPGroups.max_over_ranks = counted
    fit(task, data(11), val=None, parallel="fsdp", max_steps=10)
    return steps.count(7), steps.count(9)


def test_a_steady_order_needs_no_round_trip_for_a_block():
    assert on_ranks(2, round_trips) == [(5, 2)] * 2
