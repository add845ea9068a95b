"""This process's place among those that a launcher started."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator

LOOPBACK = "127.0.0.1"


def is_launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def rank() -> int:
    if is_launched():
        return int(os.environ["RANK"])
    return 0


def world_size() -> int:
    if is_launched():
        return int(os.environ["WORLD_SIZE"])
    return 1


def on_loopback() -> dict[str, str]:
    """What keeps the ranks of one host from listening on its other interfaces, unless the user has chosen one."""
    names = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]
    if "GLOO_SOCKET_IFNAME" in os.environ or not names:
        return {}
    return {"GLOO_SOCKET_IFNAME": names[0]}


@contextlib.contextmanager
def serving_store(listener: socket.socket) -> Iterator[int]:
    """Host the store that ranks meet at, and yield its port. Left to itself, it would listen on every interface."""
    import torch.distributed as dist

    port = listener.getsockname()[1]
    store = dist.TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    yield store.port
