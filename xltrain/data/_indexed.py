"""Reads map-style data, by dividing and skipping indices rather than batches."""

from __future__ import annotations

import copy
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
)

from xltrain import _randomness
from xltrain._batches import columns, digest
from xltrain._peers import Watch
from xltrain.data._fetching import SeededDataset, Ticket, Tickets, whole_batches
from xltrain.data._lists import DIFFERENT, spread
from xltrain.data._loaders import LoaderCopy, has_own_iteration
from xltrain.data._reader import Reader
from xltrain.data._scope import Buffer, Scope, lazily

_COMPARED_SAMPLES = 16
_COMPARED_BATCHES = 256


def _with_own_generator(sampler: Any, seed: int) -> Any:
    """`sampler`, or a copy of it if it would draw from a generator that belongs to the user."""
    attributes = getattr(sampler, "__dict__", {})
    if isinstance(attributes.get("generator"), torch.Generator):
        changes = {"generator": torch.Generator().manual_seed(seed)}
    elif "sampler" in attributes and (inner := _with_own_generator(sampler.sampler, seed)) is not sampler.sampler:
        changes = {"sampler": inner}
    else:
        return sampler
    sampler = copy.copy(sampler)
    vars(sampler).update(changes)
    return sampler


class IndexedReader(Reader):
    """A DataLoader over a map-style dataset."""

    map_style = True
    _copy: LoaderCopy | None = None
    _buffer: Buffer | None = None
    _same_dataset: bool | None = None

    def begin(self, index: int, mark: dict[str, Any] | None) -> None:
        super().begin(index, mark)
        if mark is not None:
            self._same_dataset = mark.get("same_dataset")
        self._agreed: list[Any] | None = None
        self.by_engine = self.context.peers.world_size == 1 or self._divide()

    def mark(self) -> dict[str, Any]:
        return {**super().mark(), "same_dataset": self._same_dataset}

    def start(self, skip: int, stop: int | None, expected: int | None) -> None:
        loader, peers = self.source, self.context.peers
        first, stride = (skip + peers.rank, peers.world_size) if self.by_engine else (skip, 1)
        if fetch := whole_batches(loader):
            self._buffer = Buffer(map(fetch, self._indices(first, stop, stride)), None, self.context.watch)
            return
        self._buffer = self._buffered(self._load(first, stop, stride))
        if expected is not None and has_own_iteration(loader) and list(map(digest, self._buffer.peek(1))) != [expected]:
            # The subclass drops, regroups or changes batches, so only a replay finds the place.
            self.end()
            self._buffer = self._buffered(self._load(first % stride, stop, stride))
            for _ in range(first // stride):
                self._buffer.take(1)

    def _buffered(self, batches: Iterator[Any]) -> Buffer:
        workers = self.source.num_workers
        runs_here = has_own_iteration(self.source) or not workers
        scope = Scope(self._seed("loader"), self._share()) if runs_here else None
        return Buffer(batches, scope, self.context.watch, bursts=not workers)

    def take(self, count: int) -> list[Any]:
        assert self._buffer is not None
        self.upcoming = []
        self.upcoming = self._buffer.take(count)
        return self.upcoming

    def end(self) -> None:
        if self._buffer is not None:
            self._buffer.close()
        if self._copy is not None:
            self._copy.end_pass()

    def close(self, abruptly: bool = False) -> None:
        if self._copy is not None:
            self._copy.close(abruptly)
        self.end()

    def _load(self, first: int, stop: int | None, stride: int) -> Iterator[Any]:
        loader = self.source
        batched = loader.batch_sampler is not None
        if self._copy is None or self._copy.is_stale():
            if self._copy is not None:
                self._copy.close()
            self._sampler = Tickets(loader._index_sampler)
            changes = {
                "dataset": SeededDataset(loader.dataset),
                "batch_sampler" if batched else "sampler": self._sampler,
            }
            self._copy = LoaderCopy(loader, self._share(), **changes)
        seed = self._seed("samples") + (0 if self.by_engine else self.context.peers.rank << 32)

        def ticket(number: int, indices: Any) -> Ticket:
            indices = indices.tolist() if batched and isinstance(indices, torch.Tensor) else indices
            made = Ticket(indices if batched else [indices])
            made.pass_index, made.seed = self._index, _randomness.derive(seed, number)
            return made

        self._sampler._tickets = map(ticket, itertools.count(first, stride), self._indices(first, stop, stride))
        self._sampler._used = False
        batches = self._copy.iterate(self._seed("workers"))
        head = list(itertools.islice(batches, 1))
        batches = itertools.chain(head, batches)
        # A subclass that pays no heed to its sampler gives all of the batches to every process.
        yield from batches if self._sampler._used else itertools.islice(batches, first, stop, stride)

    def _plain_order(self) -> tuple[int, bool] | None:
        """The number of samples and whether to shuffle, if the samplers are torch's defaults."""
        batches = self.source.batch_sampler
        if type(batches) is not BatchSampler:
            return None
        sampler = batches.sampler
        if type(sampler) is SequentialSampler:
            return len(sampler), False
        if type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source):
            return len(sampler), True
        return None

    def _indices(self, first: int, stop: int | None, stride: int) -> Iterable[Any]:
        """The indices of every `stride`-th batch from `first`. With the default samplers, skipping is free."""
        if self._agreed is not None:
            return self._agreed[first:stop:stride]
        if (plain := self._plain_order()) is None:
            return itertools.islice(self._sampled(), first, stop, stride)
        (count, shuffle), batches = plain, self.source.batch_sampler
        generator = torch.Generator().manual_seed(self._seed("order"))
        order = torch.randperm(count, generator=generator) if shuffle else range(count)
        size = batches.batch_size
        return (order[number * size : (number + 1) * size] for number in range(len(batches))[first:stop:stride])

    def _sampled(self) -> Iterator[Any]:
        sampler = _with_own_generator(self.source._index_sampler, self._seed("order"))
        batched = self.source.batch_sampler is not None
        # A batch sampler may hand out one list again and again.
        items = lazily(lambda: map(list, sampler) if batched else sampler)
        buffer = Buffer(items, Scope(self._seed("order"), self._share()), Watch())
        while batch := buffer.take(1):
            yield batch[0]

    def _divide(self) -> bool:
        """Whether it falls to the engine to divide the batches among the processes."""
        sampler = getattr(self.source.batch_sampler, "sampler", self.source.sampler)
        if isinstance(sampler, DistributedSampler):
            self._say("its DistributedSampler divides it among the processes")
            if (extra := sampler.total_size - len(sampler.dataset)) > 0:  # type: ignore[arg-type]
                self._warn(
                    "padding",
                    f"The {self.name} loader's DistributedSampler repeats {extra} of the samples to even out the "
                    "processes. Leave the sampler out, and the engine divides the data without repeats.",
                )
            return False
        if self.shard == "self":
            return False
        if self._same_dataset is None:
            self._same_dataset = self.shard == "split" or self._compare_datasets()
        if not self._same_dataset:
            self._say(DIFFERENT)
            return False
        by_engine = self._plain_order() is not None or self._compare_samplers()
        self._say("the engine deals the batches to the processes" if by_engine else "its sampler divides it")
        return by_engine

    def _compare_datasets(self) -> bool:
        # A dataset that opens its files on first use must not do so before the workers are forked.
        dataset = copy.copy(self.source.dataset)
        length = len(dataset) if hasattr(dataset, "__len__") else 0

        def look() -> dict[tuple[int, int], int]:
            with Scope(self._seed("look"), self._share()):
                samples = {at: dataset[at] for at in spread(length, _COMPARED_SAMPLES)}
            return {(at, n): digest(part) for at, sample in samples.items() for n, part in enumerate(columns(sample))}

        try:
            # What changes between two looks is unseeded noise, and says nothing about the data.
            steady = dict(look().items() & look().items())
        except Exception:  # Its keys are not positions, or it loads only in a worker. A real fault will show again.
            steady = {}
        views = self.context.peers.gather((length, steady))
        shared = set.intersection(*(set(view) for _, view in views))
        # Unseeded noise can come out the same twice, so a stray difference doesn't count.
        differing = {key[0] for key in shared if len({view[key] for _, view in views}) > 1}
        return all(count == length for count, _ in views) and len(differing) * 2 <= min(
            length - 1, _COMPARED_SAMPLES - 1
        )

    def _compare_samplers(self) -> bool:
        peers, sized = self.context.peers, self.length() is not None
        listed = list(itertools.islice(self._sampled(), sys.maxsize if sized else _COMPARED_BATCHES))
        batched = self.source.batch_sampler is not None
        keys = [repr(key) for batch in listed for key in (batch if batched else [batch])]
        views = peers.gather((digest(keys), digest(sorted(keys))))
        same_order, same_keys = (len(set(column)) == 1 for column in zip(*views, strict=True))
        if same_order or (sized and (same_keys or self.shard == "split")):
            if sized:
                self._agreed = listed if same_order else peers.broadcast(listed)
            return True
        if self._index == 0:
            parts = peers.gather(set(keys))
            # A sampler that evens out the processes repeats a few samples, which is its own business.
            if sum(map(len, parts)) - len(set.union(*parts)) >= peers.world_size:
                self._warn(
                    "ranks",
                    f"The {self.name} loader's sampler gives the processes different but overlapping samples, so some "
                    'are read more than once. Seed it and use shard="split", or say shard="self" if this is meant.',
                )
        return False
