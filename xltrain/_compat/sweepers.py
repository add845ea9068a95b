"""What xltrain relies on inside Hydra's sweepers and Optuna, which offer no hooks for it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from xltrain._compat.patches import patched
from xltrain._compat.private import unsupported


def wrap_launcher(sweeper: Any, wrap: Callable[[Any], Any]) -> None:
    """Give a sweeper that has been set up `wrap(its launcher)` as its launcher, which must check each job itself."""
    # Hydra's plugins keep their launcher in an inner sweeper, which they import late.
    inner = getattr(sweeper, "sweeper", sweeper)
    if getattr(inner, "launcher", None) is None:
        raise unsupported("hydra.plugins.sweeper.Sweeper.launcher", f"A sweep with {type(sweeper).__name__}")
    inner.launcher = wrap(inner.launcher)
    # The sweeper's own check would compose every job a second time.
    inner.validate_batch_is_legal = lambda batch: None


def grid_sampler_without_stop() -> contextlib.AbstractContextManager[None]:
    """Keep Optuna's `GridSampler` from stopping the study. Hydra's sweeper counts the grid's trials itself."""
    return patched("optuna.samplers:GridSampler.after_trial", lambda original: lambda *args, **kwargs: None)
