"""`batch_norm` on XLA as it is on the other devices.

torch_xla's own keeps the biased variance as its running one, and has no gradient in `eval()` mode.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor


@functools.cache
def register() -> torch.library.Library:
    """Take over the operator for XLA tensors. That lasts while the library, which the cache holds, is alive."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("batch_norm", _batch_norm, "AutogradXLA")
    return library


def _batch_norm(
    inputs: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    if running_mean is None or running_var is None:
        return torch.native_batch_norm(inputs, weight, bias, None, None, training, momentum, eps)[0]
    if not training:
        return _with_fixed_statistics(inputs, weight, bias, running_mean, running_var, eps)
    _update_statistics(inputs, running_mean, running_var, momentum)
    return torch.native_batch_norm(inputs, weight, bias, None, None, True, momentum, eps)[0]


def _with_fixed_statistics(
    inputs: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    by_channel = (-1,) + (1,) * (inputs.dim() - 2)
    scale = (variance + eps).rsqrt()
    if weight is not None:
        scale = scale * weight
    outputs = (inputs - mean.reshape(by_channel)) * scale.reshape(by_channel)
    if bias is not None:
        outputs = outputs + bias.reshape(by_channel)
    return outputs.to(inputs.dtype)


@torch.no_grad()
def _update_statistics(inputs: Tensor, running_mean: Tensor, running_var: Tensor, momentum: float) -> None:
    all_but_channels = [0, *range(2, inputs.dim())]
    wide = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
    variance, mean = torch.var_mean(wide, all_but_channels)
    running_mean.lerp_(mean.to(running_mean.dtype), momentum)
    running_var.lerp_(variance.to(running_var.dtype), momentum)
