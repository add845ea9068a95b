"""How many samples a batch holds."""

from __future__ import annotations

import numbers
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from xltrain._batches import ARRAYS, ATOMS, attribute_of, columns, is_referred_to
from xltrain._tree import branches

# What PyTorch Geometric, TensorDict and DGL call the size of their batches.
_SIZE_ATTRIBUTES = ("num_samples", "batch_size", "num_graphs")


class Doubtful(int):
    """A batch's size that is only a guess, because its parts disagree about it."""


def size_of(batch: Any) -> int | None:
    """How many samples `batch` holds, or None if that cannot be told.

    It is what the batch, or a part of it, says of itself; else the first dimension of its tensors; else the length of
    a list of plain values in it. Where these disagree, the commonest is given as `Doubtful`.
    """
    kind = type(batch)
    if kind is Tensor:
        return rows_of(batch)
    if kind is list or kind is tuple or kind is dict:
        rows = None
        for part in batch.values() if kind is dict else batch:
            shape = part.shape if type(part) is Tensor and not part.is_nested else ()
            if not shape or (rows is not None and shape[0] != rows):
                break
            rows = shape[0]
        else:
            if rows is not None:
                return rows
    elif isinstance(batch, tuple) and type(getattr(batch, "num_samples", None)) is int:
        return batch.num_samples  # type: ignore[attr-defined]
    return _size_by_parts(batch)


def _size_by_parts(batch: Any) -> int | None:
    stated = _stated_size(batch)
    if stated is not None:
        return stated
    parts = list(columns(batch, whole=lambda part: is_referred_to(part) or _stated_size(part)))
    stated_sizes = [size for size in map(_stated_size, parts) if size is not None]
    if len(set(stated_sizes)) == 1 and stated_sizes[0] in (_tensor_rows(parts) or stated_sizes):
        return stated_sizes[0]
    lengths = _tensor_rows(parts) + stated_sizes
    lists = [part for part in parts if isinstance(part, (list, tuple)) and not isinstance(part, PackedSequence)]
    if len({*lengths, *map(len, lists)}) > 1:
        unstacked = _unstacked_size(batch)
        if unstacked is not None:
            return unstacked
    # Beside tensors, a list of numbers may be anything, such as a shape. Strings come one to a sample.
    lengths += [len(part) for part in lists if not lengths or (part and isinstance(part[0], str))]
    return _agreed(lengths, _tensor_rows(parts) or lengths)


def rows_of(column: Any) -> int | None:
    """The first dimension of a tensor, array or list."""
    if isinstance(column, Tensor):
        return column.size(0) if column.ndim else None
    if isinstance(column, ARRAYS):
        return column.shape[0] if column.ndim else None
    return len(column) if isinstance(column, (list, tuple)) else None


def _tensor_rows(parts: list[Any]) -> list[int]:
    return [rows for part in parts if isinstance(part, ARRAYS) and (rows := rows_of(part)) is not None]


def _agreed(lengths: list[int], voters: list[int]) -> int | None:
    if len(set(lengths)) > 1:
        return Doubtful(Counter(voters).most_common(1)[0][0])
    return lengths[0] if lengths else None


def _stated_size(batch: Any) -> int | None:
    """The size of a batch whose class knows it."""
    if type(batch) in (list, tuple, dict) or isinstance(batch, (*ARRAYS, *ATOMS)) or is_referred_to(batch):
        return None
    if isinstance(batch, PackedSequence):
        return int(batch.batch_sizes[0])
    for name in _SIZE_ATTRIBUTES:
        stated = attribute_of(batch, name)
        if isinstance(stated, torch.Size) and stated:
            return stated[0]
        if isinstance(stated, numbers.Integral):
            return int(stated)
    if not isinstance(batch, Sized):
        return None
    try:
        return None if _counts_fields(batch) else len(batch)
    except Exception:  # SciPy's sparse arrays refuse to give a length.
        return None


def _counts_fields(batch: Any) -> bool:
    """Whether its length is that of a container, of what has keys, or of what unpacks as `x, y = batch`."""
    if isinstance(batch, (list, tuple, set, frozenset, bytearray)) or attribute_of(batch, "keys") is not None:
        return True
    fields = (branches(batch) or getattr(batch, "__dict__", {})).values()
    unpacks = isinstance(batch, Iterable) or hasattr(type(batch), "__getitem__")
    if not unpacks or isinstance(batch, Iterator) or not 0 < len(batch) <= len(fields):
        return False
    try:
        first = next(iter(batch))
    except Exception:
        return False
    return isinstance(first, ARRAYS) and any(first is field for field in fields)


def _unstacked_size(batch: Any) -> int | None:
    """The size of a batch that keeps samples of different shapes in lists, as in object detection."""
    if not isinstance(batch, (Mapping, list, tuple)):
        return None
    fields = list(batch.values()) if isinstance(batch, Mapping) else batch
    if any(isinstance(field, (list, tuple)) for field in fields) and len(set(map(rows_of, fields))) == 1:
        return rows_of(fields[0])
    if type(batch) is list and len(batch) > 2 and all(isinstance(item, Tensor) for item in batch):
        alike = len({(item.shape[1:], item.dtype) for item in batch}) == 1
        if alike and len({item.shape[:1] for item in batch}) > 2:
            return len(batch)
    return None
