"""Keeps a reference to a parameter good that was taken before the split. It uses torch's private names."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

Slot = tuple[dict[str, Any], str]
"""A module's table of parameters, and a name in it."""

_PLACE = "_xltrain_place"


class Former(nn.Parameter):
    """A parameter that has been split. It has no values, and stands for whatever its module has in its place."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(present, (args, kwargs or {}))
        name = getattr(func, "__name__", "")
        if func is getattr(Tensor, name, None):  # A split tensor has methods of its own.
            return getattr(args[0], name)(*args[1:], **kwargs)
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(present(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(present(self), name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(present(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return present(self).__reduce_ex__(protocol)

    def __hash__(self) -> int:
        return id(self)


def present(value: Any) -> Any:
    """What a `Former` stands for now; or any other `value` itself."""
    if not isinstance(value, Former):
        return value
    (table, name), _ = vars(value)[_PLACE]
    return table[name]


def retire(param: nn.Parameter, slot: Slot) -> None:
    """Make `param` a `Former`."""
    param.grad = None
    param.data = torch.full((), torch.nan, dtype=param.dtype, device=param.device).expand(param.shape)
    param.requires_grad_(True)  # So a use that passes `__torch_function__` by shows in the loss's graph.
    vars(param)[_PLACE] = slot, type(param)
    param.__class__ = Former


def reinstate(param: nn.Parameter, values: Tensor, requires_grad: bool) -> nn.Parameter:
    """Make a `Former` a parameter again."""
    _, kind = vars(param).pop(_PLACE)
    object.__setattr__(param, "__class__", kind)
    param.data = values
    param.requires_grad_(requires_grad)
    return param
