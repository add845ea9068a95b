"""Console output: the `xltrain` logger, a run's rank-aware `Console`, and helpers for wording messages."""

from __future__ import annotations

import contextlib
import difflib
import logging
import sys
import warnings
from collections.abc import Iterable, Mapping

from xltrain._utils.redaction import redacted
from xltrain.errors import XltrainWarning

CLEAR_LINE = "\r\x1b[K"


class _ConsoleHandler(logging.Handler):
    """Writes to whatever `sys.stdout` is at the time, over the progress bar if there is one."""

    notebook_bar_width = 0

    def emit(self, record: logging.LogRecord) -> None:
        # The warnings module has shown warnings already; they are logged for the sake of log files.
        if record.levelno == logging.WARNING:
            return
        stream = sys.stderr if record.levelno >= logging.ERROR else sys.stdout
        try:
            if self.notebook_bar_width:
                show_in_notebook("")
            stream.write((CLEAR_LINE if stream.isatty() else "") + record.getMessage() + "\n")
            stream.flush()
        except OSError:
            pass  # A closed pipe or a full disk must not end the training.


def in_notebook() -> bool:
    """Whether this process is an IPython kernel, as under Jupyter, Colab and VS Code."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def show_in_notebook(line: str) -> None:
    """Replace the progress bar with `line`. Notebooks know no `CLEAR_LINE`, so spaces cover the old one."""
    sys.stdout.write("\r" + line.ljust(_handler.notebook_bar_width) + ("" if line else "\r"))
    sys.stdout.flush()
    _handler.notebook_bar_width = len(line)


def _redact(record: logging.LogRecord) -> bool:
    """A logging filter that lets every record through, with its secrets redacted."""
    with contextlib.suppress(TypeError, ValueError):  # The handler reports arguments that don't fit their message.
        record.msg, record.args = redacted(record.getMessage()), ()
    if record.exc_info:
        record.exc_text = redacted(logging.Formatter().formatException(record.exc_info))
    return True


def redact_logs() -> None:
    """Keep secrets out of all that the root logger writes, whichever library has logged it."""
    for handler in logging.getLogger().handlers:
        handler.addFilter(_redact)


_handler = _ConsoleHandler()
logger = logging.getLogger("xltrain")
logger.addFilter(_redact)
logger.setLevel(logger.level or logging.INFO)
logger.addHandler(_handler)
logger.propagate = False


class Console:
    """Rank-aware logger that warns once for each cause. Only rank 0 prints plain lines."""

    def __init__(self, rank: int = 0) -> None:
        self._rank = rank
        self._printed: set[str] = set()
        self.warnings: dict[str, str] = {}
        """The text of each warning so far, by its cause."""

    def say(self, line: str) -> None:
        """Print a line, unless this run has printed it before."""
        if self._rank == 0 and line not in self._printed:
            self._printed.add(line)
            logger.info(line)

    def warn(self, text: str, *, cause: str) -> None:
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


def first_few(names: list[str], most: int = 3) -> str:
    """The first few names, and how many more there are."""
    if len(names) <= most:
        return ", ".join(names)
    return f"{', '.join(names[:most])} and {len(names) - most} more"


def nearest(
    name: str, names: Iterable[str], cutoff: float = 0.6, synonyms: Mapping[str, str] | None = None
) -> str | None:
    """For "did you mean": the closest of `names`, ignoring case, or None if none is as similar as `cutoff` (0 to 1).

    `synonyms` maps other libraries' names to xltrain's.
    """
    by_folded = {each.casefold(): each for each in names}
    if synonyms and synonyms.get(name) in by_folded:
        return synonyms[name]
    matches = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=cutoff)
    if not matches and len(name) > 1:
        matches = [each for each in by_folded if name.casefold() in each]
    if not matches:
        return None
    return by_folded[matches[0]]
