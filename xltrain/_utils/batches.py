"""Looks inside batches of any structure: their tensors, columns and shapes, and makes copies of them."""

from __future__ import annotations

import array
import copy
import enum
import numbers
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import PurePath
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, Dataset

from xltrain._utils.object_graph import attributes
from xltrain._utils.tree import branches, map_leaves, with_branches

ATOMS = (str, bytes, numbers.Number, np.generic, PurePath, type(None))
"""Immutable values that have no parts."""
ARRAYS = (Tensor, np.ndarray)
SMALL_BATCH_BYTES = 512 << 10
"""Up to this size, a batch costs too little to copy, or to hold, for that to matter."""

_COLUMNS = (*ARRAYS, *ATOMS)
_MAX_DEPTH = 8
_COMMON_ATOMS = frozenset((int, float, bool, str, bytes, type(None)))


class SizedBatch(NamedTuple):
    """Carries a batch's size from the loader that collated it to the step, where the batch's shapes would mislead."""

    batch: Any
    size: int


def map_tensors(change: Callable[[Tensor], Any], batch: Any, device: torch.device | None = None) -> Any:
    """A copy of `batch` with each tensor changed. Other objects with a `to` method are sent to `device`."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return change(leaf)
        if device is not None and callable(getattr(leaf, "to", None)):
            return leaf.to(device)
        return leaf

    return map_leaves(visit, batch, (Tensor, PackedSequence, torch.Size))


def copy_of(batch: Any, copy_array: Callable[[Any], Any] | None = None, depth: int = 0) -> Any:
    """A deep copy of a batch's containers, tensors and arrays. What cannot be rebuilt is shared with the original.

    So is a leaf tensor that requires gradients. `copy_array`, if given, is used in place of `copy_of_array`.
    """
    kind = type(batch)
    if kind is Tensor or (kind is not tuple and kind is not list and isinstance(batch, ARRAYS)):
        return (copy_array or copy_of_array)(batch)
    if kind in _COMMON_ATOMS or depth == _MAX_DEPTH:
        return batch
    if kind is tuple or kind is list:
        items = []
        for item in batch:
            if copy_array is None and type(item) is Tensor and not item.requires_grad:
                items.append(item.clone())  # The usual case, which saves two calls.
            else:
                items.append(item if type(item) in _COMMON_ATOMS else copy_of(item, copy_array, depth + 1))
        return items if kind is list else tuple(items)
    if kind is dict:
        return {name: copy_of(child, copy_array, depth + 1) for name, child in batch.items()}
    try:
        return _copy_of_object(batch, copy_array, depth)
    except Exception:  # A plain loop copies nothing, so a class that can't be copied is no error.
        return batch


def copy_of_array(part: Any) -> Any:
    """A copy of a tensor or NumPy array. A leaf that requires gradients stays itself, so that it receives them."""
    if isinstance(part, np.ndarray):
        return np.array(part, subok=not isinstance(part, np.memmap))
    return part if part.requires_grad and part.is_leaf else part.clone()


def _copy_of_object(batch: Any, copy_array: Callable[[Any], Any] | None, depth: int) -> Any:
    if isinstance(batch, (bytearray, array.array, deque, set)):
        return copy.copy(batch)
    if isinstance(batch, memoryview):
        return memoryview(np.array(batch))  # type: ignore[arg-type]
    children = branches(batch)
    if children is None and _is_batch_container(batch, depth):
        children = attributes(batch)
    if not children:
        return batch
    clone = with_branches(batch, {name: copy_of(child, copy_array, depth + 1) for name, child in children.items()})
    return clone if type(clone) is type(batch) else batch


def _is_batch_container(value: Any, depth: int) -> bool:
    """Whether an object of the user's own class is there to carry the batch, rather than something it refers to."""
    if isinstance(value, (enum.Enum, *ATOMS)) or hasattr(type(value), "__del__"):
        return False
    if callable(value) or is_external(value):
        return False
    held = list(attributes(value).values())
    return depth == 0 or any(isinstance(part, ARRAYS) for part in columns(held, _MAX_DEPTH - 3, is_external))


def is_external(value: Any) -> bool:
    """Whether `value` is no part of an object that refers to it, such as a dataset or a model. These can be huge."""
    return isinstance(value, (Dataset, DataLoader, torch.nn.Module, ModuleType, type))


def columns(batch: Any, depth: int = 0, whole: Callable[[Any], object] | None = None) -> Iterator[Any]:
    """The leaves of `batch`: tensors, arrays, lists of plain values, single values, and parts that `whole` accepts."""
    if type(batch) is SizedBatch:
        batch = batch.batch
    if isinstance(batch, _COLUMNS) or depth == _MAX_DEPTH or _is_plain_list(batch) or (whole and whole(batch)):
        yield batch
        return
    children = branches(batch)
    if children is not None:
        parts = list(children.values())
    elif attribute_of(batch, "__array_interface__") is not None:
        parts = [np.asarray(batch)]
    else:
        parts = list(getattr(batch, "__dict__", {}).values()) or [type(batch).__name__]
    for part in parts:
        yield from columns(part, depth + 1, whole)


def _is_plain_list(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and all(issubclass(kind, ATOMS) for kind in set(map(type, value)))


def attribute_of(value: Any, name: str) -> Any:
    """The attribute, or None. Classes that look attributes up in a dict may raise anything for one that they lack."""
    try:
        return getattr(value, name, None)
    except Exception:
        return None


def shapes_of(batch: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(part.shape) for part in columns(batch) if isinstance(part, Tensor))


def is_dense(tensor: Tensor) -> bool:
    """Whether it is neither sparse nor nested."""
    return tensor.layout == torch.strided and not tensor.is_nested


def bytes_in(batch: Any) -> int:
    """About how much memory `batch` takes."""
    kind = type(batch)
    if kind is tuple or kind is list or kind is dict:
        total = 0
        for part in batch.values() if kind is dict else batch:
            if type(part) is not Tensor:
                break
            total += part.numel() * part.itemsize
        else:
            return total
    elif kind is Tensor:
        return batch.numel() * batch.itemsize  # type: ignore[no-any-return]
    return sum(map(_bytes_in_column, columns(batch, whole=is_external)))


def _bytes_in_column(column: Any) -> int:
    if isinstance(column, Tensor):
        return column.numel() * column.element_size()
    if isinstance(column, np.ndarray):
        return column.nbytes
    if isinstance(column, (list, tuple)):
        if column and isinstance(column[0], (str, bytes)):
            return sum(map(_bytes_in_column, column))
        return 8 * len(column)
    return len(column) if isinstance(column, (str, bytes)) else 8
