"""Tells xltrain's own stream stages which part of the data is theirs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from xltrain._utils import random_state


@dataclass(frozen=True)
class DataRank:
    """This process's place among those that read the data, and the engine's seed."""

    rank: int = 0
    world_size: int = 1
    seed: int = 0


_current: DataRank | None = None


def current_data_rank() -> DataRank:
    """What the engine has set while it reads; without an engine, what `torch.distributed` says."""
    if _current is not None:
        return _current
    if dist.is_available() and dist.is_initialized():
        return DataRank(dist.get_rank(), dist.get_world_size())
    return DataRank()


def engine_is_reading() -> bool:
    """Whether the engine is running users' data code."""
    return _current is not None


def set_data_rank(share: DataRank | None) -> DataRank | None:
    """Set the share, and return the one that it replaces."""
    global _current
    previous, _current = _current, share
    return previous


class Scope:
    """While it is entered, the global generators and the share are the data's own, and `also` is entered."""

    def __init__(self, seed: int, share: DataRank, also: AbstractContextManager[None] | None = None) -> None:
        self.state: random_state.State | None = None
        self._seed = seed
        self._share = share
        self._also = also or nullcontext()

    def __enter__(self) -> None:
        self._outer = random_state.capture(), set_data_rank(self._share)
        if self.state is None:
            random_state.seed(self._seed)
        else:
            random_state.restore(self.state)
        self._also.__enter__()

    def __exit__(self, *error: object) -> None:
        self._also.__exit__(None, None, None)
        self.state = random_state.capture()
        random_state.restore(self._outer[0])
        set_data_rank(self._outer[1])


class ShareScope:
    """Takes the place of a `Scope` for data that draws nothing, at a hundredth of the cost."""

    def __init__(self, share: DataRank) -> None:
        self._share = share

    def __enter__(self) -> None:
        self._outer = set_data_rank(self._share)

    def __exit__(self, *error: object) -> None:
        set_data_rank(self._outer)


def lazily(make: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    """What `for item in make()` gives. Nothing is called before the first item is wanted.

    The user's `__iter__` may rewind, so it must run just once, and `itertools` would call it again. Unlike `yield
    from`, this never closes a generator that belongs to the user.
    """
    for item in make():  # noqa: UP028
        yield item
