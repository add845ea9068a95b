"""What a step leaves for the host, as a pattern into which a replay's tensors are put."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from xltrain._utils.batches import ATOMS
from xltrain.engine.metrics import StepMetrics


class Results:
    """A step's figures, its notes from `run.log`, and the `extras` that its work returned. It empties the first two."""

    def __init__(self, figures: StepMetrics, notes: StepMetrics, extras: list[Any]) -> None:
        self._objects = dict(figures.objects), dict(notes.objects)
        self._counts = 3 * len(figures.values), 3 * (len(figures.values) + len(notes.values))
        self._flat: list[Any] = [part for row in (*figures.values, *notes.values) for part in row] + extras
        self._places = [at for at, part in enumerate(self._flat) if isinstance(part, Tensor)]
        self.tensors: list[Tensor] = [self._flat[at] for at in self._places]
        for at in self._places:
            self._flat[at] = None
        for each in (figures, notes):
            each.values.clear()
            each.objects.clear()

    def take_tensors(self) -> list[Tensor]:
        tensors, self.tensors = self.tensors, []
        return tensors

    def pattern(self) -> tuple[Any, ...]:
        """Equal for two steps that leave the same but for their tensors' values."""
        parts = [part if isinstance(part, ATOMS) else id(part) for part in self._flat]
        return parts, self._places, [{name: id(metric) for name, metric in each.items()} for each in self._objects]

    def fill(self, tensors: list[Tensor], figures: StepMetrics, notes: StepMetrics) -> list[Any]:
        """Leave what the step left, with these tensors in place of its own. Gives the extras."""
        flat, (first_note, first_extra) = self._flat.copy(), self._counts
        for at, tensor in zip(self._places, tensors, strict=True):
            flat[at] = tensor
        figures.values += _rows(flat[:first_note])
        figures.objects.update(self._objects[0])
        notes.values += _rows(flat[first_note:first_extra])
        notes.objects.update(self._objects[1])
        return flat[first_extra:]


def _rows(flat: list[Any]) -> Any:
    return zip(flat[::3], flat[1::3], flat[2::3], strict=True)
