"""The `run` of a task that was loaded, and is used without an engine."""

from __future__ import annotations

import weakref
from typing import Any, cast

from xltrain._services import Services
from xltrain.accel import Accelerator
from xltrain.errors import ConfigError
from xltrain.hooks import Run
from xltrain.task import Task

_RECORDING = ("log", "say", "warn")


class _Deaf:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None


class _NoEngine:
    """What would go into a run's record is dropped, and the other requests are refused."""

    writer = _Deaf

    def __getattr__(self, name: str) -> Any:
        if name in _RECORDING or name.startswith("__"):
            return getattr(_Deaf(), name)
        raise ConfigError(f"run.{name} needs a run in progress, and this task is only loaded. Use Engine.evaluate.")


def idle_run(task: Task, accel: Accelerator, state: dict[str, Any]) -> Run:
    """As in a test of the checkpoint with this `state`."""
    # With no cycle between the two, a task that is dropped frees its weights at once.
    run = Run(weakref.proxy(task), accel, rank=0, world_size=1)
    run.stage, run.step, run.epoch = "test", state.get("step", 0), state.get("epoch", 0)
    run.metrics = state.get("metrics", {})
    run._services = cast(Services, _NoEngine())
    return run


def is_idle(run: object) -> bool:
    return isinstance(run, Run) and isinstance(run._services, _NoEngine)
