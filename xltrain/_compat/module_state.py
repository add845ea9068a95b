"""Private state of modules and tensors, which moving a model to a device and `engine.capture` must reach."""

from __future__ import annotations

import operator
from collections.abc import Callable

from torch import Tensor, nn

from xltrain._compat.private import required, unsupported

MODULE_TABLES = ("_modules", "_parameters", "_buffers")
"""The dicts in which a module keeps its members. Messages leave them out of an attribute's path."""

BOOKKEEPING_ATTRIBUTES = frozenset({"_update_count", "_computed", "_forward_cache", "_opt_called"})
"""What torchmetrics and LR schedulers update in each call, and no step's result depends on.

If a release renames one, a step that updates it runs unrecorded, with the same results.
"""

_MOVING = "Moving the model to another device"


def replace_weight(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Put `tensor` in place of a parameter or buffer. `setattr` would make a parameter of a buffer of that class."""
    try:
        table = module._parameters if name in module._parameters else module._buffers
    except AttributeError as error:
        raise unsupported("torch.nn.Module._parameters and _buffers", _MOVING) from error
    table[name] = tensor  # type: ignore[assignment]


def copy_gradient_hooks(source: Tensor, target: Tensor) -> None:
    """Register the gradient hooks of `source` on `target`. torch has no public way to list a tensor's hooks."""
    for name in ("torch:Tensor._backward_hooks", "torch:Tensor._post_accumulate_grad_hooks"):
        attribute = required(name, _MOVING).__name__
        if hooks := getattr(source, attribute):
            setattr(target, attribute, hooks)  # Assigning registers them with autograd.


def version_getter() -> Callable[[Tensor], int]:
    """A function that returns a tensor's version counter, which each in-place operation increments."""
    return operator.attrgetter(required("torch:Tensor._version", "engine.capture").__name__)
