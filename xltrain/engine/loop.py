"""The training loop, the one for every device and every epoch policy."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from xltrain._utils.console import counted
from xltrain._utils.parameters import MasterWeights
from xltrain.data.feed import Feed
from xltrain.distributed.comm import SAVE, STOP, Communicator, SyncedFlags
from xltrain.engine._activity import Activity
from xltrain.engine.capture.manager import CaptureManager
from xltrain.engine.controller import Budget, Controller, Epoch, ValidationTiming
from xltrain.engine.evaluate import Evaluator
from xltrain.engine.hooks import HookRunner
from xltrain.engine.logger import MetricLogger
from xltrain.engine.metrics import EPOCH_SIZES
from xltrain.engine.model import WeightViews
from xltrain.engine.optim import Schedules
from xltrain.engine.saving import Saver
from xltrain.engine.step import FiniteGuard, TrainStep
from xltrain.engine.throughput import Throughput, TokenCount, take_shares
from xltrain.errors import DataError, Interrupted, NonFiniteError
from xltrain.hooks import Run, Tracker

_MOST_IDLE_STEPS = 100
"""For how long a run may begin with batches of weight 0."""


@dataclass(kw_only=True)
class Loop:
    """Decides what comes when. `_fit` builds the parts, and none of them knows the loop."""

    run: Run
    first_step: int
    was_validated: bool = False
    """Whether an earlier start has validated the weights of `first_step`, after it saved them."""
    log_every: int
    feed: Feed
    controller: Controller
    budget: Budget
    stepper: TrainStep
    schedules: Schedules
    finite: FiniteGuard
    evaluator: Evaluator
    timing: ValidationTiming
    views: WeightViews
    saver: Saver
    hooks: HookRunner
    record: MetricLogger
    tracker: Tracker
    throughput: Throughput
    comm: Communicator
    flags: SyncedFlags
    activity: Activity
    token_count: TokenCount = field(default_factory=TokenCount)
    captures: CaptureManager
    master_weights: MasterWeights

    def train(self) -> None:
        run, controller, flags = self.run, self.controller, self.flags
        on_step_end = self.hooks.named("on_step_end")
        frozen_half = self.master_weights.frozen_half
        self.saver.begin()
        with self._saving_if_data_fails():
            self._catch_up()
            while epoch := self._next_epoch():
                for window in controller.windows(epoch):
                    if frozen_half:
                        self._refuse_thawed()
                    self.stepper.step(window, controller.step + 1)
                    controller.complete(epoch, window)
                    run.step = controller.step
                    if not self.stepper.has_trained and (run.step >= _MOST_IDLE_STEPS or self.feed.pass_index):
                        self._require_training()
                    if on_step_end:
                        self.hooks.call_each(on_step_end)
                    if run.step % self.log_every == 0 or epoch.ended_by:
                        self.log()
                    if self.timing.is_due(run.step, epoch):
                        self._validate()
                    if (flags.active or flags.signal or self.budget.max_seconds) and self._must_stop(epoch):
                        break
                self._end(epoch)
        self._close()

    def log(self) -> None:
        self.record.log(self.token_count.added_to(self.stepper.collect(), self.controller.tokens))
        self._track(take_shares(self.feed.reader, self.comm))
        if self.throughput.timings_are_due():
            self._track_timings()
        self.throughput.warn_if_starved(self.run.step - self.first_step)

    def _track_timings(self) -> None:
        timings = self.throughput.timings(self.run.step, self.run.accel)
        self._track(timings and timings | self.captures.scalars())

    def _track(self, figures: dict[str, float]) -> None:
        """For trackers alone. A name that the user logs too belongs to whoever logged it first."""
        free = {name: value for name, value in figures.items() if name not in self.record.latest}
        self.record.names.taken.update(free)
        self.tracker.log_scalars(free, self.run.step)

    def _refuse_thawed(self) -> None:
        error = self.master_weights.thawed()
        if error is not None:
            self.saver.rescue()
            raise error

    def _require_training(self) -> None:
        """Raise if no step so far has had anything to learn from."""
        if self.stepper.check_trained(self.run.step):
            return
        steps = counted(self.run.step, "step")
        if self.finite.skipped:
            raise NonFiniteError(
                f"Nothing was trained in {steps}, as nonfinite=skip left out each loss for being NaN or infinite. "
                "Look for the cause with debug=anomaly."
            )
        raise DataError(
            f"Every batch of the first {steps} has weight 0, so nothing was trained. Check the labels and masks: "
            "truncation may have cut off all that counts."
        )

    def _catch_up(self) -> None:
        """Do what a signal kept the resumed run's last step from doing."""
        epoch = self.controller.current
        if epoch is not None and epoch.steps and self.timing.is_due(self.run.step, epoch):
            self._validate()
            self.flags.set(SAVE)
            self._must_stop(epoch)

    def _next_epoch(self) -> Epoch | None:
        """The epoch to work on: the one that a resumed run was in, or a new one, or None at the end."""
        self._agree()
        epoch = self.controller.current
        if epoch is None or epoch.ended_by is None:
            if self.budget.reason_to_stop():
                return None
            if epoch is None:
                epoch = self.controller.open_epoch()
                self.hooks.call("on_epoch_start")
        self.stepper.begin_epoch()
        self.throughput.start()
        return epoch

    def _agree(self) -> None:
        """Share requests at once, where a round trip costs nothing; and act on a signal."""
        self.budget.read_clock()
        self.flags.sync()
        if self.flags.signal:
            if self.saver.is_behind():
                self.saver.save()
            raise Interrupted(self.flags.signal)

    def _must_stop(self, epoch: Epoch) -> bool:
        """Serve the requests that have been granted. An epoch's end saves anyway."""
        self.budget.read_clock()
        stopping = self.flags.signal or self.budget.reason_to_stop()
        if not (stopping or epoch.ended_by) and self.flags.active & SAVE:
            self.saver.save()
        return bool(stopping)

    def _end(self, epoch: Epoch) -> None:
        self.captures.check()
        self.throughput.stop()
        if epoch.ended_by is None:
            self._end_early()
            return
        if self.run.step == self.first_step:  # The resumed epoch had no step left to log or validate after.
            self.log()
            self._catch_up()
        self.controller.close_epoch(epoch)
        self.run.epoch = len(self.controller.done)
        self.schedules.advance("epoch")
        self.hooks.call("on_epoch_end", epoch.ended_by)
        self._track_timings()
        sizes = epoch.steps, epoch.samples, self.run.epoch
        self.tracker.log_scalars(dict(zip(EPOCH_SIZES, sizes, strict=True)), self.run.step)
        self.record.log()
        self.flags.sync()
        self.saver.save()

    def _end_early(self) -> None:
        """Save first: what follows would not have happened in an unbroken run, so a resumed one must not see it."""
        self.saver.save()
        if self.flags.signal:
            raise Interrupted(self.flags.signal)
        self.log()
        self._require_training()
        self._validate_if_owed()
        self.hooks.call("on_epoch_end", "stopped")
        self._track_timings()
        self.record.log()
        self.saver.save_best()

    def _close(self) -> None:
        """Validate the final weights, if no interval has, and give all processes the same model."""
        self.captures.check()
        if self.run.step > self.first_step:
            self._require_training()
        if (self.run.step > self.first_step or not self.was_validated) and self._validate_if_owed():
            self.saver.save_best()
        self.finite.check()
        self.views.settle()

    def _validate_if_owed(self) -> bool:
        if not self.timing.is_owed(self.run.step):
            return False
        was_stopped = self.flags.active & STOP
        self._validate()
        if not was_stopped:  # The budget has ended the run, whatever early stopping makes of this validation.
            self.flags.consume(STOP)
        return True

    def _validate(self) -> None:
        self._agree()
        self.finite.check()
        self.captures.check()
        self.throughput.stop()
        training_metrics = self.stepper.tally.objects.values()
        with self._saving_if_validation_fails(), self.evaluator.evaluating(training_metrics), self.views.validating():
            self.hooks.call("on_eval_start")
            metrics = self.evaluator.run()
            self.run.default_monitor = self.evaluator.first_loss([*self.record.latest, *metrics])
            self.timing.mark_done(self.run.step)
            self.record.publish("on_eval_end", metrics)
        self.captures.expect_changes()
        self.feed.restore_epoch(self.evaluator.feeds.values())
        self.schedules.advance("eval")
        self.record.log()
        self.flags.sync()
        self.throughput.start()

    @contextlib.contextmanager
    def _saving_if_validation_fails(self) -> Iterator[None]:
        before = self.saver.before_validation()
        try:
            yield
        except BaseException:
            # Saving takes every process, so all must know of the failure.
            known = self.run.world_size == 1 or self.flags.signal or self.evaluator.failed_together()
            if known and self.timing.done_at != self.run.step:
                self.saver.rescue(before)
                if self.flags.signal:
                    raise Interrupted(self.flags.signal) from None
            raise

    @contextlib.contextmanager
    def _saving_if_data_fails(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.feed.failed_together:
                self.activity.doing = "reading the train data"
                self.saver.rescue()
                if self.flags.signal:  # The signal broke off a wait for data, or killed the loader's helpers.
                    raise Interrupted(self.flags.signal) from error
            raise
