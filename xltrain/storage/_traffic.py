"""Tells a stalled transfer from a slow one, by the kernel's count of the bytes on this process's TCP connections.

fsspec's progress callbacks can't: some file systems make none, and s3fs may send 500 MB before its first.
"""

from __future__ import annotations

import contextlib
import os
import socket
import stat
import struct
import sys
from time import monotonic

_BYTE_COUNTS = struct.Struct("120xQQ")
"""`tcpi_bytes_acked` and `tcpi_bytes_received` in Linux's `struct tcp_info`."""
_FEWEST_BYTES = 20_000
"""More than keep-alive messages come to."""


def _bytes_by_connection() -> dict[int, int]:
    counts: dict[int, int] = {}
    if sys.platform != "linux":
        return counts
    for number in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError, struct.error):  # It is no TCP socket, or has been closed.
            if not stat.S_ISSOCK(os.fstat(number).st_mode):
                continue
            with socket.fromfd(number, socket.AF_INET, socket.SOCK_STREAM) as connection:
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTE_COUNTS.size)
                counts[os.fstat(connection.fileno()).st_ino] = sum(_BYTE_COUNTS.unpack(info))
    return counts


class Traffic:
    """Watches one transfer. Ask it every second or so."""

    def __init__(self) -> None:
        self._counts = _bytes_by_connection()
        self._moved = 0
        self._since = monotonic()

    def idle_seconds(self) -> float:
        """For how long next to nothing has moved; 0 where the system doesn't count."""
        before, self._counts = self._counts, _bytes_by_connection()
        self._moved += sum(count - before.get(inode, 0) for inode, count in self._counts.items())
        if self._moved >= _FEWEST_BYTES or not any(self._counts.values()):
            self._moved, self._since = 0, monotonic()
        return monotonic() - self._since
