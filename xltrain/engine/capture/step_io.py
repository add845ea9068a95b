"""Separates the tensors that go into and out of a step from the Python values around them.

A recording handles only tensors. `BatchSignature` says which recording fits a step's batches, and `StepOutputs` turns
a replay's tensors back into the metrics that the step's Python would have left.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from xltrain._utils.batches import ATOMS, is_dense
from xltrain._utils.tree import branches
from xltrain.engine.metrics import StepMetrics


class BatchSignature:
    """A step's micro-batches, flattened. With equal `structure` and `values`, only their `tensors`' contents differ."""

    __slots__ = ("obstacle", "structure", "tensors", "values")

    def __init__(self, batches: list[Any]) -> None:
        self.tensors: list[Tensor] = []
        self.structure: list[Any] = []
        """The containers' lengths and keys, the tensors' shapes and dtypes, and the types of the `values`."""
        self.values: list[Any] = []
        """The Python numbers and strings."""
        self.obstacle = ""
        """Why no step on such batches can be recorded; or empty."""
        self._add(batches)

    def _add(self, node: Any) -> None:
        kind = type(node)
        if kind is Tensor and is_dense(node):
            self.tensors.append(node)
            self.structure += node.shape, node.dtype
        elif kind is list or kind is tuple:
            self.structure.append(len(node))
            for child in node:
                self._add(child)
        elif isinstance(node, ATOMS):
            self.values.append(node)
            self.structure.append(kind)
        else:
            self._add_container(node)

    def _add_container(self, node: Any) -> None:
        # The `batch_sizes` of a PackedSequence are read on the host, where they decide which operators run.
        children = None if hasattr(node, "batch_sizes") else branches(node)
        if children is None:
            self.obstacle = f"has a {type(node).__name__} in its batch"
            return
        self.structure += type(node), *children
        for child in children.values():
            self._add(child)


class StepOutputs:
    """What a step has left for the host, as a template with a gap for each tensor.

    That is its `metrics`, the values that it has `logged` with `run.log`, and the list that it has `returned`. The
    constructor empties the first two, and `fill` puts their contents back.
    """

    def __init__(self, metrics: StepMetrics, logged: StepMetrics, returned: list[Any]) -> None:
        self._torchmetrics = dict(metrics.objects), dict(logged.objects)
        # Each metric is a name, a value and a weight.
        self._first_logged = 3 * len(metrics.values)
        self._first_returned = self._first_logged + 3 * len(logged.values)
        self._flat: list[Any] = [part for row in (*metrics.values, *logged.values) for part in row] + returned
        self._gaps = [index for index, part in enumerate(self._flat) if isinstance(part, Tensor)]
        self._tensors: list[Tensor] = [self._flat[index] for index in self._gaps]
        for index in self._gaps:
            self._flat[index] = None
        for each in (metrics, logged):
            each.values.clear()
            each.objects.clear()

    def take_tensors(self) -> list[Tensor]:
        """The step's own tensors for the gaps. The template keeps no reference to them."""
        tensors, self._tensors = self._tensors, []
        return tensors

    def signature(self) -> tuple[Any, ...]:
        """Equal for two steps whose outputs differ only in their tensors' values."""
        parts = [part if isinstance(part, ATOMS) else id(part) for part in self._flat]
        return parts, self._gaps, [{name: id(metric) for name, metric in each.items()} for each in self._torchmetrics]

    def fill(self, tensors: list[Tensor], metrics: StepMetrics, logged: StepMetrics) -> list[Any]:
        """With `tensors` in the gaps, add the step's outputs to `metrics` and `logged`, and return what it returned."""
        flat = self._flat.copy()
        for index, tensor in zip(self._gaps, tensors, strict=True):
            flat[index] = tensor
        metrics.values += _triples(flat[: self._first_logged])
        metrics.objects.update(self._torchmetrics[0])
        logged.values += _triples(flat[self._first_logged : self._first_returned])
        logged.objects.update(self._torchmetrics[1])
        return flat[self._first_returned :]


def _triples(flat: list[Any]) -> Iterator[tuple[Any, Any, Any]]:
    return zip(flat[::3], flat[1::3], flat[2::3], strict=True)
