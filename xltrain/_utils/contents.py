"""Reads what a container or an object holds, and writes it back later, so that it stays the object that it is."""

from __future__ import annotations

import operator
from collections import OrderedDict, deque
from typing import Any

from xltrain._utils.tree import slot_names

_CONTAINERS = (OrderedDict, dict, list, deque, set)

Contents = tuple[list[Any], list[Any]]
"""A holder's keys, if it has any, and its values."""


class _Slots:
    """The attributes of an object whose class has `__slots__`."""

    def __init__(self, owner: object) -> None:
        self.owner = owner
        self.names = slot_names(type(owner))


def read(holder: Any) -> Contents:
    if isinstance(holder, _Slots):
        names = [name for name in holder.names if hasattr(holder.owner, name)]
        return names, [getattr(holder.owner, name) for name in names]
    if isinstance(holder, dict):
        return list(holder), list(holder.values())
    return [], list(holder)


def write(holder: Any, contents: Contents) -> None:
    keys, values = contents
    present_keys, present = read(holder)
    if keys == present_keys and len(values) == len(present) and all(map(operator.is_, values, present)):
        return
    if isinstance(holder, _Slots):
        for name in present_keys:
            object.__delattr__(holder.owner, name)
        for name, value in zip(keys, values, strict=True):
            object.__setattr__(holder.owner, name, value)
        return
    # A subclass may forbid changes, or do more than make them.
    base: Any = next(kind for kind in _CONTAINERS if isinstance(holder, kind))
    base.clear(holder)
    if isinstance(holder, dict):
        for key, value in zip(keys, values, strict=True):
            base.__setitem__(holder, key, value)
    elif isinstance(holder, set):
        base.update(holder, values)
    else:
        base.extend(holder, values)


def holders_of(value: Any) -> list[Any]:
    """The places in which `value` keeps what can be exchanged."""
    holders: list[Any] = []
    if isinstance(value, _CONTAINERS):
        holders.append(value)
    if type(getattr(value, "__dict__", None)) is dict:
        holders.append(vars(value))
    if hasattr(type(value), "__slots__"):
        holders.append(_Slots(value))
    return holders
