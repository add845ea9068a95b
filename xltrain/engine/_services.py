"""Takes each request that a `Run` gets to the part that serves it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from xltrain._services import EpochProgress
from xltrain._utils.console import Console
from xltrain.distributed.comm import SAVE, STOP, Communicator, SyncedFlags
from xltrain.engine._hooks import Hooks
from xltrain.engine.metrics._record import Record
from xltrain.engine.metrics._trackers import Trackers

T = TypeVar("T")


def no_version(name: str) -> None:
    return None


class RunServices:
    """The `Services` of one run."""

    def __init__(
        self, record: Record, trackers: Trackers, hooks: Hooks, comm: Communicator, flags: SyncedFlags, console: Console
    ) -> None:
        self.stop_reason = ""
        self.epoch_progress: Callable[[], EpochProgress] = EpochProgress
        self.writer = trackers.writer
        self.log = record.note
        self.read_metric = record.read
        self.direction = record.directions.of
        self.data_version: Callable[[str], int | None] = no_version
        self.revalidated: Callable[[str], dict[int, dict[str, float]] | None] = no_version
        self.after_hooks = hooks.after_hooks
        self.say = console.say
        self.warn = console.warn
        self._comm = comm
        self._flags = flags

    def request_stop(self, reason: str) -> None:
        self.stop_reason = self.stop_reason or reason
        self._flags.request(STOP)

    def request_checkpoint(self, agreed: bool) -> None:
        if agreed:
            self._flags.set(SAVE)
        else:
            self._flags.request(SAVE)

    def broadcast(self, item: T) -> T:
        return self._comm.broadcast(item)
