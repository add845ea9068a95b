"""Finds a place in a stream by reading all that comes before it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from time import monotonic

from xltrain._utils.console import counted
from xltrain.data._buffer import Buffer
from xltrain.distributed.comm import SyncedFlags
from xltrain.errors import Interrupted

REMEDY = "a chain that begins with xltrain.data.records(...) or source(..., seek=True) would resume at once"
_PROGRESS_SECONDS = 5


def replay(buffer: Buffer, skip: int, remedy: str, say: Callable[[str], None], flags: SyncedFlags) -> Iterator[None]:
    """Drop batches until `skip` have been taken, and yield after each."""
    say(f"replaying {counted(skip, 'batch')} to find its place; {remedy}")
    shown = monotonic()
    while buffer.taken < skip and buffer.take(1):
        yield
        if flags.signal:
            raise Interrupted(flags.signal)
        if monotonic() - shown > _PROGRESS_SECONDS:
            shown = monotonic()
            say(f"replayed {buffer.taken:,} of {counted(skip, 'batch')}")
