"""Fingerprints of how a stream begins on one process, to compare with the others."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from xltrain._batches import columns, digest, sample_digests
from xltrain.data._scope import Buffer
from xltrain.data._workers import mostly_distinct

_VARIED_LABELS = 5


@dataclass(frozen=True)
class Beginning:
    batches: list[int]
    distinct: bool
    """Whether the samples differ enough among themselves for a match to mean something."""
    labels: set[int]
    """A fingerprint of each varied column of whole numbers or strings, which random transforms leave alone."""
    failed: bool

    @classmethod
    def of(cls, buffer: Buffer, least_samples: int) -> Beginning:
        """Look at the first samples, in two batches or more. They stay in the buffer."""
        batches: list[Any] = []
        samples: list[int] = []
        while len(batches) < 2 or len(samples) < least_samples:
            if not (more := buffer.peek(len(batches) + 1)[len(batches) :]):
                return cls._from(batches, samples, buffer.has_failed)
            batches += more
            samples += sample_digests(more[0])
        return cls._from(batches, samples, failed=False)

    @classmethod
    def _from(cls, batches: list[Any], samples: list[int], failed: bool) -> Beginning:
        values: dict[int, list[Any]] = {}
        for batch in batches:
            for at, column in enumerate(columns(batch)):
                if isinstance(column, Tensor) and column.dim() == 1 and not column.is_floating_point():
                    column = column.tolist()
                if isinstance(column, (list, tuple)):
                    values.setdefault(at, []).extend(column)
        labels = {digest(column) for column in values.values() if len(set(column)) >= _VARIED_LABELS}
        return cls(list(map(digest, batches)), not samples or mostly_distinct(samples), labels, failed)
