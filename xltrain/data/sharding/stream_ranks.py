"""Whether a stream is the same on every rank or shards itself, judged by its first samples. All have seeded it alike.

One that differs has sharded itself only if it holds other values on each rank, asks for its rank, or is repeatable.
Otherwise it may differ by a mere unseeded shuffle or augmentation.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DistributedSampler

from xltrain._utils import random_state
from xltrain._utils.batches import bytes_in
from xltrain._utils.digests import digest, label_columns, mostly_distinct, sample_digests
from xltrain.data.object_fingerprint import ObjectParts, differing_paths
from xltrain.data.read_ahead import ReadAheadBuffer
from xltrain.data.sharding.duplicates import lists_overlap
from xltrain.data.sharding.stream_probe import MAX_COMPARED_BYTES, StreamProber, changed_columns, is_reordered
from xltrain.data.sharding.verdict import Verdict, unclear
from xltrain.distributed.comm import Communicator

_COMPARED_SAMPLES = 64
# Below these counts, samples or labels are too much alike for a match between ranks to mean anything.
_MIN_DISTINCT_SAMPLES = 12
_MIN_DISTINCT_LABELS = 5
_MIN_LABEL_CHANGES = 12

_SAME = 'is the same on all processes, so each reads it all and keeps every n-th batch (shard="split" reads once)'
_SHARDS_ITSELF = Verdict(
    False, 'divides itself among the processes (shard="split" if it does not)', needs_duplicate_check=True
)
_PADDED = unclear(
    "it wraps a DistributedSampler that repeats samples to even them out, where the engine cannot leave those out",
    'Pass that DataLoader itself, or remove its sampler. To accept the repeats, set shard="self".',
)


def judge(
    heads: list[StreamHead], differences: StaticDifferences, is_padded: bool, prober: StreamProber, group: Communicator
) -> Verdict:
    """Who shards the stream, given each rank's head, and whether it `hides_padding`. A collective."""
    compare = _judge_identical if are_identical(heads) else _judge_different
    verdict = compare(heads, differences, prober, group)
    return _PADDED if verdict is _SHARDS_ITSELF and is_padded else verdict


@dataclass(frozen=True)
class StreamHead:
    """Digests of a stream's first batches, and of their samples, on one rank."""

    batches: list[int]
    samples: list[int]
    labels: dict[int, list[int]]
    """The rows of each column of whole numbers or strings, which random transforms tend to leave alone."""
    failed: bool

    @classmethod
    def peek(cls, buffer: ReadAheadBuffer, enough_to_judge: bool) -> StreamHead:
        """Read two batches or, for `enough_to_judge`, more up to 64 samples or 32 MB. They stay in the buffer."""
        min_samples = _COMPARED_SAMPLES if enough_to_judge else 0
        batches: list[Any] = []
        samples: list[int] = []
        labels: dict[int, list[int]] = {}
        held = largest = 0
        while len(batches) < 2 or (len(samples) < min_samples and held + largest <= MAX_COMPARED_BYTES):
            more = buffer.peek(len(batches) + 1)[len(batches) :]
            if not more:
                break
            batches += more
            samples += sample_digests(more[0])
            for column, rows in label_columns(more[0]).items():
                labels.setdefault(column, []).extend(rows)
            size = bytes_in(more[0])
            held, largest = held + size, max(largest, size)
        return cls(list(map(digest, batches)), samples, labels, buffer.has_failed)

    @property
    def is_varied(self) -> bool:
        """Whether the samples differ enough among themselves for a match to mean something."""
        return not self.samples or mostly_distinct(self.samples) or len(set(self.samples)) >= _MIN_DISTINCT_SAMPLES


@dataclass(frozen=True)
class StaticDifferences:
    """How the stream's objects differ between the ranks before they are read."""

    values: bool
    """Whether any attribute differs, such as a list of files."""
    holds_rank: bool
    """Whether one attribute equals the rank on all."""
    rngs: bool
    """Whether RNGs of its own have different states."""

    @classmethod
    def between_ranks(cls, source: Any, group: Communicator) -> StaticDifferences:
        parts = ObjectParts(source)
        rank_paths = {path for path, value in parts.values.items() if type(value) is int and value == group.rank}
        own = parts.fingerprints(), rank_paths, parts.rng_fingerprint()
        fingerprints, paths, rngs = zip(*group.all_gather(own), strict=True)
        return cls(bool(differing_paths(list(fingerprints))), bool(set.intersection(*paths)), len(set(rngs)) > 1)


def hides_padding(source: Any, group: Communicator) -> bool:
    """Whether a stream that has begun reads through a `DistributedSampler` that repeats samples. A collective."""
    samplers = [each for each in ObjectParts(source).samplers if type(each) is DistributedSampler]
    return any(group.all_gather(any(each.total_size > len(each.dataset) for each in samplers)))  # type: ignore[arg-type]


def are_identical(heads: list[StreamHead]) -> bool:
    return all(head.batches == heads[0].batches for head in heads)


def batch_checksum(batch: Any, compared_columns: Sequence[int]) -> int:
    """What must be alike on all ranks that read the same stream: those columns, or without any, all of the batch."""
    if not compared_columns:
        return digest(batch)
    labels = label_columns(batch)
    return hash(tuple(row for column in compared_columns for row in labels.get(column, ())))


def _judge_identical(
    heads: list[StreamHead], differences: StaticDifferences, prober: StreamProber, group: Communicator
) -> Verdict:
    if not heads[0].is_varied:  # Shards of such data would begin alike too.
        if differences.holds_rank or any(each and each.asked_for_rank for each in group.all_gather(prober.trace())):
            return _SHARDS_ITSELF
        if differences.values:
            return unclear("it holds other values on each, but its first items are too much alike to tell")
    return Verdict(True, _SAME)


def _judge_different(
    heads: list[StreamHead], differences: StaticDifferences, prober: StreamProber, group: Communicator
) -> Verdict:
    if lists_overlap([head.samples for head in heads]):
        return unclear("it begins with the same samples on several of them, in another order or among others")
    labels = {column: rows for column, rows in heads[0].labels.items() if _same_on_all_ranks(column, rows, heads)}
    if labels:
        random_columns = _random_columns(prober, len(heads[0].batches), group)
        labels = {column: rows for column, rows in labels.items() if column not in random_columns}
    if differences.values and not labels:
        return _SHARDS_ITSELF
    traces = group.all_gather(prober.trace())
    knows_rank = differences.values or any(each and each.asked_for_rank for each in traces)
    if knows_rank and not labels:
        return _SHARDS_ITSELF
    pairs = zip(traces, group.all_gather(prober.trace()), strict=True)
    repeatable = {one.batches == other.batches if one and other else None for one, other in pairs}
    unseeded = differences.rngs or False in repeatable
    if unseeded and not knows_rank:
        if labels and not any(group.all_gather(_has_unseeded_order(prober))):
            return Verdict(True, f"but for a random transform, it {_SAME}", compared_columns=tuple(labels))
        return unclear("it differs between them, but seems to do so only through a generator that is not seeded alike")
    # The shards of a stream that is sorted by class, or cycles through the classes, have the same labels too.
    in_doubt = unseeded or None in repeatable
    if any(mostly_distinct(rows) or (in_doubt and len(set(rows)) >= _MIN_DISTINCT_LABELS) for rows in labels.values()):
        return unclear("its samples differ between them, but their ids or labels are the same")
    return _SHARDS_ITSELF


def _random_columns(prober: StreamProber, batches: int, group: Communicator) -> set[int]:
    """Random masks, time steps and the like. They are alike on all ranks whatever their samples are."""
    base, found = prober.read(max_batches=batches), set()
    by_rank = group.all_gather({} if base is None else base.rows)
    if base is not None and all(by_rank):
        inputs = [column for column, rows in base.rows.items() if any(own.get(column) != rows for own in by_rank)]
        for rng in random_state.ALL_RNGS:
            found |= changed_columns(base, prober.read(reseed=rng, max_batches=batches), inputs)
    return set().union(*group.all_gather(found))


def _has_unseeded_order(prober: StreamProber) -> bool:
    one, other = prober.read(), prober.read()
    return one is not None and other is not None and is_reordered(one, other)


def _same_on_all_ranks(column: int, rows: list[int], heads: list[StreamHead]) -> bool:
    """Whether all ranks have these rows in that column, and they vary too much for that to be chance."""
    changes = sum(row != following for row, following in itertools.pairwise(rows))
    varied = len(set(rows)) >= _MIN_DISTINCT_LABELS or changes >= _MIN_LABEL_CHANGES
    return varied and all(head.labels.get(column) == rows for head in heads)
