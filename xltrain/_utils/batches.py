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

from xltrain._utils.tree import attributes, branches, map_leaves, with_branches

ATOMS = (str, bytes, numbers.Number, np.generic, PurePath, type(None))
ARRAYS = (Tensor, np.ndarray)
_COLUMNS = (*ARRAYS, *ATOMS)
_DEEPEST = 8
_COMMON_ATOMS = frozenset((int, float, bool, str, bytes, type(None)))


class Collated(NamedTuple):
    """A batch whose parts don't show its true size, on its way from the loader that knows it to the step."""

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


def copy_of(batch: Any, own: Callable[[Any], Any] | None = None, depth: int = 0) -> Any:
    """A batch whose containers, tensors and arrays are its own. What cannot be rebuilt stays as it is.

    So does a tensor that gathers gradients. `own` takes the place of copying for the other tensors and arrays.
    """
    kind = type(batch)
    if kind is Tensor or (kind is not tuple and kind is not list and isinstance(batch, ARRAYS)):
        return (own or copy_of_array)(batch)
    if kind in _COMMON_ATOMS or depth == _DEEPEST:
        return batch
    if kind is tuple or kind is list:
        items = []
        for item in batch:
            if own is None and type(item) is Tensor and not item.requires_grad:  # The usual batch, without a call.
                items.append(item.clone())
            else:
                items.append(item if type(item) in _COMMON_ATOMS else copy_of(item, own, depth + 1))
        return items if kind is list else tuple(items)
    if kind is dict:
        return {name: copy_of(child, own, depth + 1) for name, child in batch.items()}
    try:
        return _copy_of_object(batch, own, depth)
    except Exception:  # A plain loop copies nothing, so a class that objects is no fault.
        return batch


def copy_of_array(part: Any) -> Any:
    if isinstance(part, np.ndarray):
        return np.array(part, subok=not isinstance(part, np.memmap))
    return part if part.requires_grad and part.is_leaf else part.clone()


def _copy_of_object(batch: Any, own: Callable[[Any], Any] | None, depth: int) -> Any:
    if isinstance(batch, (bytearray, array.array, deque, set)):
        return copy.copy(batch)
    if isinstance(batch, memoryview):
        return memoryview(np.array(batch))  # type: ignore[arg-type]
    children = branches(batch)
    if children is None and _is_holder(batch, depth):
        children = attributes(batch)
    if not children:
        return batch
    twin = with_branches(batch, {name: copy_of(child, own, depth + 1) for name, child in children.items()})
    return twin if type(twin) is type(batch) else batch


def _is_holder(value: Any, depth: int) -> bool:
    """Whether an object of the user's own class is there to carry the batch, rather than something it refers to."""
    if isinstance(value, (enum.Enum, *ATOMS)) or hasattr(type(value), "__del__"):
        return False
    if callable(value) or is_external(value):
        return False
    held = list(attributes(value).values())
    return depth == 0 or any(isinstance(part, ARRAYS) for part in columns(held, _DEEPEST - 3, is_external))


def is_external(value: Any) -> bool:
    """Whether a batch that holds `value` only points to it. Such things can be huge."""
    return isinstance(value, (Dataset, DataLoader, torch.nn.Module, ModuleType, type))


def columns(batch: Any, depth: int = 0, whole: Callable[[Any], object] | None = None) -> Iterator[Any]:
    """The parts of `batch`: tensors, arrays, lists of plain values, single values, and what is to stay `whole`."""
    if type(batch) is Collated:
        batch = batch.batch
    if isinstance(batch, _COLUMNS) or depth == _DEEPEST or _is_plain_list(batch) or (whole and whole(batch)):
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
