"""Mends two silent faults of `DTensor`, for the tensors on xltrain's own meshes. It uses torch's private names.

`item()` gives one process's part of a sum or a norm, and `tensor.data = ...` does nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from xltrain.distributed.fsdp._former import present
from xltrain.distributed.fsdp._groups import groups_of
from xltrain.errors import ConfigError

FEWER_BLOCKS = "Name other modules in parallel.blocks; with parallel.blocks=[], all weights are whole during the step."
OUTSIDE = f"The step uses a block's weights outside that block's forward, where they are split. {FEWER_BLOCKS}"

_READERS = ("item", "tolist", "__float__", "__int__", "__bool__")


def own_rows(rows: int, mesh: DeviceMesh) -> slice:
    """This process's among a split tensor's `rows`. They are dealt as by `torch.chunk`."""
    each = -(-rows // mesh.shape[-1])
    start = each * (mesh.get_coordinate() or [0])[-1]
    return slice(min(rows, start), min(rows, start + each))


def is_in_rows(tensor: DTensor) -> bool:
    """Whether it is split as the weights are."""
    *copies, last = tensor.placements
    return last.is_shard(0) and all(placement.is_replicate() for placement in copies)


@functools.cache
def mend_dtensor() -> None:
    """The class itself is changed, as each operation on a split tensor gives a plain `DTensor`."""
    for name in _READERS:
        setattr(DTensor, name, _reading_the_whole(getattr(DTensor, name), name))
    DTensor.data = property(Tensor.data.__get__, _assign)  # type: ignore[assignment, attr-defined]


def _reading_the_whole(read: Callable[[DTensor], Any], name: str) -> Callable[[DTensor], Any]:
    def read_whole(tensor: DTensor) -> Any:
        groups = groups_of(tensor.device_mesh)
        if groups is None or all(placement.is_replicate() for placement in tensor.placements):
            return read(tensor)
        if groups.in_turn:  # The other processes may be elsewhere in their steps, or have no batch.
            raise ConfigError(OUTSIDE)
        groups.meet("reads a value of split weights or gradients")
        with torch.no_grad():
            return getattr(tensor.full_tensor(), name)()

    return read_whole


def _assign(tensor: DTensor, value: Tensor) -> None:
    """As for a plain tensor, it shares the memory of `value` from now on, and leaves its earlier memory as it is."""
    groups = groups_of(tensor.device_mesh)
    if groups is None:
        Tensor.data.__set__(tensor, value)  # type: ignore[attr-defined]
        return
    if groups.in_turn:
        raise ConfigError(
            "The step assigns to the .data of a parameter that parallel=fsdp has split. Make the change in a "
            "callback's on_update, or make that a buffer."
        )
    new: Any = present(value).detach()
    before, after = (f"{list(each.shape)}, {each.dtype}, on {each.device}" for each in (tensor, new))
    if before != after:
        raise ConfigError(
            f"The .data of a split tensor ({before}) is set to another kind of tensor ({after}), but parallel=fsdp "
            "keeps its shape, type and device. Convert the value, or call xltrain.Fsdp.gather(task) between runs first."
        )
    if not isinstance(new, DTensor) and is_in_rows(tensor):
        tensor._local_tensor = new[own_rows(len(new), tensor.device_mesh)].contiguous()
        return
    if not isinstance(new, DTensor):
        raise ConfigError("The .data of a sum over split tensors is set to a plain tensor. Use its full_tensor().")
    if new.placements != tensor.placements:
        new = new.redistribute(placements=tensor.placements)
    tensor._local_tensor = new.to_local().contiguous()
