"""What a run tells its user: plain lines, and warnings once per cause."""

from __future__ import annotations

import contextlib
import logging
import sys
import warnings

from xltrain._secrets import redacted
from xltrain.errors import XltrainWarning

CLEAR_LINE = "\r\x1b[K"


class _Stdout(logging.Handler):
    """Writes to whatever `sys.stdout` is at the time, over the progress bar if there is one."""

    def emit(self, record: logging.LogRecord) -> None:
        # The warnings module has shown warnings already; they are logged for the sake of log files.
        if record.levelno == logging.WARNING:
            return
        stream = sys.stderr if record.levelno >= logging.ERROR else sys.stdout
        try:
            stream.write((CLEAR_LINE if stream.isatty() else "") + record.getMessage() + "\n")
            stream.flush()
        except OSError:
            pass  # A closed pipe or a full disk must not end the training.


def _redact(record: logging.LogRecord) -> bool:
    with contextlib.suppress(TypeError, ValueError):  # The handler reports arguments that don't fit their message.
        record.msg, record.args = redacted(record.getMessage()), ()
    if record.exc_info:
        record.exc_text = redacted(logging.Formatter().formatException(record.exc_info))
    return True


def redact_logs() -> None:
    """Keep secrets out of all that the root logger writes, whichever library has logged it."""
    for handler in logging.getLogger().handlers:
        handler.addFilter(_redact)


logger = logging.getLogger("xltrain")
logger.addFilter(_redact)
logger.setLevel(logger.level or logging.INFO)
logger.addHandler(_Stdout())
logger.propagate = False


class Console:
    """The voice of one run on one process. Only rank 0 says plain lines."""

    def __init__(self, rank: int = 0) -> None:
        self._rank = rank
        self._said: set[str] = set()
        self.warnings: dict[str, str] = {}

    def say(self, line: str) -> None:
        """Print a line, unless this run has printed it before."""
        if self._rank == 0 and line not in self._said:
            self._said.add(line)
            logger.info(line)

    def warn(self, cause: str, text: str) -> None:
        """Warn, unless this run has warned of `cause` before."""
        cause, text = redacted(cause), redacted(text)  # Checkpoints keep both.
        if cause not in self.warnings:
            self.warnings[cause] = text
            logger.warning(text)
            warnings.warn(text, XltrainWarning, stacklevel=2)


def counted(number: int, noun: str) -> str:
    """`1 batch`, `1,200 batches`."""
    plural = "es" if noun.endswith(("ch", "s")) and noun != "epoch" else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"
