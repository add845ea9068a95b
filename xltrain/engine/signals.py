"""Handles stop signals such as SIGTERM, and runs the watchdog that ends a wait for a stuck loader.

The watchdog is a thread. It interrupts the main thread with a signal, whose handler raises the error there.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from time import monotonic

from xltrain._utils import stop_signals
from xltrain._utils.console import logger
from xltrain.distributed.comm import LoaderWait, SyncedFlags
from xltrain.errors import Interrupted, StallError
from xltrain.settings import format_duration

# Ignored by default, and claimed by neither Slurm nor test runners, as SIGUSR1, SIGUSR2 and SIGALRM are.
_WAKE_SIGNAL = signal.SIGURG
_LOADER_GRACE_SECONDS = 2.0
"""After a stop signal, how long the run still waits for a batch."""
_UNRESPONSIVE_SECONDS = 10.0
"""How long the watchdog tries to interrupt the main thread before it ends the process."""


class SignalGuard:
    """Turns a stop signal into a request to save and stop, and interrupts a wait for a batch that is too long.

    Python delivers signals to the main thread only, so on any other this does nothing.
    """

    def __init__(self, flags: SyncedFlags, loader_wait: LoaderWait, rank: int, timeout: float) -> None:
        self.defers_signals = False
        """Whether a signal waits for the end of the step. Before training there is nothing to save, so it raises."""
        self.before_exit: Callable[[BaseException], object] | None = None
        """Called when a wait cannot be interrupted, just before the process exits."""
        self._flags = flags
        self._loader_wait = loader_wait
        self._rank = rank
        self._timeout = timeout
        self._pid = os.getpid()
        self._received: tuple[int, float] | None = None
        """The stop signal that counts, and when it came."""
        self._all_received: set[int] = set()

    @contextlib.contextmanager
    def guarding(self, handles_signals: bool) -> Iterator[None]:
        """Run the watchdog during the block; with `handles_signals`, also handle the stop signals."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        handlers = {_WAKE_SIGNAL: self._on_wake}
        if handles_signals:
            handlers |= dict.fromkeys(stop_signals.to_handle(), self._on_signal)
        done = threading.Event()
        thread = threading.Thread(target=self._watchdog, args=(done,), name="xltrain-watchdog", daemon=True)
        thread.start()
        try:
            with stop_signals.handled(handlers):
                yield
        finally:
            done.set()
            thread.join()
            # All is saved, so submitit may requeue the job now.
            for number in filter(stop_signals.is_handled_by_submitit, self._all_received):
                signal.raise_signal(number)

    def _on_signal(self, number: int, frame: object) -> None:
        if os.getpid() != self._pid:
            # A process that user code forked has inherited this handler.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            return
        self._all_received.add(number)
        # A signal can arrive twice at once, from the terminal and from a launcher.
        is_second_ctrl_c = (
            number == signal.SIGINT and self._received is not None and monotonic() - self._received[1] > 1
        )
        if is_second_ctrl_c or not (self.defers_signals or self._received):
            self._received = number, monotonic()
            raise Interrupted(number)
        self._received = self._received or (number, monotonic())
        self._flags.receive_signal(self._received[0])

    def _overdue_error(self) -> BaseException | None:
        since, now = self._loader_wait.since, monotonic()
        if since is None:
            return None
        if self._received is not None and now - max(since, self._received[1]) > _LOADER_GRACE_SECONDS:
            return Interrupted(self._received[0])
        if now - since > self._timeout:
            return StallError(
                f"Rank {self._rank} waited longer than timeout={format_duration(self._timeout)} for a batch of the "
                f"{self._loader_wait.loader_name} data. Look for a blocked read in the loader, or raise the timeout."
            )
        return None

    def _on_wake(self, number: int, frame: object) -> None:
        error = self._overdue_error()
        if error is not None:
            raise error

    def _watchdog(self, done: threading.Event) -> None:
        first_woken: tuple[float | None, float] = None, 0.0
        while not done.wait(min(self._timeout / 4, 0.25)):
            since = self._loader_wait.since
            error = self._overdue_error()
            if error is None:
                continue
            if first_woken[0] != since:
                first_woken = since, monotonic()
            if monotonic() - first_woken[1] < _UNRESPONSIVE_SECONDS:
                signal.pthread_kill(threading.main_thread().ident or 0, _WAKE_SIGNAL)
                continue
            # The loader is stuck in native code, or swallows every exception. Only exiting ends the wait.
            try:
                logger.error(f"{error} It cannot be interrupted, so rank {self._rank} exits.")
                if self.before_exit is not None:
                    self.before_exit(error)
                faulthandler.dump_traceback(sys.__stderr__ or 2)
            finally:
                os._exit(int(error.code or 1) if isinstance(error, Interrupted) else 1)
