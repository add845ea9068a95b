"""Reads the JSON records that runs and sweeps keep, and refuses one that has not the shape of its dataclass."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from xltrain.app.config import _limits
from xltrain.errors import ConfigError

T = TypeVar("T")
_KINDS = {dict: "keys with values", list: "a list", str: "text", int: "a whole number"}


class LaterFormatError(ConfigError):
    """The file is not damaged, but a later release has written it."""


def read(file: Path, schema: type[T], newest_format: int) -> T:
    """The record in `file`. A `ConfigError` says what is wrong, for the caller to add the file and the remedy."""
    try:
        if file.stat().st_size > _limits.RECORD_BYTES:
            raise ValueError(f"it is larger than the limit of {_limits.RECORD_BYTES:,} bytes")
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"{error}.") from None
    except RecursionError:
        raise ConfigError("it nests too deeply.") from None
    _require(dict, content, "it")
    number = _shaped(int, content.get("format"), "format")
    if number > newest_format:
        raise LaterFormatError(
            f"{file} has format {number}, and this xltrain reads up to {newest_format}. Upgrade xltrain."
        )
    return _shaped(schema, content, "it")


def _shaped(hint: Any, value: Any, name: str) -> Any:
    origin, parts = get_origin(hint), get_args(hint)
    if hint is Any:
        _limits.Size(name).add_tree(value)
        return value
    if dataclasses.is_dataclass(hint) and isinstance(hint, type):
        _require(dict, value, name)
        prefix = f"{name}.".removeprefix("it.")
        return hint(**{key: _shaped(kind, value.get(key), prefix + key) for key, kind in get_type_hints(hint).items()})
    _require(origin or hint, value, name)
    if origin is list:
        return [_shaped(parts[0], item, f"{name}[{index}]") for index, item in enumerate(value)]
    if origin is dict:
        return {key: _shaped(parts[1], item, f"{name}.{key[:40]}") for key, item in value.items()}
    return value


def _require(kind: type, value: Any, name: str) -> None:
    if type(value) is not kind:
        raise ConfigError(f"{name} must be {_KINDS[kind]}.")
