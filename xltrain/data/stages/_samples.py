"""What the stages see in a sample: its fields, which of them are sequences, and how long it is."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Number
from types import SimpleNamespace
from typing import Any

from xltrain._utils.tree import branches
from xltrain.errors import DataError

Field = str | int
Length = Field | Callable[[Any], Any] | None


def fields_of(sample: Any) -> dict[Any, Any] | None:
    """The parts of a mapping, tuple or dataclass by name or position; None for anything else."""
    if isinstance(sample, (list, SimpleNamespace)):  # A list is a sequence to pad.
        return None
    if isinstance(sample, tuple) and hasattr(sample, "_fields"):
        return dict(zip(sample._fields, sample, strict=True))
    return branches(sample)


def is_numeric(value: Any) -> bool:
    """Whether `value` is a number, a tensor, an array of numbers, or (nested) lists of numbers."""
    while isinstance(value, list):
        if not value:
            return True
        value = value[0]
        if getattr(value, "ndim", 0):
            return False
    if hasattr(value, "dtype") and hasattr(value, "ndim"):
        return getattr(value.dtype, "kind", "f") in "biufc"
    return isinstance(value, Number)


def is_sequence(value: Any) -> bool:
    return is_numeric(value) and (isinstance(value, list) or getattr(value, "ndim", 0) > 0)


def measure(length: Length, sample: Any) -> Any:
    """The sample's length: by a function, as that of a field, or by default as that of its longest sequence."""
    if callable(length):
        return length(sample)
    if length is not None:
        return _field_length(length, sample)
    longest = len(sample) if isinstance(sample, (str, bytes, list)) else _longest(sample)
    if longest is None:
        raise DataError(
            f"A sample of type {type(sample).__name__} holds no tensor, array or list of numbers, so its length is "
            "unknown. Pass sort() a `key`, or batch() a `length`: a field's name, or a function of the sample."
        )
    return longest


def _field_length(field: Field, sample: Any) -> Any:
    fields = fields_of(sample) or {}
    if field in fields:
        value = fields[field]
    elif isinstance(field, int) and isinstance(sample, (tuple, list)) and -len(sample) <= field < len(sample):
        value = sample[field]
    else:
        raise DataError(f"A sample has no field {field!r} to take its length from. Use one of {list(fields)}.")
    # A field that is a single number, such as a duration, is the length.
    return value if is_numeric(value) and not is_sequence(value) else len(value)


def _longest(sample: Any) -> int | None:
    fields = fields_of(sample)
    if fields is None:
        return len(sample) if is_sequence(sample) else None
    return max((length for length in map(_longest, fields.values()) if length is not None), default=None)
