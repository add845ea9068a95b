"""`ShardedTensor`: how a checkpoint's state holds a tensor of which a rank has, or wants, only some shards.

The sharded strategies make them when a run saves, and take their own shards from them when it loads.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from xltrain._utils.serialization import mapping_like
from xltrain.errors import CheckpointError


@dataclass(frozen=True)
class TensorShard:
    """A rectangular region of a tensor, which begins at the index `offset`. `read` gives its values, on the CPU."""

    offset: tuple[int, ...]
    shape: tuple[int, ...]
    read: Callable[[], Tensor]

    @classmethod
    def of(cls, offset: Sequence[int], values: Tensor) -> TensorShard:
        return cls(tuple(offset), tuple(values.shape), lambda: values)


@dataclass(frozen=True, eq=False)
class ShardedTensor:
    """A tensor's full `shape` and `dtype`, with some of its `shards`. It is unrelated to torch's class of this name.

    In a snapshot, they are this rank's own shards. In a checkpoint that is being loaded, they are all, not yet read.
    """

    shape: torch.Size
    dtype: torch.dtype
    shards: Sequence[TensorShard]
    is_replica: bool = False
    """In a snapshot: whether another rank has the same shards, and saves them."""
    was_sharded: bool = False
    """In a checkpoint that is being loaded: whether this tensor was sharded in the run that saved it."""

    @classmethod
    def of(cls, values: Tensor | ShardedTensor) -> ShardedTensor:
        """A plain tensor becomes a single shard."""
        if isinstance(values, ShardedTensor):
            return values
        return cls(values.shape, values.dtype, [TensorShard.of((0,) * values.dim(), values.detach())])

    def numel(self) -> int:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def to(self, dtype: torch.dtype) -> ShardedTensor:
        """The same shards, which are converted to `dtype` when they are read."""
        return replace(self, dtype=dtype)

    def read_region(self, offset: Sequence[int], shape: Sequence[int]) -> Tensor:
        """A new tensor with the region of that `shape` at `offset`. Only the shards that overlap it are read."""
        region, filled = torch.empty(tuple(shape), dtype=self.dtype, device="cpu"), 0
        for shard in self.shards:
            starts = list(map(max, offset, shard.offset))
            stops = list(map(min, _ends(offset, shape), _ends(shard.offset, shard.shape)))
            if all(start < stop for start, stop in zip(starts, stops, strict=True)):
                overlap = shard.read()[_slices(starts, stops, shard.offset)]
                region[_slices(starts, stops, offset)] = overlap
                filled += overlap.numel()
        if filled != region.numel():
            raise CheckpointError(
                f"Other processes hold the rest of this tensor of shape {list(self.shape)}. Read it from a checkpoint."
            )
        return region

    def read_full(self) -> Tensor:
        return self.read_region((0,) * len(self.shape), self.shape)


def map_state(convert: Callable[[Any, tuple[Any, ...]], Any], state: Any, keys: tuple[Any, ...] = ()) -> Any:
    """A copy of a checkpoint's `state`, with `convert(tensor, keys)` in the place of each tensor, sharded or not.

    `keys` are the keys and indices that lead to the tensor, such as `("model", "head.weight")`.
    """
    if isinstance(state, (Tensor, ShardedTensor)):
        return convert(state, keys)
    if isinstance(state, dict):
        items = {key: map_state(convert, value, (*keys, key)) for key, value in state.items()}
        if isinstance(state, defaultdict):
            return defaultdict(state.default_factory, items)
        return mapping_like(state, items)
    if isinstance(state, deque):
        return deque(map_state(convert, list(state), keys), state.maxlen)
    if type(state) in (list, tuple):
        return type(state)(map_state(convert, value, (*keys, index)) for index, value in enumerate(state))
    return state


def to_full_tensors(state: Any) -> Any:
    """`state`, with each `ShardedTensor` read into a plain tensor. One that appears twice is read once."""
    tensors: dict[int, Tensor] = {}

    def to_full(value: Tensor | ShardedTensor, keys: object) -> Tensor:
        if isinstance(value, Tensor):
            return value
        if id(value) not in tensors:
            tensors[id(value)] = value.read_full()
        return tensors[id(value)]

    return map_state(to_full, state)


def _ends(offset: Sequence[int], shape: Sequence[int]) -> list[int]:
    return [start + size for start, size in zip(offset, shape, strict=True)]


def _slices(starts: Sequence[int], stops: Sequence[int], origin: Sequence[int]) -> tuple[slice, ...]:
    """The index of the region from `starts` to `stops`, in a tensor whose first element is at `origin`."""
    return tuple(slice(start - at, stop - at) for start, stop, at in zip(starts, stops, origin, strict=True))
