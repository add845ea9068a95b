"""Host memory that one snapshot after another is copied into. Getting and pinning it takes far longer than a copy."""

from __future__ import annotations

import contextlib
import mmap
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor, nn

from xltrain._utils.batches import is_dense

Pin = Callable[[int, int], contextlib.AbstractContextManager[object]]
"""Keeps the memory at an address and of a size pinned, for as long as the context lasts."""

_SMALLEST_BYTES = 256 << 10


def _is_worth_a_slot(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and is_dense(tensor) and not tensor.is_quantized
    return is_plain and tensor.nbytes >= _SMALLEST_BYTES


class _Slot:
    """One tensor's memory. It is not from torch's pinned allocator, which rounds sizes up and gives nothing back."""

    def __init__(self, size: int, pin: Pin) -> None:
        # The mapping is a shared one, so that forking a loader's workers neither copies nor moves its pages.
        self._memory = np.frombuffer(mmap.mmap(-1, size), np.uint8)
        self._memory.fill(0)  # Pinning would fetch the pages too, but holds up the GPU's driver meanwhile.
        self._pinned = contextlib.ExitStack()
        self._pinned.enter_context(pin(self._memory.ctypes.data, size))
        self._loan: Callable[[], object] = lambda: None

    def is_free(self) -> bool:
        return self._loan() is None

    def lend(self, dtype: torch.dtype) -> Tensor:
        """A flat tensor with a storage of its own. The slot is free again once nothing uses that storage."""
        loan = self._memory[:]
        self._loan = weakref.ref(loan)
        return torch.frombuffer(loan, dtype=dtype)

    def unpin(self) -> None:
        self._pinned.close()


class Staging:
    """A slot for each large tensor of a run's state. One that somebody still holds is never written to."""

    def __init__(self, pin: Pin) -> None:
        self._pin = pin
        self._slots: dict[int, list[_Slot]] = {}
        self._thread = ThreadPoolExecutor(1, "xltrain-pin")
        self._resizing: Future[None] | None = None
        self._closing = threading.Event()

    def reserve(self, tensors: Iterable[Tensor]) -> None:
        """Make room, in the background, for these tensors and no others."""
        distinct = {id(tensor): tensor for tensor in tensors}.values()
        sizes = Counter(tensor.nbytes for tensor in distinct if _is_worth_a_slot(tensor))
        if sizes or self._resizing is not None:
            self._resizing = self._thread.submit(self._resize, sizes)

    def copy(self, tensor: Tensor, memory_format: torch.memory_format) -> Tensor:
        """A copy on the host: in a slot if one is free, else in new memory."""
        if self._resizing is not None and _is_worth_a_slot(tensor):
            self._resizing.result()
            for slot in self._slots.get(tensor.nbytes, ()):
                if slot.is_free():
                    return _shaped(slot.lend(tensor.dtype), tensor, memory_format).copy_(tensor.detach())
        return tensor.detach().to("cpu", copy=True, memory_format=memory_format)

    def close(self) -> None:
        """Give the memory back. Copies that are still in use keep theirs, unpinned."""
        self._closing.set()
        self.reserve(())
        self._thread.shutdown()

    def _resize(self, sizes: Counter[int]) -> None:
        for size, slots in self._slots.items():
            while len(slots) > sizes[size]:
                slots.pop().unpin()
        for size, count in sizes.items():
            slots = self._slots.setdefault(size, [])
            while len(slots) < count and not self._closing.is_set():
                slots.append(_Slot(size, self._pin))


def _shaped(flat: Tensor, like: Tensor, memory_format: torch.memory_format) -> Tensor:
    if like.is_contiguous() or memory_format == torch.contiguous_format:
        return flat.view(like.shape)
    return flat.as_strided(like.shape, torch.empty_like(like, device="meta").stride())
