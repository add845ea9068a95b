"""The check for samples that reach several readers (ranks or workers), though their data seemed to shard itself.

Data may hold equal samples of its own. Those also meet within one reader, as the copies of an unsharded stream do not.

Ranks are checked on the batches that they deliver. Workers fill their sketches themselves, before `collate_fn`: a
delivered batch no longer tells which worker made it, and padding, packing or a wrapper may hide its samples.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from multiprocessing.sharedctypes import RawArray
from typing import Any

from xltrain.distributed.comm import Communicator

_SLOTS = 1024
SKETCH_CELLS = 2 * _SLOTS
_FIRST_SAMPLES = 8192
_MAX_SAMPLES = 1 << 20
_CONCLUSIVE_PAIRS = 16
"""So many pairs of equal samples all fall on different readers of two by chance once in 65,536 times."""
_MAX_COPIES_PER_READER = 3

Slots = list[tuple[int, int]]
"""For each slot of a sketch: its smallest fingerprint, and how often that came."""


class Sketch:
    """A MinHash sketch of all that one reader has read, in memory that a worker shares with its trainer.

    It keeps the smallest fingerprint that has fallen in each slot, and how often that came. A slot's smallest over all
    readers is then kept by every reader that met it, at whatever point of its pass.
    """

    def __init__(self, cells: Any = None) -> None:
        """`cells` are `SKETCH_CELLS` zeroed int64s to keep it in."""
        self._cells = RawArray(ctypes.c_int64, SKETCH_CELLS) if cells is None else cells
        self._added = 0

    def add(self, item: Any, fingerprints_of: Callable[[Any], list[int]]) -> list[int]:
        """Add the item's fingerprints and return them; or none, once enough have been added."""
        if self._added >= _MAX_SAMPLES:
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
        self._added += len(fingerprints)
        return fingerprints

    def slots(self) -> Slots:
        return list(zip(self._cells[:_SLOTS], self._cells[_SLOTS:], strict=True))


def sketches_overlap(sketches: list[Slots]) -> bool:
    """Whether more samples came equally often to every reader than the data's own repeats can explain."""
    copies = own_repeats = 0
    for slot in zip(*sketches, strict=True):
        least = min((fingerprint for fingerprint, times in slot if times), default=None)
        counts = [times if fingerprint == least else 0 for fingerprint, times in slot]
        if 0 < min(counts) == max(counts) <= _MAX_COPIES_PER_READER:
            copies += 1
        elif max(counts) > 1:
            own_repeats += 1
    # Between two readers, half of the data's own pairs look like copies; among more, hardly any do.
    return copies >= _CONCLUSIVE_PAIRS // min(len(sketches) - 1, 2) and copies > 6 * own_repeats


def lists_overlap(fingerprints: list[list[int]]) -> bool:
    """Whether the readers' lists of fingerprints meet more often than the data's own repeats can explain."""
    sets, others = [set(own) for own in fingerprints], len(fingerprints) - 1
    between = sum(map(len, sets)) - len(set().union(*sets))
    within = sum(map(len, fingerprints)) - sum(map(len, sets))
    enough = min(_CONCLUSIVE_PAIRS * others, max(3, max(map(len, sets)) / 2))
    return between >= enough and between > 6 * others * within


class RankDuplicates:
    """A sketch of this rank's samples, and all of its first ones, which show an unseeded shuffle much sooner."""

    def __init__(self, group: Communicator, fingerprints_of: Callable[[Any], list[int]]) -> None:
        self._group = group
        self._fingerprints_of = fingerprints_of
        self._sketch = Sketch()
        self._first: list[int] = []
        self._max_first = _FIRST_SAMPLES

    def add(self, batches: list[Any]) -> None:
        for batch in batches:
            fingerprints = self._sketch.add(batch, self._fingerprints_of)
            if len(self._first) < self._max_first:
                self._first += fingerprints

    def recording(self, batches: Iterator[Any]) -> Iterator[Any]:
        """`batches`, each of which is added as it passes."""
        for batch in batches:
            self.add([batch])
            yield batch

    def found(self) -> bool:
        """Whether samples have reached several ranks. It is a collective, and all get the same answer."""
        firsts, sketches = zip(*self._group.all_gather((self._first, self._sketch.slots())), strict=True)
        self._first, self._max_first = [], 0
        return lists_overlap(list(firsts)) or sketches_overlap(list(sketches))
