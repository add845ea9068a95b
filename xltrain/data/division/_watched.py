"""A stream as its workers run it: under the orders on the board, and reporting what it asks and yields."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from xltrain._utils import random_state
from xltrain._utils.digests import digest
from xltrain.data._epochs import set_epoch
from xltrain.data._loaders import StandIn, WorkerView
from xltrain.data.division._board import (
    ALL,
    ALONE,
    COMPARE,
    COMPARED_ITEMS,
    COUNT,
    ID,
    QUESTIONS,
    UNKNOWN,
    Board,
)
from xltrain.data.scope import lazily

_HEAD_START_SECONDS = 30.0


class WatchedStream(StandIn, IterableDataset[Any]):
    """Worker 0 gets a head start. If it makes an item without asking which worker it is, no other needs to read."""

    _board: Any = None
    _worker_view: Any = None
    _has_init = False
    _pass_in_worker = 0
    _salts: Any = None
    _borrowing = False
    """Whether this worker has the generators of worker 0."""

    _by_rank = False
    """Whether the generators that are to differ between ranks do so by now."""
    _rank = 0
    _batch_size = 1

    def __init__(self, dataset: Any, board: Board, rank: int, batch_size: int) -> None:
        super().__init__(dataset)
        self._board, self._rank, self._batch_size = board, rank, batch_size

    def _enter_worker(self, info: WorkerView, init: Callable[[int], None] | None) -> None:
        self._worker_view, self._has_init = info, init is not None
        self._pass_in_worker = self._board.orders.pass_index
        # In worker_init_fn, the id is an argument anyway.
        info.on_read = lambda name: self._note_question("" if name == "id" else name)
        super()._enter_worker(info, init)
        info.on_read = self._note_question
        # Whether worker_init_fn made the workers' generators alike or different stays so in every pass.
        self._salts = list(random_state.draw())

    def _note_question(self, name: str) -> None:
        board, worker, question = self._board, self._worker_view.real.id, QUESTIONS.get(name, 0)
        board.reports[worker].asked |= question
        if question & (ID | COUNT):
            if worker == 0 and board.orders.role == UNKNOWN:
                board.orders.role = COMPARE  # At once, for the workers of some libraries wait for each other.
            if self._borrowing and not board.items(worker):
                self._stop_borrowing()

    def _reseed(self, salts: list[int]) -> None:
        random_state.seed(*(random_state.derive(self._board.orders.seed, salt) for salt in salts))
        if self._by_rank:
            self._seed_by_rank(salts)

    def _seed_by_rank(self, salts: list[int]) -> None:
        orders = self._board.orders
        generators = [at for at, chosen in enumerate(orders.by_rank) if chosen]
        random_state.seed_some(generators, random_state.derive(orders.seed, salts, self._rank))

    def __iter__(self) -> Iterator[Any]:
        orders, view = self._board.orders, self._worker_view
        worker = view.real.id
        if orders.pass_index != self._pass_in_worker:
            self._pass_in_worker = orders.pass_index
            set_epoch(self._wrapped, orders.pass_index)
        view.answers["seed"] = orders.seed + worker
        self._by_rank = not orders.by_rank_from
        self._stop_borrowing()
        if orders.role == ALONE:
            view.answers["num_workers"] = 1
        try:
            if worker:
                items = self._follow(worker)
            else:
                items = self._lead() if orders.role in (UNKNOWN, COMPARE) else lazily(lambda: self._wrapped)
            yield from self._first_batch(worker, items)
            yield from items
        finally:
            self._board.reports[worker].ended = 1

    def _first_batch(self, worker: int, items: Iterator[Any]) -> Iterator[Any]:
        """A batch's items and one more. The report gets the generators that are drawn from after the first item."""
        for number, item in enumerate(itertools.islice(items, self._batch_size + 1)):
            if number == 0:
                before = random_state.capture()
            elif number == self._batch_size:
                for at in random_state.drawn_between(before, random_state.capture()):
                    self._board.reports[worker].drawn[at] = True
            yield item
            if number == self._batch_size - 1 and not self._by_rank:
                self._by_rank = True
                self._seed_by_rank(self._salts)

    def _lead(self) -> Iterator[Any]:
        board, items = self._board, lazily(lambda: self._wrapped)
        board.orders.first_salts[:] = self._salts
        board.orders.lead_has_begun = 1
        try:
            head = list(itertools.islice(items, 1))
            for item in head:
                board.note_item(0, 0, item)
        finally:
            if board.orders.role == UNKNOWN and self._has_init:
                board.orders.role = COMPARE
            elif board.orders.role == UNKNOWN:
                # Should the stream ask later, it learns that all of the data is this worker's.
                self._worker_view.answers["num_workers"] = 1
                board.orders.role = ALONE
        items = itertools.chain(head, items)
        yield from self._noted(0, items) if board.orders.role == COMPARE else items

    def _follow(self, worker: int) -> Iterator[Any]:
        orders = self._board.orders
        while orders.role == UNKNOWN and not orders.lead_has_begun:
            time.sleep(0.001)
        # Worker 0 may be waiting for this one. Starting early only makes the workers compare their items instead.
        deadline = time.monotonic() + _HEAD_START_SECONDS
        while orders.role == UNKNOWN:
            time.sleep(0.001)
            if time.monotonic() > deadline and orders.role == UNKNOWN:
                orders.role = COMPARE
        if orders.role == ALL:
            yield from self._wrapped
        elif orders.role == COMPARE:
            yield from self._compared(worker)

    def _compared(self, worker: int) -> Iterator[Any]:
        board = self._board
        # Seeds of their own would make copies of a shuffled stream look different.
        self._borrowing = not board.reports[0].asked
        if self._borrowing:
            self._worker_view.answers["seed"] = board.orders.seed
            self._reseed(list(board.orders.first_salts))
        for item in self._noted(worker, lazily(lambda: self._wrapped)):
            if self._borrowing and board.items(0)[:1] not in ([], board.items(worker)[:1]):
                self._stop_borrowing()
            yield item

    def _stop_borrowing(self) -> None:
        self._borrowing = False
        self._reseed(self._salts)

    def _noted(self, worker: int, items: Iterator[Any]) -> Iterator[Any]:
        board = self._board
        sketch = board.sketches[worker]
        for number, item in enumerate(items):
            if number < COMPARED_ITEMS:
                board.note_item(worker, number, item)
            if board.orders.pass_index == 0:
                sketch.note(item, lambda sample: [digest(sample)])
            yield item


class StatefulWatchedStream(WatchedStream):
    """Gives torchdata's loader the stream's state, together with that of the worker's generators."""

    _generators: random_state.State | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"stream": self._wrapped.state_dict(), "generators": random_state.capture()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._wrapped.load_state_dict(state["stream"])
        self._generators = state["generators"]

    def _reseed(self, salts: list[int]) -> None:
        super()._reseed(salts)
        if self._generators is not None:
            random_state.restore(self._generators)
            self._generators = None
