"""Watches a step's Python, as it runs, for what a replay would leave out."""

from __future__ import annotations

import contextlib
import pickle
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from xltrain._utils import random_state
from xltrain._utils.user_code import GENERATORS
from xltrain.accel._places import users_place
from xltrain.accel._recorder import settings_of
from xltrain.engine.capture._python_state import PythonState
from xltrain.hooks import Run

_STEADY = {"task", "optimizers", "accel", "device", "rank", "world_size", "run_dir", "config", "resumed_from"}
_STEADY |= {"total_steps", "max_epochs", "stage", "loader", "validates", "default_monitor", "log", "say", "warn"}


class Guards:
    """After `watching`, `obstacle` says what the step has done, as in "reads run.step at a.py:7"."""

    def __init__(self, run: Run, state: PythonState, optimizers: Sequence[Optimizer]) -> None:
        self.obstacle = ""
        self._run = run
        self._state = state
        self._optimizers = optimizers
        self._draw = ""

    @contextlib.contextmanager
    def watching(self, locate: bool) -> Iterator[None]:
        """With `locate`, the place of a random draw is worth some time."""
        generators, on_host = self._generators(), self._optimizers_on_host()
        with self._noting_use_of_run(), self._noting_draws() if locate else contextlib.nullcontext():
            yield
        changes = [] if self._state.is_unchanged() else self._state.changes()
        if self.obstacle:
            return
        if self._generators() != generators or self._draw:
            self.obstacle = f"draws from a random generator on the host{self._draw}"
        elif changes:
            self.obstacle = f"changes {changes[0].name}"
        elif self._optimizers_on_host() != on_host:
            self.obstacle = "has an optimizer that keeps count on the host"

    def _generators(self) -> bytes:
        own = [each.get_state() if isinstance(each, torch.Generator) else each for each in self._state.generators]
        torchs, *others = random_state.capture()
        states = [each.numpy() if isinstance(each, Tensor) else each for each in (torchs, *others, *own)]
        return pickle.dumps([each for each in states if type(each).__name__ != "SystemRandom"])

    def _optimizers_on_host(self) -> list[Any]:
        values = [value for each in self._optimizers for state in each.state.values() for value in state.values()]
        numbers = [value for value in values if isinstance(value, (int, float))]
        counts = [value.sum().item() for value in values if isinstance(value, Tensor) and value.is_cpu]
        return [settings_of(self._optimizers), numbers, counts]

    @contextlib.contextmanager
    def _noting_use_of_run(self) -> Iterator[None]:
        run, kind = self._run, type(self._run)
        _noting.append(self)
        run.__class__ = _WatchedRun
        try:
            yield
        finally:
            run.__class__ = kind
            _noting.pop()

    @contextlib.contextmanager
    def _noting_draws(self) -> Iterator[None]:
        def on_call(frame: Any, event: str, function: Any) -> None:
            if event == "c_call" and isinstance(getattr(function, "__self__", None), GENERATORS):
                self._draw = self._draw or f" at {users_place()}"

        before = sys.getprofile()
        sys.setprofile(before or on_call)
        try:
            yield
        finally:
            if before is None:
                sys.setprofile(None)


_noting: list[Guards] = []


class _WatchedRun(Run):
    """The class of the run for the length of a traced step."""

    def __getattribute__(self, name: str) -> Any:
        if name not in _STEADY and not name.startswith("_") and not _noting[-1].obstacle:
            _noting[-1].obstacle = f"uses run.{name} at {users_place()}"
        return super().__getattribute__(name)
