"""Refuses `optim` and `schedule` keys that the user has set and that the task's own `optimizers` passes over."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import xltrain as xt
from xltrain.app.config._job import Job
from xltrain.app.config._unused import is_referred_to, no_effect
from xltrain.engine.step._no_decay import NoDecay


class _Watched(functools.partial[Any]):
    """A factory that notes, for each call, the keys that the caller has given values of its own."""

    replaced: list[set[str]]

    def __call__(self, /, *args: Any, **changes: Any) -> Any:
        groups = args[0] if isinstance(args[0], list) else []
        in_groups = [set(group) if isinstance(group, dict) else set() for group in groups] or [set()]
        self.replaced.append(set(changes) | set.intersection(*in_groups))
        return super().__call__(*args, **changes)


def _watched(factory: Callable[..., Any], replaced: list[set[str]]) -> _Watched:
    assert isinstance(factory, functools.partial)
    watched = _Watched(factory.func, *factory.args, **factory.keywords)
    watched.replaced = replaced
    return watched


class OptimizerKeys(xt.Callback):
    """Watches the factories among the engine's `keywords`, which it changes for that."""

    def __init__(self, job: Job, keywords: dict[str, Any]) -> None:
        self._job = job
        self._optimizers: list[set[str]] = []
        self._schedules: list[set[str]] = []
        optimizer, schedule = keywords.get("optimizer"), keywords.get("scheduler")
        if isinstance(optimizer, NoDecay):
            keywords["optimizer"] = dataclasses.replace(
                optimizer, factory=_watched(optimizer.factory, self._optimizers)
            )
        elif optimizer is not None:
            keywords["optimizer"] = _watched(optimizer, self._optimizers)
        if schedule is not None:
            keywords["scheduler"] = dataclasses.replace(schedule, factory=_watched(schedule.factory, self._schedules))

    def on_start(self, run: xt.Run) -> None:
        if run.stage != "train":
            return
        job, task = self._job, type(run.task).__name__
        for key in self._set_under("optim") if job.config.optim else ():
            if not self._reaches_an_optimizer(key.partition(".")[2] or "_target_", run):
                raise no_effect(
                    job,
                    key,
                    f"as {task}.optimizers() sets its own. Leave it to make(parameters) there, or drop the key.",
                )
        for key in self._set_under("schedule") if job.config.schedule and not self._schedules else ():
            raise no_effect(job, key, f"as each phase of {task} has a scheduler of its own. Drop one or the other.")

    def _set_under(self, node: str) -> list[str]:
        return [key for key in self._job.origins.under(node) if not is_referred_to(self._job, key)]

    def _reaches_an_optimizer(self, name: str, run: xt.Run) -> bool:
        """Through `make`, or by the task's reading it from `run.config`."""
        name = name.partition(".")[0]
        if any(name not in replaced for replaced in self._optimizers):
            return True
        value = self._job.config.optim.get(name)
        if name == "_target_":
            return any(type(each).__name__ == value.rpartition(".")[2] for each in run.optimizers)
        values = [
            group.get(f"initial_{name}", group.get(name)) for each in run.optimizers for group in each.param_groups
        ]
        if not self._optimizers:  # A resumed run's groups have moved on.
            values += [each.defaults.get(name) for each in run.optimizers]
        return any((list(each) if isinstance(each, tuple) else each) == value for each in values)
