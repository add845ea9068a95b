"""`TensorGroup`: the neighbouring ranks that split the same layers, and so must compute on the same values."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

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
                "on the process's rank or on an unseeded generator, and use no output of a split layer but through a "
                "rowwise one."
            )

    def _rng_state(self) -> Any:
        return random_state.capture(), self._generator.get_state()

    def _set_rng_state(self, state: Any) -> None:
        random_state.restore(state[0])
        self._generator.set_state(state[1])
