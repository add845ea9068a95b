"""Lets the ranks that torchrun or Slurm started agree on their job, before any engine exists."""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
import time
import uuid
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from xltrain.app.process import gc_paused
from xltrain.errors import PeerError
from xltrain.settings import format_duration


class Rendezvous:
    """Waits up to `seconds` for all ranks. Rank 0 may be the one that hosts the store, so keep it for the whole run."""

    def __init__(self, seconds: float) -> None:
        with gc_paused():
            import torch.distributed as dist

        self._seconds = seconds
        self._rounds = 0
        try:
            store, self._rank, self._size = next(dist.rendezvous("env://", timeout=timedelta(seconds=seconds)))
            store = dist.PrefixStore("xltrain/meeting", store)
            self._store = dist.PrefixStore(self._name_of_this_start(store), store)
        except dist.DistError as error:
            raise self._absent(error) from None

    def exchange(self, item: Any) -> list[Any]:
        """Every rank's item. Rank 0 returns last, so it may end straight away."""
        import torch.distributed as dist

        self._rounds += 1
        try:
            self._store.set(f"{self._rounds}/{self._rank}", pickle.dumps(item))  # type: ignore[arg-type]
            items = [pickle.loads(self._store.get(f"{self._rounds}/{rank}")) for rank in range(self._size)]
            self._store.set(f"{self._rounds}/read/{self._rank}", "")
            if self._rank == 0:
                self._store.wait([f"{self._rounds}/read/{rank}" for rank in range(self._size)])
        except dist.DistError as error:
            raise self._absent(error) from None
        return items

    def _name_of_this_start(self, store: Any) -> str:
        """torchrun's store outlives a restart, and its agents count restarts differently, so rank 0 makes up a name."""
        if self._rank != 0:
            name = store.get(f"answer/{store.add('asked', 1)}").decode()
            store.add(f"{name}/told", 1)
            return name
        name, answered, deadline = uuid.uuid4().hex, 0, time.monotonic() + self._seconds
        while store.add(f"{name}/told", 0) < self._size - 1:
            if time.monotonic() > deadline:
                raise self._absent("not all of them came")
            asked = store.add("asked", 0)
            for number in range(answered, asked):
                store.set(f"answer/{number + 1}", name)
            answered = asked
            time.sleep(0.01)
        return name

    def _absent(self, reason: object) -> PeerError:
        return PeerError(
            f"The run's processes did not meet within {format_duration(self._seconds)}, or one of them has ended: "
            f"{str(reason).splitlines()[0]}\nSee the others' output, and check that all can reach the first host."
        )


LOOPBACK = "127.0.0.1"


def is_launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def env_rank() -> int:
    if is_launched():
        return int(os.environ["RANK"])
    return 0


def env_world_size() -> int:
    if is_launched():
        return int(os.environ["WORLD_SIZE"])
    return 1


def gloo_on_loopback() -> dict[str, str]:
    """What keeps the ranks of one host from listening on its other interfaces, unless the user has chosen one."""
    names = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]
    if "GLOO_SOCKET_IFNAME" in os.environ or not names:
        return {}
    return {"GLOO_SOCKET_IFNAME": names[0]}


@contextlib.contextmanager
def hosted_store(listener: socket.socket) -> Iterator[int]:
    """Host the store that ranks meet at, and yield its port. Left to itself, it would listen on every interface."""
    import torch.distributed as dist

    port = listener.getsockname()[1]
    store = dist.TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    yield store.port
