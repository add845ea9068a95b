"""The base of callbacks that follow one metric."""

from __future__ import annotations

import math

from xltrain._utils.metric_direction import doubt_about_mode, required
from xltrain.hooks import Callback, Run
from xltrain.settings import one_of


class Watcher(Callback):
    """Judges its metric after each validation; in a run without any, a training metric after each epoch.

    It does so after the other callbacks' hooks, any of which may log the metric.
    """

    def __init__(self, monitor: str | None, mode: str | None) -> None:
        if mode is not None:
            one_of("mode", mode, ("min", "max"))
        self.monitor = monitor
        self.mode = mode
        self._best: float | None = None
        self._data_version: int | None = None
        """The version of the validation data that `_best` is from."""
        self._revalidated: dict[int, dict[str, float]] | None = None
        """What `Run.revalidated` gave last."""

    def on_start(self, run: Run) -> None:
        if run.stage == "train":
            self._best = self._data_version = self._revalidated = None
            if run.resumed_from is not None:
                self._check_mode(run)

    def on_epoch_start(self, run: Run) -> None:
        self._check_mode(run)  # The sanity run has met the task's torchmetrics by now.

    def _check_mode(self, run: Run) -> None:
        name, user = self._monitored(run), type(self).__name__
        if not self._is_blind(run) and (doubt := doubt_about_mode(run.direction(name), name, self._mode(run), user)):
            run.warn(doubt, f"{user} mode")

    def on_eval_end(self, run: Run, metrics: dict[str, float]) -> None:
        if run.stage == "val" and run.validates:
            run.after_hooks(lambda: self._follow_data(run))
            run.after_hooks(lambda: self._follow_revalidation(run))
            run.after_hooks(lambda: self._look(run))

    def on_epoch_end(self, run: Run, ended_by: str) -> None:
        if not run.validates and not self._is_blind(run):
            run.after_hooks(lambda: self._look(run))

    def _monitored(self, run: Run) -> str:
        return self.monitor or run.default_monitor

    def _mode(self, run: Run) -> str:
        name = self._monitored(run)
        return self.mode or required(run.direction(name), name, type(self).__name__)

    def _sign(self, run: Run) -> int:
        return {"min": 1, "max": -1}[self._mode(run)]

    def _follow_data(self, run: Run) -> None:
        version = run.data_version(self._monitored(run))
        if version != self._data_version:
            self._data_version = version
            self._forget(run)

    def _follow_revalidation(self, run: Run) -> None:
        name = self._monitored(run)
        earlier, self._revalidated = self._revalidated, run.revalidated(name)
        if self._revalidated is None or self._revalidated == earlier:
            return
        values = {step: metrics[name] for step, metrics in self._revalidated.items() if name in metrics}
        if values:
            self._go_by(run, values)
        else:
            self._forget(run)

    def _go_by(self, run: Run, values: dict[int, float]) -> None:
        """Replace the metric's earlier values with those that the best checkpoints have now, by step."""
        self._best = min(values.values(), key=lambda value: self._sign(run) * value)

    def _forget(self, run: Run) -> None:
        """Drop all that goes by the metric's earlier values."""
        self._best = None

    def _is_blind(self, run: Run) -> bool:
        """Whether the metric is one of validation, in a run that has none."""
        return not run.validates and self._monitored(run).startswith("val/")

    def _improves(self, run: Run) -> bool:
        """Whether the metric is the best yet, which it then becomes."""
        value = run.read_metric(self._monitored(run), type(self).__name__)
        sign = self._sign(run)
        if math.isnan(value) or (self._best is not None and sign * value >= sign * self._best):
            return False
        self._best = value
        return True

    def _look(self, run: Run) -> None:
        raise NotImplementedError
