"""Runs users' data code on the training thread, under generators of its own.

Data order then depends neither on dropout nor on how far ahead the engine reads.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from xltrain._utils import random_state
from xltrain.data._share import Share, set_share


class Scope:
    """While it is entered, the global generators and the share are the data's own, and `also` is entered."""

    def __init__(self, seed: int, share: Share, also: AbstractContextManager[None] | None = None) -> None:
        self.state: random_state.State | None = None
        self._seed = seed
        self._share = share
        self._also = also or nullcontext()

    def __enter__(self) -> None:
        self._outer = random_state.capture(), set_share(self._share)
        if self.state is None:
            random_state.seed(self._seed)
        else:
            random_state.restore(self.state)
        self._also.__enter__()

    def __exit__(self, *error: object) -> None:
        self._also.__exit__(None, None, None)
        self.state = random_state.capture()
        random_state.restore(self._outer[0])
        set_share(self._outer[1])


class ShareScope:
    """Takes the place of a `Scope` for data that draws nothing, at a hundredth of the cost."""

    def __init__(self, share: Share) -> None:
        self._share = share

    def __enter__(self) -> None:
        self._outer = set_share(self._share)

    def __exit__(self, *error: object) -> None:
        set_share(self._outer)


def lazily(make: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    """What `for item in make()` gives. Nothing is called before the first item is wanted.

    The user's `__iter__` may rewind, so it must run just once, and `itertools` would call it again. Unlike `yield
    from`, this never closes a generator that belongs to the user.
    """
    for item in make():  # noqa: UP028
        yield item
