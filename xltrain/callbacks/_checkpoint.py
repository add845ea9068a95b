"""When checkpoints are written, and which is the best."""

from __future__ import annotations

import copy
from time import monotonic
from typing import Any

from xltrain import _durations
from xltrain._peers import SAVE
from xltrain._settings import whole
from xltrain.callbacks._shelf import Shelf
from xltrain.callbacks._watcher import Watcher
from xltrain.engine import _monitor, _store
from xltrain.engine._session import Session, session_of
from xltrain.hooks import Run

_DEFAULT_EVERY = "15m"


class Checkpoint(Watcher):
    """Saves at each epoch's end, on a new best `monitor`, and `every` so many steps or so much time.

    Unless `every` is a duration, it also saves when 15 minutes have passed without a checkpoint.
    `keep` is how many recent checkpoints stay, besides `best.pt`.
    """

    def __init__(
        self, every: int | str | None = None, monitor: str | None = None, mode: str = "min", keep: int = 2
    ) -> None:
        super().__init__(monitor, mode)
        self.every = every
        self.keep = whole("keep", keep, 1)
        self._steps = 0 if every is None or isinstance(every, str) else whole("every", every, 1)
        self._seconds = _durations.parse("every", every if isinstance(every, str) else _DEFAULT_EVERY)
        self._shelf: Shelf | None = None
        self._owner: Run | None = None
        self._improved = False
        self._deadline = float("inf")

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        if run.stage != "train":
            return
        session = session_of(run)
        self._owner, self._best, self._improved, self._deadline = run, None, False, float("inf")
        if run.run_dir is None:
            session.console.warn(
                "no folder", "Checkpoint saves nothing, as the engine has no folder. Give it a run_dir."
            )
            return
        if self._is_blind(run):
            session.console.say("checkpoints: there is no validation, so best means last")
        record = None
        if run.rank == 0:
            self._shelf = Shelf(run.run_dir / "checkpoints", self.keep, session.console)
            self._deadline = monotonic() + self._seconds
            if session.resumed_from is not None:
                self._shelf.take_over(session.resumed_from, run.step)
                # The file is the authority: it may be newer than the checkpoint that the run resumes from.
                record = _store.best_record(self._shelf.folder)
        record = session.peers.broadcast(record)
        if record is not None and record == self._record(session, record["value"]):
            self._best = record["value"]

    def on_step_end(self, run: Run) -> None:
        if self._steps and run.step % self._steps == 0:
            session_of(run).requests.grant(SAVE)
        elif monotonic() >= self._deadline:
            self._deadline = monotonic() + self._seconds
            run.request_checkpoint()

    def on_end(self, run: Run, error: BaseException | None) -> None:
        if run is self._owner:
            shelf, self._shelf, self._owner = self._shelf, None, None
            if shelf is not None:
                shelf.close(strict=error is None)

    def _look(self, run: Run) -> None:
        session = session_of(run)
        if self.monitor is None and _monitor.name_of(session, None) not in session.metrics:
            session.console.say(
                "checkpoints: validation gives no loss, so best means last; Checkpoint(monitor=...) names a metric"
            )
        elif self._improves(run):
            self._improved = True
            session.requests.grant(SAVE)

    def _record(self, session: Session, value: float | None) -> dict[str, Any]:
        return {"monitor": _monitor.name_of(session, self.monitor), "mode": self.mode, "value": value}

    def _store(self, run: Run, state: dict[str, Any], closing: bool) -> None:
        improved, self._improved = self._improved, False
        if self._shelf is None:
            return
        session, best = session_of(run), None
        if improved or self._best is None:
            best = _with_evaluation_weights(state)
            if improved:
                best = {**best, "best": self._record(session, self._best)}
        self._shelf.put(None if closing else state, best)
        self._deadline = monotonic() + self._seconds


def _with_evaluation_weights(state: dict[str, Any]) -> dict[str, Any]:
    if not (weights := state["evaluation_weights"]):
        return state
    model = copy.copy(state["model"])
    model.update({name: value.to(model[name].dtype) for name, value in weights.items()})
    return {**state, "model": model, "trained_weights": {name: state["model"][name] for name in weights}}
