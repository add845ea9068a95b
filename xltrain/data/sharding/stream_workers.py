"""Finds out, during the real pass, whether a stream shards itself among a DataLoader's workers.

Worker 0 starts first. If it makes its first item without calling on `get_worker_info()`, it reads everything. Otherwise
all start, and report their first items' digests (`worker_dataset.py`). Only if those show that the workers are reading
the same data, which can therefore be read again, does the pass start over with one worker. If all go on, the run's
first pass is checked for duplicates.
"""

from __future__ import annotations

import functools
import operator
import time
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from xltrain._utils import random_state
from xltrain._utils.batches import bytes_in
from xltrain._utils.console import Console
from xltrain._utils.digests import mostly_distinct
from xltrain.data.loader_copy import LoaderCopy, has_state_methods, is_torchdata
from xltrain.data.scope import DataRank
from xltrain.data.sharding.duplicates import lists_overlap, sketches_overlap
from xltrain.data.sharding.rank_seeds import RankSeeding
from xltrain.data.sharding.stream_probe import MAX_COMPARED_BYTES
from xltrain.data.sharding.worker_dataset import (
    ASKED_COUNT,
    ASKED_ID,
    COMPARED_ITEMS,
    SharedWorkerState,
    StatefulWorkerDataset,
    WorkerDataset,
    WorkerMode,
)
from xltrain.errors import DataError

_MAX_HELD_PER_WORKER = 8
_MIN_DISTINCT = 5
"""With fewer different items or labels than this, a match between workers means nothing."""


class StreamWorkers:
    """Runs a DataLoader that has workers over a stream, with as many of them as deliver every item once."""

    def __init__(
        self, loader: DataLoader[Any], name: str, mode: int, data_rank: DataRank, console: Console, seeding: RankSeeding
    ) -> None:
        self.mode = WorkerMode.ONE if loader.num_workers == 1 else mode
        self.held: deque[Any] = deque()
        """Batches that were read to compare the workers, and are yet to be delivered."""
        self._loader = loader
        self._loader_copy: LoaderCopy | None = None
        self._name = name
        self._data_rank = data_rank
        self._console = console
        self._seeding = seeding
        self._checks_duplicates = False

    def batches(self, index: int, seed: int, first_seed: int, state: Any = None) -> Iterator[Any]:
        """Pass `index`, or its rest after a `state_dict`. `first_seed` is one that doesn't depend on the pass."""
        # Persistent workers are seeded once, so those of a resumed run must start from that same seed.
        self._pass = index, seed, first_seed if self._loader.persistent_workers else seed
        self.held.clear()
        self._checks_duplicates = False
        self.mode = state["plan"] if state else self.mode
        batches = self._start(state)
        if self.mode == WorkerMode.UNKNOWN:
            batches = self._decide_mode(batches)
            while self.held:
                yield self.held.popleft()
        yield from batches
        if self.mode == WorkerMode.ONE_UNASKED and self._shared.reports[0].asked & (ASKED_ID | ASKED_COUNT) == ASKED_ID:
            raise DataError(
                self._refusal("it asks for its worker's id only late in the pass, which one worker has read")
            )

    def sharding_error(self) -> str:
        """The error's text, if the pass so far contradicts how it began."""
        if self._checks_duplicates and sketches_overlap([sketch.slots() for sketch in self._shared.sketches]):
            return self._refusal("they begin with different items, yet equal items reached every one of them")
        return ""

    def used_rngs(self) -> list[int]:
        """The global RNGs that worker 0 has used after its first item, once it has made two batches."""
        return [rng for rng, used in enumerate(self._shared.reports[0].used_rngs) if used]

    def state_dict(self) -> dict[str, Any]:
        """The position in this pass, if the loader is one that can tell."""
        assert self._loader_copy is not None
        loader = self._loader_copy.loader
        return {"plan": self.mode, "count": loader.num_workers, "loader": loader.state_dict()}

    def end_pass(self) -> None:
        if self._loader_copy is not None:
            self._loader_copy.end_pass()

    def refresh(self) -> None:
        """Between two passes: end persistent workers if the dataset has changed."""
        if self._loader_copy is not None:
            self._loader_copy.refresh_workers()

    def close(self, abruptly: bool = False) -> None:
        if self._loader_copy is not None:
            self._loader_copy.close(abruptly)
            self._loader_copy = None

    def _start(self, state: Any = None) -> Iterator[Any]:
        """Begin the pass in the present mode."""
        loader, copy = self._loader, self._loader_copy
        workers = 1 if self.mode in WorkerMode.SINGLE else loader.num_workers
        if state is not None:
            workers = state["count"]
        if copy is None or copy.is_stale() or (copy.loader.num_workers != workers and not loader.persistent_workers):
            self.close()
            self._shared = SharedWorkerState(loader.num_workers)
            kind = (
                StatefulWorkerDataset if is_torchdata(loader) and has_state_methods(loader.dataset) else WorkerDataset
            )
            dataset = kind(loader.dataset, self._shared, self._data_rank.rank, loader.batch_size or 1)
            self._loader_copy = copy = LoaderCopy(loader, self._data_rank, dataset=dataset, num_workers=workers)
        settings = self._shared.settings
        settings.mode = self.mode
        settings.seeded_by_rank[:] = [rng in (self._seeding.rngs or ()) for rng in random_state.ALL_RNGS]
        settings.seeded_by_rank_from = self._seeding.from_batch
        settings.pass_index, settings.seed, worker_seed = self._pass
        if state is not None:
            copy.loader.load_state_dict(state["loader"])
        return copy.iterate(worker_seed)

    def _decide_mode(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Settle `mode` from the first batches, and return the iterator that goes on after those in `held`."""
        settings, count = self._shared.settings, self._loader.num_workers
        self._hold(batches, 1)
        self.mode = settings.mode
        if self.mode != WorkerMode.ONE_UNASKED:
            self._compare_workers(batches)
        if self.mode == WorkerMode.ALL:
            self._checks_duplicates = settings.pass_index == 0
            self._console.say(
                f'data: {self._name}: divides itself among its {count} workers (shard="split" if it does not)'
            )
            return batches
        self._console.say(
            f"data: {self._name}: ignores workers, so 1 of the {count} reads it all; to use them all, start it with "
            'xltrain.data.source(...), or divide it by get_worker_info() (shard="self" if they do read different items)'
        )
        if settings.mode == WorkerMode.ONE_UNASKED:
            return batches
        self.held.clear()
        self.close()
        return self._start()

    def _hold(self, batches: Iterator[Any], count: int) -> None:
        """Read until `count` batches are held, or `MAX_COMPARED_BYTES`."""
        sizes = list(map(bytes_in, self.held))
        while len(sizes) < count and (not sizes or sum(sizes) + max(sizes) <= MAX_COMPARED_BYTES):
            try:
                self.held.append(next(batches))
            except StopIteration:
                return
            sizes.append(bytes_in(self.held[-1]))

    def _compare_workers(self, batches: Iterator[Any]) -> None:
        shared, count, size = self._shared, self._loader.num_workers, self._loader.batch_size or 1
        rounds = min(_MAX_HELD_PER_WORKER, -(-COMPARED_ITEMS // size))
        self._hold(batches, rounds * count)
        # Workers take turns, and each prefetches a batch, so all will report this many items however slow they are.
        compared = min(min(rounds, len(self.held) // count + 1) * size, COMPARED_ITEMS)
        while self.held and not all(report.ended or report.item_count >= compared for report in shared.reports):
            time.sleep(0.001)
        asked = functools.reduce(operator.or_, [report.asked for report in shared.reports])
        items = [shared.item_digests(worker)[:compared] for worker in range(count)]
        labels = [list(report.label_digests[: len(own)]) for report, own in zip(shared.reports, items, strict=True)]
        self.mode, doubt = _judge(items, labels, asked)
        if self.mode == WorkerMode.ONE and not (asked or self._loader.worker_init_fn):
            self.mode = WorkerMode.ONE_UNASKED  # As if worker 0 had been quick.
        if doubt and self.held:
            raise DataError(self._refusal(doubt))

    def _refusal(self, reason: str) -> str:
        return (
            f"It is unclear whether the {self._name} data divides itself among its {self._loader.num_workers} workers: "
            f'{reason}. Samples would be repeated or lost. Set shard="self" if it does divide itself, and '
            'shard="split" if it does not.'
        )


def _judge(items: list[list[int]], labels: list[list[int]], asked: int) -> tuple[int, str]:
    """The `WorkerMode`, and any doubt about it, from each worker's first items and labels and what the stream asked."""
    workers_by_item = Counter(item for own in items for item in set(own))
    shared = sum(count > 1 for count in workers_by_item.values())
    identical = bool(shared) and all(own == items[0] for own in items)
    repetitive = any(len(set(own)) < len(own) for own in items)
    same_labels = len(set(labels[0])) >= _MIN_DISTINCT and all(own == labels[0] for own in labels)
    if not asked:
        if identical or same_labels or (shared > 2 and not repetitive):
            return WorkerMode.ONE, ""
        return WorkerMode.ALL, "it differs between them, but never asks which worker it is in"
    if (identical and mostly_distinct(items[0])) or (shared > 2 and not repetitive and lists_overlap(items)):
        # One worker would get only its own shard of a stream that takes the number of workers for granted.
        return (
            (WorkerMode.ONE, "") if asked & ASKED_COUNT else (WorkerMode.ALL, "the workers begin with the same items")
        )
    if identical and (len(set(items[0])) >= _MIN_DISTINCT or not asked & ASKED_COUNT):
        return WorkerMode.ALL, "its first items are too much alike to tell"
    if same_labels and not asked & ASKED_COUNT:
        return WorkerMode.ALL, "its samples differ between them, but their ids or labels are the same"
    return WorkerMode.ALL, ""
