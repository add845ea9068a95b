"""Whether a stream is the same on every process, judged by how it begins. All have seeded it alike.

One that differs has divided itself only if it holds other values on each, asks for its rank, or is repeatable.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import DistributedSampler

from xltrain._utils import random_state
from xltrain._utils.batches import bytes_in
from xltrain._utils.digests import digest, label_columns, mostly_distinct, sample_digests
from xltrain.data._buffer import LOOKING_BYTES, Buffer
from xltrain.data._makeup import Makeup, differing
from xltrain.data.division._overlap import are_copies
from xltrain.data.division._probes import Prober, is_reordered, redrawn_columns
from xltrain.data.division._verdict import Verdict, doubtful
from xltrain.distributed.comm import Communicator

COMPARED_SAMPLES = 64
_VARIED_LABELS = 5
_LABEL_CHANGES = 12
_VARIED_SAMPLES = 12

_SAME = 'is the same on all processes, so each reads it all and keeps its turn (shard="split" reads once)'
DIVIDES = Verdict(False, 'divides itself among the processes (shard="split" if it does not)', watch=True)
PADDED = doubtful(
    "it wraps a DistributedSampler that repeats samples to even them out, where the engine cannot leave those out",
    'Pass that DataLoader itself, or remove its sampler. To accept the repeats, set shard="self".',
)


@dataclass(frozen=True)
class Beginning:
    """Fingerprints of a stream's first batches on one process."""

    batches: list[int]
    samples: list[int]
    labels: dict[int, list[int]]
    """The rows of each column of whole numbers or strings, which random transforms tend to leave alone."""
    failed: bool

    @classmethod
    def of(cls, buffer: Buffer, least_samples: int) -> Beginning:
        """Look at two batches, and more until there are enough samples or bytes. They stay in the buffer."""
        batches: list[Any] = []
        samples: list[int] = []
        labels: dict[int, list[int]] = {}
        held = largest = 0
        while len(batches) < 2 or (len(samples) < least_samples and held + largest <= LOOKING_BYTES):
            more = buffer.peek(len(batches) + 1)[len(batches) :]
            if not more:
                break
            batches += more
            samples += sample_digests(more[0])
            for at, rows in label_columns(more[0]).items():
                labels.setdefault(at, []).extend(rows)
            size = bytes_in(more[0])
            held, largest = held + size, max(largest, size)
        return cls(list(map(digest, batches)), samples, labels, buffer.has_failed)

    @property
    def distinct(self) -> bool:
        """Whether the samples differ enough among themselves for a match to mean something."""
        return not self.samples or mostly_distinct(self.samples) or len(set(self.samples)) >= _VARIED_SAMPLES


@dataclass(frozen=True)
class Holdings:
    """In what the processes' streams differ before they are read."""

    values: bool
    rank: bool
    generators: bool

    @classmethod
    def of(cls, source: Any, comm: Communicator) -> Holdings:
        makeup = Makeup(source)
        ranks = {path for path, part in makeup.parts.items() if type(part) is int and part == comm.rank}
        views, own_ranks, states = zip(
            *comm.all_gather((makeup.fingerprints(), ranks, makeup.generator_states())), strict=True
        )
        return cls(bool(differing(list(views))), bool(set.intersection(*own_ranks)), len(set(states)) > 1)


def hides_padding(source: Any, comm: Communicator) -> bool:
    """Whether a stream reads through a `DistributedSampler` that repeats samples. Ask once it has begun."""
    samplers = [each for each in Makeup(source).samplers if type(each) is DistributedSampler]
    return any(comm.all_gather(any(each.total_size > len(each.dataset) for each in samplers)))  # type: ignore[arg-type]


def are_identical(beginnings: list[Beginning]) -> bool:
    return all(each.batches == beginnings[0].batches for each in beginnings)


def fingerprint_of(batch: Any, compared: Sequence[int]) -> int:
    """What must be alike on all processes that keep turns: the `compared` columns, or without any, all of the batch."""
    if not compared:
        return digest(batch)
    labels = label_columns(batch)
    return hash(tuple(row for at in compared for row in labels.get(at, ())))


def judge(beginnings: list[Beginning], holdings: Holdings, prober: Prober, comm: Communicator) -> Verdict:
    """All processes must call this together."""
    if are_identical(beginnings):
        if beginnings[0].distinct:
            return Verdict(True, _SAME)
        if holdings.rank or any(each and each.asked_rank for each in comm.all_gather(prober.glance())):
            return DIVIDES
        if holdings.values:
            return doubtful("it holds other values on each, but its first items are too much alike to tell")
        return Verdict(True, _SAME)
    if are_copies([each.samples for each in beginnings]):
        return doubtful("it begins with the same samples on several of them, in another order or among others")
    labels = {at: rows for at, rows in beginnings[0].labels.items() if _are_shared(at, rows, beginnings)}
    if labels:
        drawn = _drawn_columns(prober, len(beginnings[0].batches), comm)
        labels = {at: rows for at, rows in labels.items() if at not in drawn}
    if holdings.values and not labels:
        return DIVIDES
    glances = comm.all_gather(prober.glance())
    knows_rank = holdings.values or any(each and each.asked_rank for each in glances)
    if knows_rank and not labels:
        return DIVIDES
    pairs = zip(glances, comm.all_gather(prober.glance()), strict=True)
    repeats = {one.batches == other.batches if one and other else None for one, other in pairs}
    unseeded = holdings.generators or False in repeats
    if unseeded and not knows_rank:
        if labels and not any(comm.all_gather(_is_shuffled_anew(prober))):
            return Verdict(True, f"but for a random transform, it {_SAME}", compared=tuple(labels))
        return doubtful("it differs between them, but seems to do so only through a generator that is not seeded alike")
    # The parts of a stream that is sorted by class, or cycles through the classes, have the same labels too.
    in_doubt = unseeded or None in repeats
    if any(mostly_distinct(rows) or (in_doubt and len(set(rows)) >= _VARIED_LABELS) for rows in labels.values()):
        return doubtful("its samples differ between them, but their ids or labels are the same")
    return DIVIDES


def _drawn_columns(prober: Prober, batches: int, comm: Communicator) -> set[int]:
    """Random masks, time steps and the like. They are alike on all processes whatever their samples are."""
    base, drawn = prober.read(most=batches), set()
    views = comm.all_gather({} if base is None else base.rows)
    if base is not None and all(views):
        inputs = [at for at, rows in base.rows.items() if any(view.get(at) != rows for view in views)]
        for generator in range(3):
            reseed = partial(random_state.seed_some, [generator], random_state.derive("probe"))
            drawn |= redrawn_columns(base, prober.read(reseed, most=batches), inputs)
    return set().union(*comm.all_gather(drawn))


def _is_shuffled_anew(prober: Prober) -> bool:
    one, other = prober.read(), prober.read()
    return one is not None and other is not None and is_reordered(one, other)


def _are_shared(at: int, rows: list[int], beginnings: list[Beginning]) -> bool:
    """Whether all processes have these rows in that column, and they vary too much for that to be chance."""
    changes = sum(row != following for row, following in itertools.pairwise(rows))
    varied = len(set(rows)) >= _VARIED_LABELS or changes >= _LABEL_CHANGES
    return varied and all(each.labels.get(at) == rows for each in beginnings)
