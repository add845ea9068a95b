"""What users' data code sees while the engine runs it: global RNGs of its own, and its data-parallel rank.

That code runs on the training thread. With RNG states apart from the model's, the order of the data depends neither on
dropout nor on how far ahead the engine reads.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from xltrain._utils import random_state


@dataclass(frozen=True)
class DataRank:
    """A process's rank in the data-parallel group, that group's size, and the run's seed.

    xltrain's own stream stages shard and seed by it.
    """

    rank: int = 0
    world_size: int = 1
    seed: int = 0


_current: DataRank | None = None


def current_data_rank() -> DataRank:
    """What the engine has set while it reads. In a plain loop, without an engine, it is `torch.distributed`'s."""
    if _current is not None:
        return _current
    if dist.is_available() and dist.is_initialized():
        return DataRank(dist.get_rank(), dist.get_world_size())
    return DataRank()


def engine_is_reading() -> bool:
    """Whether the engine is running users' data code."""
    return _current is not None


def set_data_rank(data_rank: DataRank | None) -> DataRank | None:
    """Set what `current_data_rank` returns, and return the value that it replaces."""
    global _current
    previous, _current = _current, data_rank
    return previous


class DataScope:
    """A reusable context that swaps in the data's own global RNG states and its rank, and enters each of `inner`.

    The RNGs start from `seed`, and go on from where they were each time that it is entered again.
    """

    def __init__(self, seed: int, data_rank: DataRank, *inner: AbstractContextManager[None] | None) -> None:
        self.rng_state: random_state.State | None = None
        self._seed = seed
        self._data_rank = data_rank
        self._inner = [each for each in inner if each is not None]

    def __enter__(self) -> None:
        self._outer = random_state.capture(), set_data_rank(self._data_rank)
        if self.rng_state is None:
            random_state.seed(self._seed)
        else:
            random_state.restore(self.rng_state)
        for each in self._inner:
            each.__enter__()

    def __exit__(self, *error: object) -> None:
        for each in self._inner:
            each.__exit__(None, None, None)
        self.rng_state = random_state.capture()
        random_state.restore(self._outer[0])
        set_data_rank(self._outer[1])


class RankScope:
    """Sets only the rank. It serves data that uses no RNG, at a hundredth of a `DataScope`'s cost."""

    def __init__(self, data_rank: DataRank) -> None:
        self._data_rank = data_rank

    def __enter__(self) -> None:
        self._outer = set_data_rank(self._data_rank)

    def __exit__(self, *error: object) -> None:
        set_data_rank(self._outer)


def lazily(make: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    """What `for item in make()` gives. Nothing is called before the first item is wanted, and so outside the scope.

    The user's `__iter__` may rewind, so it must run just once, and `itertools` would call it again. Unlike `yield
    from`, this never closes a generator that belongs to the user.
    """
    for item in make():  # noqa: UP028
        yield item
