"""When a training run validates."""

from __future__ import annotations

from time import monotonic

from xltrain._utils.console import counted
from xltrain.distributed.comm import VALIDATE, SyncedFlags
from xltrain.epochs._controller import Epoch
from xltrain.errors import ConfigError
from xltrain.settings import parse_duration


class ValidationTiming:
    """What `val_check_interval` makes of each step. A duration goes by rank 0's clock."""

    def __init__(self, interval: int | float | str, enabled: bool, rank: int, flags: SyncedFlags) -> None:
        self.enabled = enabled
        self.done_at: int | None = None
        """The step of the latest validation."""
        self._interval = interval
        self._rank = rank
        self._flags = flags
        self._steps = self._epoch_steps = 0
        self._seconds = 0.0
        if isinstance(interval, int):
            self._steps = interval
        elif isinstance(interval, str):
            self._seconds = parse_duration("val_check_interval", interval)
        self._since = monotonic()

    def plan(self, total: int | None, epoch_steps: int | None, no_length: str) -> None:
        """Check the interval against the length of an epoch and of the run."""
        interval = self._interval
        if not self.enabled:
            return
        if total is not None and self._steps > total > 0:
            raise ConfigError(
                f"val_check_interval={interval} is more than the run's {counted(total, 'step')}, so it would never "
                f"validate. Use {total} or less, or 1.0 for the end of each epoch."
            )
        if isinstance(interval, float) and interval < 1:
            if epoch_steps is None:
                raise ConfigError(
                    f"val_check_interval={interval} is a fraction of an epoch, whose length is unknown: {no_length}. "
                    "Give an int, a whole number of steps, such as val_check_interval=100, or use epoch=steps."
                )
            self._epoch_steps = int(round(interval * epoch_steps, 9))
            if epoch_steps and not self._epoch_steps:
                raise ConfigError(
                    f"val_check_interval={interval} of an epoch of {counted(epoch_steps, 'step')} rounds down to none. "
                    "Give a larger fraction, or val_check_interval=1 for every step."
                )

    def is_due(self, step: int, epoch: Epoch) -> bool:
        if not self.enabled or step == self.done_at:
            return False
        if self._steps:
            return step % self._steps == 0
        if self._epoch_steps:
            return epoch.steps % self._epoch_steps == 0
        if not self._seconds:
            return epoch.ended_by is not None
        if self._rank == 0 and monotonic() - self._since >= self._seconds:
            self._since = monotonic()
            self._flags.request(VALIDATE)
        return self._flags.consume(VALIDATE)

    def is_owed(self, step: int) -> bool:
        """Whether a run that ends at `step` has yet to validate its final weights."""
        return self.enabled and step > 0 and step != self.done_at

    def mark_done(self, step: int) -> None:
        self.done_at, self._since = step, monotonic()
