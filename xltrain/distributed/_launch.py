"""Finds this process's place among those that a launcher started, and joins them."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass

import torch.distributed as dist

from xltrain.distributed._gloo import GlooCommunicator, time_to_meet
from xltrain.distributed._interface import choose_interface
from xltrain.distributed.comm import Communicator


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
        local_rank = 0
        if world > 1:
            local_rank = int(os.environ.get("LOCAL_RANK", rank))
        return cls(rank, world, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", world)), timeout)

    def join(self, backend: str) -> None:
        """Start the default process group, which users' own code relies on too."""
        if self.world_size == 1 or dist.is_initialized():
            return
        timeout = time_to_meet(self.timeout)
        store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
        # The launcher's store survives a restart, with the addresses of the dead processes in it.
        store = dist.PrefixStore(f"xltrain/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        choose_interface(store, self.rank, self.world_size)
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.world_size, timeout=timeout)
        atexit.register(_leave, os.getpid())

    def new_communicator(self, activity: Callable[[], str]) -> Communicator:
        """A line to the other processes for one run. `activity` tells an error what this process was doing."""
        if self.world_size == 1:
            return Communicator()
        return GlooCommunicator(self.rank, self.world_size, self.local_rank, self.timeout, activity)


def _leave(joined_by: int) -> None:
    """NCCL warns of a group that is still alive at exit. Until then it serves later runs and the user's own code."""
    if os.getpid() == joined_by and dist.is_initialized():
        dist.destroy_process_group()
