"""What the processes of a run tell each other. `Communicator` itself is a process that is alone."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from xltrain.errors import XltrainError

T = TypeVar("T")

STOP, SAVE, VALIDATE, TIME_UP = 1, 2, 4, 8


class LoaderWait:
    """Since when the training thread has been waiting for a loader, for the watchdog to see."""

    def __init__(self) -> None:
        self.since: float | None = None
        self.loader_name = ""


class Communicator:
    """Every method must be called by all processes, in the same order."""

    rank = 0
    world_size = 1
    local_rank = 0

    def all_gather(self, item: T) -> list[T]:
        """Each process's item, by rank."""
        return [item]

    def broadcast(self, item: T, source: int = 0) -> T:
        """The item that rank `source` passes."""
        return item

    def on_rank_zero(self, action: Callable[[], T]) -> T:
        """Do something on rank 0 alone. All processes get its result, or its refusal."""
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

    def scatter(self, items: Sequence[T] | None) -> T:
        """This process's item among those that rank 0 passes."""
        assert items is not None
        return items[0]

    def all_gather_async(self, numbers: list[int]) -> Callable[[], list[list[int]]]:
        """Start gathering `numbers` in the background; return the function that collects them."""
        return lambda: [numbers]

    def translate_errors(self) -> contextlib.AbstractContextManager[None]:
        """Turns the transport's errors into ones that name the rank, the phase and the remedy."""
        return contextlib.nullcontext()

    def close(self, abruptly: bool) -> None:
        """Hang up; `abruptly`, without waiting for exchanges that the others will never finish."""


class SyncedFlags:
    """Flags and signals that one process raises and all must act on at the same step.

    What is `asked` travels with the next window's counts, and is then `granted` everywhere.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._alone = comm.world_size == 1
        self._pending = 0
        self.local_signal = 0
        """The signal that this process has had, whether or not the others know yet."""
        self.active = 0
        self.signal = 0

    def request(self, flag: int) -> None:
        if self._alone:
            self.active |= flag
        else:
            self._pending |= flag

    def set(self, flag: int) -> None:
        """Raise a flag that every process raises at this same point."""
        self.active |= flag

    def consume(self, flag: int) -> bool:
        """Whether `flag` was granted. It is cleared."""
        active = self.active & flag
        self.active &= ~flag
        return bool(active)

    def receive_signal(self, number: int) -> None:
        # A handler can run between any two bytecodes, so it shares no variable with the flags.
        self.local_signal = number
        if self._alone:
            self.signal = number

    def take_pending(self) -> list[int]:
        pending, self._pending = self._pending, 0
        return [pending, self.local_signal]

    def merge(self, rows: Sequence[Sequence[int]]) -> None:
        for row in rows:
            self.active |= row[0]
            self.signal = self.signal or row[1]

    def sync(self) -> None:
        """Exchange requests now, rather than with the next window."""
        if not self._alone:
            self.merge(self._comm.all_gather_async(self.take_pending())())
