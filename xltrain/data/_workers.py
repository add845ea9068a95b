"""Finds out, during the real pass, whether a stream divides itself among a DataLoader's workers.

Worker 0 starts alone. If it makes its first item without asking which worker it is, it reads
everything. Otherwise all start, and write their first items' fingerprints on a shared board. Only
if those show that the workers are reading the same data, which can therefore be read again, does
the pass start over with one worker. If all go on, the run's first pass is watched for copies.
"""

from __future__ import annotations

import ctypes
import itertools
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from multiprocessing.sharedctypes import RawArray
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from xltrain import _randomness
from xltrain._batches import digest
from xltrain._console import Console
from xltrain.data._loaders import LoaderCopy, StandIn, WorkerView
from xltrain.data._overlap import Sketch, show_copies
from xltrain.data._reader import set_epoch
from xltrain.data._share import Share

COMPARED_ITEMS = 64
_HELD_ROUNDS = 8

# What the workers are to do. Under ALONE and ONE a single worker reads; only ALONE still watches it.
UNKNOWN, COMPARE, ALL, ALONE, ONE, OTHERS = range(6)
_READS = {"id": 1, "num_workers": 2, "dataset": 4}
_ID, _COUNT, _DATASET = _READS.values()


class _Board:
    """Memory that the trainer and its workers share."""

    def __init__(self, workers: int) -> None:
        self._cells: Any = RawArray(ctypes.c_int64, 6 + workers * (2 + COMPARED_ITEMS))
        self.sketches = [Sketch() for _ in range(workers)]

    def _cell(at: int) -> Any:  # type: ignore[misc]
        return property(lambda self: self._cells[at], lambda self, value: self._cells.__setitem__(at, value))

    plan, pass_index, seed = _cell(0), _cell(1), _cell(2)

    @property
    def first_salts(self) -> list[int]:
        return self._cells[3:6]

    @first_salts.setter
    def first_salts(self, salts: list[int]) -> None:
        self._cells[3:6] = salts

    def _row(self, worker: int) -> int:
        return 6 + worker * (2 + COMPARED_ITEMS)

    def note_read(self, worker: int, attribute: str) -> None:
        self._cells[self._row(worker)] |= _READS.get(attribute, 0)

    def reads(self, worker: int) -> int:
        return self._cells[self._row(worker)]

    def note_item(self, worker: int, number: int, fingerprint: int) -> None:
        self._cells[self._row(worker) + 2 + number] = fingerprint
        self._cells[self._row(worker) + 1] = number + 1

    def items(self, worker: int) -> list[int]:
        at = self._row(worker) + 2
        return self._cells[at : at + self._cells[at - 1]]


class _WatchedStream(StandIn, IterableDataset[Any]):
    """The user's stream as the workers run it."""

    def __init__(self, dataset: Any, board: _Board) -> None:
        super().__init__(dataset)
        self._board = board

    def _enter_worker(self, info: WorkerView, init: Callable[[int], None] | None) -> None:
        self._info, self._has_init, self._pass_index = info, init is not None, self._board.pass_index
        # In worker_init_fn, the id is an argument anyway.
        info.on_read = lambda name: self._board.note_read(info.real.id, "" if name == "id" else name)
        super()._enter_worker(info, init)
        info.on_read = lambda name: self._board.note_read(info.real.id, name)
        # Whether worker_init_fn made the workers' generators alike or different stays so in every pass.
        self._salts = list(_randomness.draw())

    def _reseed(self, salts: list[int]) -> None:
        _randomness.seed(*(_randomness.derive(self._board.seed, salt) for salt in salts))

    def __iter__(self) -> Iterator[Any]:
        board, worker = self._board, self._info.real.id
        if board.pass_index != self._pass_index:
            self._pass_index = board.pass_index
            set_epoch(self._wrapped, board.pass_index)
        self._info.answers["seed"] = board.seed + worker
        self._reseed(self._salts)
        if board.plan == ALONE:
            self._info.answers["num_workers"] = 1
        if board.plan == UNKNOWN and worker == 0:
            yield from self._lead()
            return
        while board.plan == UNKNOWN:
            time.sleep(0.001)
        if board.plan == COMPARE:
            yield from self._follow(worker)
        elif board.plan == ALL or (worker == 0) != (board.plan == OTHERS):
            yield from self._wrapped

    def _lead(self) -> Iterator[Any]:
        board = self._board
        board.first_salts = self._salts
        try:
            items = iter(self._wrapped)
            head = list(itertools.islice(items, 1))
            for item in head:
                board.note_item(0, 0, digest(item))
        finally:
            asked = self._has_init or board.reads(0) & (_ID | _COUNT)
            if not asked:
                # Should the stream ask later, it learns that all of the data is this worker's.
                self._info.answers["num_workers"] = 1
            board.plan = COMPARE if asked else ALONE
        if head:
            items = itertools.chain(head, items)
            yield from self._noted(0, items) if asked else items

    def _follow(self, worker: int) -> Iterator[Any]:
        board = self._board
        # A worker_init_fn that only seeds would make copies of a shuffled stream look different.
        borrowed = not board.reads(0)
        if borrowed:
            self._info.answers["seed"] = board.seed
            self._reseed(board.first_salts)
        for item in self._noted(worker, iter(self._wrapped)):
            if borrowed and board.items(worker)[0] not in board.items(0)[:1]:
                borrowed = False
                self._reseed(self._salts)
            yield item

    def _noted(self, worker: int, items: Iterator[Any]) -> Iterator[Any]:
        board = self._board
        sketch = board.sketches[worker]
        for number, item in enumerate(items):
            if number < COMPARED_ITEMS:
                board.note_item(worker, number, digest(item))
            if board.pass_index == 0:
                sketch.note(item, lambda sample: [digest(sample)])
            yield item


class _StatefulWatchedStream(_WatchedStream):
    """Gives torchdata's loader the stream's state, together with that of the worker's generators."""

    _generators: _randomness.State | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"stream": self._wrapped.state_dict(), "generators": _randomness.capture()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._wrapped.load_state_dict(state["stream"])
        self._generators = state["generators"]

    def _reseed(self, salts: list[int]) -> None:
        super()._reseed(salts)
        if self._generators is not None:
            _randomness.restore(self._generators)
            self._generators = None


def has_state(source: object) -> bool:
    return callable(getattr(source, "state_dict", None)) and callable(getattr(source, "load_state_dict", None))


def mostly_distinct(fingerprints: list[int]) -> bool:
    """Whether equal fingerprints elsewhere would mean the same samples, rather than repetitive data."""
    return len(set(fingerprints)) * 2 > len(fingerprints)


def judge(firsts: list[list[int]], reads: int) -> tuple[int, str]:
    """The plan, and any doubt about it, from each worker's first items and what the stream asked."""
    seen_by = Counter(item for items in firsts for item in set(items))
    shared = sum(count > 1 for count in seen_by.values())
    identical = bool(shared) and all(items == firsts[0] for items in firsts)
    repetitive = any(len(set(items)) < len(items) for items in firsts)
    # One worker would get only its own part of a stream that takes the number of workers for granted.
    assumes_count = bool(reads & (_ID | _DATASET)) and not reads & _COUNT
    if (identical and mostly_distinct(firsts[0])) or (shared > 2 and not repetitive):
        return (ALL, "the workers begin with the same items") if assumes_count else (ONE, "")
    if identical or (shared and not reads & _COUNT):
        return ALL, "its first items are too much alike to tell"
    return ALL, "" if reads else "its worker_init_fn never asks how many workers there are"


class Workers:
    """Runs a DataLoader that has workers over a stream, with as many of them as keep every item once."""

    def __init__(self, loader: DataLoader[Any], name: str, plan: int, share: Share, console: Console) -> None:
        self.plan = ONE if loader.num_workers == 1 else plan
        self.copy: LoaderCopy | None = None
        self.holding: deque[Any] = deque()
        """Batches that were read to compare the workers, and are yet to be given out."""
        self._loader = loader
        self._name = name
        self._share = share
        self._console = console
        self._watching = False

    def batches(self, index: int, seed: int, first_seed: int, state: Any = None) -> Iterator[Any]:
        """One pass. `first_seed` is the first pass's, and `state` what `state_dict` gave."""
        # Workers that live on were seeded once, so those of a resumed run must start from that seed.
        self._pass = index, seed, first_seed if self._loader.persistent_workers else seed
        self.holding.clear()
        self._watching = False
        self.plan = state["plan"] if state else self.plan
        batches = self._start(self.plan, state)
        if self.plan == UNKNOWN:
            batches = self._decide(batches)
            while self.holding:
                yield self.holding.popleft()
        yield from batches
        if self.plan == ALONE and self._board.reads(0) & (_ID | _COUNT) == _ID:
            self._doubt("it asks for its worker's id only late in the pass")
            self.close()
            self.plan = ALL
            yield from self._start(OTHERS)

    def audit(self) -> None:
        """Warn if the pass so far belies how it began."""
        if self._watching and show_copies([sketch.slots() for sketch in self._board.sketches]):
            self._watching = False
            self._doubt("they begin with different items, yet equal items reached every one of them")

    def state_dict(self) -> dict[str, Any]:
        """The place in this pass, if the loader is one that can tell."""
        assert self.copy is not None
        return {"plan": self.plan, "count": self.copy.loader.num_workers, "loader": self.copy.loader.state_dict()}

    def close(self, abruptly: bool = False) -> None:
        if self.copy is not None:
            self.copy.close(abruptly)
            self.copy = None

    def _start(self, plan: int, state: Any = None) -> Iterator[Any]:
        loader = self._loader
        workers = state["count"] if state else 1 if plan in (ALONE, ONE) else loader.num_workers
        resized = self.copy is not None and self.copy.loader.num_workers != workers and not loader.persistent_workers
        if self.copy is None or self.copy.is_stale() or resized:
            self.close()
            self._board = _Board(loader.num_workers)
            kind = _StatefulWatchedStream if has_state(loader) and has_state(loader.dataset) else _WatchedStream
            stream = kind(loader.dataset, self._board)
            self.copy = LoaderCopy(loader, self._share, dataset=stream, num_workers=workers)
        self._board.plan = plan
        self._board.pass_index, self._board.seed, worker_seed = self._pass
        if state is not None:
            self.copy.loader.load_state_dict(state["loader"])
        return self.copy.iterate(worker_seed)

    def _decide(self, batches: Iterator[Any]) -> Iterator[Any]:
        board, count, size = self._board, self._loader.num_workers, self._loader.batch_size or 1
        held = list(itertools.islice(batches, 1))
        if board.plan == ALONE:
            self.plan = ALONE
        else:
            # Workers take turns, so after these rounds each has noted this many items, however fast it is.
            rounds = min(_HELD_ROUNDS, -(-COMPARED_ITEMS // size))
            held += itertools.islice(batches, rounds * count - 1)
            reads = 0
            for worker in range(count):
                reads |= board.reads(worker)
            self.plan, doubt = judge([board.items(worker)[: rounds * size] for worker in range(count)], reads)
            if doubt and held:
                self._doubt(doubt)
        if self.plan == ALL:
            self._watching = board.pass_index == 0
            self._console.say(f"data: {self._name}: divides itself among its {count} workers")
        else:
            self._console.say(
                f"data: {self._name}: ignores workers, so 1 of the {count} reads it all; "
                "to use them all, start it with xltrain.data.source(...) or divide it by get_worker_info()"
            )
        if self.plan == ONE:
            self.close()
            return self._start(ONE)
        self.holding.extend(held)
        return batches

    def _doubt(self, reason: str) -> None:
        self._console.warn(
            f"{self._name} workers",
            f"It is unclear whether the {self._name} data divides itself among its {self._loader.num_workers} workers: "
            f'{reason}. All workers read, so nothing is lost, but samples may repeat. Set shard="self" if it does '
            'divide itself, and shard="split" if not.',
        )
