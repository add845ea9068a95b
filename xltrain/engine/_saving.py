"""Hands a run's state to the callback that writes checkpoints."""

from __future__ import annotations

import contextlib
from typing import Any

from xltrain._peers import SAVE
from xltrain.engine import _state
from xltrain.engine._session import Session
from xltrain.errors import XltrainError

State = dict[str, Any]


class Saver:
    """All processes must call each method together."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._stores = session.hooks("_store") if session.run.run_dir is not None else []
        self._saved_at: int | None = None
        self._evaluation_alters = False

    def begin(self) -> None:
        """The present step needs no saving: it is the first, or the one that the run resumes from."""
        session = self._session
        self._saved_at = session.run.step
        self._evaluation_alters = any(session.peers.gather(bool(session.hooks("on_eval_start"))))

    def is_behind(self) -> bool:
        return self._saved_at != self._session.run.step

    def save(self, state: State | None = None, closing: bool = False) -> None:
        session = self._session
        session.requests.take(SAVE)
        self._saved_at = session.run.step
        if not self._stores:
            return
        activity, session.activity = session.activity, "saving a checkpoint"
        state = _state.collect(session.training) if state is None else state
        session.journal.flush()
        for store in self._stores:
            store(session.run, state, closing)
        session.activity = activity

    def save_best(self) -> None:
        """Keep the weights if the run's closing validation found them the best, but not as a place to resume from."""
        if self._session.requests.take(SAVE):
            self.save(closing=True)

    def before_validation(self) -> State | None:
        """The state to `rescue` from a broken-off validation, if an `on_eval_start` may have changed it by then."""
        needed = self._evaluation_alters and self._stores and self.is_behind()
        return _state.collect(self._session.training) if needed else None

    def rescue(self, state: State | None = None) -> None:
        """Save the steps made so far, on the way out of a failure that left the state whole."""
        if self.is_behind():
            with contextlib.suppress(XltrainError):
                self.save(state)
