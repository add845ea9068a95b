"""Whether a stream is the same on every process, judged by how it begins. All have seeded it alike."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from xltrain._batches import bytes_in, columns
from xltrain._digests import digest, mostly_distinct, sample_digests
from xltrain.data._buffer import LOOKING_BYTES, Buffer
from xltrain.data.division._verdict import Verdict, doubtful

COMPARED_SAMPLES = 64
_VARIED_LABELS = 5


@dataclass(frozen=True)
class Beginning:
    """Fingerprints of a stream's first batches on one process."""

    batches: list[int]
    distinct: bool
    """Whether the samples differ enough among themselves for a match to mean something."""
    labels: set[int]
    """A fingerprint of each varied column of whole numbers or strings, which random transforms leave alone."""
    failed: bool

    @classmethod
    def of(cls, buffer: Buffer, least_samples: int) -> Beginning:
        """Look at two batches, and more until there are enough samples or bytes. They stay in the buffer."""
        batches: list[Any] = []
        samples: list[int] = []
        held = largest = 0
        while len(batches) < 2 or (len(samples) < least_samples and held + largest <= LOOKING_BYTES):
            more = buffer.peek(len(batches) + 1)[len(batches) :]
            if not more:
                break
            batches += more
            samples += sample_digests(more[0])
            size = bytes_in(more[0])
            held, largest = held + size, max(largest, size)
        distinct = not samples or mostly_distinct(samples)
        return cls(list(map(digest, batches)), distinct, _labels(batches), buffer.has_failed)


def _labels(batches: list[Any]) -> set[int]:
    values: dict[int, list[Any]] = {}
    for batch in batches:
        for at, column in enumerate(columns(batch)):
            if isinstance(column, Tensor) and column.dim() == 1 and not column.is_floating_point():
                column = column.tolist()
            if isinstance(column, (list, tuple)):
                values.setdefault(at, []).extend(column)
    return {digest(column) for column in values.values() if len(set(column)) >= _VARIED_LABELS}


def are_identical(beginnings: list[Beginning]) -> bool:
    return all(each.batches == beginnings[0].batches for each in beginnings)


def judge(beginnings: list[Beginning]) -> Verdict:
    if are_identical(beginnings):
        if not beginnings[0].distinct:
            return doubtful("its first items are too much alike to tell")
        return Verdict(
            True, 'is the same on all processes, so each reads it all and keeps its turn (shard="split" reads once)'
        )
    if set.intersection(*(each.labels for each in beginnings)):
        return doubtful("its samples differ between them, but their ids or labels are the same")
    finding = 'begins differently on each process, so it is taken to divide itself (shard="split" if it does not)'
    return Verdict(False, finding, watch=True)
