"""Collectives on Python objects, and the flags that keep the ranks acting together. Needs no torch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from xltrain.errors import XltrainError

T = TypeVar("T")

# The bits of `SyncedFlags`.
STOP, SAVE, VALIDATE, TIME_UP = 1, 2, 4, 8


class Communicator:
    """Collectives on picklable objects within a group of processes.

    Every rank of the group must call each method, in the same order. This base class is a group of one, so callers
    need no special case for a single process. `GlooCommunicator` is for larger groups.

    Attributes:
        rank: This process's rank within the group.
        world_size: The number of processes in the group.
        local_rank: This process's rank among all of the run's processes on its host.
    """

    rank = 0
    world_size = 1
    local_rank = 0

    def all_gather(self, item: T) -> list[T]:
        """Every rank's item, in rank order."""
        return [item]

    def all_gather_async(self, numbers: list[int]) -> Callable[[], list[list[int]]]:
        """Start to all-gather equally long lists of integers. Returns a function that waits for the result."""
        return lambda: [numbers]

    def all_gather_with_step(self, numbers: list[int]) -> Callable[[], list[list[int]]]:
        """As `all_gather_async`, but the numbers may wait to travel with the coming step's own collectives."""
        return self.all_gather_async(numbers)

    def broadcast(self, item: T, source: int = 0) -> T:
        """The item that rank `source` passes."""
        return item

    def scatter(self, items: Sequence[T] | None) -> T:
        """This rank's item from the list that rank 0 passes. The other ranks pass None."""
        assert items is not None
        return items[0]

    def on_rank_zero(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 only. Every rank returns its result, or raises its `XltrainError`."""
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = action()
            except XltrainError as error:
                outcome = error
        outcome = self.broadcast(outcome)
        if isinstance(outcome, XltrainError):
            raise outcome
        return outcome

    def translate_errors(self) -> contextlib.AbstractContextManager[None]:
        """A context that turns errors of torch.distributed into `StallError` or `PeerError`, which name the rank."""
        return contextlib.nullcontext()

    def close(self, abruptly: bool) -> None:
        """Destroy the process groups. `abruptly` aborts pending collectives, so the other ranks fail at once."""


class SyncedFlags:
    """Requests (stop, save, validate) and signals that arise on one rank, and that all must act on at the same step.

    A request rides on the all-gather that each step makes for its batch counts: `take_pending` gives the payload, and
    `merge` takes the result. A single process needs no collective, so its requests are active at once.

    Attributes:
        active: The flags that all ranks have agreed on, as a bit mask.
        signal: The number of the signal that all ranks have agreed on, or 0.
        local_signal: The signal that this process has received, whether or not the others know of it yet.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._single_process = comm.world_size == 1
        self._pending = 0
        self.active = 0
        self.signal = 0
        self.local_signal = 0

    def request(self, flag: int) -> None:
        """Ask for `flag` from this rank alone. It becomes active on all ranks at the next synchronization."""
        if self._single_process:
            self.active |= flag
        else:
            self._pending |= flag

    def set(self, flag: int) -> None:
        """Activate `flag` at once. Every rank must do so at the same point."""
        self.active |= flag

    def consume(self, flag: int) -> bool:
        """Clear `flag`, and return whether it was active."""
        was_active = self.active & flag
        self.active &= ~flag
        return bool(was_active)

    def receive_signal(self, number: int) -> None:
        """Record a signal. A handler can run between any two bytecodes, so this shares no variable with the flags."""
        self.local_signal = number
        if self._single_process:
            self.signal = number

    def take_pending(self) -> list[int]:
        """This rank's requests and signal, for the caller to all-gather."""
        pending, self._pending = self._pending, 0
        return [pending, self.local_signal]

    def merge(self, rows: Sequence[Sequence[int]]) -> None:
        """Activate what any rank has sent. Each row begins with that rank's `take_pending()`."""
        for row in rows:
            self.active |= row[0]
            self.signal = self.signal or row[1]

    def sync(self) -> None:
        """Synchronize now, with a collective of its own, rather than with the next step."""
        if not self._single_process:
            self.merge(self._comm.all_gather_async(self.take_pending())())


class LoaderWait:
    """Tells the watchdog thread that the training thread is blocked on a data loader, which holds up all ranks.

    Attributes:
        since: The `time.monotonic()` at which the wait began, or None if there is no wait.
        loader_name: The name of the data that is being read, such as "train".
    """

    def __init__(self) -> None:
        self.since: float | None = None
        self.loader_name = ""
