"""Checks plain values against type annotations, with errors that name the key.

It serves configs, whose values are converted where the meaning is clear (`1e3` for an int, `"4"` from an environment
variable), and with `strict` the JSON files that xltrain itself has written, whose values are never converted.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import types
from collections.abc import Collection
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from xltrain.app.config.keys import did_you_mean
from xltrain.app.config.limits import SizeCounter
from xltrain.errors import ConfigError

_MISMATCH = object()
_TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "keys with values",
    type(None): "null",
}


@dataclasses.dataclass(frozen=True)
class Range:
    """Inclusive bounds on a number, for use in `Annotated`."""

    low: float
    high: float = math.inf

    def __str__(self) -> str:
        if self.high == math.inf:
            return f"of {self.low} or more"
        return f"from {self.low} to {self.high}"


def check_type(hint: Any, value: Any, key: str, strict: bool = False) -> Any:
    """`value` as the type `hint`, or a `ConfigError` that names `key`. A dict becomes a dataclass, if `hint` is one."""
    origin, parts = get_origin(hint), get_args(hint)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        if strict:  # Another release may have written more keys, or fewer.
            stored = check_type(dict, value, key, strict)
            value = {field.name: stored.get(field.name) for field in dataclasses.fields(hint)}
        return hint(**check_keys(hint, value, key, strict=strict))
    if origin is list:
        items = enumerate(check_type(list, value, key, strict))
        return [check_type(parts[0], item, f"{key}[{index}]", strict) for index, item in items]
    if origin is dict:
        named = check_type(dict, value, key, strict).items()
        return {name: check_type(parts[1], item, f"{key}.{name[:40]}", strict) for name, item in named}
    if hint is Any and strict:
        SizeCounter(key).add_tree(value)
    if hint is Any or (strict and type(value) is hint):
        return value
    if strict:
        raise ConfigError(f"{key or 'it'} must be {_describe(hint)}.")
    converted = _convert(hint, value)
    if converted is not _MISMATCH:
        return converted
    remedy = did_you_mean(str(value), parts, f"{key}=") if origin is Literal else f"Give {_describe(hint)}."
    raise ConfigError(f"{as_override(key, value)} is not valid. {remedy}")


def check_keys(schema: type, node: Any, path: str, allow_unknown: bool = False, strict: bool = False) -> dict[str, Any]:
    """The values of the dict `node`, each as the type of the attribute of `schema` that has its name."""
    hints = get_type_hints(schema, include_extras=True)
    checked = {}
    for name, value in as_mapping(node, path).items():
        if not allow_unknown:
            require_known_key(name, hints, path)
        checked[name] = check_type(hints.get(name, Any), value, f"{path}.{name}".removeprefix("."), strict)
    return checked


def require_known_key(name: object, known: Collection[str], path: str) -> None:
    if name not in known:
        raise ConfigError(f"{path}.{name} is not a key. {did_you_mean(str(name), known, f'{path}.')}")


def as_mapping(node: Any, path: str) -> dict[str, Any]:
    """`node` if it is a dict, and an empty one for None."""
    if isinstance(node, str) and ":\xa0" in node:
        raise ConfigError(f"{path} has a no-break space after a colon, so YAML reads it as text. Type a plain space.")
    if node is not None and not isinstance(node, dict):
        raise ConfigError(
            f"{as_override(path, node)} must be keys with values. To choose an option in a YAML file, "
            f"put `- override /{path.partition('.')[0]}: NAME` in its defaults list."
        )
    return node or {}


def as_override(key: str, value: Any) -> str:
    """`key=value` as the user would type it, for a message."""
    if isinstance(value, str) and value:
        return f"{key}={value}"
    return f"{key}={json.dumps(value, default=str)}"


def parse_scalar(value: Any) -> Any:
    """The number or bool that a string spells, or else `value`. `${oc.env:WORKERS}` can only give a string."""
    if not isinstance(value, str):
        return value
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(value)
    return {"true": True, "false": False}.get(value.lower(), value)


def _convert(hint: Any, value: Any) -> Any:
    """`value` as the type `hint`, or `_MISMATCH`."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Literal:
        return value if value in parts else _MISMATCH
    if origin in (Union, types.UnionType):
        # A number is converted to text only where text and null are the only choices.
        if len(parts) > 2 and not isinstance(value, str):
            parts = tuple(part for part in parts if part is not str)
        candidates = (_convert(part, value) for part in parts)
        return next((each for each in candidates if each is not _MISMATCH), _MISMATCH)
    if origin is Annotated:
        number, bounds = _convert(parts[0], value), parts[1]
        return number if number is not _MISMATCH and bounds.low <= number <= bounds.high else _MISMATCH
    if origin is tuple:
        if not isinstance(value, list | tuple) or len(value) != len(parts):
            return _MISMATCH
        items = [_convert(part, item) for part, item in zip(parts, value, strict=True)]
        return _MISMATCH if _MISMATCH in items else items
    return _convert_scalar(hint, value)


def _convert_scalar(kind: type, value: Any) -> Any:
    if kind is not str:
        value = parse_scalar(value)
    if isinstance(value, float) and not math.isfinite(value):
        return _MISMATCH
    if type(value) is kind:
        return value
    if type(value) is int and kind in (float, str):
        return kind(value)
    # YAML and the command line both read 1e3 as a float.
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    return _MISMATCH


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
    return _TYPE_NAMES[hint]
