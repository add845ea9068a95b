"""Weighted sums of metrics. Values that are on a device stay there until they are asked for."""

from __future__ import annotations

import contextlib
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from xltrain.accel import Accelerator, Scalar
from xltrain.distributed.comm import Communicator
from xltrain.engine.metrics import _torchmetrics
from xltrain.engine.metrics._figures import ROWS, Figures
from xltrain.errors import ConfigError

MOST_PENDING = 4096
"""How many values may wait on a device, so that a rare log costs no memory."""

Sums = dict[str, list[Any]]
"""For each name, the total and its weight; the weight of a `Sum` is None."""


def _add(sums: Sums, name: str, total: float, weight: float | None) -> None:
    entry = sums.get(name)
    if entry is None:
        sums[name] = [total, weight]
    elif weight is None or entry[1] is None:
        sums[name] = [entry[0] + total, None]
    else:
        entry[0] += total
        entry[1] += weight


def _figure(total: float, weight: float | None) -> float:
    if weight is None:
        return total
    return total / weight


def _combine(states: list[dict[str, Any]]) -> tuple[Sums, dict[str, list[Any]]]:
    sums: Sums = {}
    objects: dict[str, list[Any]] = {}
    for state in states:
        for name, (total, weight) in state["sums"].items():
            _add(sums, name, total, weight)
        for name, parts in state["objects"].items():
            objects.setdefault(name, []).extend(parts)
    return sums, objects


class Tally:
    """The metrics of one stage and loader on this process, since they were last collected."""

    def __init__(self, accel: Accelerator, finite_only: bool = False) -> None:
        self.objects: dict[str, Any] = {}
        """The torchmetrics metrics that steps have returned."""
        self._accel = accel
        self._finite_only = finite_only
        self._sums: Sums = {}
        self._pending: list[tuple[str, Scalar, Scalar | None, bool]] = []
        self._saved_objects: dict[str, list[Any]] = {}
        self._rows: dict[str, list[Tensor]] = {}

    def take(self, figures: Figures) -> None:
        """Add `figures`, which are then empty."""
        for name, value, weight in figures.values:
            if weight is ROWS:
                self._rows.setdefault(name, []).extend(self._accel.to_host([value]))  # type: ignore[list-item]
            else:
                self.add(name, value, weight)
        figures.values.clear()
        if figures.objects:
            self.objects.update(figures.objects)
            figures.objects.clear()

    def add(self, name: str, value: Scalar, weight: Scalar | None, finite_only: bool = False) -> None:
        if isinstance(value, Tensor) or isinstance(weight, Tensor):
            self._pending.append((name, value, weight, finite_only))
            if len(self._pending) >= MOST_PENDING:
                self._fetch()
        elif (finite_only or self._finite_only) and not math.isfinite(value):
            return
        elif weight is None:
            _add(self._sums, name, value, None)
        elif weight:
            _add(self._sums, name, value * weight, weight + 0)  # A plain number, whatever class a size has.

    def collect(self, comm: Communicator, resets: contextlib.ExitStack | None = None) -> dict[str, Any]:
        """The figures over all of `comm`: numbers, and tensors for matrices. The tally starts again.

        torchmetrics' metrics are reset at once, or else when `resets` closes.
        """
        own, objects = self.state_dict(), self.objects
        self._sums, self.objects, self._saved_objects = {}, {}, {}
        sums, states = _combine(comm.all_gather(own))
        figures: dict[str, Any] = {name: _figure(total, weight) for name, (total, weight) in sums.items()}
        if states:
            # A process that had no batch has not met the metrics, so those that have compute them.
            with contextlib.ExitStack() as now:
                enter = (resets or now).enter_context
                met = [name for name in states if name in objects]
                computed = {name: enter(_torchmetrics.computed(name, objects[name], states[name])) for name in met}
            for view in reversed(comm.all_gather(computed)):
                for values in view.values():
                    figures.update(values)
        return figures

    def collect_rows(self, comm: Communicator) -> dict[str, Tensor]:
        """The rows of each `Cat` over all of `comm`, whose batches take turns as they do in the loader."""
        views, self._rows = comm.all_gather(self._rows), {}
        joined = {}
        for name in dict.fromkeys(itertools.chain(*views)):
            turns = itertools.zip_longest(*(view.get(name, ()) for view in views))
            parts = [part for turn in turns for part in turn if part is not None]
            shapes = list(dict.fromkeys(tuple(part.shape[1:]) for part in parts))
            if len(shapes) > 1:
                raise ConfigError(
                    f"The rows of the Cat {name} have the shape {list(shapes[0])} in one batch and {list(shapes[1])} "
                    "in another, so they can't be joined. Pad them to one shape, or flatten them."
                )
            joined[name] = torch.cat(parts)
        return joined

    def has_weight(self, names: list[str]) -> bool:
        """Whether a value of one of these names has had a weight above 0."""
        self._fetch()
        return any(name in self._sums for name in names)

    def state_dict(self) -> dict[str, Any]:
        self._fetch()
        objects = {name: list(states) for name, states in self._saved_objects.items()}
        for name, metric in self.objects.items():
            objects.setdefault(name, []).append(_torchmetrics.state_of(metric, self._accel.to_host))
        return {"sums": self._sums, "objects": objects}

    def load_share(self, states: list[dict[str, Any]], comm: Communicator) -> None:
        """Take over this process's share of the figures of any number of saved processes."""
        self._sums, self._saved_objects = _combine(states[comm.rank :: comm.world_size])

    def _fetch(self) -> None:
        pending, self._pending = self._pending, []
        if pending:
            values = iter(on_host(self._accel, [each for _, value, weight, _ in pending for each in (value, weight)]))
            for name, _, _, finite_only in pending:
                self.add(name, next(values), next(values), finite_only)


def on_host(accel: Accelerator, values: list[Any]) -> list[Any]:
    """`values`, with its tensors turned into numbers in one transfer."""
    tensors = {id(value): value for value in values if isinstance(value, Tensor)}
    fetched = dict(zip(tensors, accel.read(list(tensors.values())), strict=True))
    return [fetched.get(id(value), value) for value in values]
