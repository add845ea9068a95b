"""Keeps the batches that were read ahead safe from a source that refills its buffers.

This file uses the private `_version` of tensors, which counts the writes that torch has made to one.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xltrain._utils.batches import copy_of, copy_of_array, is_dense
from xltrain._utils.digests import some_values
from xltrain.errors import DataError

SMALL_BYTES = 512 << 10
"""Up to this size, a batch costs too little to copy, or to hold, for that to matter."""
_SMALL_ARRAY_BYTES = 64 << 10
_MARKED_VALUES = 1024
_FIRST_COMPARISONS = 8
_COMPARED_EVERY = 64


@dataclass
class _Sighting:
    """A large tensor or array of a recent batch."""

    original: Any
    """Kept alive, so that only a refill can put other values at its address."""
    given: Any
    """The original, or the copy that took its place."""
    mark: object
    """What changes if the one that was given is overwritten, or the original of a copy."""
    batch_number: int
    reuses: int = 0


class Refills:
    """Copies every batch, but for large arrays once the source has shown that it makes them in new memory.

    A large tensor that comes again and again unchanged is copied once.
    """

    def __init__(self, name: str) -> None:
        self.span = 0
        """How many batches are alive at once. At 0 that is unknown, and every batch is copied."""
        self._name = name
        self._recent: dict[int | None, _Sighting] = {}
        self._large_batches = 0
        self._refills = False

    def own(self, batch: Any, size: int) -> Any:
        """`batch`, or a copy of it, which the source will not change. `size` is in bytes."""
        if size <= SMALL_BYTES or not self.span:
            return copy_of(batch)
        # An address is looked up anew, as a buffer that is resized moves.
        oldest = self._large_batches - self.span
        self._recent = {_address(seen.original): seen for seen in self._recent.values() if seen.batch_number > oldest}
        # No step has had the last batch yet, so only the source can have changed it.
        for seen in self._recent.values():
            if seen.batch_number == self._large_batches:
                self._check(seen)
        self._large_batches += 1
        return copy_of(batch, self._own_array)

    def _own_array(self, array: Any) -> Any:
        address = _address(array)
        if address is None:
            return copy_of_array(array)
        seen = self._recent.get(address)
        if seen is None:
            # A tensor over memory that is not torch's own may be a slice of a chunk, at an address of its own.
            borrowed = isinstance(array, Tensor) and array.is_cpu and not array.untyped_storage().resizable()
            trusted = not (self._refills or borrowed) and self._large_batches > self.span + 1
        elif seen.batch_number == self._large_batches:  # Two parts of one batch share their memory.
            return array if seen.given is seen.original else copy_of_array(array)
        elif self._is_unchanged(seen, array):
            seen.batch_number = self._large_batches
            seen.reuses += 1
            return seen.given
        else:
            self._check(seen)
            self._refills, trusted = True, False
        if trusted:
            self._recent[address] = _Sighting(array, array, _mark(array), self._large_batches)
            return array
        twin = copy_of_array(array)
        self._recent[address] = _Sighting(array, twin, _writes(array, twin), self._large_batches)
        return twin

    def _check(self, seen: _Sighting) -> None:
        if seen.given is seen.original and _mark(seen.original) != seen.mark:
            self._give_up("overwrote a batch that had been read ahead")

    def _is_unchanged(self, seen: _Sighting, array: Any) -> bool:
        """Whether the copy that was made of `array` still serves."""
        if array is not seen.original or array is seen.given:
            return False
        if seen.mark is None or seen.mark != _writes(array, seen.given):
            return False
        # Code outside torch can write to a tensor without being counted.
        if seen.reuses > _FIRST_COMPARISONS and seen.reuses % _COMPARED_EVERY:
            return True
        if torch.equal(array, seen.given):
            return True
        if seen.reuses > _FIRST_COMPARISONS:
            self._give_up(f"up to {_COMPARED_EVERY} batches had that buffer's earlier values")
        return False

    def _give_up(self, harm: str) -> None:
        raise DataError(
            f"The {self._name} data began in mid-pass to refill a large buffer, and so {harm}. Let it yield copies, "
            "with .clone() or .copy()."
        )


def _address(array: Any) -> int | None:
    """Where the memory begins of which `array` is a part; None for one that is simply copied."""
    if isinstance(array, Tensor):
        plain = is_dense(array) and (array.is_cpu or array.is_cuda) and not array.requires_grad
        if plain and type(array).__torch_dispatch__ is Tensor.__torch_dispatch__ and array.nbytes > _SMALL_ARRAY_BYTES:
            return array.untyped_storage().data_ptr()
        return None
    if array.nbytes <= _SMALL_ARRAY_BYTES or array.dtype.hasobject:
        return None
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.ctypes.data  # type: ignore[no-any-return]


def _mark(array: Any) -> object:
    """Something that a refill changes, had without waiting for a device."""
    if isinstance(array, Tensor) and not array.is_cpu:
        return array.is_inference() or array._version
    return some_values(array, _MARKED_VALUES).tobytes()


def _writes(array: Any, twin: Any) -> object:
    """Something that changes when either is written to; None if NumPy or another process could write to `array`."""
    if not isinstance(array, Tensor) or array.is_inference() or twin.is_inference():
        return None
    if array.is_cpu and (array.is_shared() or not array.untyped_storage().resizable()):
        return None
    return array._version, twin._version, _mark(array)
