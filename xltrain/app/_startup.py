"""What a process sets up for itself before it runs a job: the user's project, and quick imports."""

from __future__ import annotations

import contextlib
import gc
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from xltrain._utils import redaction

SECRET_PREFIX = "XLTRAIN_SECRET_"
"""Of the variables that hold the secrets of typed URLs."""


def enter(project: Path) -> None:
    """Make the project's modules importable, here and in every process started from here."""
    folder = str(project)
    if folder not in sys.path:
        sys.path.insert(0, folder)
    inherited = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    if folder not in inherited:
        os.environ["PYTHONPATH"] = os.pathsep.join([folder, *inherited])


@contextlib.contextmanager
def holding_secrets() -> Iterator[None]:
    """One command's secrets must not stand in for the next one's."""
    before = set(os.environ)
    try:
        yield
    finally:
        redaction.forget()
        for name in set(os.environ) - before:
            if name.startswith(SECRET_PREFIX):
                del os.environ[name]


def threads_each(processes: int) -> int:
    """The cores that each of `processes` gets, so that their thread pools don't fight over them."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    return max(cores // processes, 1)


def program() -> str:
    """What the user types to start xltrain."""
    if Path(sys.argv[0]).name == "xltrain":
        return "xltrain"
    return f"{shlex.quote(sys.orig_argv[0])} -m xltrain"


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector: imports make many objects and no garbage, and it would scan them again and again."""
    if not gc.isenabled():
        yield
        return
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        # What a large library has made lives as long as the process, so later collections can skip it too.
        if len(sys.modules) > modules + 100:
            gc.freeze()
        gc.enable()
