"""Looks up the metric that a checkpoint, early stopping or a plateau schedule goes by."""

from __future__ import annotations

import difflib

from xltrain.engine._session import Session
from xltrain.errors import ConfigError


def name_of(session: Session, monitor: str | None) -> str:
    return monitor or session.training.validation.default_monitor


def read(session: Session, monitor: str | None, user: str) -> float:
    """The latest value of `monitor`; by default, of the first validation loader's loss."""
    name = name_of(session, monitor)
    session.log({})  # An earlier callback may have just logged it.
    if name not in session.metrics and not name.startswith("val/"):
        session.training.log()  # A training metric may not have been logged yet.
    if name not in session.metrics:
        known = sorted(session.metrics)
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)
        raise ConfigError(
            f"{user} monitors {name!r}, but the run's metrics are: {', '.join(known) or 'none'}. "
            + (f"Try monitor={nearest[0]!r}." if nearest else "Return a loss or a metric from eval_step.")
        )
    return session.metrics[name]
