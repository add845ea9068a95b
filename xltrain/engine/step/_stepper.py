"""One step, from a window of batches to new weights: the host's bookkeeping around each phase's `Update`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from xltrain.accel import Accelerator
from xltrain.data._window import Window
from xltrain.engine.metrics._figures import Figures
from xltrain.engine.metrics._names import Names
from xltrain.engine.metrics._tally import Tally
from xltrain.engine.step._finite import FiniteGuard
from xltrain.engine.step._optimizers import Modes, Schedules
from xltrain.engine.step._update import Update
from xltrain.parallel import Parallel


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
        parallel: Parallel,
        accel: Accelerator,
    ) -> None:
        self.tally = Tally(accel, finite_only=finite.skipping)
        self._updates = updates
        self._figures = figures
        self._names = names
        self._each_step = schedules.at("step")
        self._modes = modes
        self._finite = finite
        self._after_update = after_update
        self._parallel = parallel
        self._accel = accel
        self._rates: dict[Update, list[Any]] = {}
        for update in updates:
            names.taken.update([f"{update.prefix}loss", f"{update.prefix}grad_norm", *_rate_names(update)])
        if finite.skipping:
            names.taken.add("train/skipped_steps")

    def step(self, window: Window, number: int) -> None:
        """Make the run's step `number`, counted from 1."""
        batches = self._parallel.send(window.batches, window.sizes, window.same_shapes)
        self._parallel.batches_trained += len(window.batches)
        if self._modes.switched:
            self._modes.train()
        for update in self._updates:
            if number % update.phase.every:
                continue
            outcome = update.apply(batches)
            self.tally.take(self._figures)
            if outcome is not None:
                losses, norm = outcome
                self._finite.judge(number, update.phase.name, losses, norm)
                self.tally.add(update.prefix + "grad_norm", norm, 1, True)
                self._rates[update] = [group["lr"] for group in update.phase.optimizer.param_groups]
        for scheduled in self._each_step:
            scheduled.advance()
        if self._after_update is not None:
            self._after_update()
        self._accel.finish_step(True)

    def collect(self) -> dict[str, float]:
        """The training metrics since they were last collected, over all processes."""
        self._finite.check()
        metrics = self.tally.collect(self._parallel.step_peers)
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
