"""Joins the processes that torch's launcher started, and lets them talk over gloo."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from xltrain import _durations
from xltrain._peers import Peers
from xltrain.errors import PeerError, StallError

T = TypeVar("T")


@dataclass(frozen=True)
class Launch:
    """This process's place, as its launcher or an existing process group tells it."""

    rank: int
    world_size: int
    local_rank: int
    local_size: int
    timeout: float

    @classmethod
    def detect(cls, timeout: float) -> Launch:
        rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        if dist.is_available() and dist.is_initialized():
            rank, world = dist.get_rank(), dist.get_world_size()
        local_rank = int(os.environ.get("LOCAL_RANK", rank)) if world > 1 else 0
        return cls(rank, world, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", world)), timeout)

    @property
    def patience(self) -> timedelta:
        """A little over `timeout`, so that a process whose loader is stuck gets to tell the others."""
        return timedelta(seconds=self.timeout + min(self.timeout, 5))

    def join(self, backend: str) -> None:
        """Start the default process group, which users' own code relies on too."""
        if self.world_size == 1 or dist.is_initialized():
            return
        # Hosts can be slow to start, which is no reason to raise the timeout of every later wait.
        timeout = max(self.patience, timedelta(minutes=5))
        store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
        # The launcher's store survives a restart, with the addresses of the dead processes in it.
        store = dist.PrefixStore(f"xltrain/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.world_size, timeout=timeout)

    def peers(self, phase: Callable[[], str]) -> Peers:
        """A line to the other processes for one run. `phase` tells an error what this process was doing."""
        return Peers() if self.world_size == 1 else GlooPeers(self, phase)


class GlooPeers(Peers):
    """Its groups last for one run: hanging up tells the others at once, and the next run starts clean."""

    def __init__(self, launch: Launch, phase: Callable[[], str]) -> None:
        self.rank, self.world_size, self.local_rank = launch.rank, launch.world_size, launch.local_rank
        self._launch = launch
        self._phase = phase
        self._groups: list[Any] = []
        self.another_group()

    def another_group(self, backend: str = "gloo") -> Any:
        with self.explaining():
            group: Any = dist.new_group(backend=backend, timeout=max(self._launch.patience, timedelta(minutes=5)))
        if backend == "gloo":
            group._get_backend(torch.device("cpu"))._set_default_timeout(self._launch.patience)
        else:
            dist.distributed_c10d._set_pg_timeout(self._launch.patience, group)
        self._groups.append(group)
        return group

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            text = str(error).lower()
            if "gloo" not in text and not isinstance(error, dist.DistError):
                raise
            if "timed out" in text or "timeout" in text:
                raise StallError(
                    f"Rank {self.rank} waited longer than timeout={_durations.show(self._launch.timeout)} for another "
                    f"process while {self._phase()}. Look for a rank that is stuck, or raise the timeout."
                ) from error
            raise PeerError(
                f"Rank {self.rank} lost another process while {self._phase()}. See that process's error."
            ) from error

    def gather(self, item: T) -> list[T]:
        items: list[Any] = [None] * self.world_size
        with self.explaining():
            dist.all_gather_object(items, item, group=self._groups[0])
        return items

    def broadcast(self, item: T, source: int = 0) -> T:
        box = [item]
        with self.explaining():
            dist.broadcast_object_list(box, src=source, group=self._groups[0])
        return box[0]

    def deal(self, items: Sequence[T] | None) -> T:
        hand: list[Any] = [None]
        with self.explaining():
            dist.scatter_object_list(hand, None if items is None else list(items), src=0, group=self._groups[0])
        return hand[0]

    def post(self, numbers: list[int]) -> Callable[[], list[list[int]]]:
        rows = [[0] * len(numbers)] * self.world_size
        rows[self.rank] = numbers
        table = torch.tensor(rows, dtype=torch.int64, device="cpu")
        work = self._groups[0].allreduce([table])

        def collect() -> list[list[int]]:
            with self.explaining():
                work.wait()
            return table.tolist()

        return collect

    def close(self, abruptly: bool) -> None:
        while self._groups:
            group = self._groups.pop(0)
            if abruptly and dist.get_backend(group) == "nccl":
                dist.distributed_c10d._abort_process_group(group)
                continue
            if abruptly:
                self._hang_up(group)
            dist.destroy_process_group(group)

    def _hang_up(self, group: Any) -> None:
        """Gloo has no abort, and a kept traceback keeps a group's sockets open. A wait that times out closes them."""
        for other in set(range(self.world_size)) - {self.rank}:
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1, device="cpu")], other, 0).wait(timedelta(milliseconds=1))
