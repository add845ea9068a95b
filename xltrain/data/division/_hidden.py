"""Watches a DataLoader that is hidden inside a generator or wrapper, where the engine cannot steer its workers.

This file uses private names of `torch.utils.data`.
"""

from __future__ import annotations

import gc
import mmap
import os
from collections import deque
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from torch import nn
from torch.utils.data import IterableDataset
from torch.utils.data._utils import fetch, worker
from torch.utils.data.dataloader import _BaseDataLoaderIter

from xltrain._utils.digests import digest
from xltrain.data._loaders import StandIn
from xltrain.data.division._overlap import SKETCH_CELLS, Sketch, show_copies
from xltrain.hooks import Run

_WATCHED_WORKERS = 8
_MOST_OBJECTS = 5000
_IGNORED, _ASKED, _COUNT, _FLAGS = range(4)

_entered: list[HiddenWorkers] = []


class HiddenWorkers:
    """Workers that are forked while this is entered report to it, through memory that they share."""

    def __init__(self) -> None:
        self._cells = memoryview(mmap.mmap(-1, 8 * (_FLAGS + _WATCHED_WORKERS * SKETCH_CELLS))).cast("q")
        self._out_of_sight = False

    def __enter__(self) -> None:
        _entered.append(self)

    def __exit__(self, *error: object) -> None:
        _entered.pop()

    def search(self, batches: Iterator[Any]) -> None:
        """After the first batch: look for workers that have reported nothing, being spawned or older than the run."""
        reported = self._cells[_IGNORED] or self._cells[_ASKED]
        self._out_of_sight = not reported and _reads_stream_in_workers(batches)

    def doubt(self) -> str:
        """Why the hidden workers may repeat each other, if they may."""
        if self._cells[_IGNORED]:
            return "the stream makes its first batch without asking which worker it is in"
        if self._out_of_sight:
            return "they were started where the engine cannot watch them"
        count = min(self._cells[_COUNT], _WATCHED_WORKERS)
        if count and show_copies([self._sketch(number).slots() for number in range(count)]):
            return "equal samples reached every one of them"
        return ""

    def _sketch(self, number: int) -> Sketch:
        return Sketch(self._cells[_FLAGS + number * SKETCH_CELLS :][:SKETCH_CELLS])

    def _listen(self) -> None:
        """In a fork, which may be about to become a worker."""
        asked: set[str] = set()
        begin = fetch._IterableDatasetFetcher.__init__

        def noting(info: Any, name: str) -> Any:
            asked.add(name)
            return object.__getattribute__(info, name)

        def begin_watched(fetcher: Any, dataset: Any, *args: Any) -> None:
            begin(fetcher, dataset, *args)
            info = worker._worker_info
            if _needs_watching(dataset) and type(info) is worker.WorkerInfo:
                number, count = (object.__getattribute__(info, name) for name in ("id", "num_workers"))
                if count > 1:
                    self._cells[_COUNT] = count
                    fetcher.collate_fn = self._watched(fetcher, number, asked)

        worker.WorkerInfo.__getattribute__ = noting  # type: ignore[method-assign, assignment]
        fetch._IterableDatasetFetcher.__init__ = begin_watched  # type: ignore[method-assign, assignment]

    def _watched(self, fetcher: Any, number: int, asked: set[str]) -> Callable[[Any], Any]:
        collate = fetcher.collate_fn
        sketch = self._sketch(number) if number < _WATCHED_WORKERS else None

        def watched(samples: Any) -> Any:
            self._cells[_ASKED if asked & {"id", "num_workers", "dataset"} else _IGNORED] = 1
            if sketch is not None:
                sketch.note(samples if fetcher.auto_collation else [samples], lambda items: list(map(digest, items)))
            return collate(samples)

        return watched


def _after_fork() -> None:
    if _entered:
        _entered[-1]._listen()


os.register_at_fork(after_in_child=_after_fork)


def _needs_watching(dataset: Any) -> bool:
    steered = issubclass(type(dataset), StandIn) or getattr(dataset, "_divides_itself", False)
    return isinstance(dataset, IterableDataset) and not steered


def _reads_stream_in_workers(root: Any) -> bool:
    """Whether `root` holds on to a running DataLoader over a stream that has several workers."""
    waiting, seen = deque([root]), {id(root)}
    while waiting and len(seen) < _MOST_OBJECTS:
        holder = waiting.popleft()
        kind = type(holder)
        if issubclass(kind, _BaseDataLoaderIter):
            if holder._num_workers > 1 and _needs_watching(holder._dataset):
                return True
        elif not issubclass(kind, (type, ModuleType, nn.Module, Run)) and not (kind is dict and "__name__" in holder):
            held = holder.__closure__ or () if kind is FunctionType else gc.get_referents(holder)[:64]
            waiting.extend(each for each in held if id(each) not in seen)
            seen.update(map(id, held))
    return False
