"""Watches the first pass of a stream that seemed to divide itself, for samples that reach several readers after all.

Data may hold equal samples of its own. Those also meet within one reader, as copies of a stream do not.
"""

from __future__ import annotations

import ctypes
from multiprocessing.sharedctypes import RawArray
from typing import Any

from xltrain._batches import sample_digests
from xltrain._peers import Peers

_SLOTS = 1024
_MOST_SAMPLES = 8192
_LATER_STRIDE = 16
_LATER_LEAST_SHARED = 32


class WorkerOverlap:
    """An even sample of all that the workers read, in memory that they share with the trainer.

    Each worker keeps the smallest fingerprint that has fallen in each slot, and how often it came. A slot's smallest
    over all workers is then kept by every worker that read it, at whatever point of its pass.
    """

    def __init__(self, workers: int) -> None:
        self._smallest: list[Any] = [RawArray(ctypes.c_int64, _SLOTS) for _ in range(workers)]
        self._times: list[Any] = [RawArray(ctypes.c_int64, _SLOTS) for _ in range(workers)]

    def note(self, worker: int, fingerprint: int) -> None:
        smallest, times, slot = self._smallest[worker], self._times[worker], fingerprint % _SLOTS
        if not times[slot] or fingerprint < smallest[slot]:
            smallest[slot], times[slot] = fingerprint, 1
        elif fingerprint == smallest[slot]:
            times[slot] += 1

    def shows_copies(self) -> bool:
        """Whether more items came once to every worker than the data's own repeats can explain."""
        workers = len(self._times)
        rows = [zip(each[:], times[:], strict=True) for each, times in zip(self._smallest, self._times, strict=True)]
        copies = own_repeats = 0
        for slot in zip(*rows, strict=True):
            least = min((fingerprint for fingerprint, times in slot if times), default=None)
            counts = [times for fingerprint, times in slot if times and fingerprint == least]
            copies += counts == [1] * workers
            own_repeats += max(counts, default=0) > 1
        # Between two workers, half of the data's own pairs look like copies; among more, hardly any do.
        return copies * (workers - 1) >= 8 and copies > 4 * own_repeats


class RankOverlap:
    """Fingerprints of this process's samples. They cost the training thread, so later ones are thinned out."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._samples: list[int] = []
        self._windows = 0
        self._later = False

    def note(self, batches: list[Any]) -> None:
        self._windows += 1
        if len(self._samples) < _MOST_SAMPLES and not (self._later and self._windows % _LATER_STRIDE):
            self._samples += [sample for batch in batches for sample in sample_digests(batch)]

    def shared(self) -> int:
        """How many samples reached several processes since they last asked together; 0 if chance explains them."""
        views = self._peers.gather(self._samples)
        least = _LATER_LEAST_SHARED if self._later else min(len(views), max(map(len, views)))
        self._samples, self._later = [], True
        parts = [set(view) for view in views]
        between = sum(map(len, parts)) - len(set.union(*parts))
        within = sum(map(len, views)) - sum(map(len, parts))
        return between if between >= least and between > 2 * len(views) * within else 0
