import functools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from xltrain import schedules
from xltrain.errors import ConfigError


def rates(factory, steps):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=2.0)
    scheduler = factory(optimizer)
    found = []
    for _ in range(steps):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return found


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(0, 5), st.integers(1, 20), st.sampled_from([0.0, 0.1, 1.0]))
def test_after_the_warmup_the_decays_are_torchs_own(warmup, span, ratio):
    references = {
        schedules.cosine: lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, span, eta_min=2 * ratio),
        schedules.linear: lambda optimizer: lr_scheduler.LinearLR(optimizer, 1.0, ratio, span),
    }
    for schedule, reference in references.items():
        factory = functools.partial(schedule, total_steps=warmup + span, warmup_steps=warmup, final_ratio=ratio)
        rising = [2 * step / warmup for step in range(1, warmup + 1)]
        assert rates(factory, warmup + span + 3) == pytest.approx([*rising, *rates(reference, span), *[2 * ratio] * 3])


def test_schedules_that_need_no_total():
    assert rates(functools.partial(schedules.constant, warmup_steps=2), 4) == [1, 2, 2, 2]
    falling = rates(functools.partial(schedules.inverse_sqrt, warmup_steps=2), 8)
    assert falling == pytest.approx([1, 2, *(2 * math.sqrt(2 / step) for step in range(3, 9))])


@pytest.mark.parametrize("wrong", [{"warmup_steps": -1}, {"warmup_steps": 0.1}, {"final_ratio": 2}])
def test_a_wrong_value_is_named(wrong):
    with pytest.raises(ConfigError, match=next(iter(wrong))):
        rates(functools.partial(schedules.cosine, total_steps=10, **wrong), 1)
