"""Watches the first pass of data that seemed to divide itself, for samples that reach several readers after all.

Data may hold equal samples of its own. Those also meet within one reader, as copies of a stream do not.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from multiprocessing.sharedctypes import RawArray
from typing import Any

from xltrain.distributed.comm import Communicator

_SLOTS = 1024
SKETCH_CELLS = 2 * _SLOTS
_FIRST_SAMPLES = 8192
_MOST_SAMPLES = 1 << 20
_SURE = 16
"""So many pairs of equal samples all fall on different readers of two by chance once in 65,536 times."""
_MOST_LISTINGS = 3

Slots = list[tuple[int, int]]


class Sketch:
    """An even sample of all that one reader has read, in memory that a worker shares with its trainer.

    It keeps the smallest fingerprint that has fallen in each slot, and how often that came. A slot's smallest over all
    readers is then kept by every reader that met it, at whatever point of its pass.
    """

    def __init__(self, cells: Any = None) -> None:
        self._cells = RawArray(ctypes.c_int64, SKETCH_CELLS) if cells is None else cells
        self._noted = 0

    def note(self, item: Any, fingerprints_of: Callable[[Any], list[int]]) -> list[int]:
        """Add the item's fingerprints and give them; or none, once enough have been noted."""
        if self._noted >= _MOST_SAMPLES:
            return []
        cells = self._cells
        fingerprints = fingerprints_of(item)
        for fingerprint in fingerprints:
            smallest = fingerprint % _SLOTS
            times = smallest + _SLOTS
            if not cells[times] or fingerprint < cells[smallest]:
                cells[smallest], cells[times] = fingerprint, 1
            elif fingerprint == cells[smallest]:
                cells[times] += 1
        self._noted += len(fingerprints)
        return fingerprints

    def slots(self) -> Slots:
        return list(zip(self._cells[:_SLOTS], self._cells[_SLOTS:], strict=True))


def show_copies(sketches: list[Slots]) -> bool:
    """Whether more samples came equally often to every reader than the data's own repeats can explain."""
    copies = own_repeats = 0
    for slot in zip(*sketches, strict=True):
        least = min((fingerprint for fingerprint, times in slot if times), default=None)
        counts = [times if fingerprint == least else 0 for fingerprint, times in slot]
        if 0 < min(counts) == max(counts) <= _MOST_LISTINGS:
            copies += 1
        elif max(counts) > 1:
            own_repeats += 1
    # Between two readers, half of the data's own pairs look like copies; among more, hardly any do.
    return copies >= _SURE // min(len(sketches) - 1, 2) and copies > 6 * own_repeats


def are_copies(parts: list[list[int]]) -> bool:
    """Whether the readers' fingerprints meet more often than the data's own repeats can explain."""
    sets, others = [set(part) for part in parts], len(parts) - 1
    between = sum(map(len, sets)) - len(set().union(*sets))
    within = sum(map(len, parts)) - sum(map(len, sets))
    enough = min(_SURE * others, max(3, max(map(len, sets)) / 2))
    return between >= enough and between > 6 * others * within


class RankOverlap:
    """A sketch of this process's samples, and all of its first ones, which show an unseeded shuffle much sooner."""

    def __init__(self, comm: Communicator, fingerprints_of: Callable[[Any], list[int]]) -> None:
        self._comm = comm
        self._fingerprints_of = fingerprints_of
        self._sketch = Sketch()
        self._first: list[int] = []
        self._room = _FIRST_SAMPLES

    def note(self, batches: list[Any]) -> None:
        for batch in batches:
            fingerprints = self._sketch.note(batch, self._fingerprints_of)
            if len(self._first) < self._room:
                self._first += fingerprints

    def shows_copies(self) -> bool:
        """All processes must ask together, and get the same answer."""
        firsts, sketches = zip(*self._comm.all_gather((self._first, self._sketch.slots())), strict=True)
        self._first, self._room = [], 0
        return are_copies(list(firsts)) or show_copies(list(sketches))
