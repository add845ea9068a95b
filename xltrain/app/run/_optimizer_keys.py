"""Refuses `optim` and `schedule` keys that the user has set and that the task's own `optimizers` passes over."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

import xltrain as xt
from xltrain.app.config._job import Job
from xltrain.app.config._unused import is_referred_to, no_effect


def check_when_built(job: Job, task: xt.Task) -> None:
    """Watch the engine's one call of `task.optimizers`. A callback would refuse only once the folder has changed."""
    build = task.optimizers

    def optimizers(make: Callable[..., Optimizer]) -> Any:
        del task.optimizers
        config = task.run.config
        assert config is not None
        use, optim = _Use(make, config.get("optim") or {}), config.get("optim")
        config["optim"] = optim and use
        try:
            made = build(use.make)
        finally:
            config["optim"] = optim
        _check(job, type(task).__name__, use, list(made) if isinstance(made, Sequence) else [made])
        return made

    task.optimizers = optimizers  # type: ignore[method-assign]


class _Use(dict[str, Any]):
    """The config's `optim` node, which notes the keys that the task reads and those that it replaces in `make`."""

    def __init__(self, make: Callable[..., Optimizer], values: dict[str, Any]) -> None:
        super().__init__(values)
        self._make = make
        self._read: set[str] = set()
        self._replaced: list[set[str]] = []

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return super().get(name, default)

    def make(self, params: Any, **changes: Any) -> Optimizer:
        groups = list(params.parameters() if isinstance(params, nn.Module) else params)
        in_groups = [set(group) if isinstance(group, dict) else set() for group in groups] or [set()]
        self._replaced.append(set(changes) | set.intersection(*in_groups))
        return self._make(groups, **changes)

    def includes(self, name: str) -> bool:
        return name in self._read or any(name not in replaced for replaced in self._replaced)


def _check(job: Job, task: str, use: _Use, made: list[Any]) -> None:
    optimizers = [each.optimizer if isinstance(each, xt.Phase) else each for each in made]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        return  # The engine says what is wrong with them.
    for key in _set_under(job, "optim") if job.config.optim else ():
        name = [*key.split("."), "_target_"][1]
        if not use.includes(name) and not _holds(name, job.config.optim.get(name), optimizers):
            reason = f"as {task}.optimizers() sets its own. Leave it to make(parameters) there, or drop the key."
            raise no_effect(job, key, reason)
    if job.config.schedule and all(isinstance(each, xt.Phase) and each.scheduler is not None for each in made):
        for key in _set_under(job, "schedule"):
            raise no_effect(job, key, f"as each phase of {task} has a scheduler of its own. Drop one or the other.")


def _set_under(job: Job, node: str) -> list[str]:
    return [key for key in job.origins.under(node) if not is_referred_to(job, key)]


def _holds(name: str, value: Any, optimizers: list[Optimizer]) -> bool:
    if name == "_target_":
        return any(type(each).__name__ == value.rpartition(".")[2] for each in optimizers)
    values = [group.get(f"initial_{name}", group.get(name)) for each in optimizers for group in each.param_groups]
    return any((list(each) if isinstance(each, tuple) else each) == value for each in values)
