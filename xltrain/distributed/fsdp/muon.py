"""Muon under FSDP. Its momentum is sharded like the weights, but an update must be orthogonalized whole."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard
from torch.nn import functional as F

from xltrain._utils.muon import Unsharded
from xltrain.distributed.fsdp.dtensor import chunk_of, to_local
from xltrain.distributed.fsdp.groups import FSDPGroups


class RowShards(Unsharded):
    """The ranks of a replica divide a batch of matrices: one all-to-all gathers each on a rank, and one scatters it."""

    def __init__(self, groups: FSDPGroups) -> None:
        self.shards = groups.shards
        self._mesh, self._tensor = groups.mesh, groups.tensor

    def local(self, tensor: Tensor) -> Tensor:
        return to_local(tensor)

    def placement(self, param: Tensor) -> Hashable:
        return cast(DTensor, param).placements

    def map_matrices(self, function: Callable[[Tensor], Tensor], local: Tensor, like: Tensor) -> Tensor:
        split = cast(DTensor, like).placements[0]
        if self._tensor is None or not isinstance(split, Shard):
            return self._map_slices(function, local, len(like))
        group, dim, size = self._tensor, split.dim + 1, like.shape[split.dim]
        own = chunk_of(size, group.size, group.rank)

        def on_whole(slices: Tensor) -> Tensor:
            """The ranks of a tensor-parallel group each join the same slices, by a sum with zeros around their own."""
            padding = (0, 0) * (2 - dim) + (own.start, size - own.stop)
            return function(group.sum(F.pad(slices, padding).contiguous())).narrow(dim, own.start, own.stop - own.start)

        return self._map_slices(on_whole, local, own.stop - own.start if dim == 1 else len(like))

    def _map_slices(self, function: Callable[[Tensor], Tensor], local: Tensor, rows: int) -> Tensor:
        shards, (count, own_rows, columns) = self.shards, local.shape
        share, chunk = -(-count // shards), -(-rows // shards)
        # Zeros make all ranks' parts equally large. They are the matrices' last rows, and the batch's last matrices.
        padded = F.pad(local, (0, 0, 0, chunk - own_rows, 0, share * shards - count))
        gathered = self._all_to_all(padded.reshape(shards, share, chunk, columns))
        whole = function(gathered.transpose(0, 1).flatten(1, 2)[:, :rows])
        padded = F.pad(whole, (0, 0, 0, chunk * shards - rows))
        scattered = self._all_to_all(padded.reshape(share, shards, chunk, columns).transpose(0, 1))
        return scattered.flatten(0, 1)[:count, :own_rows]

    def _all_to_all(self, parts: Tensor) -> Tensor:
        parts = parts.contiguous()
        received = torch.empty_like(parts)
        dist.all_to_all_single(received, parts, group=self._mesh.get_group(self._mesh.ndim - 1))
        return received
