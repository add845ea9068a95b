"""The channels-last layout, which changes where a tensor's elements lie in memory, but not its shape or values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from xltrain._utils.batches import is_dense
from xltrain.errors import ConfigError

_FORMAT_BY_DIMENSIONS = {4: torch.channels_last, 5: torch.channels_last_3d}
_VIEW_ERRORS = ("view size is not compatible", "Cannot view a tensor with shape")


def has_channels(tensor: Tensor) -> bool:
    """Whether the layout applies to this tensor."""
    return not nn.parameter.is_lazy(tensor) and is_dense(tensor) and tensor.dim() in _FORMAT_BY_DIMENSIONS


def channels_last(tensor: Tensor) -> Tensor:
    """A 4-D or 5-D tensor in that layout, and any other as it is."""
    if not has_channels(tensor):
        return tensor
    return tensor.to(memory_format=_FORMAT_BY_DIMENSIONS[tensor.dim()])


def keep_state_like_params(optimizer: Optimizer) -> None:
    """Lay the optimizer's state out as its parameters are, now and whenever it is loaded.

    A fused kernel walks through a parameter and its state in the order of their memory. Where those differ, CUDA's
    refuses, and the CPU's pairs the wrong elements.
    """
    if not any(has_channels(param) for group in optimizer.param_groups for param in group["params"]):
        return
    _lay_state_out(optimizer)
    # A wrapper that never called `Optimizer.__init__` takes no hooks.
    if hasattr(optimizer, "_optimizer_load_state_dict_post_hooks"):
        optimizer.register_load_state_dict_post_hook(_lay_state_out)


def _lay_state_out(optimizer: Optimizer) -> None:
    for param, state in optimizer.state.items():
        if not (isinstance(param, Tensor) and has_channels(param)):
            continue
        for name, value in state.items():
            is_alike = isinstance(value, Tensor) and is_dense(value) and value.shape == param.shape
            if is_alike and value.stride() != param.stride():
                state[name] = torch.empty_like(param, dtype=value.dtype, device=value.device).copy_(value)


def explaining_views(step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`step`, but a `view` that the layout has made impossible names the setting."""

    def explained(batch: Any) -> Any:
        try:
            return step(batch)
        except RuntimeError as error:
            if not any(text in str(error) for text in _VIEW_ERRORS):
                raise
            raise ConfigError(
                "The step calls .view() on a tensor that is not contiguous, which under channels_last=true images "
                "and convolutions' outputs are not. Use .reshape() or .flatten() there, or set channels_last=false."
            ) from error

    return explained
