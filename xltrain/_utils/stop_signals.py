"""The signals on which a run saves a checkpoint and exits, and temporary handlers for them."""

from __future__ import annotations

import contextlib
import ctypes
import signal
import threading
from collections.abc import Callable, Iterator, Mapping

TIME_LIMIT_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
"""The signals that clusters send ahead of a time limit. Programs use them for other things too."""
ALL = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, *TIME_LIMIT_WARNINGS)

_get_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_installed: list[tuple[int, object, int | None]] = []


def to_handle() -> list[signal.Signals]:
    """The signals that xltrain may handle: not SIGHUP under nohup, nor a warning that the user has a handler for."""
    return [number for number in ALL if not _is_users(number)]


def is_handled_by_submitit(number: int) -> bool:
    """Whether submitit handles this warning. Its handler requeues the job at once, so it must run after the save."""
    return number in TIME_LIMIT_WARNINGS and getattr(signal.getsignal(number), "__module__", "").startswith("submitit.")


def _is_users(number: signal.Signals) -> bool:
    """Whether the user has ignored the signal, or handles it for a purpose of their own."""
    if number == signal.SIGHUP:
        return signal.getsignal(number) == signal.SIG_IGN
    if number in TIME_LIMIT_WARNINGS:
        is_default = _get_native_handler(number) is None
        return not (is_default or _current_handler(number) in _installed or is_handled_by_submitit(number))
    return False


def _current_handler(number: int) -> tuple[int, object, int | None]:
    """Both the Python and the C handler: `signal.getsignal` misses one set from C, as by `faulthandler.register`."""
    return number, signal.getsignal(number), _get_native_handler(number)


@contextlib.contextmanager
def handled(handlers: Mapping[signal.Signals, Callable[[int, object], None]]) -> Iterator[None]:
    """Install `handlers` until the block ends. Does nothing off the main thread, where Python delivers no signals."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                stack.enter_context(_handled(number, handler))
        yield


@contextlib.contextmanager
def _handled(number: signal.Signals, handler: Callable[[int, object], None]) -> Iterator[None]:
    before = signal.signal(number, handler)
    ours = _current_handler(number)
    _installed.append(ours)
    try:
        yield
    finally:
        _installed.remove(ours)
        # A handler for a warning that the user has set in the meantime stays.
        if number not in TIME_LIMIT_WARNINGS or _current_handler(number) == ours:
            signal.signal(number, before or signal.SIG_DFL)
