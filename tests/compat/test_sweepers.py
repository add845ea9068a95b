"""What xltrain relies on inside sweepers. tests/app/sweep runs the real ones."""

from types import SimpleNamespace

import pytest

import xltrain as xt
from xltrain._compat.sweepers import grid_sampler_without_stop, wrap_launcher


def test_a_sweeper_whose_launcher_is_elsewhere_is_refused():
    with pytest.raises(xt.ConfigError, match=r"A sweep with SimpleNamespace relies on .*Sweeper\.launcher"):
        wrap_launcher(SimpleNamespace(inner=SimpleNamespace(launcher=object())), lambda launcher: launcher)


def test_the_grid_sampler_is_restored():
    sampler = pytest.importorskip("optuna.samplers").GridSampler
    original = sampler.after_trial
    with grid_sampler_without_stop():
        assert sampler.after_trial is not original
    assert sampler.after_trial is original
