"""Runs a `Storage` in a process of its own: `python -m xltrain.storage._courier PARENT`.

In the training process, a cloud library would draw its retries' jitter from Python's global generator, so that an
outage changed what is trained. It would also hold the GIL, and leave its locks and threads to forked workers.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing.connection import Connection
from typing import Any

from xltrain._utils import stop_signals
from xltrain.storage._storage import Storage
from xltrain.storage._traffic import Traffic


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


class Courier:
    """The process starts at the first call, and again after it has been ended. One thread calls at a time."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def call(self, method: str, arguments: tuple[Any, ...], seconds: float, idle: float) -> tuple[Any, str | None]:
        """What `Storage`'s method returns, and what went wrong if it failed.

        It may take `seconds` in all, and `idle` seconds in which nothing travels.
        """
        try:
            _, line = self._running or self._start()
            line.send((method, arguments, idle))
            if not line.poll(seconds):
                problem = f"no answer in {seconds:.0f} seconds"
            elif (answer := line.recv()) is None:
                problem = f"the transfer has stalled for {idle:.0f} seconds"
            else:
                return answer  # type: ignore[no-any-return]
        except (OSError, EOFError) as error:
            problem = f"the process that talks to it has ended ({_describe(error)})"
        self.end()
        return None, problem

    def end(self) -> None:
        """Any thread may call this, which breaks off a call in progress."""
        running, self._running = self._running, None
        if running is not None:
            running[0].kill()
            running[0].wait()

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        import fsspec.config

        ours, theirs = multiprocessing.Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(os.getpid())],
                stdin=theirs.fileno(),
                # A library's own log lines may hold credentials.
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )
        self._running = running = process, ours
        ours.send((self._url, fsspec.config.conf))
        return running


def _follow(parent: int) -> None:
    """End with the parent, even in mid-upload: the next start of the run must have the copy to itself."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(0)


def _serve(parent: int) -> None:
    # A stop signal may go to all of a job's processes, and the last upload comes after it.
    for number in stop_signals.ALL:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    import fsspec.config

    line = Connection(sys.stdin.fileno())
    url, options = line.recv()
    fsspec.config.conf.update(options)
    storage = functools.cache(lambda: Storage(url))

    def answer(method: str, arguments: tuple[Any, ...]) -> tuple[Any, str | None]:
        try:
            return getattr(storage(), method)(*arguments), None
        except Exception as error:
            return None, _describe(error)

    pool = ThreadPoolExecutor(1)
    while True:
        method, arguments, idle = line.recv()
        traffic, call = Traffic(), pool.submit(answer, method, arguments)
        while wait([call], min(1, idle / 4)).not_done and traffic.idle_seconds() < idle:
            pass
        line.send(call.result() if call.done() else None)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
