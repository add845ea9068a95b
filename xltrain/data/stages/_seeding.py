"""Random numbers that a resumed chain can draw again."""

from __future__ import annotations

import functools
import itertools
import random
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

_BLOCK = 256
_TRIAL_CALLS = 200
_DRAWS = -1
_CANARIES = 1024
_CANARY_SEED = 0x9E3779B9


def uniforms(seed: int, drawn: int) -> Iterator[float]:
    """The numbers in [0, 1) that `seed` stands for, without the first `drawn`, which cost nothing to skip."""
    first, skipped = divmod(drawn, _BLOCK)
    for block in itertools.count(first):
        draw = random.Random(f"{seed} {block}").random
        yield from [draw() for _ in range(_BLOCK)][skipped:]
        skipped = 0


def permutation(size: int, seed: int) -> torch.Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed), device="cpu")


@functools.cache
def _canaries() -> list[tuple[float, float]]:
    """What Python's and NumPy's generators give after `_CANARY_SEED`, while nothing else draws from them."""
    draw = random.Random(_CANARY_SEED).random
    return [(draw(), number) for number in np.random.RandomState(_CANARY_SEED).random(_CANARIES).tolist()]


class Seeder:
    """Seeds the three global generators for one call of a user's function.

    With `borrows`, they belong to the caller, whose dropout draws from them too, and `give_back` restores them.
    With `may_call_again`, the chain keeps no state and all that draws in it is seeded, so `seeded` can save time.
    """

    def __init__(self, borrows: bool, may_call_again: bool = False) -> None:
        self.borrowed: tuple[Any, Any, Any] | None = None
        self._borrows = borrows
        self._own_numpy: np.random.MT19937 | None = None
        self._may_call_again = may_call_again
        self._calls_without_a_draw: dict[int, int] = {}
        """By the function's `id`. It is `_DRAWS` after the first draw."""
        self._next_canary = _CANARIES
        """It is past the last if the generators are in another state."""

    def seed(self, stage_seed: int, item: object) -> None:
        if self._borrows and self.borrowed is None:
            self._borrow()
        self._next_canary = _CANARIES
        seed = zlib.crc32(repr(item).encode(), stage_seed)
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        # NumPy and torch would make the same bits from the same seed.
        np.random.seed(seed ^ 0x5BD1E995)

    def seeded(
        self,
        function: Callable[[Any], Any],
        stage_seed: int,
        seed_key: Callable[[Any], object],
        remake: Callable[[Any], Any] | None,
    ) -> Callable[[Any, Any], Any]:
        """A function of a key and its item, which gives what `function` would after `seed`.

        Seeding Python's and NumPy's generators takes longer than many a function. So after a trial in which it drew
        from neither, they are only checked after each call. If it has drawn after all, that result is dropped, it is
        called on the item that `remake` gives for the key (it may have changed the first), and always seeded from then.
        """
        counts, name, canaries = self._calls_without_a_draw, id(function), _canaries()
        counts.setdefault(name, 0)
        seed_torch, from_python, from_numpy = torch.default_generator.manual_seed, random.random, np.random.random

        def in_full(key: Any, item: Any) -> Any:
            self.seed(stage_seed, seed_key(key))
            return function(item)

        if remake is None or not self._may_call_again:
            return in_full

        def on_trial(key: Any, item: Any) -> Any:
            result = in_full(key, item)
            drawn = from_python(), from_numpy()
            self.seed(stage_seed, seed_key(key))
            counts[name] = counts[name] + 1 if drawn == (from_python(), from_numpy()) else _DRAWS
            return result

        def call(key: Any, item: Any) -> Any:
            if counts[name] < _TRIAL_CALLS:
                return in_full(key, item) if counts[name] == _DRAWS else on_trial(key, item)
            if self._next_canary == _CANARIES:
                self._set_canaries()
            canary = canaries[self._next_canary]
            self._next_canary += 1
            seed_torch(zlib.crc32(repr(seed_key(key)).encode(), stage_seed))
            try:
                result = function(item)
            except Exception:
                if canary == (from_python(), from_numpy()):
                    raise
            else:
                if canary == (from_python(), from_numpy()):
                    return result
            counts[name] = _DRAWS
            self._next_canary = _CANARIES
            return in_full(key, remake(key))

        return call

    def give_back(self) -> None:
        if self.borrowed is not None:
            self._next_canary = _CANARIES
            torch.default_generator.set_state(self.borrowed[0])
            random.setstate(self.borrowed[1])
            set_bit_generator(self.borrowed[2])
            self.borrowed = None

    def _set_canaries(self) -> None:
        if self._borrows and self.borrowed is None:
            self._borrow()
        random.seed(_CANARY_SEED)
        np.random.seed(_CANARY_SEED)
        self._next_canary = 0

    def _borrow(self) -> None:
        # Swapping NumPy's generator takes a hundredth of the time that copying its state does.
        self.borrowed = torch.default_generator.get_state(), random.getstate(), get_bit_generator()
        if self._own_numpy is None:
            self._own_numpy = np.random.MT19937(0)
        set_bit_generator(self._own_numpy)
