"""Reads ahead of the training, by counts and bytes alone: no clock decides what is trained."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Iterator
from time import monotonic
from typing import Any

from xltrain._utils.batches import bytes_in
from xltrain.data._context import Context
from xltrain.data._refills import SMALL_BYTES, BatchCopier
from xltrain.data.scope import Scope, ShareScope
from xltrain.errors import Interrupted

LOOKING_BYTES = 32 << 20
"""The most that is held in order to compare readers."""


class Buffer:
    """Reads an iterator inside a scope, and holds an error back until the items before it are taken.

    Entering a scope costs more than a small step. So once the first items have been taken, each reading goes on to the
    next multiple of `burst`, or to the first item that is not small. `first` is the place of the iterator's first item,
    which gives a resumed pass the bursts of the unbroken one.
    """

    def __init__(
        self,
        items: Iterator[Any],
        context: Context,
        scope: Scope | ShareScope | None = None,
        burst: int = 1,
        refills: BatchCopier | None = None,
        first: int = 0,
    ) -> None:
        self.read = first
        self.stop = sys.maxsize
        """No item beyond this many is read."""
        self.exhausted = False
        self._items = items
        self._context = context
        self._scope = scope or contextlib.nullcontext()
        self._burst = burst
        self._refills = refills
        self._first = first
        self._ready: deque[Any] = deque()
        self._error: BaseException | None = None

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
        """The next `count` items, or fewer at the end. They stay in the buffer."""
        self._fill(count, burst=1)
        return list(self._ready)[:count]

    def take(self, count: int) -> list[Any]:
        """The next `count` items, or fewer at the end."""
        ready = self._ready
        count = min(count, self.stop - self.read + len(ready))
        if len(ready) < count:
            self._fill(count, self._burst if self.taken > self._first else 1)
            if len(ready) < count and self._error is not None:
                raise self._error
            count = min(count, len(ready))
        if count == 1:
            return [ready.popleft()]
        return [ready.popleft() for _ in range(count)]

    def close(self) -> None:
        self._ready.clear()
        self._items, self._error, self._refills = iter(()), None, None

    def _fill(self, count: int, burst: int) -> None:
        if len(self._ready) >= count or self.exhausted or self._error is not None:
            return
        try:
            with self._scope:
                self._read(count, burst)
        except StopIteration:
            self.exhausted = True
        except (Exception, Interrupted) as error:
            self._error = error
        finally:
            self._context.loader_wait.since = None

    def _read(self, count: int, burst: int) -> None:
        ready, items, refills = self._ready, self._items, self._refills
        loader_wait, flags = self._context.loader_wait, self._context.flags
        measuring, size, read, stop = burst > 1 or refills is not None, 0, self.read, self.stop
        wanted = read + count - len(ready)
        while read < stop:
            # A run that is stopping trains on nothing that a burst would add.
            if read >= wanted and (read % burst == 0 or size > SMALL_BYTES or flags.local_signal):
                return
            loader_wait.since = monotonic()
            item = next(items)
            loader_wait.since = None
            if measuring:
                size = bytes_in(item)
            ready.append(item if refills is None else refills.copy(item, size))
            self.read = read = read + 1
