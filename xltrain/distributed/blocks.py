"""Finds a task's blocks, and wraps a module's `forward`.

A block is a module, typically a transformer layer, that FSDP all-gathers as one unit, and that activation
checkpointing recomputes as one.
"""

from __future__ import annotations

import fnmatch
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from xltrain._compat.modules import declared_block_classes, has_forward_pre_hooks
from xltrain._utils.console import nearest
from xltrain._utils.weight_names import uncompiled_name
from xltrain.errors import ConfigError


def find_blocks(task: nn.Module, wanted: str | type | Sequence[str | type]) -> dict[str, nn.Module]:
    """The blocks that `Fsdp.blocks` selects, by name. Each has parameters, and none is inside another."""
    modules = {uncompiled_name(name): module for name, module in task.named_modules() if name and has_forward(module)}
    if wanted == "auto":
        # A forward pre-hook, as weight_norm has, would run before the block's weights are all-gathered.
        chosen = {id(module) for module in _automatic_blocks(task) if not has_forward_pre_hooks(module)}
    else:
        patterns = [wanted] if isinstance(wanted, (str, type)) else wanted
        chosen = {id(module) for pattern in patterns for module in _matching(pattern, modules)}
    blocks = {name: module for name, module in modules.items() if id(module) in chosen}
    nested = {id(module) for block in blocks.values() for module in block.modules() if module is not block}
    return {name: block for name, block in blocks.items() if id(block) not in nested and list(block.parameters())}


def has_forward(module: nn.Module) -> bool:
    """Whether the module can be called, unlike a `ModuleList`."""
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def _automatic_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The blocks that a Hugging Face model declares, or else the items of `ModuleList`s."""
    class_names = declared_block_classes(module)
    declared = [each for each in module.modules() if type(each).__name__ in class_names] if class_names else []
    if declared:
        yield from declared
        return
    for child in module.children():
        if isinstance(module, nn.ModuleList) and has_forward(child) and declared_block_classes(child) is None:
            yield child
        else:
            yield from _automatic_blocks(child)


def _matching(pattern: str | type, modules: dict[str, nn.Module]) -> list[nn.Module]:
    """The modules that are of a class, have that class name, or whose names match a glob pattern."""
    if isinstance(pattern, type):
        found = [module for module in modules.values() if isinstance(module, pattern)]
        pattern = pattern.__name__
    else:
        found = [
            module
            for name, module in modules.items()
            if type(module).__name__ == pattern or fnmatch.fnmatchcase(name, pattern)
        ]
    if not found:
        known = [*modules, *(type(module).__name__ for module in modules.values()), "auto"]
        raise ConfigError(
            f"parallel.blocks has {pattern!r}, which is neither the class nor the name of a module of the task that "
            f"has a forward. Try parallel.blocks={nearest(pattern, known, 0)}."
        )
    return found


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> Callable[[], None]:
    """Have this instance call `wrapper(forward, *args, **kwargs)` for its `forward`. Returns a function to undo it."""
    previous = vars(module).get("forward")
    vars(module)["forward"] = wrapped = _WrappedForward(wrapper, module.forward, previous)

    def undo() -> None:
        wrapped.wrapper = None  # If another wrapper has been put around it since, it stays and passes calls through.
        if vars(module).get("forward") is wrapped:
            del vars(module)["forward"]
            inner = previous
            while isinstance(inner, _WrappedForward) and inner.wrapper is None:
                inner = inner.previous
            if inner is not None:
                vars(module)["forward"] = inner

    return undo


def wrap_innermost(module: nn.Module, wrapper: Callable[..., Any]) -> Callable[[], None]:
    """As `wrap_forward`, but inside the wrappers that the module has already, so that it gets the plain `forward`."""
    outer = vars(module).get("forward")
    if not isinstance(outer, _WrappedForward):
        return wrap_forward(module, wrapper)
    while isinstance(outer.__wrapped__, _WrappedForward):
        outer = outer.__wrapped__
    outer.__wrapped__ = wrapped = _WrappedForward(wrapper, outer.__wrapped__, None)
    return functools.partial(setattr, wrapped, "wrapper", None)


class _WrappedForward:
    """Unlike a closure, this follows its module into a deep copy. `inspect.signature` sees the original arguments."""

    def __init__(self, wrapper: Callable[..., Any], forward: Callable[..., Any], previous: Any) -> None:
        self.previous = previous
        """The instance's own `forward` from before, or None if it had only its class's."""
        self.wrapper: Callable[..., Any] | None = wrapper
        self.__wrapped__ = forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.wrapper is None:
            return self.__wrapped__(*args, **kwargs)
        return self.wrapper(self.__wrapped__, *args, **kwargs)
