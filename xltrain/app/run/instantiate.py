"""Builds objects from `_target_` nodes. A wrong name or key is a `ConfigError`; the user's own errors pass through."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from xltrain.app.config.imports import locate
from xltrain.app.config.interpolation import escaped
from xltrain.app.config.keys import did_you_mean, walk
from xltrain.app.config.schema import Node
from xltrain.errors import ConfigError

_HYDRA_KEYS = ("_target_", "_partial_", "_args_", "_convert_", "_recursive_")
_NO_SIGNATURE: dict[str, inspect.Parameter] = {}


def build_node(node: Node, path: str) -> Any:
    """Call the node's target with its keys."""
    check_targets(node, path)
    return _instantiate(node, path)


def node_factory(node: Node, path: str) -> functools.partial[Any]:
    """The node's target with its keys bound, to be called later with the rest."""
    check_targets({**node, "_partial_": True}, path)
    keys = _instantiate({key: value for key, value in node.items() if key not in ("_target_", "_partial_")}, path)
    bound = {key: value for key, value in keys.items() if key not in _HYDRA_KEYS}
    return functools.partial(locate(node["_target_"], f"{path}._target_"), *keys.get("_args_", ()), **bound)


def missing_arguments(node: Node, path: str) -> list[str]:
    """The target's required parameters that the node gives no value for."""
    parameters = list(_parameters(locate(node["_target_"], f"{path}._target_")).values())[len(node.get("_args_", ())) :]
    named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return [each.name for each in named if each.default is each.empty and each.name not in node]


def accepts_argument(node: Node, key: str, path: str) -> bool:
    """Whether the node's target has a parameter called `key`, or `**kwargs`."""
    parameters = _parameters(locate(node["_target_"], f"{path}._target_"))
    return key in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def check_targets(node: Any, path: str) -> None:
    """Import every target under `node` and check its keys against its signature, without calling anything."""
    left_as_written: list[str] = []
    for key, child in walk({path: node}):
        if isinstance(child, dict) and "_target_" in child and not key.startswith(tuple(left_as_written)):
            _check_call(child, key)
            if child.get("_recursive_") is False:
                left_as_written.append(f"{key}.")


def _check_call(node: Node, path: str) -> None:
    name = node["_target_"]
    parameters = _parameters(locate(name, f"{path}._target_"))
    if parameters is not _NO_SIGNATURE and not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        for key in node:
            if key not in parameters and key not in _HYDRA_KEYS:
                raise ConfigError(
                    f"{path}.{key} is not an argument of {name}. {did_you_mean(str(key), parameters, f'{path}.')}"
                )
    missing = missing_arguments(node, path)
    if missing and not node.get("_partial_"):
        raise ConfigError(f"{name} needs the argument {missing[0]}, which {path} lacks. Add +{path}.{missing[0]}=...")


def _parameters(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        # A decorator may add or supply arguments, so what it wraps says nothing certain.
        return dict(inspect.signature(target, follow_wrapped=False).parameters)
    except (TypeError, ValueError):
        return _NO_SIGNATURE


def _instantiate(node: Node, path: str) -> Any:
    try:
        return instantiate({"_convert_": "all", **escaped(node)})
    except InstantiationException as error:
        cause = error.__cause__ or ConfigError(f"{path} cannot be built: {error}")
    # Raised outside the `except` block, the user's exception is not chained to Hydra's wrapper.
    raise cause
