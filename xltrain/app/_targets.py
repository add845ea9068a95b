"""Makes objects from `_target_` nodes. A wrong name or key is a `ConfigError`; the user's own errors pass through."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from xltrain.app._nearest import nearest, remedy
from xltrain.app._quoting import escaped
from xltrain.app._schema import Node
from xltrain.errors import ConfigError

_SPECIAL = ("_target_", "_partial_", "_args_", "_convert_", "_recursive_")


def build(node: Node, path: str) -> Any:
    """Call the node's target with its keys."""
    verify(node, path)
    return _instantiate(node, path)


def factory(node: Node, path: str) -> functools.partial[Any]:
    """The node's target with its keys bound, to be called later with the rest."""
    verify({**node, "_partial_": True}, path)
    keys = _instantiate({key: value for key, value in node.items() if key not in ("_target_", "_partial_")}, path)
    bound = {key: value for key, value in keys.items() if key not in _SPECIAL}
    return functools.partial(locate(node["_target_"], f"{path}._target_"), *keys.get("_args_", ()), **bound)


def unfilled(node: Node, path: str) -> list[str]:
    """The target's required parameters that the node gives no value for."""
    parameters = list(_parameters(locate(node["_target_"], f"{path}._target_")).values())[len(node.get("_args_", ())) :]
    named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return [each.name for each in named if each.default is each.empty and each.name not in node]


def verify(node: Any, path: str) -> None:
    """Import every target under `node` and hold its keys against its signature, calling nothing."""
    if isinstance(node, dict) and "_target_" in node:
        _verify_call(node, path)
        if node.get("_recursive_") is False:
            return
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            verify(child, f"{path}.{key}")


def _verify_call(node: Node, path: str) -> None:
    name = node["_target_"]
    parameters = _parameters(locate(name, f"{path}._target_"))
    if parameters is not _UNKNOWN and not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        for key in node:
            if key not in parameters and key not in _SPECIAL:
                raise ConfigError(
                    f"{path}.{key} is not an argument of {name}. {remedy(str(key), parameters, f'{path}.')}"
                )
    if not node.get("_partial_") and (missing := unfilled(node, path)):
        raise ConfigError(f"{name} needs the argument {missing[0]}, which {path} lacks. Add +{path}.{missing[0]}=...")


_UNKNOWN: dict[str, inspect.Parameter] = {}


def _parameters(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        # A decorator may add or supply arguments, so what it wraps says nothing certain.
        return dict(inspect.signature(target, follow_wrapped=False).parameters)
    except (TypeError, ValueError):
        return _UNKNOWN


def locate(name: Any, key: str) -> Any:
    """The class or function at a dotted name."""
    parts = str(name).split(".")
    if not all(part.isidentifier() for part in parts):
        raise ConfigError(f"{key}={name} must be a dotted name, such as module.Class, with no slash or .py.")
    found: Any = None
    for index, part in enumerate(parts):
        module = ".".join(parts[: index + 1])
        if index and hasattr(found, part):
            found = getattr(found, part)
        elif index and not hasattr(found, "__path__"):
            raise _not_found(parts, index, found, key)
        else:
            try:
                found = importlib.import_module(module)
            except ModuleNotFoundError as error:
                if error.name != module:
                    raise  # The module is there, and one of its own imports is not.
                raise _not_found(parts, index, found, key) from None
    if not callable(found):
        raise ConfigError(f"{key}={name} must be a class or a function, and is a {type(found).__name__}.")
    return found


def _not_found(parts: list[str], index: int, parent: Any, key: str) -> ConfigError:
    folders = getattr(parent, "__path__", []) if index else sys.path
    names = [name for name in dir(parent) if index and not inspect.ismodule(inspect.getattr_static(parent, name, None))]
    names += [module.name for module in pkgutil.iter_modules(folders)]
    match = nearest(parts[index], (name for name in names if not name.startswith("_")), cutoff=0.7)
    where = f"{'.'.join(parts[:index])} has no {parts[index]}" if index else f"there is no module {parts[0]}"
    advice = f" Did you mean {'.'.join([*parts[:index], match, *parts[index + 1 :]])}?" if match else ""
    if not index:
        advice += " Run from the folder that holds the module, or install its package."
    return ConfigError(f"{key}={'.'.join(parts)} cannot be imported: {where}.{advice or ' Check the name.'}")


def _instantiate(node: Node, path: str) -> Any:
    try:
        return instantiate({"_convert_": "all", **escaped(node)})
    except InstantiationException as error:
        cause = error.__cause__ or ConfigError(f"{path} cannot be built: {error}")
    # Raised out here, the user's exception has no trace of Hydra's wrapper.
    raise cause
