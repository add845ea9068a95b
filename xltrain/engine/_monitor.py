"""Looks up the metric that a checkpoint, early stopping or a plateau schedule goes by."""

from __future__ import annotations

import difflib

from xltrain._direction import higher_is_better, lower_is_better
from xltrain.engine._session import Session
from xltrain.errors import ConfigError


def name_of(session: Session, monitor: str | None) -> str:
    return monitor or session.training.validation.default_monitor


def check_mode(session: Session, monitor: str | None, mode: str, user: str) -> None:
    """Warn if the metric's name suggests that the worst value would be taken for the best."""
    name = name_of(session, monitor)
    if (higher_is_better if mode == "min" else lower_is_better)(name.rpartition("/")[2]):
        extreme, other = ("lowest", "max") if mode == "min" else ("highest", "min")
        session.console.warn(
            f"{user} mode",
            f"{user} has mode={mode}, so it takes the {extreme} {name} for the best. If that isn't meant, give it "
            f"mode={other}.",
        )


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
