"""The base of callbacks that follow one metric."""

from __future__ import annotations

import math

from xltrain._direction import doubt_about_mode
from xltrain._settings import one_of
from xltrain.hooks import Callback, Run


class Watcher(Callback):
    """Judges its metric after each validation; in a run without any, a training metric after each epoch.

    It does so after the other callbacks' hooks, any of which may log the metric.
    """

    def __init__(self, monitor: str | None, mode: str) -> None:
        one_of("mode", mode, ("min", "max"))
        self.monitor = monitor
        self.mode = mode
        self._best: float | None = None

    def on_start(self, run: Run) -> None:
        if run.stage != "train":
            return
        doubt = doubt_about_mode(self._monitored(run), self.mode, type(self).__name__)
        if doubt is not None:
            run.warn(doubt, f"{type(self).__name__} mode")

    def on_eval_end(self, run: Run, metrics: dict[str, float]) -> None:
        if run.stage == "val" and run.validates:
            run.after_hooks(lambda: self._look(run))

    def on_epoch_end(self, run: Run, ended_by: str) -> None:
        if not run.validates and not self._is_blind(run):
            run.after_hooks(lambda: self._look(run))

    def _monitored(self, run: Run) -> str:
        return self.monitor or run.default_monitor

    def _is_blind(self, run: Run) -> bool:
        """Whether the metric is one of validation, in a run that has none."""
        return not run.validates and self._monitored(run).startswith("val/")

    def _improves(self, run: Run) -> bool:
        """Whether the metric is the best yet, which it then becomes."""
        value = run.read_metric(self._monitored(run), type(self).__name__)
        sign = {"min": 1, "max": -1}[self.mode]
        if math.isnan(value) or (self._best is not None and sign * value >= sign * self._best):
            return False
        self._best = value
        return True

    def _look(self, run: Run) -> None:
        raise NotImplementedError
