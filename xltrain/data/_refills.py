"""Copies batches that are read ahead, as their source may overwrite them."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xltrain._utils.batches import copy_of, copy_of_array, is_dense
from xltrain._utils.digests import some_values
from xltrain.errors import DataError

SMALL_BYTES = 512 << 10
"""Up to this size, a batch costs too little to copy, or to hold, for that to matter."""
_SMALL_TENSOR_BYTES = 64 << 10
_SAMPLED_VALUES = 1024
_FIRST_COMPARISONS = 8
_COMPARED_EVERY = 64


class BatchCopier:
    """Copies each batch, as a source may refill one buffer while earlier batches wait for their step.

    A large tensor that comes again unchanged, such as a graph or a mask, shares the copy that a waiting batch still
    has. Without that, a constant 100 MB tensor made a step of four micro-batches 13 times as slow, and took 1 GB more.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._copies: dict[int, _TensorCopy] = {}
        """By the id of the original."""

    def copy(self, batch: Any, size: int) -> Any:
        """A copy of `batch`, which has `size` bytes."""
        if size <= SMALL_BYTES:
            return copy_of(batch)
        self._copies = {key: each for key, each in self._copies.items() if each.copy() is not None}
        return copy_of(batch, self._copy_array)

    def _copy_array(self, array: Any) -> Any:
        if not _is_worth_sharing(array):
            return copy_of_array(array)
        known = self._copies.get(id(array))
        if known is not None and known.original() is array:
            copy = known.copy()
            if copy is not None and self._is_up_to_date(known, array, copy):
                known.reuses += 1
                return copy
        copy = array.clone()
        if (stamp := _write_stamp(array, copy)) is not None:
            self._copies[id(array)] = _TensorCopy(weakref.ref(array), weakref.ref(copy), stamp)
        return copy

    def _is_up_to_date(self, known: _TensorCopy, original: Tensor, copy: Tensor) -> bool:
        if known.stamp != _write_stamp(original, copy):
            return False
        # Code outside torch can write to a tensor without raising its version, so the values are compared at times.
        if known.reuses > _FIRST_COMPARISONS and known.reuses % _COMPARED_EVERY:
            return True
        if torch.equal(original, copy):
            return True
        if known.reuses > _FIRST_COMPARISONS:
            raise DataError(
                f"The {self._name} data began in mid-pass to refill a large buffer, and so up to {_COMPARED_EVERY} "
                "batches had that buffer's earlier values. Let it yield copies, with .clone() or .copy()."
            )
        return False


@dataclass
class _TensorCopy:
    """A large tensor and its copy, neither of which this keeps alive."""

    original: weakref.ref[Tensor]
    copy: weakref.ref[Tensor]
    stamp: object
    reuses: int = 0


def _is_worth_sharing(array: Any) -> bool:
    """Whether it is a large, plain tensor whose version counts all writes: NumPy's and other processes' are not."""
    if not isinstance(array, Tensor) or type(array).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    if not is_dense(array) or array.requires_grad or array.is_inference() or array.nbytes <= _SMALL_TENSOR_BYTES:
        return False
    return array.is_cuda or (array.is_cpu and not array.is_shared() and array.untyped_storage().resizable())


def _write_stamp(original: Tensor, copy: Tensor) -> object:
    """A value that changes when either tensor is written to, or None if there is none. It waits for no device."""
    if copy.is_inference():
        return None
    return original._version, copy._version, original.is_cpu and some_values(original, _SAMPLED_VALUES).tobytes()
