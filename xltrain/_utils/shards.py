"""A tensor of which a process has only some pieces, or has not read them yet."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from xltrain._utils.serialization import rebuilt
from xltrain.errors import CheckpointError


@dataclass(frozen=True)
class TensorShard:
    """A box of a tensor's elements, which begins at the index `offset`. `read` gives them, on the CPU."""

    offset: tuple[int, ...]
    shape: tuple[int, ...]
    read: Callable[[], Tensor]

    @classmethod
    def of(cls, offset: Sequence[int], values: Tensor) -> TensorShard:
        return cls(tuple(offset), tuple(values.shape), lambda: values)


@dataclass(frozen=True, eq=False)
class ShardedTensor:
    """Stands for a split tensor in a snapshot, and in a checkpoint that a split model is loading."""

    shape: torch.Size
    dtype: torch.dtype
    shards: Sequence[TensorShard]
    is_replica: bool = False
    """Whether another process has the same pieces, and saves them."""
    label: Any = None
    """The same on all processes, for one tensor of one snapshot."""
    shard_writer: Any = None
    """What can have the other processes write their pieces."""
    was_sharded: bool = False
    """In a checkpoint that is being loaded, whether the run that saved it had this tensor split."""

    @classmethod
    def of(cls, values: Tensor | ShardedTensor) -> ShardedTensor:
        if isinstance(values, ShardedTensor):
            return values
        return cls(values.shape, values.dtype, [TensorShard.of((0,) * values.dim(), values.detach())])

    def numel(self) -> int:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def to(self, dtype: torch.dtype) -> ShardedTensor:
        """The same pieces, to be read as another type."""
        return replace(self, dtype=dtype)

    def read_region(self, offset: Sequence[int], shape: Sequence[int]) -> Tensor:
        """A new tensor with the elements of that `shape` from `offset` on."""
        box, filled = torch.empty(tuple(shape), dtype=self.dtype, device="cpu"), 0
        for piece in self.shards:
            starts = list(map(max, offset, piece.offset))
            stops = list(map(min, _ends(offset, shape), _ends(piece.offset, piece.shape)))
            if all(start < stop for start, stop in zip(starts, stops, strict=True)):
                common = piece.read()[_slices(starts, stops, piece.offset)]
                box[_slices(starts, stops, offset)] = common
                filled += common.numel()
        if filled != box.numel():
            raise CheckpointError(
                f"Other processes hold the rest of this tensor of shape {list(self.shape)}. Read it from a checkpoint."
            )
        return box

    def read_full(self) -> Tensor:
        return self.read_region((0,) * len(self.shape), self.shape)


def _ends(offset: Sequence[int], shape: Sequence[int]) -> list[int]:
    return [start + size for start, size in zip(offset, shape, strict=True)]


def _slices(starts: Sequence[int], stops: Sequence[int], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(start - at, stop - at) for start, stop, at in zip(starts, stops, origin, strict=True))


def map_state(change: Callable[[Any, tuple[Any, ...]], Any], state: Any, path: tuple[Any, ...] = ()) -> Any:
    """A copy of a checkpoint's `state`, with `change(tensor, keys)` in the place of each tensor, sharded or not."""
    if isinstance(state, (Tensor, ShardedTensor)):
        return change(state, path)
    if isinstance(state, dict):
        items = {key: map_state(change, value, (*path, key)) for key, value in state.items()}
        if isinstance(state, defaultdict):
            return defaultdict(state.default_factory, items)
        return rebuilt(state, items)
    if isinstance(state, deque):
        return deque(map_state(change, list(state), path), state.maxlen)
    if type(state) in (list, tuple):
        return type(state)(map_state(change, value, (*path, at)) for at, value in enumerate(state))
    return state


def to_full_tensors(state: Any) -> Any:
    """`state`, with a tensor for each `ShardedTensor`. One that appears twice is read once."""
    tensors: dict[int, Tensor] = {}

    def whole(value: Tensor | ShardedTensor, path: object) -> Tensor:
        if isinstance(value, Tensor):
            return value
        if id(value) not in tensors:
            tensors[id(value)] = value.read_full()
        return tensors[id(value)]

    return map_state(whole, state)
