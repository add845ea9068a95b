"""Runs users' data code on the training thread, under generators of its own.

Data order then depends neither on dropout nor on how far ahead the engine reads.
"""

from __future__ import annotations

import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

from xltrain import _randomness
from xltrain._batches import copy_of, digest
from xltrain._peers import Watch
from xltrain.data._share import Share, set_share
from xltrain.errors import Interrupted

_BURST_BATCHES = 64
_BURST_SECONDS = 0.005
_SLOW_BATCH_SECONDS = 0.002


class Scope:
    """While it is entered, the global generators and the share are the data's own."""

    def __init__(self, seed: int, share: Share) -> None:
        self.state: _randomness.State | None = None
        self._seed = seed
        self._share = share

    def __enter__(self) -> None:
        self._outer = _randomness.capture(), set_share(self._share)
        if self.state is None:
            _randomness.seed(self._seed)
        else:
            _randomness.restore(self.state)

    def __exit__(self, *error: object) -> None:
        self.state = _randomness.capture()
        _randomness.restore(self._outer[0])
        set_share(self._outer[1])


class Buffer:
    """Reads an iterator inside a scope, and holds an error back until the items before it are taken.

    Entering a scope costs more than a small step, so with `bursts` quick items are read many at a time.
    """

    def __init__(self, items: Iterator[Any], scope: Scope | None, watch: Watch, bursts: bool = True) -> None:
        self.read = 0
        self.stop = sys.maxsize
        """No item beyond this many is read."""
        self.exhausted = False
        self._items = items
        self._scope = scope
        self._watch = watch
        self._bursts = bursts and scope is not None
        self._ready: deque[Any] = deque()
        self._error: BaseException | None = None
        self._seconds = 0.0

    @property
    def taken(self) -> int:
        return self.read - len(self._ready)

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def fail_now(self) -> None:
        """If reading has failed, let the next `take` say so, rather than give the items before the failure."""
        if self._error is not None:
            self._ready.clear()

    def peek(self, count: int) -> list[Any]:
        self._fill(count)
        return list(self._ready)[:count]

    def take(self, count: int) -> list[Any]:
        ready = self._ready
        count = min(count, self.stop - self.read + len(ready))
        if len(ready) < count:
            self._fill(count)
            if len(ready) < count:
                if self._error is not None:
                    raise self._error
                count = len(ready)
        return [ready.popleft()] if count == 1 else [ready.popleft() for _ in range(count)]

    def close(self) -> None:
        self._ready.clear()
        self._items, self._error = iter(()), None

    def _fill(self, count: int) -> None:
        if len(self._ready) >= count or self.exhausted or self._error is not None:
            return
        try:
            if self._scope is None:
                self._read(count)
            else:
                with self._scope:
                    self._read(count)
        except (Exception, Interrupted) as error:
            self._error = error

    def _read(self, count: int) -> None:
        ready, items, watch = self._ready, self._items, self._watch
        # Running ahead of a slow source would wait for batches that its own workers are still making.
        quick = self._bursts and self._seconds <= self.read * _SLOW_BATCH_SECONDS
        most = min(max(count, _BURST_BATCHES if quick else 0), self.stop - self.taken)
        began = now = monotonic()
        try:
            while len(ready) < most and (len(ready) < count or now - began < _BURST_SECONDS):
                watch.since = now
                ready.append(next(items))
                watch.since = None
                self.read += 1
                now = monotonic()
        except StopIteration:
            self.exhausted = True
        finally:
            watch.since = None
            self._seconds += now - began


def lazily(start: Callable[[], Any]) -> Iterator[Any]:
    """Iterate over `start()`, which is not called before the first item is wanted.

    Unlike `yield from`, this never closes a generator that belongs to the user.
    """
    for item in start():  # noqa: UP028
        yield item


def unshared(items: Iterator[Any]) -> Iterator[Any]:
    """`items`, as copies if their source refills one buffer, which reading ahead would overwrite."""
    for first in items:
        fingerprint = digest(first)
        yield copy_of(first)
        for second in items:
            refills = digest(first) != fingerprint
            rest = itertools.chain([second], items)
            yield from map(copy_of, rest) if refills else rest
