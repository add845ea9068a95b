"""Which processes a run has, and how they are grouped.

`Launch` reads this process's rank from torchrun's environment variables and starts the default process group. It
then gives each run a `Mesh`, with a communicator for each way in which the ranks work together.
"""

from __future__ import annotations

import atexit
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from xltrain.distributed.comm import Communicator
from xltrain.distributed.network import choose_gloo_interface, meet
from xltrain.distributed.process_group import GlooCommunicator, RankGroups, rendezvous_timeout
from xltrain.errors import PeerError, StallError

T = TypeVar("T")

_launcher_stores: weakref.WeakKeyDictionary[Any, dist.Store] = weakref.WeakKeyDictionary()
"""The launcher's store, by the default process group that `Launch.join` has made with it."""


@dataclass(frozen=True)
class Mesh:
    """The groups that this process is in during one run.

    Under tensor parallelism, each `tensor` neighbouring processes read the same batches, and so have the same
    data-parallel rank. Without it, the first three communicators are one.

    Attributes:
        world: All processes. For signals, requests to stop, checkpoints, and work that only rank 0 does.
        data_parallel: The processes among which the data is sharded, and whose gradients are summed.
        metrics: What metrics are combined over, so that each batch counts once, and all processes get the same result.
        tensor_parallel: The processes that read the same batches as this one.
    """

    world: Communicator
    data_parallel: Communicator
    metrics: Communicator
    tensor_parallel: Communicator

    @property
    def tensor(self) -> int:
        """The size of a tensor-parallel group."""
        return self.tensor_parallel.world_size

    def close(self, abruptly: bool) -> None:
        """As `Communicator.close`, for each group."""
        self.data_parallel.close(abruptly)
        self.tensor_parallel.close(abruptly)
        self.world.close(abruptly)


class _FirstOfEachGroup(Communicator):
    """All processes take part, but only the first of each tensor-parallel group is heard. Ranks are data-parallel."""

    def __init__(self, world: Communicator, tensor: int) -> None:
        self.rank, self.world_size, self.local_rank = world.rank // tensor, world.world_size // tensor, world.local_rank
        self._world, self._tensor = world, tensor

    def all_gather(self, item: T) -> list[T]:
        own: Any = None if self._world.rank % self._tensor else item
        return self._world.all_gather(own)[:: self._tensor]

    def broadcast(self, item: T, source: int = 0) -> T:
        return self._world.broadcast(item, source * self._tensor)


@dataclass(frozen=True)
class Launch:
    """This process's position among those that a launcher has started.

    Attributes:
        rank: Its rank among all processes.
        world_size: The number of all processes.
        local_rank: Its rank on its host.
        local_size: The number of processes on its host.
        timeout: How many seconds it may wait for another process.
    """

    rank: int
    world_size: int
    local_rank: int
    local_size: int
    timeout: float

    @classmethod
    def detect(cls, timeout: float) -> Launch:
        """Read the default process group if there is one, or else the environment."""
        rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        if dist.is_available() and dist.is_initialized():
            rank, world_size = dist.get_rank(), dist.get_world_size()
        local_rank = 0
        if world_size > 1:
            local_rank = int(os.environ.get("LOCAL_RANK", rank))
        return cls(rank, world_size, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", world_size)), timeout)

    def join(self, backend: str) -> None:
        """Initialize the default process group. It lasts until exit, for later runs and the user's own code."""
        if self.world_size == 1 or dist.is_initialized():
            return
        timeout = rendezvous_timeout(self.timeout)
        launcher_store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
        store = meet(launcher_store, self.rank, self.world_size, timeout.total_seconds(), "process_group")
        choose_gloo_interface(store, self.rank, self.world_size)
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.world_size, timeout=timeout)
        _launcher_stores[dist.group.WORLD] = launcher_store
        atexit.register(_destroy_default_group, os.getpid())

    def new_mesh(self, activity: Callable[[], str], tensor: int = 1) -> Mesh:
        """The communicators for one run. `activity` says what this process is doing, for error messages."""
        if self.world_size > 1 and dist.group.WORLD in _launcher_stores:
            # A rank may have been restarted as it built its model or data. `new_group` would wait for it in vain.
            seconds = rendezvous_timeout(self.timeout).total_seconds()
            try:
                meet(_launcher_stores[dist.group.WORLD], self.rank, self.world_size, seconds, "run")
            except dist.DistError as error:
                kind = StallError if isinstance(error, dist.DistStoreError) else PeerError
                raise kind(f"Rank {self.rank} did not meet the others to start: {error}. See their output.") from error
        world = self.new_communicator(activity)
        if tensor == 1:
            return Mesh(world=world, data_parallel=world, metrics=world, tensor_parallel=Communicator())
        data_groups = [range(first, self.world_size, tensor) for first in range(tensor)]
        tensor_groups = [range(first, first + tensor) for first in range(0, self.world_size, tensor)]
        return Mesh(
            world=world,
            data_parallel=self.new_communicator(activity, data_groups),
            metrics=_FirstOfEachGroup(world, tensor),
            tensor_parallel=self.new_communicator(activity, tensor_groups),
        )

    def new_communicator(self, activity: Callable[[], str], rank_groups: RankGroups | None = None) -> Communicator:
        """A communicator over all processes, or over this process's group among `rank_groups`. All must call this."""
        if self.world_size == 1:
            return Communicator()
        return GlooCommunicator(rank_groups or [range(self.world_size)], self.local_rank, self.timeout, activity)


def _destroy_default_group(owner_pid: int) -> None:
    """NCCL warns about a group that is still alive at exit. A forked child must leave its parent's group alone."""
    if os.getpid() == owner_pid and dist.is_initialized():
        dist.destroy_process_group()
