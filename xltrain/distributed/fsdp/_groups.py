"""The process groups of split tasks. They outlast a run, as the task stays split."""

from __future__ import annotations

import itertools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from xltrain.accel import Accelerator
from xltrain.distributed._gloo import end_group, patience, time_to_meet
from xltrain.errors import PeerError

_open: dict[tuple[object, ...], Groups] = {}
_serial = itertools.count()


def groups_for(accel: Accelerator, shards: int, timeout: float) -> Groups:
    key = id(dist.group.WORLD), accel.device, accel.gradient_backend, shards
    if key not in _open or _open[key].is_broken:
        _open[key] = Groups(accel, shards, timeout)
    _open[key].set_timeout(timeout)
    return _open[key]


def groups_of(mesh: DeviceMesh) -> Groups | None:
    """None for a mesh that is not xltrain's."""
    return next((each for each in _open.values() if each.mesh.mesh_dim_names == mesh.mesh_dim_names), None)


class Groups:
    """Neighbouring ranks, which are likely to share a host, hold one model between them."""

    def __init__(self, accel: Accelerator, shards: int, timeout: float) -> None:
        ranks = torch.arange(dist.get_world_size(), device="cpu").view(-1, shards)
        self.shards = shards
        self.copy_number, self.shard_number = divmod(dist.get_rank(), shards)
        self.is_broken = False
        self.in_turn = False
        """Whether a task's own code is running, in which the processes go separate ways."""
        self._hosts = _own_group(ranks.view(1, -1), "gloo", timeout)
        self._callers = _own_group(ranks.view(1, -1), "gloo", timeout)
        self._devices = [_own_group(ranks, accel.gradient_backend, timeout)]
        # torch caches by a mesh's names, and must not take a broken mesh for this one.
        serial, kind = next(_serial), accel.device.type
        names = f"copy{serial}", f"shard{serial}"
        if len(ranks) == 1:
            self.mesh = DeviceMesh.from_group(self._devices[0], kind, mesh_dim_names=names[1:])
        else:
            self._devices.insert(0, _own_group(ranks.t(), accel.gradient_backend, timeout))
            self.mesh = DeviceMesh.from_group(list(self._devices), kind, ranks, mesh_dim_names=names)

    def set_timeout(self, timeout: float) -> None:
        self.patience = patience(timeout)
        for group in (self._hosts, self._callers, *self._devices):
            group.set_timeout(self.patience)

    def highest(self, numbers: list[int]) -> list[int]:
        """The highest of the processes' numbers in each place. No device is waited for."""
        table = torch.tensor(numbers, dtype=torch.int32, device="cpu")
        dist.all_reduce(table, dist.ReduceOp.MAX, self._hosts)
        return table.tolist()

    def meet(self, doing: str) -> None:
        """Wait for all, before a callback uses split weights. On a line of its own, this cannot pair with a step."""
        try:
            dist.all_reduce(torch.zeros(1, device="cpu"), group=self._callers)
        except RuntimeError as error:
            raise PeerError(
                f"Rank {dist.get_rank()} {doing} outside a step, and another process has not joined in. Under "
                "parallel=fsdp, all processes must do that equally often: not on rank 0 alone, and in generation, on "
                "the same prompts or for a fixed number of tokens. If they do, see the other process's error."
            ) from error

    def sum_over_shards(self, value: Tensor) -> Tensor:
        dist.all_reduce(value, group=self._devices[-1])
        return value

    def sum_over_all(self, value: Tensor) -> Tensor:
        for group in self._devices:
            dist.all_reduce(value, group=group)
        return value

    def hang_up(self) -> None:
        if not self.is_broken:
            self.is_broken = True
            for group in (self._hosts, self._callers, *self._devices):
                end_group(group, abruptly=True)


def _own_group(rows: Tensor, backend: str, timeout: float) -> Any:
    """Make a group of each row of ranks, which takes all processes."""
    groups = [(row, dist.new_group(row, time_to_meet(timeout), backend)) for row in rows.tolist()]
    return next(group for row, group in groups if dist.get_rank() in row)
