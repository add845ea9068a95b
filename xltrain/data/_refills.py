"""Keeps the batches that were read ahead safe from a source that refills its buffers."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from xltrain._batches import columns, copy_of, is_dense
from xltrain._digests import digest

SMALL_BYTES = 512 << 10
"""Up to this size, a batch costs too little to copy, or to hold, for that to matter."""


@dataclass(frozen=True)
class _Sighting:
    batch: Any
    """Kept alive, so that only a refill can put another batch at its addresses."""
    addresses: set[int]
    digest_if_uncopied: int | None


class Refills:
    """Copies every small batch, and large ones until the source has shown that it makes each in new memory."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self.span = 0
        """How many batches are alive at once. At 0 that is unknown, and every batch is copied."""
        self._warn = warn
        self._recent: deque[_Sighting] = deque()
        self._fresh = 0
        self._refills = False

    def own(self, batch: Any, size: int) -> Any:
        """`batch`, or a copy of it, which the source will not change. `size` is in bytes."""
        if size <= SMALL_BYTES or self._refills or not self.span:
            return copy_of(batch)
        addresses = _addresses(batch)
        sharing = [seen for seen in self._recent if seen.addresses & addresses]
        if sharing:
            self._refills = True
            self._recent.clear()
            if any(seen.digest_if_uncopied not in (None, digest(seen.batch)) for seen in sharing):
                self._warn(
                    "began in mid-pass to refill a large buffer, and so overwrote a batch that had been read ahead. "
                    "Later batches are safe. Let it yield copies, with .clone() or .copy()."
                )
            return copy_of(batch)
        self._fresh += 1
        trusted = self._fresh > self.span + 1
        self._recent.append(_Sighting(batch, addresses, digest(batch) if trusted else None))
        if len(self._recent) > self.span:
            self._recent.popleft()
        return batch if trusted else copy_of(batch)


def _addresses(batch: Any) -> set[int]:
    found = {id(batch)}
    for column in columns(batch):
        if isinstance(column, Tensor) and is_dense(column) and column.numel():
            found.add(column.data_ptr())
        elif isinstance(column, np.ndarray) and column.size:
            found.add(column.ctypes.data)
        elif isinstance(column, (list, Tensor)):
            found.add(id(column))
    return found
