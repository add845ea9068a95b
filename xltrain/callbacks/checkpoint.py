"""When checkpoints are written, and which is the best."""

from __future__ import annotations

import math
from concurrent.futures import Future
from time import monotonic
from typing import Any

from xltrain.callbacks.monitor import Watcher
from xltrain.checkpoint import FrozenWeights, Retention, with_evaluation_weights
from xltrain.errors import ConfigError
from xltrain.hooks import Run, Snapshot
from xltrain.settings import parse_duration, whole

_DEFAULT_SECONDS = 15 * 60.0


class Checkpoint(Watcher):
    """Saves at each epoch's end, on a new best `monitor`, and `every` so often.

    Args:
        every: A number of steps, or a duration such as `"10m"`. Unless it is a duration, the run also saves when
            15 minutes have passed without a checkpoint.
        monitor: The metric that chooses `best.pt`; by default, the first validation loss.
        mode: `"min"` if its lowest value is the best, `"max"` if its highest. By default, `Run.direction` must know.
        keep: How many recent checkpoints stay, besides `best.pt`.
        keep_best: How many of the best stay. Several are named `top-<step>.pt`; `checkpoint="average"` is their mean.
        save_frozen: If false, frozen parameters that are still as the task was built are left out. Loading then takes
            them from the task, and checks by digest that they are the same.
    """

    def __init__(
        self,
        every: int | str | None = None,
        monitor: str | None = None,
        mode: str | None = None,
        keep: int = 2,
        keep_best: int = 1,
        save_frozen: bool = True,
    ) -> None:
        super().__init__(monitor, mode)
        self.every = every
        self.keep = whole("keep", keep, 1)
        if not isinstance(save_frozen, bool):
            raise ConfigError(f"save_frozen={save_frozen!r} must be true or false. Try save_frozen=false.")
        self._keep_best = whole("keep_best", keep_best, 1)
        self._save_frozen = save_frozen
        self._frozen: FrozenWeights | None = None
        self._top: dict[int, float] = {}
        """The values of the several best, by step."""
        self._top_value: float | None = None
        """The present step's value, if that is among them and not saved yet."""
        self._steps, self._seconds = 0, _DEFAULT_SECONDS
        if isinstance(every, str):
            self._seconds = parse_duration("every", every)
        elif every is not None:
            self._steps = whole("every", every, 1)
        self._retention: Retention | None = None
        self._owner: Run | None = None
        self._improved = False
        self._deadline = math.inf

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        if run.stage != "train":
            return
        self._owner, self._improved, self._deadline = run, False, math.inf
        self._top, self._top_value, self._frozen = {}, None, None
        if run.run_dir is None:
            return
        if not self._save_frozen:
            self._frozen = FrozenWeights(run)
        if self._is_blind(run):
            run.say("checkpoints: there is no validation, so best means last")
        record = best = None
        top = {}
        if run.rank == 0:
            self._retention = Retention(run, self.keep, self._keep_best)
            self._deadline = monotonic() + self._seconds
            if run.resumed_from is not None:
                # The file is the authority: it may be newer than the checkpoint that the run resumes from.
                record, best = self._retention.best_record(), self._retention.best_so_far()
                top = self._retention.top_records()
        record, best, top = run.broadcast((record, best, top))
        self._data_version = (record or {}).get("data")
        self._top = {step: each["value"] for step, each in top.items() if each == self._record(run, each["value"])}
        if record is not None and record == self._record(run, record["value"]):
            self._best, run.best = record["value"], best
        elif record is not None and self._retention is not None:
            self._retention.spare_best()

    def on_step_end(self, run: Run) -> None:
        if self._steps and run.step % self._steps == 0:
            run.request_checkpoint(agreed=True)
        elif monotonic() >= self._deadline:
            self._deadline = monotonic() + self._seconds
            run.request_checkpoint()

    def on_save(self, run: Run, snapshot: Snapshot) -> Future[None] | None:
        improved, self._improved = self._improved, False
        top_value, self._top_value = self._top_value, None
        if improved:
            run.best = {"step": run.step, "metrics": dict(run.metrics)}
        if self._retention is None:
            return None
        last = best = top = None
        state = self._lean(snapshot.state)
        if snapshot.resumable:
            last = state
        if improved or top_value is not None or self._best is None:
            validated = state
            if snapshot.state["evaluation_weights"]:
                validated = self._lean(with_evaluation_weights(snapshot.state))
            if improved:
                best = {**validated, "best": self._record(run, self._best)}
            elif self._best is None:
                best = validated
            if top_value is not None:
                top = best or {**validated, "best": self._record(run, top_value)}
        writing = self._retention.put(last, best, top)
        self._deadline = monotonic() + self._seconds
        return writing

    def on_end(self, run: Run, error: BaseException | None) -> None:
        if run is self._owner:
            retention, self._retention, self._owner = self._retention, None, None
            if retention is not None:
                retention.close(strict=error is None)

    def _go_by(self, run: Run, values: dict[int, float]) -> None:
        self._top = {step: values.get(step, value) for step, value in self._top.items()}
        if self._retention is not None:
            self._retention.revalidated = values
        if run.best is not None and self._revalidated is not None and (step := run.best["step"]) in values:
            self._best = values[step]
            run.best = {"step": step, "metrics": run.best["metrics"] | self._revalidated[step]}

    def _forget(self, run: Run) -> None:
        self._best, self._top, run.best = None, {}, None
        if self._retention is not None and self._retention.best_record() is not None:
            self._retention.spare_best()

    def _look(self, run: Run) -> None:
        if self.monitor is None and run.default_monitor not in run.metrics:
            run.say("checkpoints: validation gives no loss, so best means last; Checkpoint(monitor=...) names a metric")
            return
        if self._improves(run):
            self._improved = True
            run.request_checkpoint(agreed=True)
        if self._keep_best > 1 and self._joins_top(run):
            run.request_checkpoint(agreed=True)

    def _joins_top(self, run: Run) -> bool:
        """Whether the metric is among the best few, which it then joins. After a crash, a step may come again."""
        value, sign = run.read_metric(self._monitored(run), type(self).__name__), self._sign(run)
        as_good = [step for step, other in self._top.items() if sign * other <= sign * value]
        if math.isnan(value) or run.step in as_good or len(as_good) >= self._keep_best:
            return False
        self._top[run.step] = self._top_value = value
        return True

    def _lean(self, state: dict[str, Any]) -> dict[str, Any]:
        if self._frozen is None:
            return state
        return self._frozen.left_out_of(state)

    def _record(self, run: Run, value: float | None) -> dict[str, Any]:
        name = self._monitored(run)
        record = {"monitor": name, "mode": self.mode or run.direction(name), "value": value}
        return record if self._data_version is None else {**record, "data": self._data_version}
