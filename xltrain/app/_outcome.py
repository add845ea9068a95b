"""How a command ends: its exit status, its error message, and the status in its summary."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from xltrain import _stop_signals
from xltrain.errors import ConfigError, Interrupted, XltrainError

FAILED = 1
REFUSED = 2
INTERRUPTED = tuple(128 + number for number in _stop_signals.ALL)
_PLUMBING = ("xltrain.app", "hydra.")


def complain(text: str) -> None:
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr, flush=True)


def exit_status(command: Callable[[], int], tell: Callable[[str], None] = complain) -> int:
    """Run `command`. xltrain's own errors say all that there is to say, so only others get a traceback."""
    try:
        return command()
    except Interrupted as interruption:
        return 128 + interruption.signal
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        tell(_describe(error))
        return REFUSED if isinstance(error, ConfigError) else FAILED


def _describe(error: Exception) -> str:
    brief = os.environ.get("HYDRA_FULL_ERROR") != "1"
    if brief and isinstance(error, XltrainError):
        return f"Error: {error}"
    import traceback

    # The frames between the command line and the user's code are the same every time.
    frames = error.__traceback__
    while brief and frames and frames.tb_next and frames.tb_frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def mark_failed(folder: Path, error: str) -> None:
    """Record in `summary.json` a failure that the engine could not."""
    mark(folder, status="failed", reason="error", error=error)


def mark(folder: Path, **fields: object) -> None:
    """Set fields of `summary.json`, starting one if there is none."""
    from xltrain._folder import read_summary, write_summary

    blank = {"format": 1, "steps": 0, "seconds": 0.0, "epochs": [], "metrics": {}, "warnings": []}
    # A full disk must not hide the error that is being reported.
    with contextlib.suppress(OSError):
        write_summary(folder, {**(read_summary(folder) or blank), **fields})
