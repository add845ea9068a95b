"""Fits spectral norm's singular vectors to other weights than the trained ones. It uses torch's private names."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.nn.utils.spectral_norm import SpectralNorm as SpectralNormHook

_ITERATIONS = 50


@dataclass(frozen=True)
class SpectralNorm:
    """One normalised weight and its two vectors, by their names in the task's `state_dict`."""

    weight: str
    u: str
    v: str
    dim: int
    latest_u: Callable[[], Tensor]

    @torch.no_grad()
    def vectors_for(self, weight: Tensor) -> dict[str, Tensor]:
        """The leading singular vectors of `weight`, by power iteration from the trained weight's."""
        if hasattr(weight, "full_tensor"):
            weight = weight.full_tensor()
        if weight.device.type == "xla":  # It would compile the unrolled loop.
            weight = weight.cpu()
        matrix = weight.movedim(self.dim, 0).flatten(1)
        u = self.latest_u().to(matrix.device).to(matrix.dtype)
        for _ in range(_ITERATIONS):
            v = normalize(u @ matrix, dim=0)
            u = normalize(matrix @ v, dim=0)
        return {self.u: u, self.v: v}


def spectral_norms(task: nn.Module) -> list[SpectralNorm]:
    """Those of `nn.utils.spectral_norm`, and of `nn.utils.parametrizations.spectral_norm`."""
    found = []
    for path, module in task.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNormHook):
                name, u = prefix + hook.name, functools.partial(getattr, module, f"{hook.name}_u")
                found.append(SpectralNorm(f"{name}_orig", f"{name}_u", f"{name}_v", hook.dim, u))
        if isinstance(module, nn.utils.parametrize.ParametrizationList) and hasattr(module[0], "_u"):
            dim, u = vars(module[0])["dim"], functools.partial(getattr, module[0], "_u")
            found.append(SpectralNorm(f"{prefix}original", f"{prefix}0._u", f"{prefix}0._v", dim, u))
    return found
