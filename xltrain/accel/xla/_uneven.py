"""Warns when the usual batch does not divide among the devices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from xltrain._utils.console import counted

_TRY_OUT_ROWS = 32
"""A run that has had no more rows than this is too small for its speed to matter."""


class UnevenBatches:
    """Such a batch goes whole to every device. That is right, and costs little only if it is rare."""

    def __init__(self, devices: int, warn: Callable[[str, str], None]) -> None:
        self._devices = devices
        self._warn = warn
        self._steps = 0
        self._rows = 0
        self._repeats = 0
        self._uneven_sizes: set[int] = set()

    def note_step(self, shapes: Sequence[tuple[int, ...]]) -> None:
        """Count a training step whose batches have tensors of these shapes. The largest speaks for them."""
        largest = max(filter(None, shapes), key=math.prod, default=None)
        if largest is None:
            return
        rows = largest[0]
        self._steps += 1
        self._rows += rows
        if rows % self._devices == 0:
            return
        self._repeats += rows in self._uneven_sizes
        self._uneven_sizes.add(rows)
        if 2 * self._repeats > self._steps and self._rows > _TRY_OUT_ROWS:
            self._warn(
                "uneven batches",
                f"Most batches do not divide among the {self._devices} devices: this one has {counted(rows, 'row')}. "
                f"Every device computes all of such a batch, which is right, but up to {self._devices} times slower. "
                f"Make the batch size a multiple of {self._devices}.",
            )
