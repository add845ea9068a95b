"""What the processes of a run tell each other. `Peers` itself is a process that is alone."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from xltrain.errors import XltrainError

T = TypeVar("T")

STOP, SAVE, VALIDATE, TIME_UP = 1, 2, 4, 8


class Watch:
    """Since when the training thread has been waiting for a loader, for the watchdog to see."""

    def __init__(self) -> None:
        self.since: float | None = None
        self.waiting_for = ""


class Peers:
    """Every method must be called by all processes, in the same order."""

    rank = 0
    world_size = 1
    local_rank = 0

    def gather(self, item: T) -> list[T]:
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

    def deal(self, items: Sequence[T] | None) -> T:
        """This process's item among those that rank 0 passes."""
        assert items is not None
        return items[0]

    def post(self, numbers: list[int]) -> Callable[[], list[list[int]]]:
        """Start gathering `numbers` in the background; return the function that collects them."""
        return lambda: [numbers]

    def explaining(self) -> contextlib.AbstractContextManager[None]:
        """Turns the transport's errors into ones that name the rank, the phase and the remedy."""
        return contextlib.nullcontext()

    def close(self, abruptly: bool) -> None:
        """Hang up; `abruptly`, without waiting for exchanges that the others will never finish."""


class Requests:
    """Flags and signals that one process raises and all must act on at the same step.

    What is `asked` travels with the next window's counts, and is then `granted` everywhere.
    """

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._alone = peers.world_size == 1
        self._asked = 0
        self.received = 0
        """The signal that this process has had, whether or not the others know yet."""
        self.granted = 0
        self.signal = 0

    def ask(self, flag: int) -> None:
        if self._alone:
            self.granted |= flag
        else:
            self._asked |= flag

    def grant(self, flag: int) -> None:
        """Raise a flag that every process raises at this same point."""
        self.granted |= flag

    def take(self, flag: int) -> bool:
        """Whether `flag` was granted. It is cleared."""
        granted = self.granted & flag
        self.granted &= ~flag
        return bool(granted)

    def receive_signal(self, number: int) -> None:
        # A handler can run between any two bytecodes, so it shares no variable with the flags.
        self.received = number
        if self._alone:
            self.signal = number

    def outgoing(self) -> list[int]:
        asked, self._asked = self._asked, 0
        return [asked, self.received]

    def incoming(self, rows: Sequence[Sequence[int]]) -> None:
        for row in rows:
            self.granted |= row[0]
            self.signal = self.signal or row[1]

    def agree(self) -> None:
        """Exchange requests now, rather than with the next window."""
        if not self._alone:
            self.incoming(self._peers.post(self.outgoing())())
