"""Finds out, during the real pass, whether a stream divides itself among a DataLoader's workers.

Worker 0 starts first. If it makes its first item without asking which worker it is, it reads everything. Otherwise all
start, and write their first items' fingerprints on a shared board. Only if those show that the workers are reading the
same data, which can therefore be read again, does the pass start over with one worker. If all go on, the run's first
pass is watched for copies.
"""

from __future__ import annotations

import functools
import operator
import time
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from xltrain._utils.batches import bytes_in
from xltrain._utils.console import Console
from xltrain._utils.digests import mostly_distinct
from xltrain.data._buffer import LOOKING_BYTES
from xltrain.data._loaders import LoaderCopy
from xltrain.data._states import has_state, is_torchdatas
from xltrain.data.division._board import ALL, ALONE, COMPARED_ITEMS, COUNT, ID, ONE, UNKNOWN, Board
from xltrain.data.division._overlap import are_copies, show_copies
from xltrain.data.division._rank_seeds import RankHistory
from xltrain.data.division._watched import StatefulWatchedStream, WatchedStream
from xltrain.data.scope import DataRank
from xltrain.errors import DataError

_HELD_ROUNDS = 8
_VARIED = 5
_NEVER_ASKS = "it differs between them, but never asks which worker it is in"


def judge(firsts: list[list[int]], labels: list[list[int]], asked: int) -> tuple[int, str]:
    """The workers' role, and any doubt about it, from their first items and labels, and what the stream asked."""
    seen_by = Counter(item for items in firsts for item in set(items))
    shared = sum(count > 1 for count in seen_by.values())
    identical = bool(shared) and all(items == firsts[0] for items in firsts)
    repetitive = any(len(set(items)) < len(items) for items in firsts)
    same_labels = len(set(labels[0])) >= _VARIED and all(each == labels[0] for each in labels)
    if not asked:
        return (ONE, "") if identical or same_labels or (shared > 2 and not repetitive) else (ALL, _NEVER_ASKS)
    if (identical and mostly_distinct(firsts[0])) or (shared > 2 and not repetitive and are_copies(firsts)):
        # One worker would get only its own part of a stream that takes the number of workers for granted.
        return (ONE, "") if asked & COUNT else (ALL, "the workers begin with the same items")
    if identical and (len(set(firsts[0])) >= _VARIED or not asked & COUNT):
        return ALL, "its first items are too much alike to tell"
    if same_labels and not asked & COUNT:
        return ALL, "its samples differ between them, but their ids or labels are the same"
    return ALL, ""


class Workers:
    """Runs a DataLoader that has workers over a stream, with as many of them as keep every item once."""

    def __init__(
        self, loader: DataLoader[Any], name: str, role: int, share: DataRank, console: Console, history: RankHistory
    ) -> None:
        self.role = ONE if loader.num_workers == 1 else role
        self.copy: LoaderCopy | None = None
        self.holding: deque[Any] = deque()
        """Batches that were read to compare the workers, and are yet to be given out."""
        self._loader = loader
        self._name = name
        self._share = share
        self._console = console
        self._history = history
        self._watching = False

    def batches(self, index: int, seed: int, first_seed: int, state: Any = None) -> Iterator[Any]:
        """One pass. `first_seed` is the first pass's, and `state` what `state_dict` gave."""
        # Workers that live on were seeded once, so those of a resumed run must start from that seed.
        self._pass = index, seed, first_seed if self._loader.persistent_workers else seed
        self.holding.clear()
        self._watching = False
        self.role = state["plan"] if state else self.role
        batches = self._start(self.role, state)
        if self.role == UNKNOWN:
            batches = self._decide(batches)
            while self.holding:
                yield self.holding.popleft()
        yield from batches
        if self.role == ALONE and self._board.reports[0].asked & (ID | COUNT) == ID:
            raise DataError(self._doubt("it asks for its worker's id only late in the pass, which one worker has read"))

    def audit(self) -> str:
        """The error's text, if the pass so far belies how it began."""
        if self._watching and show_copies([sketch.slots() for sketch in self._board.sketches]):
            return self._doubt("they begin with different items, yet equal items reached every one of them")
        return ""

    def drawn(self) -> list[int]:
        """The global generators that worker 0 has drawn from after its first item, once it has made two batches."""
        return [at for at, drawn in enumerate(self._board.reports[0].drawn) if drawn]

    def state_dict(self) -> dict[str, Any]:
        """The place in this pass, if the loader is one that can tell."""
        assert self.copy is not None
        return {"plan": self.role, "count": self.copy.loader.num_workers, "loader": self.copy.loader.state_dict()}

    def close(self, abruptly: bool = False) -> None:
        if self.copy is not None:
            self.copy.close(abruptly)
            self.copy = None

    def _start(self, role: int, state: Any = None) -> Iterator[Any]:
        loader = self._loader
        workers = 1 if role in (ALONE, ONE) else loader.num_workers
        if state is not None:
            workers = state["count"]
        resized = self.copy is not None and self.copy.loader.num_workers != workers and not loader.persistent_workers
        if self.copy is None or self.copy.is_stale() or resized:
            self.close()
            self._board = Board(loader.num_workers)
            kind = StatefulWatchedStream if is_torchdatas(loader) and has_state(loader.dataset) else WatchedStream
            dataset = kind(loader.dataset, self._board, self._share.rank, loader.batch_size or 1)
            self.copy = LoaderCopy(loader, self._share, dataset=dataset, num_workers=workers)
        orders = self._board.orders
        orders.role = role
        orders.by_rank[:] = [at in (self._history.generators or ()) for at in range(3)]
        orders.by_rank_from = self._history.from_batch
        orders.pass_index, orders.seed, worker_seed = self._pass
        if state is not None:
            self.copy.loader.load_state_dict(state["loader"])
        return self.copy.iterate(worker_seed)

    def _decide(self, batches: Iterator[Any]) -> Iterator[Any]:
        board, count = self._board, self._loader.num_workers
        self._hold(batches, 1)
        self.role = board.orders.role
        if self.role != ALONE:
            self._compare(batches)
        if self.role == ALL:
            self._watching = board.orders.pass_index == 0
            self._console.say(
                f'data: {self._name}: divides itself among its {count} workers (shard="split" if it does not)'
            )
            return batches
        self._console.say(
            f"data: {self._name}: ignores workers, so 1 of the {count} reads it all; to use them all, start it with "
            'xltrain.data.source(...), or divide it by get_worker_info() (shard="self" if they do read different items)'
        )
        if board.orders.role == ALONE:
            return batches
        self.holding.clear()
        self.close()
        return self._start(self.role)

    def _hold(self, batches: Iterator[Any], count: int) -> None:
        """Read until `count` batches are held, or as many as looking may."""
        sizes = list(map(bytes_in, self.holding))
        while len(sizes) < count and (not sizes or sum(sizes) + max(sizes) <= LOOKING_BYTES):
            try:
                self.holding.append(next(batches))
            except StopIteration:
                return
            sizes.append(bytes_in(self.holding[-1]))

    def _compare(self, batches: Iterator[Any]) -> None:
        board, count, size = self._board, self._loader.num_workers, self._loader.batch_size or 1
        rounds = min(_HELD_ROUNDS, -(-COMPARED_ITEMS // size))
        self._hold(batches, rounds * count)
        # Workers take turns, and each makes a batch ahead, so all will note this many items however slow they are.
        items = min(min(rounds, len(self.holding) // count + 1) * size, COMPARED_ITEMS)
        while self.holding and not all(report.ended or report.noted >= items for report in board.reports):
            time.sleep(0.001)
        asked = functools.reduce(operator.or_, [report.asked for report in board.reports])
        firsts = [board.items(worker)[:items] for worker in range(count)]
        labels = [list(report.first_labels[: len(own)]) for report, own in zip(board.reports, firsts, strict=True)]
        self.role, doubt = judge(firsts, labels, asked)
        if self.role == ONE and not (asked or self._loader.worker_init_fn):
            self.role = ALONE  # As if worker 0 had been quick.
        if doubt and self.holding:
            raise DataError(self._doubt(doubt))

    def _doubt(self, reason: str) -> str:
        return (
            f"It is unclear whether the {self._name} data divides itself among its {self._loader.num_workers} workers: "
            f'{reason}. Samples would be repeated or lost. Set shard="self" if it does divide itself, and '
            'shard="split" if it does not.'
        )
