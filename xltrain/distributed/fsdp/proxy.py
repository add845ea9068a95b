"""Keeps a reference to a parameter valid that users' code has taken before the task was sharded.

Sharding replaces each parameter with a `DTensor`. An earlier reference, such as a list of weights to penalize, would
go on using a stale copy that is never trained. So the old object becomes a proxy for the current parameter.
"""

from __future__ import annotations

import copy
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Replicate

from xltrain._compat.fsdp2 import map_arguments

Slot = tuple[dict[str, Any], str]
"""Where a module holds a parameter: its dict of parameters, and the key."""

_PROXY_STATE = "_xltrain_proxy"


class ParameterProxy(nn.Parameter):
    """A parameter without values, which forwards every operation to whatever is in its slot at that moment."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_arguments(resolve_proxy, (args, kwargs or {}))
        name = getattr(func, "__name__", "")
        if func is getattr(Tensor, name, None):  # `DTensor` overrides some of `Tensor`'s methods.
            return getattr(args[0], name)(*args[1:], **kwargs)
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(resolve_proxy(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(resolve_proxy(self), name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(resolve_proxy(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return resolve_proxy(self).__reduce_ex__(protocol)

    def __hash__(self) -> int:
        return id(self)


def resolve_proxy(value: Any) -> Any:
    """The parameter that a `ParameterProxy` stands for now. Any other value is returned as it is."""
    if not isinstance(value, ParameterProxy):
        return value
    (params, key), _ = vars(value)[_PROXY_STATE]
    return params[key]


class OriginalParameter:
    """Hands the place of `param` over to the sharded parameter that is in `slot` now, and can take it back."""

    def __init__(self, param: nn.Parameter, slot: Slot) -> None:
        params, key = slot
        self.sharded: Any = params[key]
        own: Any = vars(self.sharded)  # It gets the user's own attributes.
        own.update({name: value for name, value in vars(param).items() if name not in own})
        self._reference = weakref.ref(param)
        _make_proxy(param, slot)

    def gather(self) -> nn.Parameter:
        """The full parameter on the CPU: the original object, if that is still alive."""
        sharded = self.sharded.detach()
        # FSDP's shards first. torch warns of gathering them and tensor-parallel slices in one call.
        slices = sharded.redistribute(placements=[*sharded.placements[:-1], Replicate()])
        values, original = slices.full_tensor().cpu(), self._reference()
        del self._reference  # torch cannot move a parameter to XLA that has a weak reference.
        if original is None:
            return nn.Parameter(values, self.sharded.requires_grad)
        return _restore_parameter(original, values, self.sharded.requires_grad)


def _make_proxy(param: nn.Parameter, slot: Slot) -> None:
    """Free the memory of `param`, and turn the object into a `ParameterProxy` for `slot`."""
    param.grad = None
    param.data = torch.full((), torch.nan, dtype=param.dtype, device=param.device).expand(param.shape)
    param.requires_grad_(True)  # So a use that bypasses `__torch_function__` shows in the loss's graph, and is refused.
    vars(param)[_PROXY_STATE] = slot, type(param)
    param.__class__ = ParameterProxy


def _restore_parameter(proxy: nn.Parameter, values: Tensor, requires_grad: bool) -> nn.Parameter:
    """Turn a `ParameterProxy` back into a parameter of its original class, with these values."""
    _, original_class = vars(proxy).pop(_PROXY_STATE)
    object.__setattr__(proxy, "__class__", original_class)
    proxy.data = values
    proxy.requires_grad_(requires_grad)
    return proxy
