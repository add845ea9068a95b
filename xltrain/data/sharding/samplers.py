"""Who shards a map-style DataLoader among the ranks: compares its sampler's first indices, and then its dataset."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from xltrain._utils.digests import digest, mostly_distinct
from xltrain.data.loader_copy import index_sampler
from xltrain.data.object_fingerprint import fingerprint
from xltrain.data.scope import DataScope
from xltrain.data.sharding.datasets import PROBED_SAMPLES, DatasetComparison, length_or_none
from xltrain.data.sharding.verdict import ENGINE_SHARDS, Verdict, unclear
from xltrain.distributed.comm import Communicator

_MAX_COMPARED_IN_FULL = 65_536
"""A sampler of this many indices is compared in full. Of a longer one, only the beginning is."""
_FIRST_BATCHES = 256
_FIRST_INDICES = 8192
_MAX_BROADCAST_INDICES = 10_000_000
_CHECKSUM_EVERY = 256

USE_RANK_0_ORDER = Verdict(True, "its order differs between processes, so the engine divides rank 0's batches")
SAMPLER_SHARDS = "its sampler divides it among the processes"


class LoaderComparison:
    """Compares one map-style loader between the ranks, before each pass."""

    def __init__(self, loader: DataLoader[Any], shard: str, group: Communicator) -> None:
        self.seeded_by_rank = False
        """Whether the sampler has a generator that differs between the ranks, as of the latest `judge`."""
        self._loader = loader
        self._shard = shard
        self._group = group
        self._datasets = DatasetComparison(loader, group)

    def judge(self, first: FirstIndices | None, scope: Callable[[], DataScope]) -> Verdict:
        """Compare the samplers, unless they are the defaults and `first` is None; and then the datasets. A collective.

        `scope` gives the RNGs under which samples are loaded for that.
        """
        generator = _own_generator(index_sampler(self._loader))
        self.seeded_by_rank = len(set(self._group.all_gather(generator and digest(generator.get_state())))) > 1
        if self._shard == "self":
            return Verdict(engine_shards=False)
        size = length_or_none(self._loader.dataset)
        order = ENGINE_SHARDS if first is None else self._judge_order(first, size)
        if self._shard == "split":
            return _combined(order, self._datasets.judge_lists())
        if first is None or all(self._group.all_gather(size is not None and first.are_integers)):
            return _combined(order, self._datasets.judge(None, scope))
        if not order.engine_shards:
            return order  # Without common keys, there are no samples to compare.
        keys = first.indices[:PROBED_SAMPLES]
        if order is USE_RANK_0_ORDER:
            keys = self._group.broadcast(keys)
        return _combined(order, self._datasets.judge(keys, scope))

    def _judge_order(self, first: FirstIndices, dataset_size: int | None) -> Verdict:
        """What the samplers alone suggest."""
        split = self._shard == "split" and distributed_sampler(self._loader) is None
        heads = self._group.all_gather((hash(tuple(map(fingerprint, first.batches))), first.complete))
        same_order = len(set(heads)) == 1
        if same_order and (split or (first.are_plain and not self.seeded_by_rank)):
            return ENGINE_SHARDS
        orders = self._group.all_gather(_OrderSummary.of(first, dataset_size))
        meant_for_all = split or all(order.covers_dataset for order in orders)
        if same_order:
            if not first.are_plain and not mostly_distinct(orders[0].fingerprints):
                return unclear("its sampler's keys are too much alike to tell")
            if self.seeded_by_rank and not meant_for_all:
                return unclear("its sampler draws at random, from a generator that is seeded differently on each")
            return ENGINE_SHARDS
        complete = all(order.complete for order in orders)
        same_set = complete and all(sorted(order.fingerprints) == sorted(orders[0].fingerprints) for order in orders)
        if same_set or (meant_for_all and all(order.can_be_broadcast for order in orders)):
            return USE_RANK_0_ORDER
        shards = [set(order.fingerprints) for order in orders]
        if sum(map(len, shards)) > len(set().union(*shards)):
            return unclear("its sampler gives them different but overlapping samples")
        return Verdict(False, SAMPLER_SHARDS, needs_duplicate_check=not complete)


def _combined(order: Verdict, dataset: Verdict) -> Verdict:
    """The verdict on a loader, from those on its sampler and its dataset."""
    if dataset.engine_shards:
        return order
    if order.finding == SAMPLER_SHARDS and not dataset.doubt:
        return unclear(
            "both its sampler and its dataset differ between them, so it may be divided twice",
            'Divide only one of them, or set shard="self" if this is meant.',
        )
    return dataset


@dataclass(frozen=True)
class FirstIndices:
    """The first batches of a sampler on one rank. An index may be any key that the dataset takes."""

    batches: list[list[Any]]
    complete: bool
    """Whether they are the whole pass."""
    total: float | None
    """About how many indices the whole pass has."""

    @classmethod
    def draw(cls, order: Iterator[list[Any]], length: int | None) -> FirstIndices:
        """Take a bounded number from `order`, which is said to have `length` batches."""
        batches: list[list[Any]] = []
        count, total = 0, None
        for batch in order:
            batches.append(batch)
            count += len(batch)
            total = None if length is None else length * count / len(batches)
            # Keys that are objects, such as a speech corpus's cuts, may be large.
            in_full = total is not None and max(total, count) <= _MAX_COMPARED_IN_FULL and are_plain_indices(batch)
            if not in_full and (len(batches) >= _FIRST_BATCHES or count >= _FIRST_INDICES):
                return cls(batches, False, total)
        return cls(batches, True, count)

    @property
    def indices(self) -> list[Any]:
        return [index for batch in self.batches for index in batch]

    @property
    def are_plain(self) -> bool:
        return all(map(are_plain_indices, self.batches[:1]))

    @property
    def are_integers(self) -> bool:
        return all(hasattr(index, "__index__") and not getattr(index, "ndim", 0) for index in self.indices[:1])


@dataclass(frozen=True)
class _OrderSummary:
    """What one rank tells the others of its `FirstIndices`."""

    fingerprints: list[int]
    complete: bool
    covers_dataset: bool
    """Whether it seems to have each index of the dataset once. It is then meant for all, however it is seeded."""
    can_be_broadcast: bool

    @classmethod
    def of(cls, first: FirstIndices, dataset_size: int | None) -> _OrderSummary:
        fingerprints, total = index_fingerprints(first.indices), first.total
        if total is None:
            return cls(fingerprints, first.complete, covers_dataset=False, can_be_broadcast=False)
        about_all = bool(dataset_size) and abs(total - (dataset_size or 0)) <= total / 10
        covers_dataset = about_all and len(set(fingerprints)) == len(fingerprints)
        return cls(fingerprints, first.complete, covers_dataset, total <= _MAX_BROADCAST_INDICES)


class OrderCheck:
    """Compares the rest of a sampler that began alike on all ranks, by running checksums, as the pass draws it."""

    def __init__(self, group: Communicator) -> None:
        self._group = group
        self._checksums: dict[int, int] = {}
        """By the number of batches that each covers; -1 for the whole pass."""

    def recording(self, batches: Iterator[list[Any]]) -> Iterator[list[Any]]:
        checksum = 0
        for number, batch in enumerate(batches, 1):
            checksum = hash((checksum, fingerprint(batch)))
            if number % _CHECKSUM_EVERY == 0:
                self._checksums[number] = checksum
            yield batch
        self._checksums[-1] = checksum

    def found_difference(self) -> bool:
        """It is a collective, and all get the same answer."""
        by_rank = self._group.all_gather(self._checksums)
        reached_by_all = set(by_rank[0]).intersection(*by_rank)
        found = any(len({own[number] for own in by_rank}) > 1 for number in reached_by_all)
        self._checksums = {number: each for number, each in self._checksums.items() if number not in reached_by_all}
        return found


def are_plain_indices(batch: list[Any]) -> bool:
    """Whether a batch's keys are numbers, strings or tuples, rather than objects."""
    return not batch or isinstance(batch[0], (int, str, tuple)) or hasattr(batch[0], "__index__")


def index_fingerprints(batch: list[Any]) -> list[int]:
    """They go by what the keys hold, as keys that differ may print alike."""
    return list(map(fingerprint, batch))


def distributed_sampler(loader: DataLoader[Any]) -> DistributedSampler[Any] | None:
    """The loader's `DistributedSampler`, if it has one that shards among several ranks."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    # Subclasses often skip their base's `__init__`, and so have none of its attributes.
    if isinstance(sampler, DistributedSampler) and getattr(sampler, "num_replicas", 1) > 1:
        return sampler
    return None


def with_seed(sampler: Any, seed: int) -> Any:
    """`sampler`, or a copy of it under that seed if it would draw from a generator that belongs to the user."""
    if _own_generator(sampler) is None:
        return sampler
    sampler = copy.copy(sampler)
    if isinstance(vars(sampler).get("generator"), torch.Generator):
        vars(sampler)["generator"] = torch.Generator().manual_seed(seed)
    else:
        vars(sampler)["sampler"] = with_seed(sampler.sampler, seed)
    return sampler


def _own_generator(sampler: Any) -> torch.Generator | None:
    """The user's torch generator, if the sampler or one inside it draws from one."""
    attributes = getattr(sampler, "__dict__", {})
    if isinstance(attributes.get("generator"), torch.Generator):
        return attributes["generator"]  # type: ignore[no-any-return]
    return _own_generator(attributes["sampler"]) if "sampler" in attributes else None
