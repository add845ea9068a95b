"""When a fit ends: its budgets, its clock, and requests to stop."""

from __future__ import annotations

from time import monotonic

from xltrain.distributed.comm import STOP, TIME_UP, SyncedFlags
from xltrain.epochs._controller import Controller
from xltrain.settings import Settings, parse_duration


class Budget:
    def __init__(self, settings: Settings, controller: Controller, rank: int, flags: SyncedFlags) -> None:
        self._earlier_seconds = 0.0
        self.max_seconds = 0.0
        """The time allowed, on rank 0, whose clock alone counts. Otherwise 0."""
        if settings.max_time and rank == 0:
            self.max_seconds = parse_duration("max_time", settings.max_time)
        controller.max_epochs, controller.max_steps = settings.max_epochs, settings.max_steps
        controller.max_tokens = settings.max_tokens
        self._no_batches = settings.limit_train_batches == 0
        self._controller = controller
        self._flags = flags
        self._began = monotonic()

    def seconds(self) -> float:
        """How long the run has taken, its earlier parts included."""
        return self._earlier_seconds + monotonic() - self._began

    def add_earlier(self, seconds: float) -> None:
        self._earlier_seconds += seconds

    def read_clock(self) -> None:
        if self.max_seconds and self.seconds() >= self.max_seconds:
            self._flags.request(TIME_UP)

    def reason_to_stop(self) -> str | None:
        if self._no_batches:
            return "limit_train_batches"
        if self._flags.active & STOP:
            return "requested"
        spent = self._controller.spent_budget()
        if spent is None and self._flags.active & TIME_UP:
            return "max_time"
        return spent
