"""The `EarlyStopping` callback."""

from __future__ import annotations

from typing import Any

from xltrain.callbacks.monitor import MetricMonitor
from xltrain.hooks import Run
from xltrain.settings import checked_int


class EarlyStopping(MetricMonitor):
    """Ends the run after `patience` validations in a row without a new best `monitor`.

    Args:
        monitor: The metric to follow; by default, the first validation loss.
        patience: How many validations may fail to improve on it.
        mode: `"min"` if its lowest value is the best, `"max"` if its highest. By default, `Run.direction` must know.
    """

    def __init__(self, monitor: str | None = None, patience: int = 3, mode: str | None = None) -> None:
        super().__init__(monitor, mode)
        self.patience = checked_int("patience", patience, 0)
        self._bad_checks = 0
        self._run: Run | None = None
        self._used_mode = mode

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        if run.stage == "train":
            self._run, self._bad_checks = run, 0
            if self._lacks_validation(run):
                run.warn(
                    "EarlyStopping watches a validation metric, and this run has no validation, so it never stops it. "
                    'Pass validation data, or monitor="train/loss".',
                    "early stopping",
                )

    def on_end(self, run: Run, error: BaseException | None) -> None:
        if run is self._run:
            self._run = None

    def _forget_best(self, run: Run) -> None:
        self._best, self._bad_checks = None, 0

    def _check_metric(self, run: Run) -> None:
        self._bad_checks, self._used_mode = self._bad_checks + 1, self._mode(run)
        if self._update_best(run):
            self._bad_checks = 0
        if self._is_out_of_patience():
            self._stop(run)

    def _stop(self, run: Run) -> None:
        name = self._metric_name(run)
        run.say(f"early stopping: {name} has not improved for {self._bad_checks} checks; a larger patience trains on")
        run.request_stop("early_stopping")

    def _is_out_of_patience(self) -> bool:
        return self._bad_checks >= max(self.patience, 1)

    def state_dict(self) -> dict[str, Any]:
        criterion = {"monitor": self.monitor, "mode": self._used_mode, "data": self._data_version}
        return {**criterion, "best": self._best, "misses": self._bad_checks, "revalidated": self._revalidated}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        run = self._run
        if (
            run is None
            or self._lacks_validation(run)
            or (state["monitor"], state["mode"]) != (self.monitor, self._mode(run))
        ):
            return
        self._best, self._bad_checks, self._data_version = state["best"], state["misses"], state.get("data")
        self._used_mode, self._revalidated = state["mode"], state.get("revalidated")
        # A run that stopped early stays stopped, unless it is given more patience or other validation data.
        if self._is_out_of_patience():
            self._check_data_version(run)
        if self._is_out_of_patience():
            self._stop(run)
