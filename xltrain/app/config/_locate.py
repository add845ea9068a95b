"""Finds the class or function that a dotted name stands for."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
import sys
from typing import Any

from xltrain._utils.console import nearest
from xltrain.errors import ConfigError


def locate(name: Any, key: str) -> Any:
    """What `name` stands for, imported. `key` is where the config has it."""
    parts = str(name).split(".")
    if not all(part.isidentifier() for part in parts):
        raise ConfigError(f"{key}={name} must be a dotted name, such as module.Class, with no slash or .py.")
    found: Any = None
    for index, part in enumerate(parts):
        module = ".".join(parts[: index + 1])
        if index and hasattr(found, part):
            found = getattr(found, part)
        elif index and not hasattr(found, "__path__"):
            raise ConfigError(f"{key}={name} cannot be imported: {_not_inside(found, parts, index)}")
        else:
            try:
                found = importlib.import_module(module)
            except ModuleNotFoundError as error:
                if error.name != module:
                    raise  # The module is there, and one of its own imports is not.
                reason = _not_inside(found, parts, index) if index else _no_module(parts)
                raise ConfigError(f"{key}={name} cannot be imported: {reason}") from None
    if not callable(found):
        raise ConfigError(f"{key}={name} must be a class or a function, and is a {type(found).__name__}.")
    return found


def _no_module(parts: list[str]) -> str:
    guess = _guess(parts, 0, [module.name for module in pkgutil.iter_modules(sys.path)])
    return f"there is no module {parts[0]}.{guess} Run from the folder that holds the module, or install its package."


def _not_inside(parent: Any, parts: list[str], index: int) -> str:
    names = [name for name in dir(parent) if not inspect.ismodule(inspect.getattr_static(parent, name, None))]
    names += [module.name for module in pkgutil.iter_modules(getattr(parent, "__path__", []))]
    return f"{'.'.join(parts[:index])} has no {parts[index]}.{_guess(parts, index, names) or ' Check the name.'}"


def _guess(parts: list[str], index: int, names: list[str]) -> str:
    match = nearest(parts[index], [name for name in names if not name.startswith("_")], cutoff=0.7)
    if match is None:
        return ""
    return f" Did you mean {'.'.join([*parts[:index], match, *parts[index + 1 :]])}?"
