"""What the command line adds to a run's output: its log file, short warnings, and the closing lines."""

from __future__ import annotations

import contextlib
import logging
import re
import shlex
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from xltrain._console import CLEAR_LINE, logger
from xltrain.app import _torchrun
from xltrain.app._job import Job
from xltrain.app._outcome import complain
from xltrain.app._quoting import quoted
from xltrain.errors import XltrainWarning


@contextlib.contextmanager
def speaking() -> Iterator[None]:
    """Copy xltrain's lines to Hydra's log file, and show its warnings from rank 0 alone, without source lines."""
    files = [handler for handler in logging.getLogger().handlers if isinstance(handler, logging.FileHandler)]
    usual = warnings.showwarning
    shown: set[str] = set()

    def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        # Python forgets what it has shown whenever a library changes the filters.
        if str(message) in shown:
            return
        shown.add(str(message))
        if not issubclass(category, XltrainWarning):
            usual(message, category, *place, **more)
        elif _torchrun.rank() == 0:
            complain(f"{CLEAR_LINE if sys.stderr.isatty() else ''}Warning: {message}")

    warnings.showwarning = show
    for file in files:
        logger.addHandler(file)
    try:
        yield
    except Exception:
        for file in files:
            file.handle(logger.makeRecord(logger.name, logging.ERROR, "", 0, "The run failed.", (), sys.exc_info()))
        raise
    finally:
        warnings.showwarning = usual
        for file in files:
            logger.removeHandler(file)


def say(line: str) -> None:
    if _torchrun.rank() == 0:
        logger.info(line)


def results(job: Job, metrics: Mapping[str, float | None]) -> None:
    shown = {name: value for name, value in metrics.items() if not name.startswith(("perf/", "epoch/"))}
    width = max(map(len, shown), default=0)
    rows = [f"  {name:<{width}}  {float('nan') if value is None else value:.5g}" for name, value in shown.items()]
    say("\n".join(["Results", *rows]) if rows else "No metrics were logged.")
    say(f"Curves: tensorboard --logdir {shlex.quote(nearby(job, job.folder))}")


def how_to_resume(job: Job) -> None:
    if any(job.folder.glob("checkpoints/*.pt")):
        override = shlex.quote(f"resume={quoted(nearby(job, job.folder))}")
        say(f"To carry on: {job.program} {override}")
    else:
        say("The run was interrupted before its first checkpoint.")


def nearby(job: Job, path: Path) -> str:
    """`path` as seen from the folder that the command was typed in."""
    return str(path.relative_to(job.project) if path.is_relative_to(job.project) else path)


def file_name(name: str) -> str:
    """A loader's name as one part of a path."""
    return re.sub(r"^\.|[/\\%\0]", lambda match: f"%{ord(match[0]):02X}", name)
