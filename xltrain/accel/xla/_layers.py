"""Layers that would not run on XLA as they come."""

from __future__ import annotations

from torch import nn
from torch.nn.modules.rnn import GRU


def restore_gru() -> None:
    """Undo torch_xla's replacement of `nn.GRU` by one that needs jax, and takes fewer arguments and inputs."""
    if nn.GRU is not GRU:
        nn.GRU.forward = GRU.forward  # type: ignore[method-assign]  # For layers that have been built from it.
        nn.GRU = GRU  # type: ignore[misc]


def drop_hub_kernels(task: nn.Module) -> None:
    """A Hugging Face model looks for hub kernels whenever its mode changes, and raises on a device that has none.

    So does turning them off, which must therefore come before the move.
    """
    for module in task.modules():
        if isinstance(getattr(type(module), "use_kernels", None), property) and module.use_kernels:
            module.use_kernels = False  # type: ignore[assignment]
