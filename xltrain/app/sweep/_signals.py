"""Stop signals while a sweep runs."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from xltrain import _stop_signals
from xltrain.errors import Interrupted


@contextlib.contextmanager
def handled(handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler` with the signal's number. Off the main thread Python delivers none, so nothing changes."""
    numbers = _stop_signals.heeded() if threading.current_thread() is threading.main_thread() else []
    before = {number: signal.signal(number, lambda received, _: handler(received)) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def interrupt(number: int) -> None:
    raise Interrupted(number)
