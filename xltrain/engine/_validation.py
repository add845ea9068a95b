"""When a training run validates, and on which weights."""

from __future__ import annotations

from time import monotonic

from xltrain import _durations
from xltrain._console import counted
from xltrain._peers import VALIDATE
from xltrain.data._source import Data
from xltrain.engine import _weights
from xltrain.engine._evaluation import Evaluator
from xltrain.engine._session import Session
from xltrain.engine._update import Updater
from xltrain.epochs._controller import Epoch
from xltrain.errors import ConfigError


class Validation:
    """The validation loaders, and what `val_check_interval` makes of each step."""

    def __init__(self, session: Session, loaders: dict[str | None, Data]) -> None:
        self.evaluator = Evaluator(session, "val", loaders, session.settings.limit_val_batches)
        self.enabled = bool(self.evaluator.feeds)
        self.default_monitor = next((f"{feed.name}/loss" for feed in self.evaluator.feeds.values()), "val/loss")
        self.done_at: int | None = None
        """The step of the latest validation."""
        self._session = session
        self._interval = session.settings.val_check_interval
        self._steps = self._interval if isinstance(self._interval, int) else 0
        self._epoch_steps = 0
        self._seconds = _durations.parse("val_check_interval", self._interval) if isinstance(self._interval, str) else 0
        self._since = monotonic()

    def plan(self, epoch_steps: int | None, no_length: str) -> None:
        """Check the interval against the length of an epoch and of the run, and the loaders against their limit."""
        interval, total = self._interval, self._session.run.total_steps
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
        if isinstance(self._session.settings.limit_val_batches, float):
            for feed in self.evaluator.feeds.values():
                feed.measure()

    def is_due(self, step: int, epoch: Epoch) -> bool:
        if not self.enabled or step == self.done_at:
            return False
        if self._steps:
            return step % self._steps == 0
        if self._epoch_steps:
            return epoch.steps % self._epoch_steps == 0
        if not self._seconds:
            return epoch.ended_by is not None
        requests = self._session.requests
        if self._session.run.rank == 0 and monotonic() - self._since >= self._seconds:
            self._since = monotonic()
            requests.ask(VALIDATE)
        return requests.take(VALIDATE)

    def is_owed(self, step: int) -> bool:
        """Whether a run that has used up its budget at `step` validates once more, though none is due."""
        by_epochs = isinstance(self._interval, float) and self._interval == 1
        return self.enabled and step > 0 and step != self.done_at and (by_epochs or self.done_at is None)

    def run(self, updater: Updater) -> None:
        session = self._session
        weights = _weights.agreed_buffers(session, updater.batches_trained) | session.evaluation_weights()
        with self.evaluator.evaluating(updater.tally.objects.values()), _weights.swapped(session, weights):
            session.call("on_eval_start")
            metrics = self.evaluator.run()
            self.done_at, self._since = session.run.step, monotonic()
            session.record(metrics)
            session.call("on_eval_end", metrics)
