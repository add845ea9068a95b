"""The subprocess in which `Remote` makes its network calls.

A process can be killed when a call hangs, which a thread cannot. And in the training process, a cloud library would
draw its retries' jitter from Python's global RNG, so that an outage changed what is trained. It would also hold the
GIL, and leave its locks and threads to forked data-loading workers.
"""

from __future__ import annotations

import functools
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing.connection import Connection
from time import monotonic
from typing import Any, TypeVar

from xltrain._utils.urls import without_secrets
from xltrain.storage import subprocesses

T = TypeVar("T")


class RemoteError(Exception):
    """A call to remote storage has failed. The message says why, as a clause, and holds no secret."""

    @property
    def is_missing_file(self) -> bool:
        return str(self).startswith("FileNotFoundError")


class RemoteProcess:
    """The parent's handle. The process starts at the first call, and again after a kill. One thread calls at a time."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def call(self, operation: Callable[..., T], arguments: tuple[Any, ...], timeout: float, stall_timeout: float) -> T:
        """Run the module-level function `operation(fs, root, *arguments)` in the subprocess.

        The process is killed after `timeout` seconds in all, or `stall_timeout` seconds without network traffic.
        """
        try:
            _, pipe = self._running or self._start()
            pipe.send((operation, arguments, stall_timeout))
            if not pipe.poll(timeout):
                problem = f"no answer in {timeout:.0f} seconds"
            elif (reply := pipe.recv()) is None:
                problem = f"the transfer has stalled for {stall_timeout:.0f} seconds"
            else:
                result: T
                result, failure = reply
                if failure is not None:
                    raise RemoteError(_as_clause(failure))
                return result
        except (OSError, EOFError) as error:
            problem = f"the storage subprocess has ended ({describe_error(error)})"
        self.kill()
        raise RemoteError(problem)

    def kill(self) -> None:
        """Any thread may call this. It aborts a call in progress."""
        running, self._running = self._running, None
        if running is not None:
            running[0].kill()
            running[0].wait()

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        import fsspec.config

        self._running = running = subprocesses.start(__name__)
        running[1].send((self._url, fsspec.config.conf))
        return running


def describe_error(error: Exception) -> str:
    """A library's error as the message of a `RemoteError`."""
    return _as_clause(f"{type(error).__name__}: {error}")


def _as_clause(message: str) -> str:
    return without_secrets(message).rstrip(".")


def _serve() -> None:
    """The subprocess's main loop. It replies to each call with `(result, error message)`, or None if it has stalled."""
    # It exits with the parent even in mid-upload, so that the next start of the run is the only writer of the copy.
    pipe, _ = subprocesses.connect()
    import fsspec.config

    url, options = pipe.recv()
    fsspec.config.conf.update(options)
    connect = functools.cache(lambda: fsspec.core.url_to_fs(url))

    def run(operation: Callable[..., object], arguments: tuple[Any, ...]) -> tuple[object, str | None]:
        try:
            return operation(*connect(), *arguments), None
        except Exception as error:
            return None, f"{type(error).__name__}: {error}"  # The parent removes secrets, as it knows more of them.

    pool = ThreadPoolExecutor(1)
    while True:
        operation, arguments, stall_timeout = pipe.recv()
        traffic, call = _TrafficMonitor(), pool.submit(run, operation, arguments)
        while wait([call], min(1, stall_timeout / 4)).not_done and traffic.idle_seconds() < stall_timeout:
            pass
        pipe.send(call.result() if call.done() else None)


class _TrafficMonitor:
    """Tells a stalled transfer from a slow one, by the kernel's count of the bytes on this process's TCP connections.

    fsspec's progress callbacks can't: some file systems make none, and s3fs may send 500 MB before its first.
    """

    def __init__(self) -> None:
        self._counts = subprocesses.bytes_by_connection()
        self._new_bytes = 0
        self._last_progress = monotonic()

    def idle_seconds(self) -> float:
        """The time since the transfer last made progress; 0 where the system has no counts. Poll it every second."""
        before, self._counts = self._counts, subprocesses.bytes_by_connection()
        self._new_bytes += sum(count - before.get(inode, 0) for inode, count in self._counts.items())
        if self._new_bytes >= subprocesses.MIN_PROGRESS_BYTES or not any(self._counts.values()):
            self._new_bytes, self._last_progress = 0, monotonic()
        return monotonic() - self._last_progress


if __name__ == "__main__":
    _serve()
