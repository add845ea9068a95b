"""Fingerprints of batches and of their samples. They are the same in every process, and fit an int64.

Checkpoints hold `digest`s of batches, so its values must not change.
"""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
from torch import Tensor

from xltrain._utils.batch_size import rows_of, size_of
from xltrain._utils.batches import ATOMS, SizedBatch, columns, is_dense

_DIGEST_ELEMENTS = 16384
_PAD_VALUES = (0, -1, -100)

LabelDigests = list[list[Any]]
"""For each of a batch's `label_columns`: its index, its digest, that of its rows if all are equal, and their number."""


def hashed(content: bytes) -> int:
    """A 56-bit hash. Unlike `hash`, it is the same in every process."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=7).digest(), "little")


def digest(item: Any) -> int:
    """A fingerprint of the item's content."""
    return hashed(b"|".join(map(_bytes, columns(item))))


def signature(batch: Any) -> int:
    """Equal for batches that differ in nothing but the values inside their tensors."""
    parts = [(part.shape, str(part.dtype)) if isinstance(part, Tensor) else _bytes(part) for part in columns(batch)]
    return hashed(repr(parts).encode())


def sample_digests(batch: Any) -> list[int]:
    """A digest of each sample, whatever its batch is padded to; one in all if the batch cannot be taken apart."""
    size = size_of(batch)
    parts = [part for part in columns(batch) if rows_of(part) is not None]
    if type(batch) is SizedBatch and not all(rows_of(part) == size for part in parts):
        return [digest(batch)]
    # A batch that states its size may have filler rows after its samples.
    rows = rows_of(parts[0]) if parts and hasattr(batch, "num_samples") else size
    parts = [_unpadded(part) for part in parts if rows_of(part) in (size, rows)]
    if not size or not parts or size > (rows or 0):
        return [digest(batch)]
    return [hashed(b"|".join([_bytes(part[row]) for part in parts])) for row in range(size)]


def label_columns(batch: Any) -> dict[int, list[int]]:
    """A fingerprint of each row, by column, for those columns that hold whole numbers or strings."""
    labels = {}
    for index, column in enumerate(columns(batch)):
        if isinstance(column, Tensor) and is_dense(column) and not column.is_floating_point():
            column = as_array(column)
        listed = isinstance(column, (list, tuple)) and not any(isinstance(row, float) for row in column)
        if listed or (isinstance(column, np.ndarray) and column.ndim and column.dtype.kind in "biuSU"):
            labels[index] = [hashed(_bytes(row)) for row in column]
    return labels


def label_digests(batch: Any) -> LabelDigests:
    """Identifies a batch by its ids and labels, which a random augmentation tends to leave alone."""
    return [
        [index, hashed(repr(rows).encode()), rows[0] if len(set(rows)) == 1 else None, len(rows)]
        for index, rows in label_columns(batch).items()
    ]


def same_labels(batches: list[LabelDigests], others: list[LabelDigests]) -> bool:
    """Whether some column is the same in both readings of these batches, and tells samples apart."""
    kept = [{each[0]: each for each in one if each in other} for one, other in zip(batches, others, strict=True)]
    for index in set(kept[0]).intersection(*kept):
        values = {batch[index][2] for batch in kept}
        if None in values or len(values) > 1 or all(batch[index][3] == 1 for batch in kept):
            return True
    return False


def mostly_distinct(fingerprints: list[int]) -> bool:
    """Whether equal fingerprints elsewhere would mean the same samples, rather than repetitive data."""
    return len(set(fingerprints)) * 2 > len(fingerprints)


def as_array(tensor: Tensor) -> np.ndarray:
    """The values of a tensor of any layout and type."""
    if tensor.is_nested:
        return np.concatenate([as_array(part).reshape(-1) for part in tensor.unbind()])
    if not is_dense(tensor):
        tensor = tensor.detach().cpu().to_sparse().coalesce().values()
    try:
        return tensor.numpy(force=True)
    except TypeError:  # NumPy lacks bfloat16, the 8-bit floats and quantised types.
        return tensor.dequantize().float().numpy(force=True)


def sample_values(array: Any, limit: int) -> np.ndarray:
    """An even sample of a tensor's or array's values, at a bounded cost.

    A tensor is left as it is: one that NumPy has seen can no longer be resized.
    """
    if not isinstance(array, Tensor):
        array = np.asarray(array)
        return array.flat[:: array.size // limit * 2 + 1]  # type: ignore[no-any-return]
    array = array.detach()
    if not is_dense(array):
        return sample_values(as_array(array), limit)
    while not array.is_contiguous() and array.numel() > 16 * limit:
        array = array.movedim(array.shape.index(max(array.shape)), 0)[::3]
    return as_array(array.reshape(-1)[:: array.numel() // limit * 2 + 1].clone())


def _bytes(part: Any) -> bytes:
    if isinstance(part, Tensor):
        if part.is_nested:
            return b"".join(map(_bytes, part.unbind()))
        part = as_array(part)
    if isinstance(part, np.ndarray):
        # An even sample of a large array tells arrays apart at a bounded cost.
        sample = part.reshape(-1)[:: part.size // _DIGEST_ELEMENTS * 2 + 1]
        content = repr(sample.tolist()).encode() if part.dtype.hasobject else sample.tobytes()
        return repr(part.shape).encode() + content
    return repr(part if isinstance(part, (list, tuple, *ATOMS)) else type(part)).encode(errors="replace")


def _unpadded(part: Any) -> Any:
    """The rows of a column, without the usual padding values at their ends."""
    if isinstance(part, Tensor) and is_dense(part):
        part = as_array(part)
    if not isinstance(part, np.ndarray) or part.ndim < 2 or not part.size or part.dtype.kind not in "bif":
        return part
    steps = part.reshape(len(part), part.shape[1], -1)
    used = [value for value in _PAD_VALUES if (steps[:, -1] == value).all(1).any()]
    if not used:
        return steps
    padding = np.stack([(steps == value).all(2) for value in used])
    # A row is padded with one value, so the longest run of any of them is the padding.
    trailing = np.minimum.accumulate(padding[:, :, ::-1], axis=2).sum(2).max(0)
    return [row[: len(row) - cut] for row, cut in zip(steps, trailing, strict=True)]
