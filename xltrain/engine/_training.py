"""The training loop, the one for every device and every epoch policy."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from time import monotonic

from xltrain import _durations
from xltrain._peers import SAVE, STOP, TIME_UP
from xltrain.data._feed import Feed
from xltrain.engine import _weights
from xltrain.engine._finite import FiniteGuard
from xltrain.engine._pace import Pace
from xltrain.engine._plan import Plan
from xltrain.engine._saving import Saver
from xltrain.engine._session import Session
from xltrain.engine._update import Updater
from xltrain.engine._validation import Validation
from xltrain.epochs._controller import Controller, Epoch
from xltrain.errors import Interrupted


class Training:
    """The parts of a fit, and the loop over them. `_fit` puts it together."""

    updater: Updater
    """Made last, as the optimizers need the weights in place and the schedules need the plan."""

    def __init__(self, session: Session, feed: Feed, validation: Validation) -> None:
        self.session = session
        self.feed = feed
        self.validation = validation
        self.controller = Controller(feed)
        self.pace = Pace(feed, session.console)
        self.finite = FiniteGuard(session)
        self.toggles = _weights.Toggles(session.task)
        self.earlier_seconds = 0.0
        self.plan: Plan | None = None
        self.first_step = 0
        self._run, self._requests = session.run, session.requests
        self._began = monotonic()
        self._saver = Saver(session)
        max_time = session.settings.max_time
        self._max_seconds = _durations.parse("max_time", max_time) if max_time and not session.run.rank else 0

    def run(self) -> None:
        run, controller, requests = self._run, self.controller, self._requests
        on_step_end, log_every = self.session.hooks("on_step_end"), self.session.settings.log_every_n_steps
        self.first_step = run.step
        self._saver.begin()
        with self._saving_if_data_fails():
            self._catch_up()
            while epoch := self._next_epoch():
                for window in controller.windows(epoch):
                    self.updater.apply(window)
                    controller.complete(epoch, window)
                    run.step = controller.step
                    for hook in on_step_end:
                        hook(run)
                    if run.step % log_every == 0 or epoch.ended_by:
                        self.log()
                    if self.validation.is_due(run.step, epoch):
                        self._validate()
                    if (requests.granted or requests.signal or self._max_seconds) and self._must_stop(epoch):
                        break
                self._end(epoch)

    def seconds(self) -> float:
        """How long the run has taken, its earlier parts included."""
        return self.earlier_seconds + monotonic() - self._began

    def reason_to_stop(self) -> str | None:
        granted = self._requests.granted
        if self.session.settings.limit_train_batches == 0:
            return "limit_train_batches"
        if granted & STOP:
            return "requested"
        return self.controller.spent_budget() or ("max_time" if granted & TIME_UP else None)

    def log(self) -> None:
        self.session.log(self.updater.collect())
        self.pace.judge(self._run.step - self.first_step)

    def _catch_up(self) -> None:
        """Do what a signal kept the resumed run's last step from doing."""
        epoch = self.controller.current
        if epoch is not None and epoch.steps and self.validation.is_due(self._run.step, epoch):
            self._validate()
            self._requests.grant(SAVE)
            self._must_stop(epoch)

    def _next_epoch(self) -> Epoch | None:
        """The epoch to work on: the one that a resumed run was in, or a new one, or None at the end."""
        self._agree()
        epoch = self.controller.current
        if epoch is None or epoch.ended_by is None:
            if self.reason_to_stop():
                return None
            if epoch is None:
                epoch = self.controller.open_epoch()
                self.session.call("on_epoch_start")
        self.pace.start()
        return epoch

    def _agree(self) -> None:
        """Share requests at once, where a round trip costs nothing; and act on a signal."""
        self._read_clock()
        self._requests.agree()
        if self._requests.signal:
            if self._saver.is_behind():
                self._saver.save()
            raise Interrupted(self._requests.signal)

    def _read_clock(self) -> None:
        if self._max_seconds and self.seconds() >= self._max_seconds:
            self._requests.ask(TIME_UP)

    def _must_stop(self, epoch: Epoch) -> bool:
        """Serve the requests that have been granted. An epoch's end saves anyway."""
        self._read_clock()
        stopping = self._requests.signal or self.reason_to_stop()
        if not (stopping or epoch.ended_by) and self._requests.granted & SAVE:
            self._saver.save()
        return bool(stopping)

    def _end(self, epoch: Epoch) -> None:
        self.pace.stop()
        if epoch.ended_by is None:
            self._end_early()
            return
        if self._run.step == self.first_step:  # The resumed epoch had no step left to log or validate after.
            self.log()
            self._catch_up()
        self.controller.close_epoch(epoch)
        self._run.epoch = len(self.controller.done)
        for scheduled in self.updater.scheduled("epoch"):
            scheduled.advance()
        self.session.call("on_epoch_end", epoch.ended_by)
        self.session.log({})
        self._requests.agree()
        self._saver.save()

    def _end_early(self) -> None:
        """Save first: what follows would not have happened in an unbroken run, so a resumed one must not see it."""
        self._saver.save()
        if self._requests.signal:
            raise Interrupted(self._requests.signal)
        self.log()
        self._validate_if_owed()
        self.session.call("on_epoch_end", "stopped")
        self.session.log({})
        self._saver.save_best()

    def close(self) -> None:
        """Validate a run whose interval never came round, and give all processes the same buffers."""
        if self._run.step > self.first_step and self.controller.current is None and self._validate_if_owed():
            self._saver.save_best()
        self.finite.check()
        _weights.assign(self.session, _weights.agreed_buffers(self.session, self.updater.batches_trained))

    def _validate_if_owed(self) -> bool:
        owed = not self._requests.granted & STOP and self.validation.is_owed(self._run.step)
        if owed:
            self._validate()
        return owed

    def _validate(self) -> None:
        self._agree()
        self.finite.check()
        self.pace.stop()
        with self._saving_if_validation_fails():
            self.validation.run(self.updater)
        self.feed.reclaim(self.validation.evaluator.feeds.values())
        for scheduled in self.updater.scheduled("eval"):
            scheduled.advance()
        self.session.log({})
        self._requests.agree()
        self.pace.start()

    @contextlib.contextmanager
    def _saving_if_validation_fails(self) -> Iterator[None]:
        before = self._saver.before_validation()
        try:
            yield
        except BaseException:
            # Saving takes every process, so all must know of the failure.
            known = self._run.world_size == 1 or self._requests.signal or self.validation.evaluator.failed_together()
            if known and self.validation.done_at != self._run.step:
                self._saver.rescue(before)
                if self._requests.signal:
                    raise Interrupted(self._requests.signal) from None
            raise

    @contextlib.contextmanager
    def _saving_if_data_fails(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.feed.failed_together:
                self.session.activity = "reading the train data"
                self._saver.rescue()
                if self._requests.signal:  # The signal broke off a wait for data, or killed the loader's helpers.
                    raise Interrupted(self._requests.signal) from error
            raise
