"""Muon's update of matrices, which serves `xltrain.optim.Muon` and, under FSDP and on XLA, `torch.optim.Muon`."""

from __future__ import annotations

import functools
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_BATCH_ELEMENTS = 2**24
"""Matrices of one shape are orthogonalized in batches of about this size, which bounds the temporary memory."""


class Unsharded:
    """The layout of parameters that each process holds whole. FSDP has a subclass for its shards."""

    shards = 1

    def local(self, tensor: Tensor) -> Tensor:
        """This process's rows of `tensor`, in the same memory."""
        return tensor

    def placement(self, param: Tensor) -> Hashable:
        """Equal for parameters of one shape of which this process holds the same part."""
        return None

    def map_matrices(self, function: Callable[[Tensor], Tensor], local: Tensor, like: Tensor) -> Tensor:
        """Apply `function` to a batch of whole matrices. Takes and returns the local parts, as `like` has them."""
        return function(local)


def _add_product_on_xla(base: Tensor, left: Tensor, right: Tensor, *, beta: float, alpha: float = 1) -> Tensor:
    """`torch.baddbmm`, which falls back to the CPU if it has factors. Like it, this rounds to bf16 only once."""
    wide = torch.promote_types(base.dtype, torch.float32)
    return (beta * base.to(wide) + alpha * torch.bmm(left.to(wide), right.to(wide))).to(base.dtype)


def orthogonalize(matrices: Tensor, steps: int, coefficients: Sequence[float], eps: float) -> Tensor:
    """Bring the singular values of a batch of matrices near 1, by Newton-Schulz iteration."""
    a, b, c = coefficients
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    squares = x.to(torch.promote_types(x.dtype, torch.float32)).square()
    x = x / squares.sum((1, 2), keepdim=True).sqrt().to(x.dtype).clamp(min=eps)
    add_product = _add_product_on_xla if x.device.type == "xla" else torch.baddbmm
    for _ in range(steps):
        gram = torch.bmm(x, x.mT)
        x = add_product(x, add_product(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


def update_matrices(
    params: list[Tensor],
    state: dict[Tensor, Any],
    group: dict[str, Any],
    layout: Unsharded,
    bf16: bool,
    stacks: Collection[Tensor] = frozenset(),
) -> None:
    """One step of Muon, with a `group` of `torch.optim.Muon`'s keys.

    Those of `stacks` hold a matrix for each index of their first axis. Kernels are flattened after that axis.
    """
    lr, momentum = group["lr"], group["momentum"]
    function = functools.partial(
        orthogonalize, steps=group["ns_steps"], coefficients=group["ns_coefficients"], eps=group["eps"]
    )

    def direction(param: Any) -> Tensor:
        grad, average = layout.local(param.grad), layout.local(state[param]["momentum_buffer"])
        average.lerp_(grad, 1 - momentum)
        update = grad.lerp(average, momentum) if group["nesterov"] else average
        return update.to(torch.bfloat16 if bf16 else torch.promote_types(update.dtype, torch.float32))

    def apply(batch: list[Tensor], updates: Tensor, rows: int, columns: int) -> None:
        scale = math.sqrt(max(1, rows / columns))
        if group["adjust_lr_fn"] == "match_rms_adamw":
            scale = 0.2 * math.sqrt(max(rows, columns))
        # `lr` stays a factor of its own, as a replayed XLA step can't follow a product of it.
        updates = updates.to(batch[0].dtype) * scale * lr
        for index, local in enumerate(map(layout.local, batch)):
            local.mul_(1 - lr * group["weight_decay"]).sub_(updates[index].reshape(local.shape))

    alike = defaultdict(list)
    for param in params:
        if param in stacks:  # A shard has whole matrices.
            apply([param], function(direction(param))[None], *param.shape[1:])
        else:
            alike[
                param.shape[0], math.prod(param.shape[1:]), param.dtype, param.device, layout.placement(param)
            ].append(param)
    for (rows, columns, *_), members in alike.items():
        size = max(1, _BATCH_ELEMENTS // (rows * columns)) * layout.shards
        for start in range(0, len(members), size):
            batch = members[start : start + size]
            directions = torch.stack([direction(param).flatten(1) for param in batch])
            apply(batch, layout.map_matrices(function, directions, batch[0]), rows, columns)


def is_torch_muon(optimizer: Optimizer) -> bool:
    """Whether its `step` is that of `torch.optim.Muon`."""
    return inspect.unwrap(type(optimizer).step) is inspect.unwrap(torch.optim.Muon.step)


def torch_muon_step(optimizer: Optimizer, layout: Unsharded) -> Callable[[], None]:
    """What to call in place of `torch.optim.Muon.step`. It works on the same state, and runs the step hooks."""

    @torch.no_grad()
    def step(optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            params = [param for param in group["params"] if param.grad is not None]
            for param in params:
                if not optimizer.state[param]:
                    optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)
            update_matrices(params, optimizer.state, group, layout, bf16=True)

    return functools.partial(Optimizer.profile_hook_step(step), optimizer)
