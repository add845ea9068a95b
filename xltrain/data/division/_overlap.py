"""Watches the first pass of data that seemed to divide itself, for samples that reach several readers after all.

Data may hold equal samples of its own. Those also meet within one reader, as copies of a stream do not.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from multiprocessing.sharedctypes import RawArray
from time import perf_counter
from typing import Any

from xltrain._peers import Peers

_SLOTS = 1024
SKETCH_CELLS = 2 * _SLOTS
_FIRST_SAMPLES = 8192
_MOST_SECONDS = 10
_MOST_LISTINGS = 3

Slots = list[tuple[int, int]]


class Sketch:
    """An even sample of all that one reader has read, in memory that a worker shares with its trainer.

    It keeps the smallest fingerprint that has fallen in each slot, and how often that came. A slot's smallest over all
    readers is then kept by every reader that met it, at whatever point of its pass.
    """

    def __init__(self, cells: Any = None) -> None:
        self._cells = RawArray(ctypes.c_int64, SKETCH_CELLS) if cells is None else cells
        self._seconds = 0.0

    def note(self, item: Any, fingerprints_of: Callable[[Any], list[int]]) -> list[int]:
        """Add the item's fingerprints and give them; or none, once the watch has cost enough."""
        if self._seconds > _MOST_SECONDS:
            return []
        began, cells = perf_counter(), self._cells
        fingerprints = fingerprints_of(item)
        for fingerprint in fingerprints:
            smallest = fingerprint % _SLOTS
            times = smallest + _SLOTS
            if not cells[times] or fingerprint < cells[smallest]:
                cells[smallest], cells[times] = fingerprint, 1
            elif fingerprint == cells[smallest]:
                cells[times] += 1
        self._seconds += perf_counter() - began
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
    return copies * (len(sketches) - 1) >= 8 and copies > 4 * own_repeats


class RankOverlap:
    """A sketch of this process's samples, and all of its first ones, which show an unseeded shuffle much sooner."""

    def __init__(self, peers: Peers, fingerprints_of: Callable[[Any], list[int]]) -> None:
        self._peers = peers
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
        firsts, sketches = zip(*self._peers.gather((self._first, self._sketch.slots())), strict=True)
        self._first, self._room = [], 0
        parts = [set(first) for first in firsts]
        between = sum(map(len, parts)) - len(set.union(*parts))
        within = sum(map(len, firsts)) - sum(map(len, parts))
        at_first = between >= min(len(firsts), max(map(len, firsts))) and between > 2 * len(firsts) * within
        return at_first or show_copies(list(sketches))
