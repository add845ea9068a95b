"""Stop signals while a sweep runs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from xltrain._utils import stop_signals
from xltrain.errors import Interrupted


def handled(handler: Callable[[int], None]) -> contextlib.AbstractContextManager[None]:
    """Call `handler` with the number of any stop signal."""
    return stop_signals.handled(dict.fromkeys(stop_signals.to_handle(), lambda number, _: handler(number)))


def interrupt(number: int) -> None:
    raise Interrupted(number)
