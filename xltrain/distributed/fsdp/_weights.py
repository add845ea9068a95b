"""The weights of a task that is split over processes, each of which has some rows of every parameter."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from xltrain._utils import serialization
from xltrain._utils.shards import ShardedTensor, TensorShard
from xltrain.distributed._split_weights import SplitWeights
from xltrain.distributed.fsdp._former import present
from xltrain.distributed.fsdp._split_tensors import is_in_rows, own_rows
from xltrain.errors import CheckpointError


def local(tensor: Any) -> Any:
    """This process's rows, in the same memory; or the value itself, if it is not split."""
    if isinstance(tensor, DTensor):
        return cast(DTensor, tensor.detach()).to_local()
    return tensor


def _offset(tensor: DTensor) -> tuple[int, ...]:
    if not is_in_rows(tensor):
        raise CheckpointError(
            f"The state to be saved has a tensor of shape {list(tensor.shape)} that is spread over the processes as "
            f"{tensor.placements}, unlike the weights. Keep its full_tensor() instead."
        )
    return (own_rows(len(tensor), tensor.device_mesh).start,) + (0,) * (tensor.dim() - 1)


class RowWeights(SplitWeights):
    def is_split(self, tensor: object) -> bool:
        return isinstance(tensor, DTensor)

    def parts(self) -> Iterator[tuple[str, Any]]:
        return ((name, local(value)) for name, value in super().parts())

    def on_host(self) -> dict[str, Any]:
        return serialization.pack(self.state_dict(), lambda tensors: self._copies(tensors, self._accel.to_host))

    def snapshot(self, tensors: Sequence[Tensor]) -> list[Any]:
        return self._copies(tensors, self._accel.snapshot)

    def share(self, saved: ShardedTensor, like: Any) -> Tensor:
        rows, (_, *others) = own_rows(saved.shape[0], like.device_mesh), saved.shape
        own = saved.read_region([rows.start] + [0] * len(others), [rows.stop - rows.start, *others]).to(
            self._accel.device
        )
        stride = torch.empty(saved.shape, device="meta").stride()
        return DTensor.from_local(own, like.device_mesh, like.placements, shape=saved.shape, stride=stride)

    def as_it_was(self, saved: Tensor | ShardedTensor) -> Tensor:
        if isinstance(saved, ShardedTensor) and saved.was_sharded:
            return self.share(saved, next(self._task.parameters()))
        return super().as_it_was(saved)

    def _copies(self, tensors: Sequence[Tensor], to_host: Any) -> list[Any]:
        tensors = list(map(present, tensors))
        copies = to_host([local(tensor) for tensor in tensors])
        for at, tensor in enumerate(tensors):
            if isinstance(tensor, DTensor):
                is_replica = any((tensor.device_mesh.get_coordinate() or ())[:-1])
                copies[at] = ShardedTensor(
                    tensor.shape, tensor.dtype, [TensorShard.of(_offset(tensor), copies[at])], is_replica
                )
        return copies
