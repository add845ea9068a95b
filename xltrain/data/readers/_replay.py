"""Finds a place in a stream by reading all that comes before it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from time import monotonic

from xltrain._utils.console import counted
from xltrain._utils.peers import Requests
from xltrain.data._buffer import Buffer
from xltrain.errors import Interrupted

REMEDY = "a chain that begins with xltrain.data.records(...) or source(..., seek=True) would resume at once"
_PROGRESS_SECONDS = 5


def replay(buffer: Buffer, skip: int, remedy: str, say: Callable[[str], None], requests: Requests) -> Iterator[None]:
    """Drop batches until `skip` have been taken, and yield after each."""
    say(f"replaying {counted(skip, 'batch')} to find its place; {remedy}")
    shown = monotonic()
    while buffer.taken < skip and buffer.take(1):
        yield
        if requests.signal:
            raise Interrupted(requests.signal)
        if monotonic() - shown > _PROGRESS_SECONDS:
            shown = monotonic()
            say(f"replayed {buffer.taken:,} of {counted(skip, 'batch')}")
