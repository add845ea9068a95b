"""The training loop, for every device and epoch policy. Start reading at `Loop.train`.

Each iteration gets one step's micro-batches from the `Feed` (data/feed.py), through the `EpochController`, and hands
them to `TrainStep` (step.py). The rest of this file decides when to log, validate, save and stop.

A pass is one iteration over the loader; the epoch policy says whether an epoch is one. The budgets are `max_steps`,
`max_epochs`, `max_tokens` and `max_time`. The flags are requests to stop, save or validate that all ranks agree on.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from xltrain._utils.console import counted
from xltrain._utils.parameters import MasterWeights
from xltrain.distributed.comm import SAVE, STOP
from xltrain.engine.context import RunContext
from xltrain.engine.controller import Epoch, EpochController, ValidationTiming
from xltrain.engine.evaluate import Evaluator
from xltrain.engine.metrics import EPOCH_SIZES
from xltrain.engine.model import WeightViews
from xltrain.engine.nonfinite import NonFiniteGuard
from xltrain.engine.saving import Saver
from xltrain.engine.step import TrainStep
from xltrain.engine.throughput import Throughput, take_corpus_shares
from xltrain.errors import DataError, Interrupted, NonFiniteError

_MAX_EMPTY_STEPS = 100
"""For how many steps a run may begin with batches of loss weight 0, such as those whose labels are all masked."""
_TOKENS = "train/tokens"


class Loop:
    """Trains until the budget is used up. `fit.py` builds the parts that it calls."""

    def __init__(
        self,
        context: RunContext,
        *,
        controller: EpochController,
        step: TrainStep,
        guard: NonFiniteGuard,
        evaluator: Evaluator,
        timing: ValidationTiming,
        views: WeightViews,
        saver: Saver,
        master_weights: MasterWeights,
    ) -> None:
        self.first_step = context.run.step
        self.was_validated = False
        """Whether the run that this one resumes validated the weights of `first_step`, after it had saved them."""
        self._context = context
        self._run, self._flags, self._hooks, self._logger = context.run, context.flags, context.hooks, context.logger
        self._controller = controller
        self._feed = controller.feed
        self._step = step
        self._guard = guard
        self._evaluator = evaluator
        self._timing = timing
        self._views = views
        self._saver = saver
        self._master_weights = master_weights
        self._throughput = Throughput(self._feed, context.console, step.flops)
        self._task_logs_tokens = False

    def train(self) -> None:
        run, controller, step, flags = self._run, self._controller, self._step, self._flags
        log_every = self._context.settings.log_every_n_steps
        on_step_end = self._hooks.named("on_step_end")
        if on_batch_end := self._hooks.named("on_batch_end"):
            on_step_end.insert(0, lambda _: self._hooks.call_for_batches(on_batch_end, step.take_results()))
        if self._feed.on_demand:  # Last of all, as a hook may still change what generates the data.
            on_step_end.append(lambda run: run.after_hooks(controller.read_next))
        run_step = step.flops.measuring(step.run)
        frozen_half_params = self._master_weights.frozen_half
        self._saver.begin()
        with self._saving_if_data_fails():
            self._catch_up_on_validation()
            while epoch := self._next_epoch():
                for micro_batches in controller.iterate(epoch):
                    if frozen_half_params:
                        self._refuse_unfrozen_half_params()
                    run_step(micro_batches, controller.step + 1)
                    controller.count_step(epoch, micro_batches)
                    run.step = controller.step
                    if not step.has_trained and (run.step >= _MAX_EMPTY_STEPS or self._feed.pass_index):
                        self._raise_if_nothing_trained()
                    if on_step_end:
                        self._hooks.call_each(on_step_end)
                    if run.step % log_every == 0 or epoch.ended_by:
                        self.log()
                    if self._timing.is_due(run.step, epoch):
                        self._validate()
                    if (flags.active or flags.signal or controller.max_seconds) and self._save_or_stop(epoch):
                        break
                self._end_epoch(epoch)
        self._end_training()

    def log(self) -> None:
        """Log the training metrics since the last call."""
        metrics = self._step.reduce_metrics()
        for name in self._logger.names.running_totals & metrics.keys():
            metrics[name] += self._logger.latest.get(name, 0)
        self._task_logs_tokens |= _TOKENS in metrics
        if metrics and self._controller.tokens and not self._task_logs_tokens:
            metrics[_TOKENS] = float(self._controller.tokens)
        self._logger.log(metrics)
        self._log_to_trackers(take_corpus_shares(self._feed, self._context.data_group))
        if self._throughput.timings_are_due():
            self._log_timings()
        if not self._feed.on_demand:  # Generating the data is then part of the work.
            self._throughput.warn_if_loader_is_slow(self._run.step - self.first_step)

    def _next_epoch(self) -> Epoch | None:
        """The epoch that a resumed run was in, or a new one, or None at the end of the run."""
        self._sync_flags()
        epoch = self._controller.current
        if epoch is None or epoch.ended_by is None:
            if self._controller.reason_to_stop():
                return None
            if epoch is None:
                epoch = self._controller.open_epoch()
                self._hooks.call("on_epoch_start")
        self._step.begin_epoch()
        self._throughput.start()
        return epoch

    def _save_or_stop(self, epoch: Epoch) -> bool:
        """Serve a request to save, and return whether to stop. A stop and an epoch's end save anyway."""
        self._controller.check_time()
        stopping = self._flags.signal or self._controller.reason_to_stop()
        if not (stopping or epoch.ended_by) and self._flags.active & SAVE:
            self._saver.save()
        return bool(stopping)

    def _sync_flags(self) -> None:
        """Agree on the flags with a blocking collective, which steps avoid. After a signal, save and raise."""
        self._controller.check_time()
        self._flags.sync()
        if self._flags.signal:
            if self._saver.has_unsaved_steps():
                self._saver.save()
            raise Interrupted(self._flags.signal)

    def _end_epoch(self, epoch: Epoch) -> None:
        self._context.captures.check()
        self._throughput.stop()
        if epoch.ended_by is None:
            self._stop_in_mid_epoch()
            return
        if self._run.step == self.first_step:  # The resumed epoch had no step left to log or validate after.
            self.log()
            self._catch_up_on_validation()
        self._controller.close_epoch(epoch)
        self._run.epoch = len(self._controller.done)
        self._step.optimizers.advance("epoch")
        self._hooks.call("on_epoch_end", epoch.ended_by)
        self._log_timings()
        sizes = epoch.steps, epoch.samples, self._run.epoch
        self._context.tracker.log_scalars(dict(zip(EPOCH_SIZES, sizes, strict=True)), self._run.step)
        self._logger.log()
        self._flags.sync()
        self._saver.save()

    def _stop_in_mid_epoch(self) -> None:
        # Save first. The rest would not have happened in an uninterrupted run, so a resumed run must not see it.
        self._saver.save()
        if self._flags.signal:
            raise Interrupted(self._flags.signal)
        self.log()
        self._raise_if_nothing_trained()
        self._validate_final_weights()
        self._hooks.call("on_epoch_end", "stopped")
        self._log_timings()
        self._logger.log()
        self._saver.save_best()

    def _end_training(self) -> None:
        """Validate the final weights, if that has not happened yet, and leave all processes with the same model."""
        self._context.captures.check()
        if left := self._controller.batches_to_skip:
            self._run.warn(
                f"The run's budget ended while skip_batches had {counted(left, 'batch')} left to pass over, so nothing "
                "was trained. Skip fewer, or raise the budget."
            )
        if self._run.step > self.first_step:
            self._raise_if_nothing_trained()
        if (self._run.step > self.first_step or not self.was_validated) and self._validate_final_weights():
            self._saver.save_best()
        self._guard.check_pending()
        self._views.apply_to_task()

    def _validate(self) -> None:
        evaluator = self._evaluator
        self._sync_flags()
        self._guard.check_pending()
        self._context.captures.check()
        self._throughput.stop()
        training_metrics = self._step.metrics.objects.values()
        with self._saving_if_validation_fails(), evaluator.evaluating(training_metrics), self._views.validating():
            self._hooks.call("on_eval_start")
            metrics = evaluator.run()
            self._run.default_monitor = evaluator.first_loss([*self._logger.latest, *metrics])
            self._timing.mark_done(self._run.step)
            self._logger.publish("on_eval_end", metrics)
        self._context.captures.expect_changes()
        self._feed.restore_epoch(evaluator.feeds.values())
        self._step.optimizers.advance("eval")
        self._logger.log()
        self._flags.sync()
        self._throughput.start()

    def _catch_up_on_validation(self) -> None:
        """Run the validation that was due when a signal stopped the run that this one resumes."""
        epoch = self._controller.current
        if epoch is not None and epoch.steps and self._timing.is_due(self._run.step, epoch):
            self._validate()
            self._flags.set(SAVE)
            self._save_or_stop(epoch)

    def _validate_final_weights(self) -> bool:
        """Returns False if they needed no validation."""
        if not self._timing.is_due_at_end(self._run.step):
            return False
        was_stopped = self._flags.active & STOP
        self._validate()
        if not was_stopped:  # The budget has ended the run, whatever early stopping makes of this validation.
            self._flags.consume(STOP)
        return True

    def _log_timings(self) -> None:
        timings = self._throughput.timings(self._run.step, self._context.accel)
        self._log_to_trackers(timings and timings | self._context.captures.scalars())

    def _log_to_trackers(self, scalars: dict[str, float]) -> None:
        """Log to the trackers alone. A name that the user logs too stays with whoever logged it first."""
        unclaimed = {name: value for name, value in scalars.items() if name not in self._logger.latest}
        self._logger.names.taken.update(unclaimed)
        self._context.tracker.log_scalars(unclaimed, self._run.step)

    def _refuse_unfrozen_half_params(self) -> None:
        """Raise if a parameter that was left in half precision, because it was frozen, has been unfrozen since."""
        error = self._master_weights.unfrozen_half_error()
        if error is not None:
            self._saver.save_after_failure()
            raise error

    def _raise_if_nothing_trained(self) -> None:
        """Raise if no step so far has had anything to learn from."""
        if self._step.check_trained(self._run.step):
            return
        steps = counted(self._run.step, "step")
        if self._guard.skipped:
            raise NonFiniteError(
                f"Nothing was trained in {steps}, as nonfinite=skip left out each loss for being NaN or infinite. "
                "Look for the cause with debug=anomaly."
            )
        raise DataError(
            f"Every batch of the first {steps} has weight 0, so nothing was trained. Check the labels and masks: "
            "truncation may have cut off all that counts."
        )

    @contextlib.contextmanager
    def _saving_if_validation_fails(self) -> Iterator[None]:
        state = self._saver.snapshot_before_validation()
        try:
            yield
        except BaseException:
            # Saving is a collective, so it is possible only if all processes know of the failure.
            all_know = self._run.world_size == 1 or self._flags.signal or self._evaluator.failed_together()
            if all_know and self._timing.done_at != self._run.step:
                self._saver.save_after_failure(state)
                if self._flags.signal:
                    raise Interrupted(self._flags.signal) from None
            raise

    @contextlib.contextmanager
    def _saving_if_data_fails(self) -> Iterator[None]:
        """If the loader raises in the block, and all ranks know of it, save a checkpoint before the error goes on."""
        try:
            yield
        except BaseException as error:
            if self._feed.failed_together:
                self._context.activity = "reading the train data"
                self._saver.save_after_failure()
                if self._flags.signal:  # The signal broke off a wait for data, or killed the loader's workers.
                    raise Interrupted(self._flags.signal) from error
            raise
