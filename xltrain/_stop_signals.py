"""The signals on which a run saves and ends."""

from __future__ import annotations

import signal

ALL = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def heeded() -> list[signal.Signals]:
    """Those to handle in this process. Under nohup, a closed terminal must stop nothing."""
    return [number for number in ALL if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN)]
