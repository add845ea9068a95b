"""FSDP2's two exchanges over gloo, without the copies that gloo's own make of a whole block.

Gloo has no true reduce-scatter either: it sums all of a block on every process, which sends twice the bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xltrain.distributed.fsdp._groups import Groups

_TAG = 1
"""Hanging up waits for a message with the tag 0, which must never come."""


class _Exchange:
    def __init__(self, groups: Groups) -> None:
        self._groups = groups

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def _pass_on(self, group: Any, distance: int, sent: Tensor, received: Tensor) -> None:
        """Each process sends to the one that is `distance` ranks ahead of it."""
        rank, size = group.rank(), group.size()
        receiving = group.recv([received], (rank - distance) % size, _TAG)
        # Unlike a collective, a transfer would go by the timeout that the group was made with.
        group.send([sent], (rank + distance) % size, _TAG).wait(self._groups.patience)
        receiving.wait(self._groups.patience)


class AllGather(_Exchange):
    """Each process gets every process's `input_tensor`, one after the other, in its `output_tensor`."""

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        rank, size = group.rank(), group.size()
        parts = output_tensor.view(size, input_tensor.numel())
        if parts[rank].data_ptr() != input_tensor.data_ptr():
            parts[rank].copy_(input_tensor)
        for distance in range(1, size):
            self._pass_on(group, distance, parts[rank], parts[rank - distance])


class ReduceScatter(_Exchange):
    """Each process gets the sum of its own part of every `input_tensor`. Units ask for no `op` but the sum."""

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        rank, size = group.rank(), group.size()
        parts = input_tensor.view(size, output_tensor.numel())
        if size == 1:
            output_tensor.copy_(parts[rank])
            return
        self._pass_on(group, 1, parts[(rank + 1) % size], output_tensor)
        output_tensor += parts[rank]
        for distance in range(2, size):
            self._pass_on(group, distance, parts[(rank + distance) % size], parts[rank])
            output_tensor += parts[rank]
