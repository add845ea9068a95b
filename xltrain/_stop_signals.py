"""The signals on which a run saves and ends."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Mapping

ALL = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def heeded() -> list[signal.Signals]:
    """Those to handle in this process. Under nohup, a closed terminal must stop nothing."""
    return [number for number in ALL if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN)]


@contextlib.contextmanager
def handled(handlers: Mapping[signal.Signals, Callable[[int, object], None]]) -> Iterator[None]:
    """Install `handlers` for a while. Off the main thread Python delivers no signal, so nothing changes there."""
    on_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number, handler in handlers.items() if on_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
