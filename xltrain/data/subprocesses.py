"""The child processes in which users' data code runs.

`run_in_fork` inspects data in a throwaway copy of the trainer, so that doing so leaves no trace in the user's objects.
The rest is for DataLoader workers: they survive a stop signal until the trainer has saved, and never outlive it.
"""

from __future__ import annotations

import contextlib
import fcntl
import gc
import math
import mmap
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import stat
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from xltrain._compat.data_loader import after_worker_signal_handlers
from xltrain._utils import stop_signals
from xltrain._utils.console import logger
from xltrain.data.scope import engine_is_reading

T = TypeVar("T")

_FORK_TIMEOUT_SECONDS = 60
_SAVE_TIMEOUT_SECONDS = 30
"""How long a worker lives on after a stop signal."""
_MONITOR_THREAD = "xltrain-parent"

_active_runs: list[mmap.mmap] = []
"""A byte of shared memory for each run in progress, in which its forked workers see when it has ended."""


def run_in_fork(action: Callable[[], T]) -> T | None:
    """What `action` returns in a fork, or None if it fails or hangs. A real fault shows again when the data is read."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python's, about forking beside threads.
        child = os.fork()
    if not child:
        try:
            _isolate_from_parent(keep=sender.fileno())
            sender.send(action())
        finally:
            os._exit(0)
    try:
        sender.close()
        if receiver.poll(_FORK_TIMEOUT_SECONDS):
            return receiver.recv()  # type: ignore[no-any-return]
        logger.info(
            f"data: a forked copy gave no samples in {_FORK_TIMEOUT_SECONDS} s, so the data is judged without them"
        )
        return None
    except EOFError:
        return None
    finally:
        receiver.close()
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _isolate_from_parent(keep: int) -> None:
    """Give up all that a fork shares with its parent (garbage, threads, file offsets, connections) but pipe `keep`."""
    gc.disable()
    torch.set_num_threads(1)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(2 * _FORK_TIMEOUT_SECONDS)  # The parent may be killed while it waits.
    reopen_inherited_files(writable_too=True)
    # Reading or writing a folder fails, so code that uses one of the parent's connections ends there.
    folder = os.open("/", os.O_RDONLY)
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - {1, 2, keep}:
        with contextlib.suppress(OSError):
            mode = os.fstat(descriptor).st_mode
            if stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode):
                os.dup2(folder, descriptor)


def reopen_inherited_files(writable_too: bool = False) -> None:
    """In a fork: get a private offset in each open file, which would otherwise be shared with parent and siblings."""
    modes = {os.O_RDONLY: "rb", os.O_RDWR: "r+b"} if writable_too else {os.O_RDONLY: "rb"}
    with contextlib.suppress(FileNotFoundError):
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                mode = modes.get(fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND))
                if descriptor > 2 and mode and stat.S_ISREG(os.fstat(descriptor).st_mode):
                    with open(f"/proc/self/fd/{descriptor}", mode, buffering=0) as own:
                        own.seek(os.lseek(descriptor, 0, os.SEEK_CUR))
                        os.dup2(own.fileno(), descriptor, os.get_inheritable(descriptor))


@contextlib.contextmanager
def blocking_stop_signals(loader: DataLoader[Any]) -> Iterator[None]:
    """Workers that the loader starts in here inherit blocked stop signals, until they call `defer_stop_signals`."""
    method = (loader.multiprocessing_context or multiprocessing).get_start_method()
    if method == "forkserver":
        # A server that started in here would pass the mask on to every later process, the user's too.
        multiprocessing.forkserver.ensure_running()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals.ALL)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def defer_stop_signals() -> None:
    """In a worker: give the trainer time to save after a signal to the whole process group, and exit if it is gone."""
    if any(thread.name == _MONITOR_THREAD for thread in threading.enumerate()):
        return
    parent, deadline = os.getppid(), math.inf
    trainer = getattr(multiprocessing.parent_process(), "pid", None)

    def on_signal(number: int, frame: object) -> None:
        nonlocal deadline
        if _active_runs and not _active_runs[0][0]:
            os._exit(0)
        deadline = min(deadline, time.monotonic() + _SAVE_TIMEOUT_SECONDS)

    def monitor() -> None:
        with contextlib.suppress(OSError):
            while os.getppid() == parent and time.monotonic() < deadline:
                # If the trainer was killed as this worker started, `parent` is already whoever adopted it.
                os.kill(trainer or parent, 0)
                time.sleep(0.5)
        os._exit(0)

    # Unlike a mask or SIG_IGN, a handler is not passed on to the programs that a dataset runs.
    for number in stop_signals.to_handle():
        signal.signal(number, on_signal)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals.ALL)
    threading.Thread(target=monitor, name=_MONITOR_THREAD, daemon=True).start()


@contextlib.contextmanager
def protecting_hidden_workers() -> Iterator[None]:
    """Spans a run. The engine cannot end the workers of a wrapped DataLoader, so after it they obey SIGTERM again."""
    is_running = mmap.mmap(-1, 1)
    is_running[0] = 1
    _active_runs.append(is_running)
    try:
        yield
    finally:
        is_running[0] = 0
        _active_runs.remove(is_running)


def _after_fork() -> None:
    """Reach the workers of a wrapped DataLoader, which cannot be given a `worker_init_fn`."""
    if engine_is_reading():
        after_worker_signal_handlers(defer_stop_signals)


os.register_at_fork(after_in_child=_after_fork)
