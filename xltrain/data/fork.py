"""Runs users' data code in a forked copy of this process, so that looking at the data leaves no trace in it."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import signal
import stat
import sys
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

from xltrain._utils.console import logger
from xltrain.data._worker_process import own_file_offsets

T = TypeVar("T")

_MOST_SECONDS = 60


def run_in_fork(action: Callable[[], T]) -> T | None:
    """What `action` returns, or None if it fails or hangs. A real fault shows again when the data is read."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python's, about forking beside threads.
        child = os.fork()
    if not child:
        try:
            _cut_loose(keep=theirs.fileno())
            theirs.send(action())
        finally:
            os._exit(0)
    try:
        theirs.close()
        if ours.poll(_MOST_SECONDS):
            return ours.recv()  # type: ignore[no-any-return]
        logger.info(f"data: a forked copy gave no samples in {_MOST_SECONDS} s, so the data is judged without them")
        return None
    except EOFError:
        return None
    finally:
        ours.close()
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _cut_loose(keep: int) -> None:
    """Part from all that the fork shares with its parent: garbage, threads, places in files, and connections."""
    gc.disable()
    torch.set_num_threads(1)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(2 * _MOST_SECONDS)  # The parent may be killed while it waits.
    own_file_offsets(writable_too=True)
    # Reading or writing a folder fails, so code that uses one of the parent's connections ends there.
    dead_end = os.open("/", os.O_RDONLY)
    for number in set(map(int, os.listdir("/dev/fd"))) - {1, 2, keep}:
        with contextlib.suppress(OSError):
            mode = os.fstat(number).st_mode
            if stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode):
                os.dup2(dead_end, number)
