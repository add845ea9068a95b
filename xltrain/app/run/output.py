"""What the command line adds to a run's output: its log file, short warnings, and the final results."""

from __future__ import annotations

import collections
import contextlib
import logging
import re
import shlex
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from xltrain._utils import redaction
from xltrain._utils.console import CLEAR_LINE, counted, logger, redact_logs
from xltrain.app.config.job import Job
from xltrain.app.config.overrides import quoted
from xltrain.app.process import print_error
from xltrain.errors import XltrainWarning
from xltrain.storage.run_folder import RunFolder

# Hydra sets the root logger to INFO, at which these libraries log every request.
_VERBOSE_LIBRARIES = ("aiobotocore", "alembic", "botocore", "httpcore", "httpcore2", "httpx", "httpx2", "urllib3")
_TOO_MANY_WORKERS = re.compile(r"This DataLoader will create (\d+) worker.* in current system is (\d+)")


@contextlib.contextmanager
def run_logging(rank: int) -> Iterator[None]:
    """Copy xltrain's log to Hydra's log file, and show its warnings on rank 0 only, without source lines."""
    files = [handler for handler in logging.getLogger().handlers if isinstance(handler, logging.FileHandler)]
    original = warnings.showwarning
    shown: set[str] = set()

    def show(message: Warning | str, category: type[Warning], *location: Any, **more: Any) -> None:
        # Python forgets what it has shown whenever a library changes the filters.
        if str(message) in shown:
            return
        shown.add(str(message))
        workers = _TOO_MANY_WORKERS.match(str(message))
        if workers:
            if rank == 0:
                logger.info(f"data: {workers[1]} workers share {counted(int(workers[2]), 'core')}; fewer may be faster")
        elif not issubclass(category, XltrainWarning):
            original(message, category, *location, **more)
        elif rank == 0 and sys.stderr.isatty():
            print_error(f"{CLEAR_LINE}Warning: {message}")
        elif rank == 0:
            print_error(f"Warning: {message}")

    warnings.showwarning = show
    _quiet_verbose_libraries()
    for file in files:
        logger.addHandler(file)
    try:
        with _redacted_output():
            yield
    except Exception:
        for file in files:
            file.handle(logger.makeRecord(logger.name, logging.ERROR, "", 0, "The run failed.", (), sys.exc_info()))
        raise
    finally:
        warnings.showwarning = original
        for file in files:
            logger.removeHandler(file)


def print_results(
    job: Job, metrics: Mapping[str, float | None], steps: Mapping[str, int], best: Mapping[str, Any] | None = None
) -> None:
    """Print a table for each step that metrics come from. `steps` has that by prefix, and under `""` for the rest."""
    shown = {name: _format_metric(value) for name, value in metrics.items() if not name.startswith(("perf/", "epoch/"))}
    width, tables = max(map(len, shown), default=0), collections.defaultdict(list)
    for name, text in shown.items():
        prefix = re.split("[/_]", name)[0]  # A LightningModule's names are like `test_loss`.
        tables[steps.get(prefix, steps[""])].append(f"  {name:<{width}}  {text}")
    for step, lines in tables.items():
        logger.info("\n".join([f"Results at step {step:,}", *lines]))
    if not shown:
        logger.info("No metrics were logged.")
    if best is not None:
        validated = [
            f"  {name} {_format_metric(value)}" for name, value in best["metrics"].items() if name.startswith("val/")
        ]
        logger.info(f"Best checkpoint: step {best['step']:,}{''.join(validated)}")
    logger.info(f"Curves: tensorboard --logdir {shlex.quote(display_path(job, job.folder))}")


def print_resume_command(job: Job) -> None:
    if RunFolder(job.folder).has_checkpoint():
        override = shlex.quote(f"resume={quoted(display_path(job, job.folder))}")
        logger.info(f"To carry on: {job.program} {override}")
    else:
        logger.info("The run was interrupted before its first checkpoint.")


def display_path(job: Job, path: Path) -> str:
    """`path` relative to the folder that the command was typed in, if it lies there."""
    if path.is_relative_to(job.project):
        return str(path.relative_to(job.project))
    return str(path)


def _quiet_verbose_libraries() -> None:
    """A level that the user has set for one of them is kept, as is `hydra.verbose`."""
    for library in map(logging.getLogger, _VERBOSE_LIBRARIES):
        if library.level == logging.NOTSET and library.getEffectiveLevel() == logging.INFO:
            library.setLevel(logging.WARNING)


def _format_metric(value: float | None) -> str:
    if value is None:
        return "nan"
    return f"{value:.5g}"


@contextlib.contextmanager
def _redacted_output() -> Iterator[None]:
    redact_logs()
    with contextlib.ExitStack() as stack:
        if redaction.registered_secrets():
            stack.enter_context(contextlib.redirect_stdout(_RedactingStream(sys.stdout)))  # type: ignore[type-var]
            stack.enter_context(contextlib.redirect_stderr(_RedactingStream(sys.stderr)))  # type: ignore[type-var]
        yield


class _RedactingStream:
    """Redacts secrets from stdout or stderr. A sweep's job writes these into its folder, and so its remote copy."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redaction.redacted(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
