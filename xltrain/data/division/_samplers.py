"""Whether a sampler gives every process the same indices, judged by a bounded number of them."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from xltrain._utils.digests import digest, mostly_distinct
from xltrain.data._makeup import fingerprint
from xltrain.data.division._verdict import DEALT, Verdict, doubtful
from xltrain.distributed.comm import Communicator

_WHOLE_INDICES = 65_536
"""A sampler of this many indices is compared in full. Of a longer one, only the beginning is."""
_FIRST_BATCHES = 256
_FIRST_INDICES = 8192
_MOST_LISTED = 10_000_000
_CHECKED_EVERY = 256

DEALT_FROM_RANK_0 = Verdict(True, "its order differs between processes, so the engine deals rank 0's batches")
SAMPLER_DIVIDES = "its sampler divides it among the processes"


def own_generator(sampler: Any) -> torch.Generator | None:
    """The user's torch generator, if the sampler or one inside it draws from one."""
    attributes = getattr(sampler, "__dict__", {})
    if isinstance(attributes.get("generator"), torch.Generator):
        return attributes["generator"]  # type: ignore[no-any-return]
    return own_generator(attributes["sampler"]) if "sampler" in attributes else None


def with_seed(sampler: Any, seed: int) -> Any:
    """`sampler`, or a copy of it under that seed if it would draw from a generator that belongs to the user."""
    if own_generator(sampler) is None:
        return sampler
    sampler = copy.copy(sampler)
    if isinstance(vars(sampler).get("generator"), torch.Generator):
        vars(sampler)["generator"] = torch.Generator().manual_seed(seed)
    else:
        vars(sampler)["sampler"] = with_seed(sampler.sampler, seed)
    return sampler


def distributed_sampler(loader: DataLoader[Any]) -> DistributedSampler[Any] | None:
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    # Subclasses often skip their base's `__init__`, and so have none of its attributes.
    if isinstance(sampler, DistributedSampler) and getattr(sampler, "num_replicas", 1) > 1:
        return sampler
    return None


def is_seeded_by_rank(sampler: Any, comm: Communicator) -> bool:
    generator = own_generator(sampler)
    return len(set(comm.all_gather(generator and digest(generator.get_state())))) > 1


def keys_of(batch: list[Any]) -> list[int]:
    """Fingerprints by what the keys hold, as keys that differ may print alike."""
    return list(map(fingerprint, batch))


@dataclass(frozen=True)
class Draws:
    """The first batches of a sampler on one process. Each is a list of keys."""

    batches: list[list[Any]]
    complete: bool
    total: float | None
    """About how many keys the whole pass has."""

    @classmethod
    def of(cls, sampled: Iterator[list[Any]], length: int | None) -> Draws:
        batches: list[list[Any]] = []
        count, total = 0, None
        for batch in sampled:
            batches.append(batch)
            count += len(batch)
            total = None if length is None else length * count / len(batches)
            # Keys that are objects, such as a speech corpus's cuts, may be large.
            in_full = total is not None and max(total, count) <= _WHOLE_INDICES and are_plain(batch)
            if not in_full and (len(batches) >= _FIRST_BATCHES or count >= _FIRST_INDICES):
                return cls(batches, False, total)
        return cls(batches, True, count)

    @property
    def keys(self) -> list[Any]:
        return [key for batch in self.batches for key in batch]

    @property
    def are_plain(self) -> bool:
        return all(map(are_plain, self.batches[:1]))

    @property
    def are_positions(self) -> bool:
        return all(hasattr(key, "__index__") and not getattr(key, "ndim", 0) for key in self.keys[:1])


def are_plain(batch: list[Any]) -> bool:
    return not batch or isinstance(batch[0], (int, str, tuple)) or hasattr(batch[0], "__index__")


@dataclass(frozen=True)
class _Order:
    """What one process tells the others of its draws."""

    keys: list[int]
    complete: bool
    shuffles_all: bool
    """Whether it seems to have each index of the dataset once. It is then meant for all, however it is seeded."""
    can_be_listed: bool

    @classmethod
    def of(cls, draws: Draws, dataset_size: int | None) -> _Order:
        keys, total = keys_of(draws.keys), draws.total
        if total is None:
            return cls(keys, draws.complete, shuffles_all=False, can_be_listed=False)
        about_all = bool(dataset_size) and abs(total - (dataset_size or 0)) <= total / 10
        return cls(keys, draws.complete, about_all and len(set(keys)) == len(keys), total <= _MOST_LISTED)


def judge(draws: Draws, comm: Communicator, dataset_size: int | None, split: bool, seeded_by_rank: bool) -> Verdict:
    """What the samplers alone suggest. All processes must call this together."""
    beginnings = comm.all_gather((hash(tuple(map(fingerprint, draws.batches))), draws.complete))
    same_order = len(set(beginnings)) == 1
    if same_order and (split or (draws.are_plain and not seeded_by_rank)):
        return DEALT
    orders: list[_Order] = comm.all_gather(_Order.of(draws, dataset_size))
    meant_for_all = split or all(order.shuffles_all for order in orders)
    if same_order:
        if not draws.are_plain and not mostly_distinct(orders[0].keys):
            return doubtful("its sampler's keys are too much alike to tell")
        if seeded_by_rank and not meant_for_all:
            return doubtful("its sampler draws at random, from a generator that is seeded differently on each")
        return DEALT
    complete = all(order.complete for order in orders)
    same_keys = complete and all(sorted(order.keys) == sorted(orders[0].keys) for order in orders)
    if same_keys or (meant_for_all and all(order.can_be_listed for order in orders)):
        return DEALT_FROM_RANK_0
    parts = [set(order.keys) for order in orders]
    if sum(map(len, parts)) > len(set().union(*parts)):
        return doubtful("its sampler gives them different but overlapping samples")
    return Verdict(False, SAMPLER_DIVIDES, watch=not complete)


class RunningCheck:
    """Compares the rest of a sampler that began alike on all processes, as the pass draws it."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._marks: dict[int, int] = {}

    def noting(self, batches: Iterator[list[Any]]) -> Iterator[list[Any]]:
        running = 0
        for number, batch in enumerate(batches, 1):
            running = hash((running, fingerprint(batch)))
            if number % _CHECKED_EVERY == 0:
                self._marks[number] = running
            yield batch
        self._marks[-1] = running

    def shows_difference(self) -> bool:
        """All processes must ask together, and get the same answer."""
        views = self._comm.all_gather(self._marks)
        reached_by_all = set(views[0]).intersection(*views)
        found = any(len({view[number] for view in views}) > 1 for number in reached_by_all)
        self._marks = {number: mark for number, mark in self._marks.items() if number not in reached_by_all}
        return found
