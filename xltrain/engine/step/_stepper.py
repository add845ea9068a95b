"""One step, from a window of batches to new weights: the host's bookkeeping around each phase's `Update`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from xltrain.accel import Accelerator
from xltrain.data._window import MicroBatches
from xltrain.distributed._base import Strategy
from xltrain.distributed._gradients import Batches
from xltrain.engine.capture._capture import Capture
from xltrain.engine.metrics._figures import Figures
from xltrain.engine.metrics._names import Names
from xltrain.engine.metrics._tally import Tally
from xltrain.engine.step._finite import FiniteGuard
from xltrain.engine.step._optimizers import Modes, Schedules
from xltrain.engine.step._update import Outcome, Update


def _rate_names(update: Update) -> list[str]:
    others = range(1, len(update.phase.optimizer.param_groups))
    return [f"{update.prefix}lr", *(f"{update.prefix}lr/{group}" for group in others)]


class Stepper:
    """Makes steps, and keeps the running training metrics."""

    def __init__(
        self,
        updates: list[Update],
        *,
        figures: Figures,
        names: Names,
        schedules: Schedules,
        modes: Modes,
        finite: FiniteGuard,
        after_update: Callable[[], None] | None,
        strategy: Strategy,
        accel: Accelerator,
        capture: Capture | None,
    ) -> None:
        self.tally = Tally(accel, finite_only=finite.skipping)
        self.has_trained = False
        """Whether all processes know of a batch with a weight above 0 and a finite loss."""
        self.loss_names = [f"{update.prefix}loss" for update in updates]
        self._updates = updates
        self._figures = figures
        self._names = names
        self._each_step = schedules.at("step")
        self._modes = modes
        self._finite = finite
        self._after_update = after_update
        self._strategy = strategy
        self._accel = accel
        self._capture = capture
        self._rates: dict[Update, list[Any]] = {}
        for update in updates:
            names.taken.update([f"{update.prefix}loss", f"{update.prefix}grad_norm", *_rate_names(update)])
        if finite.skipping:
            names.taken.add("train/skipped_steps")

    def step(self, window: MicroBatches, number: int) -> None:
        """Make the run's step `number`, counted from 1."""
        self._strategy.batches_trained += len(window.batches)
        if self._modes.switched:
            self._modes.train()
        if self._capture is not None:
            self._step_through(self._capture, window, number)
            return
        batches = self._strategy.batches_to_device(window.batches, window.sizes, window.same_shapes)
        for update in self._updates:
            if number % update.phase.every == 0:
                self._note(update, update.apply(batches), number)
        for scheduled in self._each_step:
            scheduled.advance()
        if self._after_update is not None:
            self._after_update()
        self._accel.finish_step(True)

    def begin_epoch(self) -> None:
        if self._capture is not None:
            self._capture.begin_round()

    def _step_through(self, capture: Capture, window: MicroBatches, number: int) -> None:
        """The same step with all of its tensor work first, as that may be replayed."""
        due = tuple([update for update in self._updates if number % update.phase.every == 0])

        def work(batches: Batches) -> list[Any]:
            outcomes = [update.apply(batches) or (None, None) for update in due]
            if self._after_update is not None:
                self._after_update()
            return [part for outcome in outcomes for part in outcome]

        parts = capture.step(window, due, work, self._figures)
        for update, losses, norm in zip(due, parts[::2], parts[1::2], strict=True):
            self._note(update, None if norm is None else (losses, norm), number)
        for scheduled in self._each_step:
            scheduled.advance()

    def _note(self, update: Update, outcome: Outcome | None, number: int) -> None:
        self.tally.take(self._figures)
        if outcome is not None:
            losses, norm = outcome
            self._finite.judge(number, update.phase.name, losses, norm)
            self.tally.add(update.prefix + "grad_norm", norm, 1, True)
            self._rates[update] = [group["lr"] for group in update.phase.optimizer.param_groups]

    def check_trained(self, steps: int) -> bool:
        """Bring `has_trained` up to date, on all processes together. False if a phase has run, and to no effect."""
        if not self.has_trained:
            self._finite.check()
            self.has_trained = any(self._strategy.step_comm.all_gather(self.tally.has_weight(self.loss_names)))
        return self.has_trained or steps < min(update.phase.every for update in self._updates)

    def collect(self) -> dict[str, Any]:
        """The training metrics since they were last collected, over all processes."""
        self._finite.check()
        metrics = self.tally.collect(self._strategy.step_comm)
        self.has_trained = self.has_trained or any(name in metrics for name in self.loss_names)
        for update in self._updates:
            for name, rate in zip(_rate_names(update), self._rates.pop(update, ()), strict=False):
                if name in metrics:  # A group that was added in mid-run has taken the name.
                    metrics[self._names.apart(name)] = metrics[name]
                self._names.taken.add(name)
                metrics[name] = float(rate)
        if self._finite.skipping and metrics:
            metrics["train/skipped_steps"] = self._finite.skipped
        return metrics

    def close(self) -> None:
        for update in self._updates:
            update.close()
