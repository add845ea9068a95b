import functools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from tests.support import At, Net, Replay, batches, engine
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


def test_wsd_warms_up_holds_and_decays():
    factory = functools.partial(schedules.wsd, total_steps=10, warmup_ratio=0.2, decay_ratio=0.4, final_ratio=0.5)
    assert rates(factory, 12) == pytest.approx([1, 2, 2, 2, 2, 2, 2, 1.75, 1.5, 1.25, 1, 1])


@pytest.mark.parametrize("name", schedules.__all__)
def test_a_warmup_ratio_is_that_share_of_the_runs_steps(name):
    def used(**keys):
        found = []
        note = At(range(21), lambda run: found.append(run.optimizers[0].param_groups[0]["lr"]))
        schedule = functools.partial(getattr(schedules, name), **keys)
        engine(max_steps=20, scheduler=schedule, callbacks=[note]).fit(Net(), batches(range(20)))
        return found

    assert used(warmup_ratio=0.25, warmup_steps=9) == used(warmup_steps=5) != used(warmup_steps=4)


def test_only_a_warmup_ratio_makes_a_constant_schedule_need_the_total():
    def fit(**keys):
        schedule = functools.partial(schedules.constant, **keys)
        return engine(max_epochs=1, scheduler=schedule).fit(Net(), Replay(batches(range(100))))

    assert fit(warmup_steps=2).steps == 100
    with pytest.raises(ConfigError, match="total steps"):
        fit(warmup_ratio=0.1)
