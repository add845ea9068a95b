"""Finds spectral norm's weights and vectors in a model, for `EMA`. torch keeps both of its forms private."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.utils.spectral_norm import SpectralNorm as SpectralNormHook

from xltrain._compat.private import unsupported

_EMA_FEATURE = "EMA of a model with spectral norm"


@dataclass(frozen=True)
class SpectralNorm:
    """A normalised weight and its two singular vectors, by their names in the model's `state_dict`."""

    weight: str
    u: str
    v: str
    dim: int
    """The weight's dimension that becomes the rows of the matrix."""
    current_u: Callable[[], Tensor]


def spectral_norms(model: nn.Module) -> list[SpectralNorm]:
    """Every use of `nn.utils.spectral_norm` and of `nn.utils.parametrizations.spectral_norm` in `model`."""
    found = []
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        for hook in _spectral_norm_hooks(module):
            name, u = prefix + hook.name, functools.partial(getattr, module, f"{hook.name}_u")
            found.append(SpectralNorm(f"{name}_orig", f"{name}_u", f"{name}_v", hook.dim, u))
        if isinstance(module, nn.utils.parametrize.ParametrizationList) and _has_singular_vectors(module[0]):
            dim, u = vars(module[0])["dim"], functools.partial(getattr, module[0], "_u")
            found.append(SpectralNorm(f"{prefix}original", f"{prefix}0._u", f"{prefix}0._v", dim, u))
    return found


def _spectral_norm_hooks(module: nn.Module) -> list[SpectralNormHook]:
    if not any(name.endswith("_u") for name, _ in module.named_buffers(recurse=False)):
        return []
    if not hasattr(module, "_forward_pre_hooks"):
        raise unsupported("torch.nn.Module._forward_pre_hooks", _EMA_FEATURE)
    return [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, SpectralNormHook)]


def _has_singular_vectors(parametrization: nn.Module) -> bool:
    """Whether this is the spectral norm of a matrix. That of a vector has no buffers."""
    if hasattr(parametrization, "_u") and hasattr(parametrization, "_v"):
        return True
    kind = type(parametrization)
    if kind.__module__.startswith("torch.") and "SpectralNorm" in kind.__name__ and [*parametrization.buffers()]:
        raise unsupported("torch.nn.utils.parametrizations._SpectralNorm._u", _EMA_FEATURE)
    return False
