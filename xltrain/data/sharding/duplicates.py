"""Detects samples that reach several readers (ranks or workers), in data that seemed to shard itself.

Samples are compared by fingerprint. A dataset may hold equal samples of its own, but those also repeat within one
reader. A stream that is not sharded repeats only across readers.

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
"""A sketch's array holds each slot's smallest fingerprint, and then each slot's count."""
_FIRST_SAMPLES = 8192
_MAX_SAMPLES = 1 << 20
_CONCLUSIVE_PAIRS = 16
"""The chance that so many of a dataset's own equal pairs are all split between two readers is 1 in 65,536."""
_MAX_COPIES_PER_READER = 3
_MARGIN = 6
"""Repeats across readers must be this many times those within one reader."""

Slots = list[tuple[int, int]]
"""For each slot of a sketch: its smallest fingerprint, and how often that came."""


class Sketch:
    """A MinHash sketch of all that one reader has read, in memory that a worker shares with the main process.

    Each fingerprint falls in one slot, which keeps only its smallest and a count of it. So readers that have read the
    same samples end with the same sketch, in whatever order they read them.
    """

    def __init__(self, cells: Any = None) -> None:
        """`cells` is where to keep it: `SKETCH_CELLS` zeroed int64s. By default they are allocated here."""
        self._cells = RawArray(ctypes.c_int64, SKETCH_CELLS) if cells is None else cells
        self._added = 0

    def add(self, item: Any, fingerprints_of: Callable[[Any], list[int]]) -> list[int]:
        """Add the item's fingerprints and return them; or none, once enough have been added."""
        if self._added >= _MAX_SAMPLES:
            return []
        cells = self._cells
        fingerprints = fingerprints_of(item)
        for fingerprint in fingerprints:
            slot = fingerprint % _SLOTS
            count_cell = slot + _SLOTS
            if not cells[count_cell] or fingerprint < cells[slot]:
                cells[slot], cells[count_cell] = fingerprint, 1
            elif fingerprint == cells[slot]:
                cells[count_cell] += 1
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
    return copies >= _CONCLUSIVE_PAIRS // min(len(sketches) - 1, 2) and copies > _MARGIN * own_repeats


def lists_overlap(fingerprints: list[list[int]]) -> bool:
    """Whether the readers' lists of fingerprints meet more often than the data's own repeats can explain."""
    sets, others = [set(own) for own in fingerprints], len(fingerprints) - 1
    between = sum(map(len, sets)) - len(set().union(*sets))
    within = sum(map(len, fingerprints)) - sum(map(len, sets))
    enough = min(_CONCLUSIVE_PAIRS * others, max(3, max(map(len, sets)) / 2))
    return between >= enough and between > _MARGIN * others * within


class RankDuplicates:
    """Detects samples that reach several ranks.

    Beside a sketch it keeps this rank's first fingerprints in full, which show an unseeded shuffle much sooner.
    """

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
