"""How many samples a batch holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sized
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from xltrain._batches import ARRAYS, ATOMS, columns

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
    if (kind is list or kind is tuple) and len(batch) == 2 and type(batch[0]) is type(batch[1]) is Tensor:
        rows = rows_of(batch[0])
        if rows is not None and rows == rows_of(batch[1]):
            return rows
    stated = _stated_size(batch)
    if stated is not None:
        return stated
    parts = list(columns(batch, whole=_stated_size))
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
    if type(batch) in (list, tuple, dict) or isinstance(batch, (*ARRAYS, *ATOMS)):
        return None
    if isinstance(batch, PackedSequence):
        return int(batch.batch_sizes[0])
    for name in _SIZE_ATTRIBUTES:
        stated = getattr(batch, name, None)
        if isinstance(stated, torch.Size) and stated:
            return stated[0]
        if isinstance(stated, int):
            return stated
    # The length of a container, or of what has keys, is its number of fields.
    counts_fields = isinstance(batch, (list, tuple, set, bytearray)) or hasattr(batch, "keys")
    return len(batch) if isinstance(batch, Sized) and not counts_fields else None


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
