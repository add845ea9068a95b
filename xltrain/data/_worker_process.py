"""The life of a DataLoader's worker process: it survives what the trainer must save from, and never outlives it.

This file uses private names of `torch.utils.data`.
"""

from __future__ import annotations

import contextlib
import fcntl
import math
import mmap
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import stat
import threading
import time
from collections.abc import Iterator
from typing import Any

from torch.utils.data._utils import signal_handling

from xltrain._utils import stop_signals
from xltrain.data.scope import engine_is_reading

_WATCHER = "xltrain-parent"
_SAVING_SECONDS = 30
_FAREWELL_SECONDS = 3

# A byte for each run in progress, which its forked workers can still see change.
_runs: list[mmap.mmap] = []


@contextlib.contextmanager
def starting(loader: Any) -> Iterator[None]:
    """The loader's workers that start in here hold stop signals back until they are ready for them."""
    method = (loader.multiprocessing_context or multiprocessing).get_start_method()
    if method == "forkserver":
        # A server that started in here would pass the mask on to every later process, the user's too.
        multiprocessing.forkserver.ensure_running()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals.ALL)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextlib.contextmanager
def protecting_hidden_workers() -> Iterator[None]:
    """For the length of a run. After it, workers that the engine cannot reach must obey SIGTERM again."""
    flag = mmap.mmap(-1, 1)
    flag[0] = 1
    _runs.append(flag)
    try:
        yield
    finally:
        flag[0] = 0
        _runs.remove(flag)


def outlive_signals() -> None:
    """In a worker: give the trainer time to save after a signal to the whole group, and end if it is gone."""
    if any(thread.name == _WATCHER for thread in threading.enumerate()):
        return
    parent, deadline = os.getppid(), [math.inf]
    trainer = getattr(multiprocessing.parent_process(), "pid", None)

    def note(number: int, frame: object) -> None:
        if _runs and not _runs[0][0]:
            os._exit(0)
        deadline[0] = min(deadline[0], time.monotonic() + _SAVING_SECONDS)

    def watch() -> None:
        with contextlib.suppress(OSError):
            while os.getppid() == parent and time.monotonic() < deadline[0]:
                # If the trainer was killed as this worker started, `parent` is already whoever adopted it.
                os.kill(trainer or parent, 0)
                time.sleep(0.5)
        os._exit(0)

    # Unlike a mask or SIG_IGN, a handler is not passed on to the programs that a dataset runs.
    for number in stop_signals.to_handle():
        signal.signal(number, note)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals.ALL)
    threading.Thread(target=watch, name=_WATCHER, daemon=True).start()


def _after_fork() -> None:
    """Reach the workers of a DataLoader that is hidden inside another iterable, right after torch sets them up."""
    if engine_is_reading():
        torchs_own = signal_handling._set_worker_signal_handlers

        def both() -> None:
            torchs_own()
            outlive_signals()

        signal_handling._set_worker_signal_handlers = both


os.register_at_fork(after_in_child=_after_fork)


def own_file_offsets(writable_too: bool = False) -> None:
    """In a worker: reopen the files that came with the fork, as parent and siblings share one position in each."""
    modes = {os.O_RDONLY: "rb", os.O_RDWR: "r+b"} if writable_too else {os.O_RDONLY: "rb"}
    with contextlib.suppress(FileNotFoundError):
        for number in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                mode = modes.get(fcntl.fcntl(number, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND))
                if number > 2 and mode and stat.S_ISREG(os.fstat(number).st_mode):
                    with open(f"/proc/self/fd/{number}", mode, buffering=0) as own:
                        own.seek(os.lseek(number, 0, os.SEEK_CUR))
                        os.dup2(own.fileno(), number, os.get_inheritable(number))


def end(iterator: Any, abruptly: bool) -> None:
    """Shut down a DataLoader iterator's workers, and kill those that are stuck."""

    def kill() -> None:
        for worker in iterator._workers:
            worker.kill()

    if iterator._worker_pids_set:  # While it is, torch takes a worker's death for an error.
        signal_handling._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False
    timer = threading.Timer(0 if abruptly else _FAREWELL_SECONDS, kill)
    timer.start()
    try:
        iterator._shutdown_workers()
    finally:
        timer.cancel()
        timer.join()
