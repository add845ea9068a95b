"""Takes a step's result apart into numbers. It adds nothing up, and reads nothing from a device."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from xltrain._utils.batch_size import GuessedSize
from xltrain.accel import Scalar
from xltrain.engine.metrics import _names, _torchmetrics
from xltrain.errors import ConfigError
from xltrain.metrics import Cat, Mean, Sum
from xltrain.task import Out

ROWS: Any = "rows"
"""Stands for the weight of a `Cat`'s tensor."""


class Figures:
    """What steps have returned since a `Tally` last took it."""

    def __init__(self, keep: Callable[[Tensor], Scalar], names: _names.Names, with_rows: bool = False) -> None:
        self.values: list[tuple[str, Scalar, Scalar | None]] = []
        """Each figure's name, value and weight. The weight of a `Sum` is None, and that of a `Cat` is `ROWS`."""
        self.objects: dict[str, Any] = {}
        """torchmetrics' metrics, which keep their own sums."""
        self._keep = keep
        self._names = names
        self._with_rows = with_rows

    def add_step(self, prefix: str, out: Any, size: int | None) -> tuple[Any, Scalar, Scalar]:
        """Add what a step returned for a batch of `size`. Gives the loss, its value and its weight."""
        loss = out
        weight: Scalar | None = size
        metrics = None
        if isinstance(out, Out):
            loss, metrics = out.loss, out.metrics
            if out.weight is not None:
                weight = self._stated_weight(out.weight)
        value: Scalar = 0.0
        if loss is not None:
            value = self._scalar("The loss", loss)
            if weight is None or type(weight) is GuessedSize:
                self._judge_size(weight)
            self.values.append((prefix + "loss", value, weight))
        if metrics:
            self._add_metrics(prefix, metrics, weight, has_loss=loss is not None)
        if weight is None:
            return loss, value, 0
        return loss, value, weight

    def add_metric(self, name: str, metric: Any, weight: Scalar | None) -> None:
        """Add what a task gave as a metric. A bare number is a mean over `weight` items."""
        if isinstance(metric, Sum):
            self.values.append((name, self._scalar(name, metric.value), None))
        elif isinstance(metric, Mean):
            own_weight = self._scalar(f"The weight of {name}", metric.weight)
            self.values.append((name, self._scalar(name, metric.value), own_weight))
        elif not isinstance(metric, (Tensor, float)) and _torchmetrics.is_metric(metric):
            self.objects[name] = metric
        else:
            value = self._scalar(name, metric)
            self._judge_size(weight)
            self.values.append((name, value, weight))

    def _add_metrics(self, prefix: str, metrics: Mapping[str, Any], weight: Scalar | None, has_loss: bool) -> None:
        for key, metric in metrics.items():
            _names.check(key)
            name = prefix + key
            if type(metric) is Cat:
                if self._with_rows:
                    self.values.append((name, _rows(name, metric.value), ROWS))
                continue
            if key != "loss":
                name = self._names.free(name)
            elif has_loss:
                name = self._names.apart(name)
            self.add_metric(name, metric, weight)

    def _scalar(self, what: str, value: Any) -> Scalar:
        if isinstance(value, Tensor):
            if value.numel() == 1:
                return self._keep(value)
        elif isinstance(value, numbers.Real):
            return float(value)
        elif isinstance(value, (np.ndarray, np.generic)) and value.size == 1:
            return float(value.item())
        found = f"has shape {list(value.shape)}" if hasattr(value, "shape") else f"is a {type(value).__name__}"
        raise ConfigError(
            f"{what} {found}, but it must be a single number. Reduce it with .mean(), and return it by itself or in "
            "Out(loss, weight, metrics). For a matrix, put the torchmetrics metric itself in `metrics`."
        )

    def _stated_weight(self, given: Any) -> Scalar:
        weight = self._scalar("The weight", given)
        if not isinstance(weight, Tensor) and not 0 <= weight < math.inf:
            raise ConfigError(f"The weight is {weight}, but it counts items. Give a number of 0 or more.")
        return weight

    def _judge_size(self, weight: Scalar | None) -> None:
        """A batch's size is about to serve as a weight."""
        if weight is None:
            raise ConfigError(
                "The batch has no tensor, array or list whose length could tell its size, and a mean needs a weight. "
                "Return Out(loss, weight=number_of_items) from the step."
            )
        if type(weight) is GuessedSize:
            raise ConfigError(
                f"A batch's parts disagree about its size, which may be {int(weight)}, and a mean over batches needs "
                "the true one. Return Out(loss, weight=number_of_items) from the step, or give the batch a num_samples "
                "attribute."
            )


def _rows(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise ConfigError(f"{name} is a Cat of a {type(value).__name__}, but Cat joins tensors. Use torch.as_tensor.")
    # A copy, as the step may refill its tensor for the next batch.
    return value.detach().reshape(value.shape or 1).clone()
