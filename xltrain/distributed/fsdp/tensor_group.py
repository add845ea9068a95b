"""`TensorGroup`: the neighbouring ranks that split the same layers, and so must compute on the same values.

Below it are the collectives that autograd follows into split layers and out of them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from xltrain._utils import random_state
from xltrain.accel import Accelerator
from xltrain.distributed.process_group import RankGroups, new_process_group
from xltrain.errors import ConfigError


class TensorGroup:
    """All ranks create it together, each for the one of `rank_groups` that it is in.

    Attributes:
        device_group: For activations and gradients.
        host_group: For RNG state and checks.
        in_bf16: Whether the present pass computes in bf16.
    """

    def __init__(self, rank_groups: RankGroups, accel: Accelerator, timeout: float) -> None:
        self.device_group = new_process_group(rank_groups, accel.gradient_backend, timeout)
        self.host_group = new_process_group(rank_groups, "gloo", timeout)
        self.rank, self.size = self.host_group.rank(), self.host_group.size()
        self.in_bf16 = False
        self._generator = accel.generator

    def sum(self, value: Tensor) -> Tensor:
        """All-reduce `value` in place."""
        dist.all_reduce(value, group=self.device_group)
        return value

    @torch.compiler.disable
    def share_rng_state(self) -> None:
        """Give all ranks the first one's, for equal dropout masks. A callback may have drawn numbers on one alone."""
        states = [self._rng_state() if self.rank == 0 else None]
        dist.broadcast_object_list(states, group=self.host_group, group_src=0)
        if self.rank:
            self._set_rng_state(states[0])

    @contextlib.contextmanager
    def fork_rng(self) -> Iterator[None]:
        """Restore the RNG state after the block."""
        state = self._rng_state()
        try:
            yield
        finally:
            self._set_rng_state(state)

    def tolerance(self, dtype: torch.dtype) -> float:
        """The relative difference that kernels which are not deterministic may cause in values of this type."""
        if not dtype.is_floating_point:
            return 0
        return 2e-2 if self.in_bf16 or dtype.itemsize < 4 else 1e-3

    @torch.no_grad()
    def check_same(self, tensor: Tensor, what: str) -> None:
        """Refuse a `tensor` that differs among the ranks. They compare its size and its product with a fixed vector."""
        values = tensor.flatten().float()
        probe = torch.arange(len(values), device=values.device).float().cos()
        own = [len(values), *torch.stack([(values * probe).sum(), values.norm()]).tolist()]
        by_rank: list[Any] = [None] * self.size
        dist.all_gather_object(by_rank, own, group=self.host_group)
        sizes, products, norms = zip(*by_rank, strict=True)
        if len(set(sizes)) > 1 or max(products) - min(products) > self.tolerance(tensor.dtype) * max(norms):
            raise ConfigError(
                f"Ranks {dist.get_process_group_ranks(self.host_group)} split the same layers under parallel.tensor, "
                f"and must compute the same, but have different {what}. Let nothing that the model gets or does depend "
                "on the process's rank or on an unseeded generator."
            )

    def _rng_state(self) -> Any:
        return random_state.capture(), self._generator.get_state()

    def _set_rng_state(self, state: Any) -> None:
        random_state.restore(state[0])
        self._generator.set_state(state[1])


# `DTensor.redistribute` could do the following three, but its results cannot be changed in place, as by `x += skip`.


class SumGradient(torch.autograd.Function):
    """The way into split layers: the input stays as it is, and its gradient is all-reduced."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return input.view_as(input)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _all_reduced(grad, ctx.group), None


class Sum(torch.autograd.Function):
    """The way out: the ranks' results are all-reduced, and each has the whole gradient already."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, group: dist.ProcessGroup) -> Tensor:
        return _all_reduced(input, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


class GatherFeatures(torch.autograd.Function):
    """Joins the ranks' parts of the last dimension, which has that many `features`. This rank's begin at `start`."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, group: dist.ProcessGroup, start: int, features: int) -> Tensor:
        ctx.start, ctx.count = start, input.shape[-1]
        ranks = dist.get_world_size(group)
        width = -(-features // ranks)  # Only the last rank may have fewer.
        parts = [input.new_empty((*input.shape[:-1], width)) for _ in range(ranks)]
        dist.all_gather(parts, F.pad(input, (0, width - input.shape[-1])).contiguous(), group=group)
        return torch.cat([*parts[:-1], parts[-1][..., : features - width * (ranks - 1)]], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.narrow(-1, ctx.start, ctx.count), None, None, None


def _all_reduced(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total
