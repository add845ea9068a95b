"""Finds the modules that are gathered, or recomputed, one at a time; and puts a function in front of a module's own."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from xltrain._utils.console import nearest
from xltrain._utils.weight_names import uncompiled_name
from xltrain.errors import ConfigError


def has_forward(module: nn.Module) -> bool:
    """Whether the module can be called, unlike a `ModuleList`."""
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def find_blocks(task: nn.Module, wanted: Any) -> dict[str, nn.Module]:
    """The blocks by name, none inside another. `wanted` is `Fsdp.blocks`."""
    modules = {uncompiled_name(name): module for name, module in task.named_modules() if name and has_forward(module)}
    if wanted == "auto":
        # A hook before `forward`, as weight_norm has, would find the block's weights not yet gathered.
        chosen = {id(module) for module in _automatic(task) if not module._forward_pre_hooks}
    else:
        chosen = {id(module) for pattern in wanted for module in _matching(pattern, modules)}
    blocks = {name: module for name, module in modules.items() if id(module) in chosen}
    inner = {id(module) for block in blocks.values() for module in block.modules() if module is not block}
    return {name: block for name, block in blocks.items() if id(block) not in inner and list(block.parameters())}


def _automatic(module: nn.Module) -> Iterator[nn.Module]:
    own_list = getattr(module, "_no_split_modules", None) or ()
    listed = [each for each in module.modules() if type(each).__name__ in own_list] if own_list else []
    if listed:
        yield from listed
        return
    for child in module.children():
        if isinstance(module, nn.ModuleList) and has_forward(child) and not hasattr(child, "_no_split_modules"):
            yield child
        else:
            yield from _automatic(child)


def _matching(pattern: str | type, modules: dict[str, nn.Module]) -> list[nn.Module]:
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


def intercept(module: nn.Module, around: Callable[..., Any]) -> Callable[[], None]:
    """Have the module call `around(forward, *args, **kwargs)` in place of its `forward`. Returns what undoes that."""
    earlier = vars(module).get("forward")
    vars(module)["forward"] = own = _Intercepted(around, module.forward)

    def undo() -> None:
        own.around = None  # Another may stand in front of it by now.
        if vars(module).get("forward") is own:
            del vars(module)["forward"]
            if earlier is not None:
                vars(module)["forward"] = earlier

    return undo


class _Intercepted:
    """Unlike a closure, it follows its module into a deep copy. `inspect.signature` sees the module's own arguments."""

    def __init__(self, around: Callable[..., Any], forward: Callable[..., Any]) -> None:
        self.around: Callable[..., Any] | None = around
        self.__wrapped__ = forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.around is None:
            return self.__wrapped__(*args, **kwargs)
        return self.around(self.__wrapped__, *args, **kwargs)
