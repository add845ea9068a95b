"""Chains that begin with `stream`, or with `source` without `seek`.

Their items can't be rebuilt from keys, so the engine resumes them by replaying the pass. They use the same stages as
any other chain, but their seeds and their shuffle are those of the first release: stored runs and seeded programs
depend on that order.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from xltrain._compat.streams import first_release_shuffle
from xltrain._utils.random_state import derive
from xltrain.data.loader_copy import is_self_sharding
from xltrain.data.scope import DataRank
from xltrain.data.stages.buffers import Shuffle
from xltrain.data.stages.seeding import permutation
from xltrain.data.stages.sources import forward_set_epoch
from xltrain.data.stages.stage import Entry, ReadContext, Stage, StageState, current_reader

StageFactory = Callable[[Stage], Stage]
"""Builds a stage on the given input."""


class Replayed(Stage):
    """A source and the stages after it, up to the first `pack`, `repeat` or `mix`. All its keys are None.

    To those later stages, and in a checkpoint's signature, it is one stage with no input. It builds its inner stages
    anew for each pass.
    """

    seekable = False

    def __init__(
        self, source: SequenceSource | IterableSource, seed: int, factories: tuple[StageFactory, ...] = ()
    ) -> None:
        self.seed = derive(seed, len(factories))
        self.self_sharding = source.self_sharding
        self._source = source
        self._users_seed = seed
        self._factories = factories

    def then(self, factory: StageFactory) -> Replayed:
        """A copy with one more inner stage."""
        return Replayed(self._source, self._users_seed, (*self._factories, factory))

    def last_inner_stage(self) -> Stage:
        """The inner stages over no items, for looking at."""
        stage: Stage = _Started(iter(()), self.self_sharding)
        for factory in self._factories:
            stage = factory(stage)
        return stage

    def set_epoch(self, pass_index: int) -> None:
        forward_set_epoch(self._source.items, pass_index)

    def read(self, context: ReadContext, state: StageState) -> Iterator[Entry]:
        for _, item in self.start(context):
            yield None, item

    def start(self, context: ReadContext) -> Iterator[Entry]:
        """Begin a pass. Unlike `read`, it draws the shuffles' seeds at once, and not with the first item."""
        seeds = self._pass_seeds(context)
        entries = self._source.read(seeds)
        for index, factory in enumerate(self._factories):
            stage = factory(_Started(entries, self.self_sharding))
            if isinstance(stage, Shuffle):
                seed = seeds.reader_seed(index, self._source.shard(seeds))
                entries = first_release_shuffle(entries, stage.capacity, seed)
            else:
                entries = stage.read(context, StageState({}))
        return entries

    def _pass_seeds(self, context: ReadContext) -> _PassSeeds:
        seed, pass_index = self._users_seed, context.pass_index
        if context.parts:
            seed = derive(seed, context.parts)
        if context.rounds and pass_index is not None:
            # The user's own data reshuffles by its epoch, so each round of a `repeat` is given another.
            if any(context.rounds):
                pass_index = derive(pass_index, context.rounds) // 2
            self.set_epoch(pass_index)
        return _PassSeeds(context.data_rank, seed, pass_index, sum(context.rounds))


@dataclass(frozen=True)
class SequenceSource:
    """`source(items)`: a sequence of which each reader takes every n-th item."""

    items: Any
    shuffle: bool
    self_sharding = True

    def shard(self, seeds: _PassSeeds) -> tuple[int, int]:
        """This reader's shard, which rotates with each round, and the number of shards."""
        reader, readers = current_reader(seeds.data_rank)
        return (reader + seeds.rounds) % readers, readers

    def read(self, seeds: _PassSeeds) -> Iterator[Entry]:
        for index in self._indices(seeds):
            yield None, self.items[index]

    def _indices(self, seeds: _PassSeeds) -> Iterator[int]:
        shard, shards = self.shard(seeds)
        if not self.shuffle:
            yield from range(shard, len(self.items), shards)
            return
        own = permutation(len(self.items), seeds.shared_seed())[shard::shards]
        if seeds.pass_index is None:
            # Readers that can't agree on the pass keep their shards, and each reorders its own.
            own = own[permutation(len(own), seeds.reader_seed(shard))]
        for start in range(0, len(own), 1024):
            yield from own[start : start + 1024].tolist()


@dataclass(frozen=True)
class IterableSource:
    """`stream(items)`: the user's iterable, or a function that makes one. The user or the engine must shard it."""

    items: Iterable[Any] | Callable[[], Iterable[Any]]

    @property
    def self_sharding(self) -> bool:
        return is_self_sharding(self.items)

    def shard(self, seeds: _PassSeeds) -> None:
        """None on purpose: identical copies that shuffled by worker or rank would be mistaken for shards."""

    def read(self, seeds: _PassSeeds) -> Iterator[Entry]:
        items = self.items
        if not isinstance(items, Iterable) and callable(items):
            items = items()
            if seeds.pass_index is not None:
                forward_set_epoch(items, seeds.pass_index)
        for item in items:
            yield None, item


@dataclass(frozen=True)
class _PassSeeds:
    """The seeds of one pass. `pass_index` is None if nobody calls `set_epoch`."""

    data_rank: DataRank
    seed: int
    pass_index: int | None
    rounds: int
    """How many rounds of a `repeat` have gone before."""

    def shared_seed(self) -> int:
        """The same for all readers of this pass."""
        return random.Random(f"{self.data_rank.seed} {self.seed} {self.pass_index}").getrandbits(62)

    def reader_seed(self, *salt: object) -> int:
        """New in each pass. Without a pass index it comes from torch's global RNG, as a `RandomSampler`'s does."""
        drawn = int(torch.randint(2**62, (), device="cpu")) if self.pass_index is None else 0
        return random.Random(f"{self.shared_seed()} {drawn} {salt}").getrandbits(62)


class _Started(Stage):
    """An iterator that is already running, as the input of the next inner stage."""

    seekable = False

    def __init__(self, entries: Iterator[Entry], self_sharding: bool) -> None:
        self._entries = entries
        self.self_sharding = self_sharding

    def read(self, context: ReadContext, state: StageState) -> Iterator[Entry]:
        return self._entries
