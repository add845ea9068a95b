"""Turns a list of samples into tensors, with their lengths."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import torch

from xltrain.data.stages._batching import Bucketed
from xltrain.data.stages._samples import Field, fields_of, is_numeric
from xltrain.errors import DataError

Width = int | Callable[[int], int]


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


@dataclass(frozen=True)
class Padder:
    """`pad`'s settings, and the stage itself."""

    value: float | Mapping[Any, float]
    to: Width | Mapping[Any, Width] | None

    def __call__(self, batches: Iterator[Any]) -> Iterator[Padded]:
        for number, batch in enumerate(batches):
            yield self.pad(batch, check_names=number == 0)

    def pad(self, batch: Any, check_names: bool = True) -> Padded:
        if not isinstance(batch, list) or not batch:
            raise DataError(f"pad() needs lists of samples, but got {batch!r:.60}. Put batch() before it.")
        if check_names:
            self._check_names(batch[0])
        shape = batch.shape if isinstance(batch, Bucketed) else None
        rows, width = (shape.rows, shape.width) if shape else (len(batch), None)
        data, lengths = self._join(None, batch, rows, width)
        return Padded(data, lengths, torch.arange(rows) < len(batch), len(batch))

    def _check_names(self, sample: Any) -> None:
        known = _names(sample)
        for setting, given in (("value", self.value), ("to", self.to)):
            for name in given if isinstance(given, Mapping) else ():
                if name not in known:
                    raise DataError(f"pad({setting}=...) names the field {name!r}, but the samples have {known}.")

    def _join(self, name: Field | None, values: list[Any], rows: int, width: int | None) -> tuple[Any, Any]:
        first = fields_of(values[0])
        if first is not None:
            columns = _columns(values, first)
            joined = {field: self._join(field, column, rows, width) for field, column in columns.items()}
            data, sizes = ({field: pair[side] for field, pair in joined.items()} for side in (0, 1))
            return _laid_out_like(values[0], data), _laid_out_like(values[0], sizes)
        if not all(map(is_numeric, values)):
            return list(values), None
        tensors = _tensors(name, values)
        fill = self.value.get(name, 0) if isinstance(self.value, Mapping) else self.value
        if tensors[0].ndim == 0:
            return torch.cat([torch.stack(tensors), tensors[0].new_full((rows - len(tensors),), fill)]), None
        lengths = [len(tensor) for tensor in tensors]
        padded = tensors[0].new_full((rows, self._width(name, max(lengths), width), *tensors[0].shape[1:]), fill)
        for row, tensor in enumerate(tensors):
            padded[row, : lengths[row]] = tensor
        return padded, torch.tensor(lengths + [0] * (rows - len(lengths)))

    def _width(self, name: Field | None, longest: int, bucket: int | None) -> int:
        width = longest if bucket is None else bucket
        rule = self.to.get(name) if isinstance(self.to, Mapping) else self.to
        if callable(rule):
            width = rule(width)
        elif rule is not None:
            width = rule
        if longest > width:
            example = str(longest) if name is None else f"{{{name!r}: {longest}}}"
            raise DataError(
                f"{_called(name)} has length {longest}, more than the {width} that it is padded to. "
                f"Give it more room, as in pad(to={example}), or filter() such samples out."
            )
        return width


def _names(sample: Any) -> list[Field]:
    return [name for field, value in (fields_of(sample) or {}).items() for name in (field, *_names(value))]


def _columns(samples: list[Any], first: dict[Any, Any]) -> dict[Any, list[Any]]:
    columns: dict[Any, list[Any]] = {field: [] for field in first}
    for sample in samples:
        fields = fields_of(sample) or {}
        if fields.keys() != first.keys():
            raise DataError(
                f"One sample has the fields {list(first)} and another {list(fields)}. "
                "pad() needs the same in all: map() them to one layout first."
            )
        for field, value in fields.items():
            columns[field].append(value)
    return columns


def _laid_out_like(sample: Any, fields: dict[Any, Any]) -> Any:
    """Mappings and dataclasses become dicts, since their own classes may refuse a batch in place of a sample."""
    if not isinstance(sample, tuple):
        return fields
    return type(sample)(**fields) if hasattr(sample, "_fields") else tuple(fields.values())


def _tensors(name: Field | None, values: list[Any]) -> list[torch.Tensor]:
    """The values as tensors of one type that differ in their first axis alone."""
    tensors = [value if isinstance(value, torch.Tensor) else _from_plain(value) for value in values]
    # An empty list says nothing of its type or its other axes.
    telling = [tensor for tensor, value in zip(tensors, values, strict=True) if not _is_empty_list(value)]
    if not telling:
        return [tensor.long() for tensor in tensors]
    for tensor in telling:
        if (tensor.ndim, tensor.shape[1:]) != (telling[0].ndim, telling[0].shape[1:]):
            raise DataError(
                f"{_called(name)} has the shape {tuple(telling[0].shape)} in one sample and {tuple(tensor.shape)} in "
                "another. pad() pads the first axis alone: put the axis that varies first."
            )
    dtype = reduce(torch.promote_types, {tensor.dtype for tensor in telling})
    empty = torch.empty((0, *telling[0].shape[1:]), dtype=dtype)
    return [empty if _is_empty_list(value) else tensor.to(dtype) for tensor, value in zip(tensors, values, strict=True)]


def _from_plain(value: Any) -> torch.Tensor:
    # torch refuses an array with negative strides, such as a flipped one; a copy has none.
    return torch.as_tensor(value.copy() if getattr(value, "ndim", 0) else value)


def _is_empty_list(value: Any) -> bool:
    return isinstance(value, list) and not value


def _called(name: Field | None) -> str:
    return "A sequence" if name is None else f"The field {name!r}"
