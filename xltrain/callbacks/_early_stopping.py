"""Stops a run that has stopped improving."""

from __future__ import annotations

from typing import Any

from xltrain._settings import whole
from xltrain.callbacks._watcher import Watcher
from xltrain.hooks import Run


class EarlyStopping(Watcher):
    """Ends the run after `patience` validations in a row without a new best `monitor`.

    Args:
        monitor: The metric to follow; by default, the first validation loader's loss.
        patience: How many validations may fail to improve on it.
        mode: `"min"` if its lowest value is the best, `"max"` if its highest.
    """

    def __init__(self, monitor: str | None = None, patience: int = 3, mode: str = "min") -> None:
        super().__init__(monitor, mode)
        self.patience = whole("patience", patience, 0)
        self._misses = 0
        self._run: Run | None = None

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        if run.stage == "train":
            self._run, self._best, self._misses = run, None, 0
            if self._is_blind(run):
                run.warn(
                    "EarlyStopping watches a validation metric, and this run has no validation, so it never stops it. "
                    'Pass validation data, or monitor="train/loss".',
                    "early stopping",
                )

    def on_end(self, run: Run, error: BaseException | None) -> None:
        if run is self._run:
            self._run = None

    def _look(self, run: Run) -> None:
        self._misses += 1
        if self._improves(run):
            self._misses = 0
        self._stop_if_due()

    def _stop_if_due(self) -> None:
        if self._run is not None and self._misses >= max(self.patience, 1):
            self._run.request_stop("early_stopping")

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self.monitor, "mode": self.mode, "best": self._best, "misses": self._misses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (state["monitor"], state["mode"]) == (self.monitor, self.mode):
            self._best, self._misses = state["best"], state["misses"]
            self._stop_if_due()  # A run that stopped early stays stopped, unless it is given more patience.
