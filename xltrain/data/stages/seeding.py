"""Randomness that a resumed chain can reproduce without saving any RNG state.

A user's function gets the global RNGs seeded from its item's key. The stages' own draws come from `uniforms`, which
can start at any offset, and from `permutation`.
"""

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
"""How many numbers `uniforms` draws from one seed."""
# For the shortcut in `Seeder.seeded`, which explains them.
_TRIAL_CALLS = 200
_HAS_DRAWN = -1
_CANARIES = 1024
_CANARY_SEED = 0x9E3779B9


class Seeder:
    """Seeds the global RNGs of torch, `random` and NumPy for each call of a user's function.

    With `restore_rng`, their state is saved before the first seeding and put back by `restore`, since the caller's
    dropout draws from them too. `may_call_twice` allows the shortcut in `seeded`; it needs a seekable chain whose
    functions keep no state.
    """

    def __init__(self, restore_rng: bool, may_call_twice: bool = False) -> None:
        self.callers_state: tuple[Any, Any, Any] | None = None
        """The RNG state that `restore` will put back."""
        self._restore_rng = restore_rng
        self._may_call_twice = may_call_twice
        self._own_numpy: np.random.MT19937 | None = None
        self._calls_without_a_draw: dict[int, int] = {}
        """By the function's `id`. It is `_HAS_DRAWN` after the first draw."""
        self._next_canary = _CANARIES
        """An index into `_canaries()`. It is past the end if the RNGs are in any other state."""

    def seed(self, stage_seed: int, seed_key: object) -> None:
        """Seed all three RNGs for one stage's call on one item."""
        if self._restore_rng and self.callers_state is None:
            self._save_callers_state()
        self._next_canary = _CANARIES
        seed = zlib.crc32(repr(seed_key).encode(), stage_seed)
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        # NumPy and torch would make the same bits from the same seed.
        np.random.seed(seed ^ 0x5BD1E995)

    def seeded(
        self,
        function: Callable[[Any], Any],
        stage_seed: int,
        seed_key: Callable[[Any], object],
        rebuild: Callable[[Any], Any] | None,
    ) -> Callable[[Any, Any], Any]:
        """A function of a key and its item, which returns what `function(item)` would after `seed`.

        Seeding Python's and NumPy's RNGs takes longer than many a function. So if it has drawn from neither in its
        first `_TRIAL_CALLS` calls, only torch's is seeded. The other two then run through a known sequence, the
        canaries, and one draw after each call shows whether the function has used them. If it has, its result is
        dropped, and it is seeded in full from then on. That call is repeated on `rebuild(key)`, since the function
        may have changed the item in place.
        """
        counts, name, canaries = self._calls_without_a_draw, id(function), _canaries()
        counts.setdefault(name, 0)
        seed_torch, from_python, from_numpy = torch.default_generator.manual_seed, random.random, np.random.random

        def fully_seeded(key: Any, item: Any) -> Any:
            self.seed(stage_seed, seed_key(key))
            return function(item)

        if rebuild is None or not self._may_call_twice:
            return fully_seeded

        def on_trial(key: Any, item: Any) -> Any:
            result = fully_seeded(key, item)
            drawn = from_python(), from_numpy()
            self.seed(stage_seed, seed_key(key))
            counts[name] = counts[name] + 1 if drawn == (from_python(), from_numpy()) else _HAS_DRAWN
            return result

        def call(key: Any, item: Any) -> Any:
            if counts[name] < _TRIAL_CALLS:
                return fully_seeded(key, item) if counts[name] == _HAS_DRAWN else on_trial(key, item)
            if self._next_canary == _CANARIES:
                self._restart_canaries()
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
            counts[name] = _HAS_DRAWN
            self._next_canary = _CANARIES
            return fully_seeded(key, rebuild(key))

        return call

    def restore(self) -> None:
        """Put back the caller's RNG state, if it has been replaced."""
        if self.callers_state is not None:
            self._next_canary = _CANARIES
            torch.default_generator.set_state(self.callers_state[0])
            random.setstate(self.callers_state[1])
            set_bit_generator(self.callers_state[2])
            self.callers_state = None

    def _restart_canaries(self) -> None:
        if self._restore_rng and self.callers_state is None:
            self._save_callers_state()
        random.seed(_CANARY_SEED)
        np.random.seed(_CANARY_SEED)
        self._next_canary = 0

    def _save_callers_state(self) -> None:
        # Swapping NumPy's generator takes a hundredth of the time that copying its state does.
        self.callers_state = torch.default_generator.get_state(), random.getstate(), get_bit_generator()
        if self._own_numpy is None:
            self._own_numpy = np.random.MT19937(0)
        set_bit_generator(self._own_numpy)


@functools.cache
def _canaries() -> list[tuple[float, float]]:
    """What Python's and NumPy's RNGs give after `_CANARY_SEED`, as long as nothing else draws from them."""
    draw = random.Random(_CANARY_SEED).random
    return [(draw(), number) for number in np.random.RandomState(_CANARY_SEED).random(_CANARIES).tolist()]


def uniforms(seed: int, offset: int) -> Iterator[float]:
    """An endless sequence of numbers in [0, 1), from `offset` on. Each block has its own seed, so skipping is free."""
    first, skipped = divmod(offset, _BLOCK)
    for block in itertools.count(first):
        draw = random.Random(f"{seed} {block}").random
        yield from [draw() for _ in range(_BLOCK)][skipped:]
        skipped = 0


def permutation(size: int, seed: int) -> torch.Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed), device="cpu")
