"""`engine.recompute` against the same run without it."""

import pytest
from torch import nn

import xltrain as xt
from tests.distributed.models import UNEQUAL, Changing, Deep, Toggling, fit, whole
from tests.support import assert_same


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_recomputing_changes_nothing_but_runs_each_block_again(precision):
    found = {}
    for recompute in (False, True):
        task, calls = Deep(dropout=0.3, norm=True), []
        task.first.requires_grad_(False)
        task.blocks[0].up.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        fit(task, UNEQUAL[:5], None, recompute=recompute, precision=precision)
        found[recompute] = whole(task), len(calls)
        assert "forward" not in vars(task.blocks[0])
    assert_same(found[True][0], found[False][0])
    assert (found[True][1], found[False][1]) == (20, 10)


@pytest.mark.parametrize("way", ["place", "keyword", "dict", "list", "object", "slots"])
def test_a_block_may_change_its_arguments_and_its_attributes(way):
    assert_same(*(fit(Changing(way), val=None, max_steps=2, recompute=each)[0] for each in (True, False)))


def test_a_block_may_be_frozen_for_one_call():
    assert_same(*(fit(Toggling(), val=None, max_steps=2, recompute=each)[0] for each in (True, False)))


def test_an_argument_that_changes_after_the_block_is_refused():
    task = Deep()
    task.chosen = lambda ids: [lambda x: x.add_(task.blocks[0](x=x))]
    with pytest.raises(xt.ConfigError, match=r"argument of blocks\.0, .* recompute=true"):
        fit(task, recompute=True)


def test_changed_arguments_in_the_same_memory_are_refused():
    task = Deep()
    task.blocks[0].forward = lambda x, part: x.mul_(2) + part
    task.chosen = lambda ids: [lambda x: task.blocks[0](x, x[:1])]
    with pytest.raises(xt.ConfigError, match="shares its memory"):
        fit(task, recompute=True)


def test_recomputing_needs_blocks():
    task = Deep()
    task.blocks = nn.Sequential(*task.blocks)
    with pytest.raises(xt.ConfigError, match="ModuleList"):
        fit(task, recompute=True)


@pytest.mark.slow
def test_a_compiled_step_is_recomputed_too():
    plain, both = (fit(Deep(), UNEQUAL[:1] * 2, None, recompute=each, compile=each)[0] for each in (False, True))
    assert_same(both, plain, 1e-5)
