"""Infers how many samples a batch holds, which is its default weight in the loss and in metrics.

`size_of` goes by the batch alone. `with_size` runs where a DataLoader collates, and so knows the samples too.
"""

from __future__ import annotations

import numbers
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from xltrain._utils.batches import ARRAYS, ATOMS, SizedBatch, attribute_of, columns, is_external, shapes_of
from xltrain._utils.tree import branches

# What PyTorch Geometric, TensorDict and DGL call the size of their batches.
_SIZE_ATTRIBUTES = ("num_samples", "batch_size", "num_graphs")
_CHANNELS = (1, 3)


class GuessedSize(int):
    """A batch's size that is only a guess, because its parts disagree about it."""


def size_of(batch: Any) -> int | None:
    """How many samples `batch` holds, or None if that cannot be told.

    It is what the batch, or a part of it, says of itself; else the first dimension of its tensors; else the length of
    a list of plain values in it. Where these disagree, the commonest is given as `GuessedSize`.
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
    elif kind is SizedBatch:
        return batch.size  # type: ignore[no-any-return]
    elif isinstance(batch, tuple) and type(getattr(batch, "num_samples", None)) is int:
        return batch.num_samples  # type: ignore[attr-defined]
    return _size_by_parts(batch)


def with_size(batch: Any, samples: list[Any], stacked: bool) -> Any:
    """`batch`, which was collated from `samples`, or a `SizedBatch` around it if `size_of` would be wrong.

    `stacked` says that `default_collate` made it, which keeps every sample.
    """
    apparent = size_of(batch)
    if type(apparent) is int and apparent == len(samples):
        return batch
    size = _collated_size(batch, [sample for sample in samples if sample is not None], apparent, stacked)
    return batch if size is None else SizedBatch(batch, size)


def _collated_size(batch: Any, samples: list[Any], apparent: int | None, stacked: bool) -> int | None:
    """The number of samples, or None if the batch knows better: it says so, lacks some, or was made of batches."""
    count, parts = len(samples), _parts(batch)
    if not count or _stated_size(batch) is not None or apparent in set(map(_stated_size, parts)) - {None}:
        return None
    if stacked or apparent is None or apparent == count or _keeps_apart(batch, samples):
        return count
    arrays = _arrays(parts)
    if type(apparent) is GuessedSize:
        shown = count in map(rows_of, parts) or any(array.shape[1:2] == (count,) for array in arrays)
        return count if shown or apparent > count > 1 else None
    if not arrays or _listed_size(batch) == apparent:
        return None
    inputs = [_arrays(_parts(sample)) for sample in samples]
    first = arrays[0]
    # The arrays that `first` may have been stacked from, one of each sample.
    rows = [next((array for array in own if array.ndim == first.ndim - 1), None) for own in inputs]
    lengths = [len(row) for row in rows if row is not None]
    if sum(size_of(sample) or 0 for sample in samples) == apparent and _ndims(inputs[0]) == _ndims(arrays):
        return None  # The items were batches, and have been joined.
    if lengths and apparent < count and first.shape[1] in lengths:
        return None  # Some were dropped.
    time_first = all(array.shape[1:2] == (count,) for array in arrays)
    several_views = bool(lengths) and apparent > count and (count > 1 or not isinstance(samples[0], list))
    lengths = lengths or [len(own[0]) for own in map(_parts, samples) if own and isinstance(own[0], list)]
    in_one_row = bool(lengths) and apparent == 1 and first.ndim > 1 and first.shape[1] >= sum(lengths)
    return count if time_first or several_views or in_one_row else None


def _keeps_apart(batch: Any, samples: list[Any]) -> bool:
    """Whether the batch is a list of the samples, or has such a list for each of their fields."""
    if isinstance(batch, (list, tuple)) and list(map(shapes_of, batch)) == list(map(shapes_of, samples)):
        return True
    fields = (branches(batch) or {}).values()
    return bool(fields) and all(isinstance(field, (list, tuple)) and len(field) == len(samples) for field in fields)


def _parts(batch: Any) -> list[Any]:
    """The batch's leaves, among which an object that states its size counts as one."""
    return list(columns(batch, whole=lambda part: is_external(part) or _stated_size(part)))


def _arrays(parts: list[Any]) -> list[Any]:
    return [part for part in parts if isinstance(part, ARRAYS) and part.ndim and not getattr(part, "is_nested", False)]


def _ndims(arrays: list[Any]) -> set[int]:
    return {array.ndim for array in arrays}


def _size_by_parts(batch: Any) -> int | None:
    """The general case of `size_of`, from the surest evidence to the weakest."""
    stated = _stated_size(batch)
    if stated is not None:
        return stated
    parts = _parts(batch)
    stated_sizes = [size for size in map(_stated_size, parts) if size is not None]
    if len(set(stated_sizes)) == 1 and stated_sizes[0] in (_tensor_rows(parts) or stated_sizes):
        return stated_sizes[0]
    listed = _listed_size(batch) or _zipped_size(batch)
    if listed is not None:
        return listed
    parts = _without_shared(parts)
    lengths = _tensor_rows(parts) + stated_sizes
    lists = [part for part in parts if isinstance(part, (list, tuple)) and not isinstance(part, PackedSequence)]
    if len({*lengths, *map(len, lists)}) > 1:
        unstacked = _unstacked_size(batch)
        if unstacked is not None:
            return unstacked
    # Beside tensors, a list of numbers may be anything, such as a shape. Strings come one to a sample.
    lengths += [len(part) for part in lists if not lengths or (part and isinstance(part[0], str))]
    return _agreed(lengths, _tensor_rows(parts) or lengths)


def _without_shared(parts: list[Any]) -> list[Any]:
    """The parts but for those that all samples share: a square mask over another's axis, or one that broadcasts."""
    arrays = _arrays(parts)

    def spans_another(array: Any) -> bool:
        return any(len(other) != len(array) and array.shape[-1] in other.shape[1:] for other in arrays)

    squares = [array for array in arrays if array.ndim == 2 and len(array) == array.shape[1]]
    broadcast = [array for array in arrays if array.ndim > 1 and len(array) == 1]
    for masks in (squares + broadcast, squares):
        shared = {id(mask) for mask in masks if spans_another(mask)}
        if len(shared) < len(arrays):
            return [part for part in parts if id(part) not in shared]
    return parts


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
    """The one value of `lengths`; or, if they differ, the commonest of `voters` as a guess."""
    if len(set(lengths)) > 1:
        return GuessedSize(Counter(voters).most_common(1)[0][0])
    return lengths[0] if lengths else None


def _stated_size(batch: Any) -> int | None:
    """The size of a batch whose class knows it."""
    if type(batch) in (list, tuple, dict) or isinstance(batch, (*ARRAYS, *ATOMS)) or is_external(batch):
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


def _fields(batch: Any) -> Sequence[Any]:
    """The values of a mapping, or the items of a list or tuple. Any other batch has none."""
    if isinstance(batch, Mapping):
        return list(batch.values())
    return batch if isinstance(batch, (list, tuple)) else ()


def _listed_size(batch: Any) -> int | None:
    """The size of `([image, image], [target, target])`, whose channels and targets' rows may agree by chance."""
    fields = _fields(batch)
    if not all(isinstance(field, (list, tuple)) for field in fields) or len(set(map(len, fields))) != 1:
        return None
    images = fields[0]
    if not images or not all(isinstance(each, ARRAYS) and each.ndim == 3 for each in images):
        return None
    channels = set(map(rows_of, images))
    if len(channels) > 1 or not channels <= set(_CHANNELS):
        return None
    # Plain tensors beside them could as well be several views of a batch of three sequences.
    plain = all(isinstance(each, ARRAYS) and rows_of(each) in channels for field in fields for each in field)
    return GuessedSize(len(images)) if plain and len(images) not in (1, *channels) else len(images)


def _zipped_size(batch: Any) -> int | None:
    """The size of several batches side by side, as `zip` gives them, if one keeps its samples' targets in a list."""
    fields = _fields(batch)
    listed = [_listed_size(field) or _size_beside_targets(field) for field in fields]
    if not any(listed):
        return None
    sizes = [size for own, field in zip(listed, fields, strict=True) if (size := own or size_of(field)) is not None]
    return next((size for size in sizes if type(size) is GuessedSize), _agreed(sizes, sizes))


def _size_beside_targets(batch: Any) -> int | None:
    """The size of `(images, [target, target])`: a stacked tensor beside a list with an item for each of its rows."""
    fields = _fields(batch)
    lists = [field for field in fields if isinstance(field, (list, tuple))]
    has_targets = any(field and isinstance(field[0], (*ARRAYS, Mapping)) for field in lists)
    rows = set(map(rows_of, fields))
    return rows.pop() if has_targets and len(lists) < len(fields) and len(rows) == 1 else None


def _unstacked_size(batch: Any) -> int | None:
    """The size of a batch that keeps samples of different shapes in lists, as in object detection."""
    fields = _fields(batch)
    if any(isinstance(field, (list, tuple)) for field in fields) and len(set(map(rows_of, fields))) == 1:
        return rows_of(fields[0])
    if type(batch) is list and len(batch) > 2 and all(isinstance(item, Tensor) for item in batch):
        alike = len({(item.shape[1:], item.dtype) for item in batch}) == 1
        if alike and len({item.shape[:1] for item in batch}) > 2:
            return len(batch)
    return None
