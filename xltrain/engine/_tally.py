"""Weighted sums of metrics. Values that are on a device stay there until they are asked for."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from xltrain._peers import Peers
from xltrain.accel._base import Accelerator, Scalar
from xltrain.engine import _torchmetrics
from xltrain.errors import ConfigError
from xltrain.metrics import Mean, Sum
from xltrain.task import Out

MOST_PENDING = 4096
"""How many values may wait on a device, so that a rare log costs no memory."""

Sums = dict[str, list[Any]]
"""For each name, the total and its weight; the weight of a `Sum` is None."""


def _merge(sums: Sums, more: Sums) -> None:
    for name, (total, weight) in more.items():
        if (entry := sums.get(name)) is None:
            sums[name] = [total, weight]
        else:
            entry[0] += total
            entry[1] = None if weight is None or entry[1] is None else entry[1] + weight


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

    def scalar(self, what: str, value: Any) -> Scalar:
        if isinstance(value, Tensor):
            if value.numel() == 1:
                return self._accel._keep(value)
        elif isinstance(value, numbers.Real) or (isinstance(value, (np.ndarray, np.generic)) and value.size == 1):
            return float(value if isinstance(value, numbers.Real) else value.item())
        found = f"has shape {list(value.shape)}" if hasattr(value, "shape") else f"is a {type(value).__name__}"
        raise ConfigError(
            f"{what} {found}, but it must be a single number. Reduce it with .mean(), and return it by itself or in "
            "Out(loss, weight, metrics)."
        )

    def add(self, name: str, value: Scalar, weight: Scalar | None, finite_only: bool = False) -> None:
        if isinstance(value, Tensor) or isinstance(weight, Tensor):
            self._pending.append((name, value, weight, finite_only))
            if len(self._pending) >= MOST_PENDING:
                self._fetch()
        elif (finite_only or self._finite_only) and not math.isfinite(value):
            return
        elif weight is None:
            _merge(self._sums, {name: [value, None]})
        elif weight:
            if (entry := self._sums.get(name)) is None or entry[1] is None:
                _merge(self._sums, {name: [value * weight, weight]})
            else:
                entry[0] += value * weight
                entry[1] += weight

    def add_metric(self, name: str, metric: Any, weight: Scalar | None) -> None:
        """Add what a task gave as a metric. A bare number is a mean over `weight` items."""
        if isinstance(metric, Sum):
            self.add(name, self.scalar(name, metric.value), None)
        elif isinstance(metric, Mean):
            self.add(name, self.scalar(name, metric.value), self.scalar(f"The weight of {name}", metric.weight))
        elif not isinstance(metric, (Tensor, float)) and _torchmetrics.is_metric(metric):
            self.objects[name] = metric
        else:
            self.add(name, self.scalar(name, metric), _needed(weight))

    def add_step(self, prefix: str, out: Any, size: int | None) -> tuple[Any, Scalar, Scalar]:
        """Add what a step returned for a batch of `size`. Gives the loss, its value and its weight."""
        weight: Scalar | None = size
        metrics: Mapping[str, Any] | None = None
        if isinstance(out, Out):
            if out.weight is not None:
                weight = self.scalar("The weight", out.weight)
                if not isinstance(weight, Tensor) and not 0 <= weight < math.inf:
                    raise ConfigError(f"The weight is {weight}, but it counts items. Give a number of 0 or more.")
            out, metrics = out.loss, out.metrics
        value: Scalar = 0.0
        if out is not None:
            value = self.scalar("The loss", out)
            self.add(prefix + "loss", value, _needed(weight) if weight is None else weight)
        if metrics:
            for name, metric in metrics.items():
                self.add_metric(prefix + name, metric, weight)
        return out, value, 0 if weight is None else weight

    def collect(self, peers: Peers) -> dict[str, float]:
        """The figures over all of `peers`. The tally starts again."""
        own, objects = self.state_dict(), self.objects
        self._sums, self.objects, self._saved_objects = {}, {}, {}
        sums, states = self._combine(peers.gather(own))
        figures = {name: total if weight is None else total / weight for name, (total, weight) in sums.items()}
        if states:
            # A process that had no batch has not met the metrics, so those that have compute them.
            computed = {
                name: _torchmetrics.compute(name, objects[name], states[name]) for name in states if name in objects
            }
            for view in reversed(peers.gather(computed)):
                for values in view.values():
                    figures.update(values)
        return figures

    def state_dict(self) -> dict[str, Any]:
        self._fetch()
        objects = {name: list(states) for name, states in self._saved_objects.items()}
        for name, metric in self.objects.items():
            objects.setdefault(name, []).append(_torchmetrics.state_of(metric, self._accel._to_host))
        return {"sums": self._sums, "objects": objects}

    def load_state_dicts(self, states: list[dict[str, Any]]) -> None:
        """Take over the figures of any number of saved processes."""
        self._sums, self._saved_objects = self._combine(states)

    @staticmethod
    def _combine(states: list[dict[str, Any]]) -> tuple[Sums, dict[str, list[Any]]]:
        sums: Sums = {}
        objects: dict[str, list[Any]] = {}
        for state in states:
            _merge(sums, state["sums"])
            for name, parts in state["objects"].items():
                objects.setdefault(name, []).extend(parts)
        return sums, objects

    def _fetch(self) -> None:
        pending, self._pending = self._pending, []
        if pending:
            values = iter(on_host(self._accel, [each for _, value, weight, _ in pending for each in (value, weight)]))
            for name, _, _, finite_only in pending:
                self.add(name, next(values), next(values), finite_only)


def on_host(accel: Accelerator, values: list[Any]) -> list[Any]:
    """`values`, with its tensors turned into numbers in one transfer."""
    tensors = {id(value): value for value in values if isinstance(value, Tensor)}
    fetched = dict(zip(tensors, accel._numbers(list(tensors.values())), strict=True))
    return [fetched[id(value)] if isinstance(value, Tensor) else value for value in values]


def _needed(weight: Scalar | None) -> Scalar:
    if weight is None:
        raise ConfigError(
            "The batch has no tensor, array or list whose length could tell its size, and a mean needs a weight. "
            "Return Out(loss, weight=number_of_items) from the step."
        )
    return weight
