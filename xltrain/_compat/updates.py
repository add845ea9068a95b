"""The private names that a weight update uses: torch's foreach operators, and the state of its schedulers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, SequentialLR

from xltrain._compat.private import optional, unsupported

NESTED_SCHEDULERS = "_schedulers"
"""The key under which the `state_dict` of a `SequentialLR` or a `ChainedScheduler` has those of its parts."""


def _foreach(name: str, one: Callable[[Tensor, Any], object]) -> Callable[[list[Tensor], Tensor | float], object]:
    """The operator of that name on a list of tensors; if it is gone, `one` on each, which gives the same values."""

    def one_by_one(tensors: list[Tensor], other: Tensor | float) -> None:
        for tensor in tensors:
            one(tensor, other)

    return optional(name) or one_by_one


divide_each = _foreach("torch:_foreach_div_", Tensor.div_)
multiply_each = _foreach("torch:_foreach_mul_", Tensor.mul_)


def check_nested_schedulers(scheduler: object) -> None:
    """Refuse a scheduler whose parts would be missing from checkpoints."""
    is_nested = type(scheduler) is SequentialLR or type(scheduler) is ChainedScheduler
    if is_nested and not hasattr(scheduler, NESTED_SCHEDULERS):
        name = type(scheduler).__name__
        raise unsupported(f"torch.optim.lr_scheduler.{name}.{NESTED_SCHEDULERS}", f"Saving a {name}")


def silence_step_order_warning(optimizer: Optimizer) -> None:
    """Keep a scheduler from warning that it ran before `optimizer.step`, as it does after a skipped first update.

    If torch renames the attribute, the warning comes back, and nothing else changes.
    """
    optimizer._opt_called = True  # type: ignore[attr-defined]
