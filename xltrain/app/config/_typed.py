"""Checks plain values against a dataclass's annotations, with errors that name the key."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import types
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from xltrain.app.config._remedy import remedy
from xltrain.errors import ConfigError

T = TypeVar("T")
_WRONG = object()
_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "keys with values",
    type(None): "null",
}


@dataclasses.dataclass(frozen=True)
class Range:
    """Bounds on a number, both included, for use in `Annotated`."""

    low: float
    high: float = math.inf

    def __str__(self) -> str:
        if self.high == math.inf:
            return f"of {self.low} or more"
        return f"from {self.low} to {self.high}"


def read(schema: type[T], node: Any, path: str) -> T:
    return schema(**checked(schema, node, path))


def checked(schema: type, node: Any, path: str, more_keys: bool = False) -> dict[str, Any]:
    """`node`'s values as the types that `schema` gives them. With `more_keys`, unknown keys pass as they are."""
    hints = get_type_hints(schema, include_extras=True)
    prefix = f"{path}.".lstrip(".")
    values = {}
    for key, value in mapping(node, path).items():
        if key in hints:
            values[key] = _value(hints[key], value, prefix + key)
        elif more_keys:
            values[key] = value
        else:
            raise ConfigError(f"{prefix}{key} is not a key. {remedy(str(key), hints, prefix)}")
    return values


def mapping(node: Any, path: str) -> dict[str, Any]:
    if isinstance(node, str) and ":\xa0" in node:
        raise ConfigError(f"{path} has a no-break space after a colon, so YAML reads it as text. Type a plain space.")
    if node is not None and not isinstance(node, dict):
        raise ConfigError(
            f"{shown(path, node)} must be keys with values. To choose an option in a YAML file, "
            f"put `- override /{path.partition('.')[0]}: NAME` in its defaults list."
        )
    return node or {}


def shown(key: str, value: Any) -> str:
    """As the user would type it."""
    if isinstance(value, str) and value:
        return f"{key}={value}"
    return f"{key}={json.dumps(value, default=str)}"


def unquoted(value: Any) -> Any:
    """The number or truth value that a text spells, if any. `${oc.env:WORKERS}` can only give text."""
    if not isinstance(value, str):
        return value
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(value)
    return {"true": True, "false": False}.get(value.lower(), value)


def _value(hint: Any, value: Any, key: str) -> Any:
    if dataclasses.is_dataclass(hint) and isinstance(hint, type):
        return read(hint, value, key)
    result = _convert(hint, value)
    if result is not _WRONG:
        return result
    if get_origin(hint) is Literal:
        raise ConfigError(f"{shown(key, value)} is not valid. {remedy(str(value), get_args(hint), f'{key}=')}")
    raise ConfigError(f"{shown(key, value)} is not valid. Give {_describe(hint)}.")


def _convert(hint: Any, value: Any) -> Any:
    """`value` as the type `hint`, or `_WRONG`."""
    origin, parts = get_origin(hint), get_args(hint)
    if hint is Any or (origin is Literal and value in parts):
        return value
    if origin is Literal:
        return _WRONG
    if origin in (Union, types.UnionType):
        return _first_that_fits(parts, value)
    if origin is Annotated:
        return _within(parts[1], _convert(parts[0], value))
    if origin is tuple:
        return _items(parts, value)
    return _scalar(origin or hint, value)


def _first_that_fits(hints: tuple[Any, ...], value: Any) -> Any:
    # A number is taken as text only where no numeric type is on offer.
    if len(hints) > 2 and not isinstance(value, str):
        hints = tuple(hint for hint in hints if hint is not str)
    for hint in hints:
        converted = _convert(hint, value)
        if converted is not _WRONG:
            return converted
    return _WRONG


def _within(bounds: Range, number: Any) -> Any:
    if number is not _WRONG and bounds.low <= number <= bounds.high:
        return number
    return _WRONG


def _items(hints: tuple[Any, ...], value: Any) -> Any:
    if not isinstance(value, list | tuple) or len(value) != len(hints):
        return _WRONG
    items = [_convert(hint, item) for hint, item in zip(hints, value, strict=True)]
    if _WRONG in items:
        return _WRONG
    return items


def _scalar(kind: type, value: Any) -> Any:
    if kind is not str:
        value = unquoted(value)
    if isinstance(value, float) and not math.isfinite(value):
        return _WRONG
    if type(value) is kind:
        return value
    if type(value) is int and kind in (float, str):
        return kind(value)
    # YAML and the command line both read 1e3 as a float.
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    return _WRONG


def _describe(hint: Any) -> str:
    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):
        return ", or ".join(map(_describe, parts))
    if origin is Literal:
        return ", ".join(parts)
    if origin is Annotated:
        return f"{_describe(parts[0])} {parts[1]}"
    if origin is tuple:
        return f"a list of {len(parts)}, each {_describe(parts[0])}"
    return _WORDS[origin or hint]
