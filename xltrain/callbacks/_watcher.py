"""The base of callbacks that follow one metric."""

from __future__ import annotations

import math

from xltrain._settings import one_of
from xltrain.engine import _monitor
from xltrain.engine._session import Builtin, session_of
from xltrain.hooks import Run


class Watcher(Builtin):
    """Judges its metric after each validation; in a run without any, a training metric after each epoch."""

    def __init__(self, monitor: str | None, mode: str) -> None:
        one_of("mode", mode, ("min", "max"))
        self.monitor = monitor
        self.mode = mode
        self._best: float | None = None

    def on_start(self, run: Run) -> None:
        if run.stage == "train":
            _monitor.check_mode(session_of(run), self.monitor, self.mode, type(self).__name__)

    def on_eval_end(self, run: Run, metrics: dict[str, float]) -> None:
        if run.stage == "val":
            self._look(run)

    def on_epoch_end(self, run: Run, ended_by: str) -> None:
        if not session_of(run).training.validation.enabled and not self._is_blind(run):
            self._look(run)

    def _is_blind(self, run: Run) -> bool:
        """Whether the metric is one of validation, in a run that has none."""
        session = session_of(run)
        return not session.training.validation.enabled and _monitor.name_of(session, self.monitor).startswith("val/")

    def _improves(self, run: Run) -> bool:
        """Whether the metric is the best yet, which it then becomes."""
        value = _monitor.read(session_of(run), self.monitor, type(self).__name__)
        sign = 1 if self.mode == "min" else -1
        if math.isnan(value) or (self._best is not None and sign * value >= sign * self._best):
            return False
        self._best = value
        return True

    def _look(self, run: Run) -> None:
        raise NotImplementedError
