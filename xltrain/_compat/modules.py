"""Private attributes of `nn.Module` and `Tensor`, for FSDP, activation checkpointing, capture and device moves.

The accessors run in each step and check nothing, so a feature calls `require_module_internals` before it starts.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from xltrain._compat.private import optional, unsupported

parameters_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
"""The dict in which a module keeps its own parameters. Writing to it runs no registration hooks and no checks."""

buffers_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")
"""The dict in which a module keeps its own buffers."""

version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
"""A counter of the in-place operations on a tensor."""

view_base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
"""The tensor that a view was taken from; None if it is no view."""

gradient_hooks_of: Callable[[Tensor], tuple[Any, Any]] = operator.attrgetter(
    "_backward_hooks", "_post_accumulate_grad_hooks"
)
"""A tensor's two tables of gradient hooks, each of which is None or empty if it has none."""

MODULE_TABLES = ("_modules", "_parameters", "_buffers")
"""The dicts in which a module keeps its members. Messages leave them out of an attribute's path."""

_REGISTRIES = ("_modules", "_parameters")

BOOKKEEPING_ATTRIBUTES = frozenset({"_update_count", "_computed", "_forward_cache", "_opt_called"})
"""What torchmetrics and LR schedulers update in each call, and no step's result depends on.

If a release renames one, `engine.capture` runs a step that updates it unrecorded, with the same results.
"""


def require_module_internals(feature: str) -> None:
    """Refuse `feature` if this release of torch lacks one of the attributes above."""
    with torch.inference_mode(False):  # An inference tensor has no version.
        module, tensor = nn.Module(), torch.empty(0, device="cpu")
    for name in ("_parameters", "_buffers"):
        if not hasattr(module, name):
            raise unsupported(f"torch.nn.Module.{name}", feature)
    for name in ("_version", "_base", "_backward_hooks", "_post_accumulate_grad_hooks"):
        if not hasattr(tensor, name):
            raise unsupported(f"torch.Tensor.{name}", feature)


def registry_attributes() -> tuple[str, ...]:
    """The attributes in which a module keeps its children and its parameters."""
    for name in _REGISTRIES:
        if name not in vars(nn.Module()):
            raise unsupported(f"torch.nn.Module.{name}", "The sanity run (num_sanity_val_steps)")
    return _REGISTRIES


def copy_gradient_hooks(source: Tensor, target: Tensor) -> None:
    """Register the gradient hooks of `source` on `target`. Assigning a table registers it with autograd."""
    backward_hooks, post_accumulate_hooks = gradient_hooks_of(source)
    if backward_hooks:
        target._backward_hooks = backward_hooks
    if post_accumulate_hooks:
        target._post_accumulate_grad_hooks = post_accumulate_hooks


def has_forward_pre_hooks(module: nn.Module) -> bool:
    try:
        return bool(module._forward_pre_hooks)
    except AttributeError as error:
        raise unsupported("torch.nn.Module._forward_pre_hooks", "parallel.blocks=auto") from error


def declared_block_classes(module: nn.Module) -> Collection[str] | None:
    """The class names of a Hugging Face model's blocks, of which there may be none; None for any other module.

    Without them the blocks are found in another way, which changes the peak memory but not the result.
    """
    if not hasattr(module, "_no_split_modules"):
        return None
    names: Any = module._no_split_modules
    return names or ()


def may_share_storage(tensor: Tensor) -> bool:
    """Whether another tensor uses the same memory. True if this release of torch cannot tell."""
    use_count, storage = optional("torch._C:_storage_Use_Count"), tensor.untyped_storage()
    if use_count is None or not hasattr(storage, "_cdata"):
        return True
    return use_count(storage._cdata) > 2  # Two of the uses are `tensor` and `storage`.
