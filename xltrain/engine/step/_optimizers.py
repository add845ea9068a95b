"""Asks a task for its optimizers, and looks after them: schedules, state, and the modes that some have."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from xltrain.distributed._base import Strategy
from xltrain.engine.step._named_state import by_name, by_place
from xltrain.engine.step._no_decay import NoDecay
from xltrain.engine.step._schedules import Scheduled
from xltrain.errors import ConfigError
from xltrain.hooks import Run
from xltrain.task import Phase, Schedule, Task


def as_schedule(scheduler: Callable[..., Any] | Schedule | None) -> Schedule | None:
    if scheduler is None or isinstance(scheduler, Schedule):
        return scheduler
    return Schedule(scheduler)


def params_of(optimizer: Optimizer) -> list[Tensor]:
    groups = optimizer.param_groups
    if len(groups) == 1:
        return groups[0]["params"]
    return [param for group in groups for param in group["params"]]


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether its `step` computes the loss by itself, as LBFGS's does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def phases_of(task: Task, factory: Callable[..., Optimizer]) -> list[Phase]:
    """A task with one optimizer has one phase, without a name."""

    def make(params: Any, **changes: Any) -> Optimizer:
        if isinstance(params, nn.Module):
            params = params.parameters()
        listed = list(params)
        if not listed:
            raise ConfigError(
                f"{type(task).__name__} gives its optimizer no parameters. Assign the model to an attribute of "
                "the task, after super().__init__()."
            )
        if isinstance(factory, NoDecay):
            return factory(task, listed, **changes)
        return factory(listed, **changes)

    made: Any = task.optimizers(make)
    if isinstance(made, Optimizer):
        return [Phase("", made, task.step)]
    phases = list(made) if isinstance(made, Sequence) else [made]
    names = [phase.name for phase in phases if isinstance(phase, Phase) and phase.name]
    if not phases or len(set(names)) < len(phases):
        raise ConfigError(
            f"optimizers() returned {', '.join(type(each).__name__ for each in phases) or 'nothing'}, but it must give "
            'one optimizer, or phases with different names. Return [Phase("name", optimizer, step), ...].'
        )
    return phases


class Schedules:
    """Each optimizer once, with its schedule."""

    def __init__(self, phases: list[Phase], default: Schedule | None, run: Run, strategy: Strategy) -> None:
        self._task = run.task
        self._strategy = strategy
        self._pairs: dict[Optimizer, Scheduled] = {}
        for phase in phases:
            if phase.optimizer not in self._pairs:
                self._pairs[phase.optimizer] = Scheduled(phase.optimizer, as_schedule(phase.scheduler) or default, run)

    def at(self, interval: str) -> list[Scheduled]:
        return [each for each in self._pairs.values() if each.interval == interval]

    def advance(self, interval: str) -> None:
        for scheduled in self.at(interval):
            scheduled.advance()

    def check_modes(self) -> None:
        for scheduled in self.at("eval"):
            scheduled.check_mode()

    def state_dict(self) -> list[dict[str, Any]]:
        states = [each.state_dict() for each in self._pairs.values()]
        if self._strategy.is_sharded:
            for optimizer, state in zip(self._pairs, states, strict=True):
                state["optimizer"] = by_name(state["optimizer"], optimizer, self._task)
        return states

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        if len(states) != len(self._pairs):
            raise ConfigError(
                f"The checkpoint has {len(states)} optimizers, but the task makes {len(self._pairs)}. "
                "Use init in place of resume to take the weights alone."
            )
        for (optimizer, scheduled), state in zip(self._pairs.items(), states, strict=True):
            scheduled.load_state_dict({**state, "optimizer": by_place(state["optimizer"], optimizer, self._task)})
            self._strategy.weights.read_state(optimizer)


class Modes:
    """Switches optimizers that have `train()` and `eval()`, as schedule-free ones do. Those calls move the weights.

    A callback may switch them too, so the mode is set wherever it matters, and never assumed.
    """

    def __init__(self, optimizers: Sequence[Optimizer], flush: Callable[[], None]) -> None:
        self.switched: list[Any] = [
            each for each in optimizers if all(callable(getattr(each, name, None)) for name in ("train", "eval"))
        ]
        self._flush = flush

    def train(self) -> None:
        for optimizer in self.switched:
            optimizer.train()

    def eval(self) -> None:
        for optimizer in self.switched:
            optimizer.eval()
            self._flush()

    def among(self, weights: dict[str, Any]) -> dict[str, Tensor]:
        """Those of `weights` that a switch moves."""
        ids = {id(param) for optimizer in self.switched for param in params_of(optimizer)}
        return {name: value for name, value in weights.items() if id(value) in ids}

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Be in eval mode for a while. The weights come back bit for bit, which switching back alone would not do."""
        self.train()
        kept = [(param, param.detach().clone()) for optimizer in self.switched for param in params_of(optimizer)]
        self.eval()
        try:
            yield
        finally:
            self.train()
            with torch.no_grad():
                for param, value in kept:
                    param.copy_(value)
            if kept:
                self._flush()
