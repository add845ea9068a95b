"""`pad`, which turns a list of samples into tensors with their lengths; and how `sort` and `batch` measure a sample.

Both see a sample in the same way: as nested fields, of which the numeric ones with an axis are sequences.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import reduce
from numbers import Number
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from xltrain._utils.tree import branches
from xltrain.data.stages.buffers import Bucketed
from xltrain.data.stages.functions import Map
from xltrain.data.stages.stage import Stage
from xltrain.errors import DataError

Field = str | int
Length = Field | Callable[[Any], Any] | None
"""How to measure a sample: by a field, by a function, or by its longest sequence."""
PadValue = float | Mapping[Any, float]
Width = int | Callable[[int], int]
PadWidth = Width | Mapping[Any, Width] | None


class Padded(NamedTuple):
    """A batch from `pad`.

    `data` is laid out like one sample, with a tensor for each numeric field and a list for any other. `lengths` is
    laid out like `data`: a tensor for each sequence, None for any other field. Rows that only fill a bucket's
    shape come last, have length 0, are false in `mask`, and don't count in `num_samples`.
    """

    data: Any
    lengths: Any
    mask: torch.Tensor
    num_samples: int


def pad_stage(input: Stage, value: PadValue, to: PadWidth, check_once: bool) -> Stage:
    """The stage for `Stream.pad`. The fields that `value` and `to` name are checked in each batch, or just once."""
    return Map(input, _Padder(value, to, check_once).pad, random=False)


class _Padder:
    def __init__(self, value: PadValue, to: PadWidth, check_once: bool) -> None:
        self.value = value
        self.to = to
        self._check_once = check_once
        self._must_check = True

    def pad(self, batch: Any) -> Padded:
        if not isinstance(batch, list) or not batch:
            raise DataError(f"pad() needs lists of samples, but got {batch!r:.60}. Put batch() before it.")
        if self._must_check:
            self._check_names(batch[0])
            self._must_check = not self._check_once
        shape = batch.shape if isinstance(batch, Bucketed) else None
        rows, width = (shape.rows, shape.width) if shape else (len(batch), None)
        data, lengths = self._pad_field(None, batch, rows, width)
        return Padded(data, lengths, torch.arange(rows) < len(batch), len(batch))

    def _check_names(self, sample: Any) -> None:
        known = _field_names(sample)
        for setting, given in (("value", self.value), ("to", self.to)):
            for name in given if isinstance(given, Mapping) else ():
                if name not in known:
                    raise DataError(f"pad({setting}=...) names the field {name!r}, but the samples have {known}.")

    def _pad_field(self, name: Field | None, values: list[Any], rows: int, width: int | None) -> tuple[Any, Any]:
        """The padded data and the lengths for one field of all samples, or for the whole samples if `name` is None."""
        first = _fields_of(values[0])
        if first is not None:
            columns = _columns(values, first)
            padded_fields = {field: self._pad_field(field, column, rows, width) for field, column in columns.items()}
            data, sizes = ({field: pair[side] for field, pair in padded_fields.items()} for side in (0, 1))
            return _structured_like(values[0], data), _structured_like(values[0], sizes)
        if not all(map(_is_numeric, values)):
            return list(values), None
        tensors = _to_tensors(name, values)
        fill = self.value.get(name, 0) if isinstance(self.value, Mapping) else self.value
        if tensors[0].ndim == 0:
            return torch.cat([torch.stack(tensors), tensors[0].new_full((rows - len(tensors),), fill)]), None
        lengths = [len(tensor) for tensor in tensors]
        padded = tensors[0].new_full((rows, self._width(name, max(lengths), width), *tensors[0].shape[1:]), fill)
        for row, tensor in enumerate(tensors):
            padded[row, : lengths[row]] = tensor
        return padded, torch.tensor(lengths + [0] * (rows - len(lengths)))

    def _width(self, name: Field | None, longest: int, bucket: int | None) -> int:
        """The length that a field is padded to."""
        width = longest if bucket is None else bucket
        rule = self.to.get(name) if isinstance(self.to, Mapping) else self.to
        if callable(rule):
            width = rule(width)
        elif rule is not None:
            width = rule
        if longest > width:
            example = str(longest) if name is None else f"{{{name!r}: {longest}}}"
            raise DataError(
                f"{_field_label(name)} has length {longest}, more than the {width} that it is padded to. "
                f"Give it more room, as in pad(to={example}), or filter() such samples out."
            )
        return width


def _field_names(sample: Any) -> list[Field]:
    return [name for field, value in (_fields_of(sample) or {}).items() for name in (field, *_field_names(value))]


def _columns(samples: list[Any], first: dict[Any, Any]) -> dict[Any, list[Any]]:
    """Each field's values over all samples, which must have the same fields as the `first`."""
    columns: dict[Any, list[Any]] = {field: [] for field in first}
    for sample in samples:
        fields = _fields_of(sample) or {}
        if fields.keys() != first.keys():
            raise DataError(
                f"One sample has the fields {list(first)} and another {list(fields)}. "
                "pad() needs the same in all: map() them to one layout first."
            )
        for field, value in fields.items():
            columns[field].append(value)
    return columns


def _structured_like(sample: Any, fields: dict[Any, Any]) -> Any:
    """Mappings and dataclasses become dicts, since their own classes may refuse a batch in place of a sample."""
    if not isinstance(sample, tuple):
        return fields
    return type(sample)(**fields) if hasattr(sample, "_fields") else tuple(fields.values())


def _to_tensors(name: Field | None, values: list[Any]) -> list[torch.Tensor]:
    """The values as tensors of one dtype that differ in their first axis alone."""
    tensors = [value if isinstance(value, torch.Tensor) else _as_tensor(value) for value in values]
    # An empty list says nothing about its dtype or its other axes.
    typed = [tensor for tensor, value in zip(tensors, values, strict=True) if not _is_empty_list(value)]
    if not typed:
        return [tensor.long() for tensor in tensors]
    for tensor in typed:
        if (tensor.ndim, tensor.shape[1:]) != (typed[0].ndim, typed[0].shape[1:]):
            raise DataError(
                f"{_field_label(name)} has the shape {tuple(typed[0].shape)} in one sample and "
                f"{tuple(tensor.shape)} in another. pad() pads the first axis alone: put the axis that varies first."
            )
    dtype = reduce(torch.promote_types, {tensor.dtype for tensor in typed})
    empty = torch.empty((0, *typed[0].shape[1:]), dtype=dtype)
    return [empty if _is_empty_list(value) else tensor.to(dtype) for tensor, value in zip(tensors, values, strict=True)]


def _as_tensor(value: Any) -> torch.Tensor:
    # torch refuses an array with negative strides, such as a flipped one; a copy has none.
    return torch.as_tensor(value.copy() if getattr(value, "ndim", 0) else value)


def _is_empty_list(value: Any) -> bool:
    return isinstance(value, list) and not value


def _field_label(name: Field | None) -> str:
    return "A sequence" if name is None else f"The field {name!r}"


def sample_length(length: Length, sample: Any) -> Any:
    """The sample's length: by a function, as that of a field, or by default as that of its longest sequence."""
    if callable(length):
        return length(sample)
    if length is not None:
        return _field_length(length, sample)
    longest = len(sample) if isinstance(sample, (str, bytes, list)) else _longest_sequence(sample)
    if longest is None:
        raise DataError(
            f"A sample of type {type(sample).__name__} holds no tensor, array or list of numbers, so its length is "
            "unknown. Pass sort() a `key`, or batch() a `length`: a field's name, or a function of the sample."
        )
    return longest


def _field_length(field: Field, sample: Any) -> Any:
    fields = _fields_of(sample) or {}
    if field in fields:
        value = fields[field]
    elif isinstance(field, int) and isinstance(sample, (tuple, list)) and -len(sample) <= field < len(sample):
        value = sample[field]
    else:
        raise DataError(f"A sample has no field {field!r} to take its length from. Use one of {list(fields)}.")
    # A field that is a single number, such as a duration, is the length.
    return value if _is_numeric(value) and not _is_sequence(value) else len(value)


def _longest_sequence(sample: Any) -> int | None:
    fields = _fields_of(sample)
    if fields is None:
        return len(sample) if _is_sequence(sample) else None
    return max((length for length in map(_longest_sequence, fields.values()) if length is not None), default=None)


def _fields_of(sample: Any) -> dict[Any, Any] | None:
    """The parts of a mapping, tuple or dataclass by name or position; None for anything else."""
    if isinstance(sample, (list, SimpleNamespace)):  # A list is a sequence to pad.
        return None
    if isinstance(sample, tuple) and hasattr(sample, "_fields"):
        return dict(zip(sample._fields, sample, strict=True))
    return branches(sample)


def _is_numeric(value: Any) -> bool:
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


def _is_sequence(value: Any) -> bool:
    return _is_numeric(value) and (isinstance(value, list) or getattr(value, "ndim", 0) > 0)
