"""Lazy modules, whose weights get their shapes in the first forward pass."""

from __future__ import annotations

from torch import nn

from xltrain.errors import ConfigError


def refuse(task: nn.Module, who_needs: str) -> None:
    """Raise if a weight of `task` has no shape yet."""
    for name, value in (*task.named_parameters(), *task.named_buffers()):
        if nn.parameter.is_lazy(value):
            raise ConfigError(
                f"{who_needs} the weights before the first step, but {name} belongs to a lazy module, and has no "
                "shape yet. Call the model once on an example in __init__, or give the layer its input size."
            )
