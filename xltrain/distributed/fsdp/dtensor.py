"""Sharded parameters as they are outside a step: `DTensor`s, of which each rank holds a rectangular region.

This file saves and loads them, and fixes two things that `DTensor` does silently wrong when a callback treats it as a
plain tensor: `item()` gives only this rank's part of a sum or a norm, and `tensor.data = ...` has no effect.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from xltrain._compat.fsdp2 import install_dtensor_patches, set_local_tensor
from xltrain._utils import serialization
from xltrain._utils.shards import ShardedTensor, TensorShard
from xltrain.distributed.fsdp.checks import USED_OUTSIDE_BLOCK
from xltrain.distributed.fsdp.groups import groups_of
from xltrain.distributed.fsdp.proxy import resolve_proxy
from xltrain.distributed.model_state import ShardedWeights
from xltrain.errors import CheckpointError, ConfigError

_COUNTERS = ("step", "eta", "mu", "mu_product")
"""The state that torch's optimizers keep in a plain scalar tensor, whatever the parameter is."""


class DTensorWeights(ShardedWeights):
    """The weights of a task under FSDP2. Each rank saves and loads only its own shards, with no collective."""

    def is_sharded(self, tensor: object) -> bool:
        return isinstance(tensor, DTensor)

    def local_items(self) -> Iterator[tuple[str, Any]]:
        return ((name, to_local(value)) for name, value in super().local_items())

    def on_host(self) -> dict[str, Any]:
        return serialization.pack(self.state_dict(), lambda tensors: _copy_shards(tensors, self._accel.to_host))

    def snapshot(self, tensors: Sequence[Tensor]) -> list[Any]:
        return _copy_shards(tensors, self._accel.snapshot)

    def shard_like(self, saved: ShardedTensor, like: Tensor) -> Tensor:
        assert isinstance(like, DTensor)
        if not saved.shape:
            return replicated(saved.read_full(), like.device_mesh)
        mesh = like.device_mesh
        outer = like.placements[:-1] if like.shape == saved.shape else [Replicate()] * (mesh.ndim - 1)
        placements = [*outer, Shard(0)]
        region = local_region(saved.shape, mesh, placements)
        shard = saved.read_region([each.start for each in region], [each.stop - each.start for each in region])
        return from_shard(shard.to(self._accel.device), mesh, placements, saved.shape)

    def read_as_saved(self, saved: Tensor | ShardedTensor, path: tuple[Any, ...]) -> Tensor:
        if not (isinstance(saved, ShardedTensor) and saved.was_sharded):
            return super().read_as_saved(saved, path)
        # Tensor parallelism may split parameters of one shape differently, so one that the path names comes first.
        params = list(self._task.named_parameters())
        named = [each for index, (name, each) in enumerate(params) if name in path or index == path[-1]]
        alike = (each for each in (*named, *self._task.parameters()) if each.shape == saved.shape)
        return self.shard_like(saved, next(alike, params[0][1]))

    def _read_state_of(self, param: Tensor, value: Tensor | ShardedTensor, path: Any) -> Tensor:
        if param.dim() or value.shape or not isinstance(param, DTensor):
            return super()._read_state_of(param, value, path)
        scalar = value.read_full() if isinstance(value, ShardedTensor) else value
        return scalar if path[-1] in _COUNTERS else replicated(to_local(scalar).to(param.dtype), param.device_mesh)


def replicated(value: Tensor, mesh: DeviceMesh) -> DTensor:
    """A `value` that is the same on all ranks, as a `DTensor` on the mesh's device."""
    return DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim)


def to_local(value: Any) -> Any:
    """This rank's shard of a `DTensor`, in the same memory. Any other value is returned as it is."""
    if isinstance(value, DTensor):
        with torch.no_grad():
            return value.to_local().detach()
    return value


def from_shard(shard: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]) -> DTensor:
    """The `DTensor` of that `shape` of which this rank has the `shard`, in the same memory."""
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(shard, mesh, placements, shape=torch.Size(shape), stride=stride)


def chunk_of(size: int, chunks: int, index: int) -> slice:
    """One of the parts into which `torch.chunk` divides a dimension of that `size`."""
    chunk = -(-size // chunks)
    return slice(min(size, chunk * index), min(size, chunk * (index + 1)))


def local_rows(rows: int, mesh: DeviceMesh) -> slice:
    """Which of the `rows` of an all-gathered parameter this rank holds."""
    return chunk_of(rows, mesh.shape[-1], (mesh.get_coordinate() or [0])[-1])


def local_region(shape: Sequence[int], mesh: DeviceMesh, placements: Sequence[Placement]) -> tuple[slice, ...]:
    """The index of this rank's shard in the whole tensor."""
    region = [slice(0, size) for size in shape]
    for placement, chunks, index in zip(placements, mesh.shape, mesh.get_coordinate() or (), strict=True):
        if isinstance(placement, Shard):
            outer = region[placement.dim]
            inner = chunk_of(outer.stop - outer.start, chunks, index)
            region[placement.dim] = slice(outer.start + inner.start, outer.start + inner.stop)
    return tuple(region)


def _is_sharded_by_rows(tensor: DTensor) -> bool:
    """Whether it has the placements of a parameter, and is not a partial sum, for example."""
    *outer_dims, shard_dim = tensor.placements
    return shard_dim.is_shard(0) and all(each.is_replicate() or type(each) is Shard for each in outer_dims)


def _is_replicated(tensor: DTensor) -> bool:
    return all(placement.is_replicate() for placement in tensor.placements)


def _copy_shards(tensors: Sequence[Tensor], to_host: Callable[[list[Tensor]], list[Any]]) -> list[Any]:
    """Copies in host memory. A `DTensor` becomes a `ShardedTensor` with this rank's shard, unless it is a scalar."""
    tensors = list(map(resolve_proxy, tensors))
    copies = to_host([to_local(tensor) for tensor in tensors])
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, DTensor) or (not tensor.dim() and _is_replicated(tensor)):
            continue
        if not _is_sharded_by_rows(tensor):
            raise CheckpointError(
                f"The state to be saved has a tensor of shape {list(tensor.shape)} that is spread over the processes "
                f"as {tensor.placements}, unlike the weights. Keep its full_tensor() instead."
            )
        mesh, placements = tensor.device_mesh, tensor.placements
        offset = [each.start for each in local_region(tensor.shape, mesh, placements)]
        is_replica = any(
            at and each.is_replicate() for at, each in zip(mesh.get_coordinate() or (), placements, strict=True)
        )
        copies[index] = ShardedTensor(tensor.shape, tensor.dtype, [TensorShard.of(offset, copies[index])], is_replica)
    return copies


@functools.cache
def patch_dtensor() -> None:
    """Fix `item()`, its relatives and `.data = ...` for tensors on xltrain's meshes. Other meshes are not affected."""
    install_dtensor_patches(_reading_full_tensor, _set_data)


def _reading_full_tensor(name: str, original: Callable[[DTensor], Any]) -> Callable[[DTensor], Any]:
    """The replacement for a method such as `item`. It is a collective, unless the tensor is replicated."""

    def read(tensor: DTensor) -> Any:
        groups = groups_of(tensor.device_mesh)
        if groups is None or _is_replicated(tensor):
            return original(tensor)
        if groups.in_forward:
            raise ConfigError(USED_OUTSIDE_BLOCK)
        groups.barrier("reads a value of sharded weights or gradients")
        with torch.no_grad():
            return getattr(tensor.full_tensor(), name)()

    return read


def _set_data(tensor: DTensor, value: Tensor) -> None:
    """`tensor.data = value`. As a plain tensor would, it uses the memory of `value`, and leaves its own unchanged."""
    groups = groups_of(tensor.device_mesh)
    if groups is None:
        Tensor.data.__set__(tensor, value)  # type: ignore[attr-defined]
        return
    if groups.in_forward:
        raise ConfigError(
            "The step assigns to the .data of a parameter that parallel=fsdp has sharded. Make the change in a "
            "callback's on_update, or make that a buffer."
        )
    new: Any = resolve_proxy(value).detach()
    before, after = (f"{list(each.shape)}, {each.dtype}, on {each.device}" for each in (tensor, new))
    if before != after:
        raise ConfigError(
            f"The .data of a sharded tensor ({before}) is set to another kind of tensor ({after}), but parallel=fsdp "
            "keeps its shape, type and device. Convert the value, or call xltrain.Fsdp.gather(task) between runs first."
        )
    if isinstance(new, DTensor):
        if new.placements != tensor.placements:
            new = new.redistribute(placements=tensor.placements)
        set_local_tensor(tensor, new.to_local().contiguous())
    elif _is_replicated(tensor):
        set_local_tensor(tensor, new)
    elif _is_sharded_by_rows(tensor):
        set_local_tensor(tensor, new[local_region(new.shape, tensor.device_mesh, tensor.placements)].contiguous())
    else:
        raise ConfigError("The .data of a sum over sharded tensors is set to a plain tensor. Use its full_tensor().")
