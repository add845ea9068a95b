"""Looks inside batches of any structure: their tensors, columns and shapes, and makes copies of them."""

from __future__ import annotations

import array
import copy
import enum
import numbers
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from xltrain._tree import branches, map_leaves, with_branches

ATOMS = (str, bytes, numbers.Number, np.generic, PurePath, type(None))
ARRAYS = (Tensor, np.ndarray)
_DEEPEST = 8


def map_tensors(change: Callable[[Tensor], Any], batch: Any, device: torch.device | None = None) -> Any:
    """A copy of `batch` with each tensor changed. Other objects with a `to` method are sent to `device`."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return change(leaf)
        if device is not None and callable(getattr(leaf, "to", None)):
            return leaf.to(device)
        return leaf

    return map_leaves(visit, batch, (Tensor, PackedSequence, torch.Size))


def copy_of(batch: Any, depth: int = 0) -> Any:
    """A batch whose containers, tensors and arrays are its own. What cannot be rebuilt stays as it is."""
    kind = type(batch)
    if kind is Tensor:
        return batch.clone()
    if kind is tuple or kind is list:
        return kind([item.clone() if type(item) is Tensor else _copy_of_item(item, depth) for item in batch])
    if isinstance(batch, Tensor):
        return batch.clone()
    if isinstance(batch, np.ndarray):
        return np.array(batch, subok=not isinstance(batch, np.memmap))
    if isinstance(batch, (bytearray, array.array, deque, set)):
        return copy.copy(batch)
    if isinstance(batch, memoryview):
        return memoryview(np.array(batch))  # type: ignore[arg-type]
    if isinstance(batch, ATOMS) or depth == _DEEPEST:
        return batch
    children = branches(batch)
    if children is None and _is_holder(batch, depth):
        children = vars(batch)
    if not children:
        return batch
    try:
        twin = with_branches(batch, {name: copy_of(child, depth + 1) for name, child in children.items()})
    except TypeError:
        return batch
    return twin if type(twin) is kind else batch


def _copy_of_item(item: Any, depth: int) -> Any:
    return item if depth == _DEEPEST else copy_of(item, depth + 1)


def _is_holder(value: Any, depth: int) -> bool:
    """Whether an object of the user's own class is there to carry the batch, rather than something it refers to."""
    if not hasattr(value, "__dict__") or callable(value) or isinstance(value, enum.Enum) or hasattr(value, "__del__"):
        return False
    return depth == 0 or any(isinstance(part, ARRAYS) for part in columns(value, _DEEPEST - 3))


def columns(batch: Any, depth: int = 0, whole: Callable[[Any], object] | None = None) -> Iterator[Any]:
    """The parts of `batch`: tensors, arrays, lists of plain values, single values, and what is to stay `whole`."""
    is_plain_list = isinstance(batch, (list, tuple)) and all(isinstance(item, ATOMS) for item in batch)
    if is_plain_list or isinstance(batch, (*ARRAYS, *ATOMS)) or depth == _DEEPEST or (whole and whole(batch)):
        yield batch
        return
    children = branches(batch)
    if children is not None:
        parts = list(children.values())
    elif hasattr(batch, "__array_interface__"):
        parts = [np.asarray(batch)]
    else:
        parts = list(getattr(batch, "__dict__", {}).values()) or [type(batch).__name__]
    for part in parts:
        yield from columns(part, depth + 1, whole)


def shapes_of(batch: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(part.shape) for part in columns(batch) if isinstance(part, Tensor))


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def bytes_in(batch: Any) -> int:
    """About how much memory `batch` takes."""
    kind = type(batch)
    if kind is Tensor:
        return batch.numel() * batch.element_size()
    if (kind is tuple or kind is list) and batch and type(batch[0]) is Tensor:
        return sum(map(bytes_in, batch))
    return sum(map(_bytes_in_column, columns(batch)))


def _bytes_in_column(column: Any) -> int:
    if isinstance(column, Tensor):
        return column.numel() * column.element_size()
    if isinstance(column, np.ndarray):
        return column.nbytes
    if isinstance(column, (list, tuple)):
        return sum(len(item) if isinstance(item, (str, bytes)) else 8 for item in column)
    return len(column) if isinstance(column, (str, bytes)) else 8
