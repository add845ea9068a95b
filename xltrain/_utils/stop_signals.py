"""The signals on which a run saves and ends."""

from __future__ import annotations

import contextlib
import ctypes
import signal
import threading
from collections.abc import Callable, Iterator, Mapping

WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
"""What clusters send ahead of a time limit. Programs use them for other things too."""
ALL = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, *WARNINGS)

_get_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_installed: list[tuple[int, object, int | None]] = []


def heeded() -> list[signal.Signals]:
    """Those to handle in this process: not SIGHUP under nohup, nor a warning that the user has a handler for."""
    return [number for number in ALL if not _is_left_alone(number)]


def is_submitits(number: int) -> bool:
    """Whether submitit handles this warning. It would requeue the job at once, so its turn comes after the save."""
    return number in WARNINGS and getattr(signal.getsignal(number), "__module__", "").startswith("submitit.")


def _is_left_alone(number: signal.Signals) -> bool:
    if number == signal.SIGHUP:
        return signal.getsignal(number) == signal.SIG_IGN
    if number in WARNINGS:
        is_default = _get_native_handler(number) is None
        return not (is_default or _handling(number) in _installed or is_submitits(number))
    return False


def _handling(number: int) -> tuple[int, object, int | None]:
    """`signal.getsignal` alone knows nothing of a handler that C code has set, as `faulthandler.register` does."""
    return number, signal.getsignal(number), _get_native_handler(number)


@contextlib.contextmanager
def handled(handlers: Mapping[signal.Signals, Callable[[int, object], None]]) -> Iterator[None]:
    """Install `handlers` for a while. Off the main thread Python delivers no signal, so nothing changes there."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                stack.enter_context(_handled(number, handler))
        yield


@contextlib.contextmanager
def _handled(number: signal.Signals, handler: Callable[[int, object], None]) -> Iterator[None]:
    before = signal.signal(number, handler)
    ours = _handling(number)
    _installed.append(ours)
    try:
        yield
    finally:
        _installed.remove(ours)
        # A handler for a warning that the user has set in the meantime stays.
        if number not in WARNINGS or _handling(number) == ours:
            signal.signal(number, before or signal.SIG_DFL)
