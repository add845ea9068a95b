"""When checkpoints are written, and which is the best."""

from __future__ import annotations

import math
from concurrent.futures import Future
from time import monotonic
from typing import Any

from xltrain import _durations
from xltrain._settings import whole
from xltrain.callbacks._watcher import Watcher
from xltrain.checkpoint import Retention, with_evaluation_weights
from xltrain.hooks import Run, Snapshot

_DEFAULT_SECONDS = 15 * 60.0


class Checkpoint(Watcher):
    """Saves at each epoch's end, on a new best `monitor`, and `every` so often.

    Args:
        every: A number of steps, or a duration such as `"10m"`. Unless it is a duration, the run also saves when
            15 minutes have passed without a checkpoint.
        monitor: The metric that chooses `best.pt`; by default, the first validation loader's loss.
        mode: `"min"` if its lowest value is the best, `"max"` if its highest.
        keep: How many recent checkpoints stay, besides `best.pt`.
    """

    def __init__(
        self, every: int | str | None = None, monitor: str | None = None, mode: str = "min", keep: int = 2
    ) -> None:
        super().__init__(monitor, mode)
        self.every = every
        self.keep = whole("keep", keep, 1)
        self._steps, self._seconds = 0, _DEFAULT_SECONDS
        if isinstance(every, str):
            self._seconds = _durations.parse("every", every)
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
        self._owner, self._best, self._improved, self._deadline = run, None, False, math.inf
        if run.run_dir is None:
            return
        if self._is_blind(run):
            run.say("checkpoints: there is no validation, so best means last")
        record = best = None
        if run.rank == 0:
            self._retention = Retention(run, self.keep)
            self._deadline = monotonic() + self._seconds
            if run.resumed_from is not None:
                # The file is the authority: it may be newer than the checkpoint that the run resumes from.
                record, best = self._retention.best_record(), self._retention.best_so_far()
        record, best = run.broadcast((record, best))
        if record is not None and record == self._record(run, record["value"]):
            self._best, run.best = record["value"], best

    def on_step_end(self, run: Run) -> None:
        if self._steps and run.step % self._steps == 0:
            run.request_checkpoint(agreed=True)
        elif monotonic() >= self._deadline:
            self._deadline = monotonic() + self._seconds
            run.request_checkpoint()

    def on_save(self, run: Run, snapshot: Snapshot) -> Future[None] | None:
        improved, self._improved = self._improved, False
        if improved:
            run.best = {"step": run.step, "metrics": dict(run.metrics)}
        if self._retention is None:
            return None
        last = best = None
        if snapshot.resumable:
            last = snapshot.state
        if improved:
            best = {**with_evaluation_weights(snapshot.state), "best": self._record(run, self._best)}
        elif self._best is None:
            best = with_evaluation_weights(snapshot.state)
        writing = self._retention.put(last, best)
        self._deadline = monotonic() + self._seconds
        return writing

    def on_end(self, run: Run, error: BaseException | None) -> None:
        if run is self._owner:
            retention, self._retention, self._owner = self._retention, None, None
            if retention is not None:
                retention.close(strict=error is None)

    def _look(self, run: Run) -> None:
        if self.monitor is None and run.default_monitor not in run.metrics:
            run.say("checkpoints: validation gives no loss, so best means last; Checkpoint(monitor=...) names a metric")
        elif self._improves(run):
            self._improved = True
            run.request_checkpoint(agreed=True)

    def _record(self, run: Run, value: float | None) -> dict[str, Any]:
        return {"monitor": self._monitored(run), "mode": self.mode, "value": value}
