"""The base of `Checkpoint` and `EarlyStopping`: follows one metric, and knows its best value so far."""

from __future__ import annotations

import math

from xltrain._utils.metric_direction import mode_conflict, require_direction
from xltrain.hooks import Callback, Run
from xltrain.settings import one_of


class MetricMonitor(Callback):
    """Calls `_check_metric` after each validation; in a run without validation, after each epoch.

    It does so after the other callbacks' hooks, since any of them may log the metric. If a resumed run has other
    validation data, the earlier best value is dropped, or replaced by the best checkpoint's value on the new data.
    """

    def __init__(self, monitor: str | None, mode: str | None) -> None:
        if mode is not None:
            one_of("mode", mode, ("min", "max"))
        self.monitor = monitor
        self.mode = mode
        self._best: float | None = None
        self._data_version: int | None = None
        """The version of the validation data that `_best` was computed on."""
        self._revalidated: dict[int, dict[str, float]] | None = None
        """The latest result of `Run.revalidated`."""

    def on_start(self, run: Run) -> None:
        if run.stage == "train":
            self._best = self._data_version = self._revalidated = None
            if run.resumed_from is not None:
                self._check_mode(run)

    def on_epoch_start(self, run: Run) -> None:
        self._check_mode(run)  # By now, the sanity run has found the task's torchmetrics and their directions.

    def on_eval_end(self, run: Run, metrics: dict[str, float]) -> None:
        if run.stage == "val" and run.validates:
            run.after_hooks(lambda: self._check_data_version(run))
            run.after_hooks(lambda: self._check_revalidation(run))
            run.after_hooks(lambda: self._check_metric(run))

    def on_epoch_end(self, run: Run, ended_by: str) -> None:
        if not run.validates and not self._lacks_validation(run):
            run.after_hooks(lambda: self._check_metric(run))

    def _check_metric(self, run: Run) -> None:
        """Act on the metric's new value."""
        raise NotImplementedError

    def _forget_best(self, run: Run) -> None:
        """Drop all that depends on the metric's earlier values."""
        raise NotImplementedError

    def _replace_best(self, run: Run, values: dict[int, float]) -> None:
        """Replace the metric's earlier values with those that the best checkpoints have now, by step."""
        self._best = min(values.values(), key=lambda value: self._sign(run) * value)

    def _update_best(self, run: Run) -> bool:
        """Whether the metric's latest value is its best so far. If so, it is remembered."""
        value = run.read_metric(self._metric_name(run), type(self).__name__)
        sign = self._sign(run)
        if math.isnan(value) or (self._best is not None and sign * value >= sign * self._best):
            return False
        self._best = value
        return True

    def _metric_name(self, run: Run) -> str:
        return self.monitor or run.default_monitor

    def _mode(self, run: Run) -> str:
        name = self._metric_name(run)
        return self.mode or require_direction(run.direction(name), name, type(self).__name__)

    def _sign(self, run: Run) -> int:
        """The factor that makes lower values better."""
        return {"min": 1, "max": -1}[self._mode(run)]

    def _lacks_validation(self, run: Run) -> bool:
        """Whether the metric is a validation metric, in a run that has no validation."""
        return not run.validates and self._metric_name(run).startswith("val/")

    def _check_mode(self, run: Run) -> None:
        if self._lacks_validation(run):
            return
        name, user = self._metric_name(run), type(self).__name__
        if conflict := mode_conflict(run.direction(name), name, self._mode(run), user):
            run.warn(conflict, f"{user} mode")

    def _check_data_version(self, run: Run) -> None:
        version = run.data_version(self._metric_name(run))
        if version != self._data_version:
            self._data_version = version
            self._forget_best(run)

    def _check_revalidation(self, run: Run) -> None:
        name = self._metric_name(run)
        earlier, self._revalidated = self._revalidated, run.revalidated(name)
        if self._revalidated is None or self._revalidated == earlier:
            return
        values = {step: metrics[name] for step, metrics in self._revalidated.items() if name in metrics}
        if values:
            self._replace_best(run, values)
        else:
            self._forget_best(run)
