"""The workers' side of `stream_workers.py`: a stream as each worker runs it, and the memory shared with the trainer.

The trainer writes the pass's settings there. Each worker reports what the stream asks of `get_worker_info()`, and the
digests of its first items.
"""

from __future__ import annotations

import ctypes
import itertools
import time
from collections.abc import Callable, Iterator
from multiprocessing.sharedctypes import RawArray, RawValue
from numbers import Integral
from typing import Any

from torch.utils.data import IterableDataset

from xltrain._utils import random_state
from xltrain._utils.batches import ARRAYS, columns
from xltrain._utils.digests import digest, sample_values
from xltrain.data.loader_copy import DatasetProxy, WorkerInfoProxy, set_epoch
from xltrain.data.scope import lazily
from xltrain.data.sharding.duplicates import Sketch

COMPARED_ITEMS = 64
_HEAD_START_SECONDS = 30.0

# Bits for the attributes of `get_worker_info()` that a stream has read.
ASKED_ID, ASKED_COUNT, _ASKED_DATASET = 1, 2, 4
_ASKED_BITS = {"id": ASKED_ID, "num_workers": ASKED_COUNT, "dataset": _ASKED_DATASET}


class WorkerMode:
    """Which workers read the stream. These are plain numbers, as shared memory and checkpoints hold them."""

    UNKNOWN = 0
    """Worker 0 begins, and the others wait to see whether the stream asks which worker it is in."""
    COMPARE = 1
    """All read, and report their first items."""
    ALL = 2
    """All read: the stream shards itself."""
    ONE_UNASKED = 3
    """One reads, as the stream has not asked. It is an error if it asks later."""
    ONE = 4
    SINGLE = (ONE_UNASKED, ONE)


class _PassSettings(ctypes.Structure):
    _fields_ = (
        ("mode", ctypes.c_int64),
        ("pass_index", ctypes.c_int64),
        ("seed", ctypes.c_int64),
        ("worker_0_has_begun", ctypes.c_int64),
        ("worker_0_salts", ctypes.c_int64 * 3),
        ("seeded_by_rank", ctypes.c_bool * 3),
        ("seeded_by_rank_from", ctypes.c_int64),
    )


class _WorkerReport(ctypes.Structure):
    _fields_ = (
        ("asked", ctypes.c_int64),
        ("ended", ctypes.c_int64),
        ("item_count", ctypes.c_int64),
        ("item_digests", ctypes.c_int64 * COMPARED_ITEMS),
        ("label_digests", ctypes.c_int64 * COMPARED_ITEMS),
        ("used_rngs", ctypes.c_bool * 3),
    )


class SharedWorkerState:
    """Shared memory with the `settings` for all workers, and each one's report and sketch."""

    def __init__(self, workers: int) -> None:
        self.settings: Any = RawValue(_PassSettings)
        self.reports: Any = RawArray(_WorkerReport, workers)
        self.sketches = [Sketch() for _ in range(workers)]

    def report_item(self, worker: int, index: int, item: Any) -> None:
        report = self.reports[worker]
        parts = [each for part in columns(item) for each in (part if isinstance(part, (list, tuple)) else [part])]
        labels = list(filter(_is_label, parts))
        report.item_digests[index], report.label_digests[index] = digest(item), digest(labels)
        report.item_count = index + 1

    def item_digests(self, worker: int) -> list[int]:
        """Of the items that this worker has reported so far."""
        report = self.reports[worker]
        return list(report.item_digests[: report.item_count])


def _is_label(part: Any) -> bool:
    if isinstance(part, ARRAYS):
        return part.ndim < 2 and sample_values(part, 1).dtype.kind in "iu"
    return isinstance(part, (Integral, str))


class WorkerDataset(DatasetProxy, IterableDataset[Any]):
    """Runs the user's stream in one worker: seeds it for each pass, follows the `WorkerMode`, and reports on it."""

    _shared_state: Any = None
    _info_proxy: Any = None
    _rank = 0
    _batch_size = 1
    _has_init_fn = False
    _pass_in_worker = 0
    _salts: Any = None
    """A number from each global RNG after `worker_init_fn`. They go into the seeds of every pass."""
    _uses_worker_0_seeds = False
    _is_seeded_by_rank = False
    """Whether the RNGs that are to differ between ranks do so by now."""

    def __init__(self, dataset: Any, shared: SharedWorkerState, rank: int, batch_size: int) -> None:
        super().__init__(dataset)
        self._shared_state, self._rank, self._batch_size = shared, rank, batch_size

    def __iter__(self) -> Iterator[Any]:
        settings, info = self._shared_state.settings, self._info_proxy
        worker = info.real.id
        if settings.pass_index != self._pass_in_worker:
            self._pass_in_worker = settings.pass_index
            set_epoch(self._wrapped, settings.pass_index)
        info.overrides["seed"] = settings.seed + worker
        self._is_seeded_by_rank = not settings.seeded_by_rank_from
        self._use_own_seeds()
        if settings.mode == WorkerMode.ONE_UNASKED:
            info.overrides["num_workers"] = 1
        try:
            if worker:
                items = self._after_worker_0(worker)
            elif settings.mode in (WorkerMode.UNKNOWN, WorkerMode.COMPARE):
                items = self._as_worker_0()
            else:
                items = lazily(lambda: self._wrapped)
            yield from self._first_batch(worker, items)
            yield from items
        finally:
            self._shared_state.reports[worker].ended = 1

    def _init_worker(self, info: WorkerInfoProxy, worker_init_fn: Callable[[int], None] | None) -> None:
        self._info_proxy, self._has_init_fn = info, worker_init_fn is not None
        self._pass_in_worker = self._shared_state.settings.pass_index
        # In worker_init_fn, the id is an argument anyway.
        info.on_read = lambda name: self._on_worker_info_read("" if name == "id" else name)
        super()._init_worker(info, worker_init_fn)
        info.on_read = self._on_worker_info_read
        # Whether worker_init_fn made the workers' RNGs alike or different stays so in every pass.
        self._salts = list(random_state.draw())

    def _on_worker_info_read(self, name: str) -> None:
        shared, worker, asked = self._shared_state, self._info_proxy.real.id, _ASKED_BITS.get(name, 0)
        shared.reports[worker].asked |= asked
        if asked & (ASKED_ID | ASKED_COUNT):
            if worker == 0 and shared.settings.mode == WorkerMode.UNKNOWN:
                shared.settings.mode = WorkerMode.COMPARE  # At once, for some libraries' workers wait for each other.
            if self._uses_worker_0_seeds and not shared.item_digests(worker):
                self._use_own_seeds()

    def _first_batch(self, worker: int, items: Iterator[Any]) -> Iterator[Any]:
        """A batch's items and one more. Reports the RNGs used after the first item, and then seeds by rank if due."""
        for index, item in enumerate(itertools.islice(items, self._batch_size + 1)):
            if index == 0:
                before = random_state.capture()
            elif index == self._batch_size:
                for rng in random_state.advanced_between(before, random_state.capture()):
                    self._shared_state.reports[worker].used_rngs[rng] = True
            yield item
            if index == self._batch_size - 1 and not self._is_seeded_by_rank:
                self._is_seeded_by_rank = True
                self._seed_by_rank(self._salts)

    def _as_worker_0(self) -> Iterator[Any]:
        """Make the first item. If the stream hasn't asked which worker it is in by then, no other needs to read."""
        settings, items = self._shared_state.settings, lazily(lambda: self._wrapped)
        settings.worker_0_salts[:] = self._salts
        settings.worker_0_has_begun = 1
        try:
            head = list(itertools.islice(items, 1))
            for item in head:
                self._shared_state.report_item(0, 0, item)
        finally:
            if settings.mode == WorkerMode.UNKNOWN and self._has_init_fn:
                settings.mode = WorkerMode.COMPARE
            elif settings.mode == WorkerMode.UNKNOWN:
                # Should the stream ask later, it learns that all of the data is this worker's.
                self._info_proxy.overrides["num_workers"] = 1
                settings.mode = WorkerMode.ONE_UNASKED
        items = itertools.chain(head, items)
        yield from self._reporting(0, items) if settings.mode == WorkerMode.COMPARE else items

    def _after_worker_0(self, worker: int) -> Iterator[Any]:
        """Wait until worker 0 has settled the mode, and read only if that says so."""
        settings = self._shared_state.settings
        while settings.mode == WorkerMode.UNKNOWN and not settings.worker_0_has_begun:
            time.sleep(0.001)
        # Worker 0 may be waiting for this one. Starting early only makes the workers compare their items instead.
        deadline = time.monotonic() + _HEAD_START_SECONDS
        while settings.mode == WorkerMode.UNKNOWN:
            time.sleep(0.001)
            if time.monotonic() > deadline and settings.mode == WorkerMode.UNKNOWN:
                settings.mode = WorkerMode.COMPARE
        if settings.mode == WorkerMode.ALL:
            yield from self._wrapped
        elif settings.mode == WorkerMode.COMPARE:
            yield from self._for_comparison(worker)

    def _for_comparison(self, worker: int) -> Iterator[Any]:
        """Read under worker 0's seeds until the stream proves sharded: others would make shuffled copies differ."""
        shared = self._shared_state
        self._uses_worker_0_seeds = not shared.reports[0].asked
        if self._uses_worker_0_seeds:
            self._info_proxy.overrides["seed"] = shared.settings.seed
            self._reseed(list(shared.settings.worker_0_salts))
        for item in self._reporting(worker, lazily(lambda: self._wrapped)):
            if self._uses_worker_0_seeds and shared.item_digests(0)[:1] not in ([], shared.item_digests(worker)[:1]):
                self._use_own_seeds()
            yield item

    def _reporting(self, worker: int, items: Iterator[Any]) -> Iterator[Any]:
        shared = self._shared_state
        sketch = shared.sketches[worker]
        for index, item in enumerate(items):
            if index < COMPARED_ITEMS:
                shared.report_item(worker, index, item)
            if shared.settings.pass_index == 0:
                sketch.add(item, lambda sample: [digest(sample)])
            yield item

    def _use_own_seeds(self) -> None:
        self._uses_worker_0_seeds = False
        self._reseed(self._salts)

    def _reseed(self, salts: list[int]) -> None:
        random_state.seed(*(random_state.derive(self._shared_state.settings.seed, salt) for salt in salts))
        if self._is_seeded_by_rank:
            self._seed_by_rank(salts)

    def _seed_by_rank(self, salts: list[int]) -> None:
        settings = self._shared_state.settings
        rngs = [rng for rng, chosen in enumerate(settings.seeded_by_rank) if chosen]
        random_state.seed_selected(rngs, random_state.derive(settings.seed, salts, self._rank))


class StatefulWorkerDataset(WorkerDataset):
    """Gives torchdata's loader the stream's state, together with the worker's RNG states."""

    _loaded_rng_state: random_state.State | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"stream": self._wrapped.state_dict(), "generators": random_state.capture()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._wrapped.load_state_dict(state["stream"])
        self._loaded_rng_state = state["generators"]

    def _reseed(self, salts: list[int]) -> None:
        super()._reseed(salts)
        if self._loaded_rng_state is not None:
            random_state.restore(self._loaded_rng_state)
            self._loaded_rng_state = None
