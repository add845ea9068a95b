"""Looks inside batches of any structure: their tensors, size, shapes and fingerprints."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import hashlib
import numbers
from collections import Counter, UserDict
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_ATOMS = (str, bytes, numbers.Number, np.generic, PurePath, type(None))
_DIGEST_ELEMENTS = 16384
_DEEPEST = 8


class Doubtful(int):
    """A batch's size that is only a guess, because its parts disagree about it."""


def _fields(item: Any) -> list[str] | None:
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return [field.name for field in dataclasses.fields(item) if hasattr(item, field.name)]
    return list(vars(item)) if isinstance(item, SimpleNamespace) else None


def _with_values(mapping: Mapping[Any, Any], values: dict[Any, Any]) -> Any:
    """A mapping of the same class as `mapping` that holds `values`."""
    if isinstance(mapping, (dict, UserDict)):
        clone = copy.copy(mapping)
        for key, value in values.items():
            clone[key] = value
        return clone
    # A constructor's arguments are unknown, but a deep copy can be told what each value becomes.
    with contextlib.suppress(TypeError):
        other = copy.deepcopy(mapping, {id(mapping[key]): value for key, value in values.items()})
        if all(other[key] is value for key, value in values.items()):
            return other
    with contextlib.suppress(TypeError):
        return type(mapping)(values)  # type: ignore[call-arg]
    return values


def map_tensors(change: Callable[[Tensor], Any], batch: Any, device: torch.device | None = None) -> Any:
    """A copy of `batch` with each tensor changed. Other objects with a `to` method are sent to `device`."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return change(leaf)
        return leaf.to(device) if device is not None and callable(getattr(leaf, "to", None)) else leaf

    return _map(visit, batch)


def _own(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def copy_of(batch: Any) -> Any:
    """A batch whose containers, tensors and arrays are its own; or `batch` itself, if it cannot be rebuilt."""
    with contextlib.suppress(TypeError):
        if type(twin := _map(_own, batch)) is type(batch):
            return twin
    return batch


def _map(visit: Callable[[Any], Any], batch: Any) -> Any:
    if isinstance(batch, Tensor):
        return visit(batch)
    if isinstance(batch, (list, tuple)) and not isinstance(batch, (PackedSequence, torch.Size)):
        items = [_map(visit, item) for item in batch]
        if type(batch) is list:
            return items
        if isinstance(batch, list):
            clone = copy.copy(batch)
            clone[:] = items
            return clone
        return batch._make(items) if hasattr(batch, "_make") else type(batch)(items)
    if isinstance(batch, Mapping):
        return _with_values(batch, {key: _map(visit, value) for key, value in batch.items()})
    if (fields := _fields(batch)) is not None:
        clone = copy.copy(batch)
        for name in fields:
            object.__setattr__(clone, name, _map(visit, getattr(batch, name)))
        return clone
    return visit(batch)


def columns(batch: Any, depth: int = 0) -> Iterator[Any]:
    """The parts of `batch`: tensors, arrays, lists of plain values, and single values."""
    if isinstance(batch, (Tensor, np.ndarray, *_ATOMS)) or depth == _DEEPEST:
        yield batch
        return
    if isinstance(batch, (list, tuple)):
        if all(isinstance(item, _ATOMS) for item in batch):
            yield batch
            return
        parts = list(batch)
    elif isinstance(batch, Mapping):
        parts = list(batch.values())
    elif (fields := _fields(batch)) is not None:
        parts = [getattr(batch, name) for name in fields]
    elif hasattr(batch, "__array_interface__"):
        parts = [np.asarray(batch)]
    else:
        parts = list(getattr(batch, "__dict__", {}).values()) or [type(batch).__name__]
    for part in parts:
        yield from columns(part, depth + 1)


def _length(column: Any) -> int | None:
    if isinstance(column, (Tensor, np.ndarray)):
        return column.shape[0] if column.ndim else None
    return len(column) if isinstance(column, (list, tuple)) else None


def _unstacked_size(batch: Any) -> int | None:
    """The size of a batch that keeps samples of different shapes in lists, as in object detection."""
    fields = list(batch.values()) if isinstance(batch, Mapping) else batch if isinstance(batch, (list, tuple)) else []
    if all(isinstance(field, (list, tuple)) for field in fields) and len(set(map(len, fields))) == 1:
        return len(fields[0])
    if type(batch) is list and len(batch) > 2 and all(isinstance(item, Tensor) for item in batch):
        alike = len({(item.shape[1:], item.dtype) for item in batch}) == 1
        return len(batch) if alike and len({item.shape[:1] for item in batch}) > 2 else None
    return None


def size_of(batch: Any) -> int | None:
    """How many samples `batch` holds, or None if that cannot be told.

    It is the batch's `num_samples` if it has one; else the commonest first dimension among its
    tensors, the first one's in a tie; else the length of a list of plain values in it.
    """
    kind = type(batch)
    if (kind is list or kind is tuple) and len(batch) == 2 and type(batch[0]) is Tensor and (shape := batch[0].shape):
        return shape[0]
    if isinstance(stated := getattr(batch, "num_samples", None), int):
        return stated
    if isinstance(batch, PackedSequence):
        return int(batch.batch_sizes[0])
    parts = [part for part in columns(batch) if _length(part) is not None]
    lengths = [_length(part) for part in parts if not isinstance(part, (list, tuple))] or list(map(_length, parts))
    if len(set(map(_length, parts))) > 1 and (count := _unstacked_size(batch)) is not None:
        return count
    if len(lengths) > 2 and lengths.count(lengths[0]) * 2 < len(lengths):
        return Counter(lengths).most_common(1)[0][0]
    return lengths[0] if lengths else None


def shapes_of(batch: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(part.shape) for part in columns(batch) if isinstance(part, Tensor))


def signature(batch: Any) -> int:
    """Equal for batches that differ in nothing but the values inside their tensors."""
    parts = [(part.shape, str(part.dtype)) if isinstance(part, Tensor) else _bytes(part) for part in columns(batch)]
    return _hash(repr(parts).encode())


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _array(tensor: Tensor) -> np.ndarray:
    try:
        return tensor.numpy(force=True)
    except TypeError:  # NumPy lacks bfloat16, the 8-bit floats and quantised types.
        return tensor.dequantize().float().numpy(force=True)


def _bytes(part: Any) -> bytes:
    if isinstance(part, Tensor):
        if part.is_nested:
            return b"".join(map(_bytes, part.unbind()))
        part = _array(part if _is_dense(part) else part.detach().cpu().to_sparse().coalesce().values())
    if isinstance(part, np.ndarray):
        # An even sample of a large array tells arrays apart at a bounded cost.
        sample = part.reshape(-1)[:: part.size // _DIGEST_ELEMENTS * 2 + 1]
        return repr(part.shape).encode() + (
            repr(sample.tolist()).encode() if part.dtype.hasobject else sample.tobytes()
        )
    return repr(part if isinstance(part, (list, tuple, *_ATOMS)) else type(part)).encode(errors="replace")


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=7).digest(), "little")


def digest(item: Any) -> int:
    """A fingerprint of the item's content that is the same in every process and fits an int64."""
    return _hash(b"|".join(map(_bytes, columns(item))))


def sample_digests(batch: Any) -> list[int]:
    """A fingerprint for each sample in `batch`; one for the whole if it cannot be taken apart."""
    size = size_of(batch)
    parts = [part for part in columns(batch) if _length(part) is not None]
    rows = size if size is None or not hasattr(batch, "num_samples") or not parts else _length(parts[0])
    parts = [part for part in parts if _length(part) == rows]
    if not size or not parts or size > (rows or 0):
        return [digest(batch)]
    arrays = [_array(part) if isinstance(part, Tensor) and _is_dense(part) else part for part in parts]
    return [_hash(b"|".join([_bytes(part[row]) for part in arrays])) for row in range(size)]
