"""Randomness that a chain of stages, such as `records(...).map(f).shuffle(n)`, resumes without saved RNG state.

Before a user's function such as `f` is called, the global RNGs are seeded from the item's key, which identifies the
item (see `stage.py`). The stages' own draws come from `uniforms`, which can start at any offset, and `permutation`.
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
_TRIAL_CALLS = 200
"""After so many calls without a draw from Python's or NumPy's RNG, `Seeder.seeded` stops seeding those two."""
_HAS_DRAWN = -1
"""Stands in for that count of calls once a function has drawn from either."""
_NUM_CANARIES = 1024
_CANARY_SEED = 0x9E3779B9


class Seeder:
    """Seeds the global RNGs of torch, `random` and NumPy for each call of a user's function.

    Args:
        restore_rng: Save their state before the first seeding, for `restore` to put back. The code that iterates the
            chain needs that if it draws from them too, as a model's dropout does.
        may_call_twice: Whether a call may be repeated on an item that is read again, which the fast path of `seeded`
            relies on. That takes a chain that can seek, and whose functions keep no state.
    """

    def __init__(self, restore_rng: bool, may_call_twice: bool = False) -> None:
        self.callers_state: tuple[Any, Any, Any] | None = None
        """The state of torch's, Python's and NumPy's RNGs that `restore` will put back."""
        self._restore_rng = restore_rng
        self._may_call_twice = may_call_twice
        self._own_numpy: np.random.MT19937 | None = None
        self._calls_without_a_draw: dict[int, int] = {}
        """By the function's `id`: how many calls have drawn from neither Python nor NumPy, or `_HAS_DRAWN`."""
        self._next_canary = _NUM_CANARIES
        """Where in `_canaries()` Python's and NumPy's RNGs stand; `_NUM_CANARIES` if they are not in that sequence."""

    def seed(self, stage_seed: int, seed_key: object) -> None:
        """Seed all three RNGs for one stage's call on one item."""
        if self._restore_rng and self.callers_state is None:
            self._save_callers_state()
        self._next_canary = _NUM_CANARIES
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
        """Wrap `function` as `call(key, item)`, which returns what `function(item)` would after `seed`.

        Seeding Python's and NumPy's RNGs often takes longer than the function itself, so there is a fast path:

        1. The first `_TRIAL_CALLS` calls are fully seeded, and show whether the function draws from those two.
        2. If it never does, only torch's RNG is seeded from then on. The other two are set to a known sequence, the
           canaries. After each call one number is drawn from each: if it is the next canary, the function drew none.
        3. If it did draw, its result is dropped, and that call and all later ones are fully seeded. The call is
           repeated on `rebuild(key)`, a fresh copy of the item, since the function may have changed it in place.
        """
        counts, function_id, canaries = self._calls_without_a_draw, id(function), _canaries()
        counts.setdefault(function_id, 0)
        seed_torch, draw_python, draw_numpy = torch.default_generator.manual_seed, random.random, np.random.random

        def fully_seeded(key: Any, item: Any) -> Any:
            self.seed(stage_seed, seed_key(key))
            return function(item)

        if rebuild is None or not self._may_call_twice:
            return fully_seeded

        def on_trial(key: Any, item: Any) -> Any:
            result = fully_seeded(key, item)
            # If the function drew nothing, these are still the first numbers after seeding.
            drawn = draw_python(), draw_numpy()
            self.seed(stage_seed, seed_key(key))
            counts[function_id] = counts[function_id] + 1 if drawn == (draw_python(), draw_numpy()) else _HAS_DRAWN
            return result

        def call(key: Any, item: Any) -> Any:
            if counts[function_id] < _TRIAL_CALLS:
                return fully_seeded(key, item) if counts[function_id] == _HAS_DRAWN else on_trial(key, item)
            if self._next_canary == _NUM_CANARIES:
                self._restart_canaries()
            canary = canaries[self._next_canary]
            self._next_canary += 1
            seed_torch(zlib.crc32(repr(seed_key(key)).encode(), stage_seed))
            try:
                result = function(item)
            except Exception:  # If it drew unseeded numbers, those may be the cause, so it is called again.
                if canary == (draw_python(), draw_numpy()):
                    raise
            else:
                if canary == (draw_python(), draw_numpy()):
                    return result
            counts[function_id] = _HAS_DRAWN
            self._next_canary = _NUM_CANARIES
            return fully_seeded(key, rebuild(key))

        return call

    def restore(self) -> None:
        """Put back the caller's RNG state, if it has been replaced."""
        if self.callers_state is not None:
            self._next_canary = _NUM_CANARIES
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
    return [(draw(), number) for number in np.random.RandomState(_CANARY_SEED).random(_NUM_CANARIES).tolist()]


def uniforms(seed: int, offset: int) -> Iterator[float]:
    """An endless sequence of numbers in [0, 1), from `offset` on. Each block has its own seed, so skipping is free."""
    first, skipped = divmod(offset, _BLOCK)
    for block in itertools.count(first):
        draw = random.Random(f"{seed} {block}").random
        yield from [draw() for _ in range(_BLOCK)][skipped:]
        skipped = 0


def permutation(size: int, seed: int) -> torch.Tensor:
    """A random order of `range(size)`, which leaves the global RNGs alone."""
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed), device="cpu")
