"""How a command ends: its exit status and its error message."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Callable

from xltrain._utils import stop_signals
from xltrain._utils.redaction import redacted
from xltrain.errors import ConfigError, Interrupted, XltrainError

FAILED = 1
REFUSED = 2
INTERRUPTED = tuple(128 + number for number in stop_signals.ALL)
_PLUMBING = ("xltrain.app", "hydra.")


def complain(text: str) -> None:
    with contextlib.suppress(OSError):
        print(redacted(text), file=sys.stderr, flush=True)


def exit_status(command: Callable[[], int], tell: Callable[[str], None] = complain) -> int:
    """Run `command`. xltrain's own errors say all that there is to say, so only others get a traceback."""
    try:
        return command()
    except Interrupted as interruption:
        return 128 + interruption.signal
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except ConfigError as error:
        tell(_describe(error))
        return REFUSED
    except Exception as error:
        tell(_describe(error))
        return FAILED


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
