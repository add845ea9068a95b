"""The device mesh and process groups of sharded tasks. They outlast a run, as a task stays sharded after it."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from xltrain._compat.process_groups import collective_counts, threads_in_collectives
from xltrain.accel import Accelerator
from xltrain.distributed.deadlock import DeadlockDetector
from xltrain.distributed.fsdp.tensor_group import TensorGroup
from xltrain.distributed.process_group import abort_group, destroy_group, new_process_group, set_group_timeout
from xltrain.errors import PeerError

_cache: dict[tuple[object, ...], FSDPGroups] = {}
_serial_numbers = itertools.count()


class FSDPGroups:
    """A mesh of replicas by shards, and two gloo groups over which the hosts coordinate without waiting for a device.

    Neighbouring ranks, which are likely to be on one host, hold the shards of one replica. With several replicas, this
    is hybrid sharding (HSDP). Under tensor parallelism the nearest neighbours form a `tensor` group, and there is such
    a mesh for each rank of that group.

    Attributes:
        mesh: The mesh for `fully_shard`. It has no replica dimension if there is only one replica.
        parameter_mesh: The mesh of the task's parameters: `mesh`, after a first dimension for `tensor`, if any. In
            that order, `DTensor` reads two placements on the same dimension as the shards of a slice.
        shards: Over how many ranks one replica is sharded.
        is_aborted: Whether a failed run has closed the groups.
        in_forward: Whether a task's own code is running. The ranks may then be at different points, so a collective
            that this code starts would not be matched.
    """

    def __init__(self, accel: Accelerator, shards: int, tensor: int, timeout: float) -> None:
        world = torch.arange(dist.get_world_size(), device="cpu")
        ranks = world.view(-1, shards, tensor).permute(2, 0, 1)
        self.shards = shards
        self.is_aborted = False
        self.in_forward = False
        self._barriers = 0
        self._in_barrier = False
        self._step_group = new_process_group(ranks.flatten(1).tolist(), "gloo", timeout)
        self._barrier_group = new_process_group([world.tolist()], "gloo", timeout)
        self._mesh_groups = [new_process_group(ranks.flatten(0, 1).tolist(), accel.gradient_backend, timeout)]
        # torch caches by a mesh's dimension names, and must not take an aborted mesh for this one.
        serial, device_type = next(_serial_numbers), accel.device.type
        names: tuple[str, ...] = (f"shard{serial}",)
        if ranks.shape[1] == 1:
            ranks = ranks[:, 0]
        else:
            names = (f"replicate{serial}", *names)
            replicas = ranks.mT.flatten(0, 1).tolist()
            self._mesh_groups.insert(0, new_process_group(replicas, accel.gradient_backend, timeout))
        own = ranks[dist.get_rank() % tensor].contiguous()
        self.mesh = DeviceMesh.from_group(list(self._mesh_groups), device_type, own, mesh_dim_names=names)
        self.parameter_mesh, self.tensor = self.mesh, None
        self._groups = [self._step_group, *self._mesh_groups]
        """All but that of the barriers."""
        if tensor > 1:
            self.tensor = TensorGroup(world.view(-1, tensor).tolist(), accel, timeout)
            self._groups += [self.tensor.device_group, self.tensor.host_group]
            groups, names = [self.tensor.device_group, *self._mesh_groups], (f"tensor{serial}", *names)
            self.parameter_mesh = DeviceMesh.from_group(groups, device_type, ranks.contiguous(), mesh_dim_names=names)

    def set_timeout(self, timeout: float) -> None:
        for group in (self._barrier_group, *self._groups):
            set_group_timeout(group, timeout)

    def max_over_ranks(self, numbers: list[int]) -> list[int]:
        """The elementwise maximum of the data-parallel ranks' `numbers`, by an all-reduce on the CPU."""
        tensor = torch.tensor(numbers, dtype=torch.int32, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._step_group)
        return tensor.tolist()

    def sum_over_shards(self, value: Tensor) -> Tensor:
        """All-reduce `value` in place over the ranks that hold one replica of the whole model."""
        dist.all_reduce(value, group=self._mesh_groups[-1])
        return value if self.tensor is None else self.tensor.sum(value)

    def sum_over_ranks(self, value: Tensor) -> Tensor:
        """All-reduce `value` in place over the data-parallel ranks."""
        for group in self._mesh_groups:
            dist.all_reduce(value, group=group)
        return value

    def barrier(self, action: str) -> None:
        """Wait for all ranks before users' code starts a collective outside a step. `action` is for the error.

        The barrier has a group of its own, so it cannot be matched with another rank's collective inside a step.
        """
        self._barriers += 1
        self._in_barrier = True
        try:
            dist.all_reduce(torch.zeros(1, device="cpu"), group=self._barrier_group)
        except RuntimeError as error:
            raise PeerError(
                f"Rank {dist.get_rank()} {action} outside a step, and another process has not joined in. Under "
                "parallel=fsdp, all processes must do that equally often: not on rank 0 alone, and in generation, on "
                "the same prompts or for a fixed number of tokens. If they do, see the other process's error."
                f"\ntorch.distributed says: {error}"
            ) from error
        finally:
            self._in_barrier = False

    def barrier_check(self, detector: DeadlockDetector, run_groups: list[dist.ProcessGroup]) -> Callable[[], None]:
        """A check for `detector`, which fails a `barrier` once a rank has gone on to a later collective without it.

        That is one of a step, of the run's own `run_groups`, or of the default group, such as the user's own barrier.
        """
        assert dist.group.WORLD is not None
        engines, users = [*self._groups, *run_groups], [dist.group.WORLD]
        training_thread, previous = threading.get_ident(), None

        def counts() -> list[int]:
            return [sum(collective_counts(groups).values()) for groups in (engines, users)]

        at_start = counts()

        def check() -> None:
            nonlocal previous
            state = now, barriers, in_barrier = counts(), self._barriers, self._in_barrier
            is_stuck, previous = state == previous, state
            own, of_user = now[0] - at_start[0], now[1] - at_start[1]
            if is_stuck and not in_barrier:
                # Unless this rank waits in one, its count of the user's may be higher for a `send`, or another thread.
                waits = of_user > 0 and training_thread in threads_in_collectives()
                detector.publish(f"after barrier {barriers}", [own, of_user if waits else 0])
            elif is_stuck:
                theirs = detector.read(f"after barrier {barriers - 1}") or [0, 0]
                if theirs[0] > own or theirs[1] > of_user:
                    abort_group(self._barrier_group)

        return check

    def abort(self) -> None:
        """Close the groups after an error on this rank, so that the other ranks' collectives fail at once."""
        if not self.is_aborted:
            self.is_aborted = True
            for group in (self._barrier_group, *self._groups):
                destroy_group(group, abruptly=True)


def get_groups(accel: Accelerator, shards: int, tensor: int, timeout: float) -> FSDPGroups:
    """The groups for this layout: an earlier run's, unless they are aborted. All ranks must call this."""
    key = id(dist.group.WORLD), accel.device, accel.gradient_backend, shards, tensor
    if key not in _cache or _cache[key].is_aborted:
        _cache[key] = FSDPGroups(accel, shards, tensor, timeout)
    _cache[key].set_timeout(timeout)
    return _cache[key]


def groups_of(mesh: DeviceMesh) -> FSDPGroups | None:
    """The groups that `mesh` belongs to; None for a mesh that xltrain has not made."""
    names = mesh.mesh_dim_names
    return next((each for each in _cache.values() if each.parameter_mesh.mesh_dim_names == names), None)
