"""Maps over nested containers, as a pytree library does: lists, tuples, mappings, dataclasses and namespaces.

torch's pytrees don't serve here, as they take every class that nobody has registered for a leaf, and batches are
often users' own dataclasses and mappings. This file needs no torch, so the config code can use it too.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any


def branches(node: Any) -> dict[Any, Any] | None:
    """A container's children by position, key or field; None for anything else."""
    if isinstance(node, (list, tuple)):
        return dict(enumerate(node))
    if isinstance(node, Mapping):
        return dict(node.items())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = [field.name for field in dataclasses.fields(node)]
        return {name: getattr(node, name) for name in names if hasattr(node, name)}
    if isinstance(node, SimpleNamespace):
        return dict(vars(node))
    return None


def with_branches(node: Any, children: dict[Any, Any]) -> Any:
    """A copy of `node`, of the same class, that holds `children` in place of its own."""
    if isinstance(node, tuple):
        return getattr(node, "_make", type(node))(children.values())
    if isinstance(node, Mapping) and not isinstance(node, (dict, UserDict)):
        return _unknown_mapping(node, children)
    clone = _shallow_copy(node)
    for name, child in children.items():
        if isinstance(node, (list, Mapping)):
            clone[name] = child
        else:
            object.__setattr__(clone, name, child)
    return clone


def map_leaves(change: Callable[[Any], Any], node: Any, leaves: tuple[type, ...] = ()) -> Any:
    """A copy of `node` with each leaf changed. Instances of `leaves` are not taken apart."""
    if isinstance(node, leaves):
        return change(node)
    if type(node) in (list, tuple):  # The usual batch, at half the cost.
        return type(node)([map_leaves(change, child, leaves) for child in node])
    children = branches(node)
    if children is None:
        return change(node)
    return with_branches(node, {name: map_leaves(change, child, leaves) for name, child in children.items()})


def _shallow_copy(node: Any) -> Any:
    try:
        return copy.copy(node)
    except (KeyError, RecursionError):  # `copy` asks a blank instance for a method, which trips many a `__getattr__`.
        clone = type(node).__new__(type(node))  # type: ignore[call-overload]
        vars(clone).update(vars(node))
        return clone


def _unknown_mapping(mapping: Mapping[Any, Any], values: dict[Any, Any]) -> Any:
    # A constructor's arguments are unknown, but a deep copy can be told what each value becomes.
    with contextlib.suppress(TypeError):
        other = copy.deepcopy(mapping, {id(mapping[key]): value for key, value in values.items()})
        if all(other[key] is value for key, value in values.items()):
            return other
    with contextlib.suppress(TypeError):
        return type(mapping)(values)  # type: ignore[call-arg]
    return values
