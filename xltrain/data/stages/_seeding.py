"""Random numbers that a resumed chain can draw again."""

from __future__ import annotations

import itertools
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

_BLOCK = 256


def uniforms(seed: int, drawn: int) -> Iterator[float]:
    """The numbers in [0, 1) that `seed` stands for, without the first `drawn`, which cost nothing to skip."""
    first, skipped = divmod(drawn, _BLOCK)
    for block in itertools.count(first):
        draw = random.Random(f"{seed} {block}").random
        yield from [draw() for _ in range(_BLOCK)][skipped:]
        skipped = 0


def permutation(size: int, seed: int) -> torch.Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed), device="cpu")


class Seeder:
    """Seeds the three global generators for one call of a user's function.

    With `borrows`, they belong to the caller, whose dropout draws from them too, and `give_back` restores them.
    """

    def __init__(self, borrows: bool) -> None:
        self.borrowed: tuple[Any, Any, Any] | None = None
        self._borrows = borrows
        self._own_numpy: np.random.MT19937 | None = None

    def seed(self, stage_seed: int, item: object) -> None:
        if self._borrows and self.borrowed is None:
            self._borrow()
        seed = zlib.crc32(repr(item).encode(), stage_seed)
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        # NumPy and torch would make the same bits from the same seed.
        np.random.seed(seed ^ 0x5BD1E995)

    def give_back(self) -> None:
        if self.borrowed is not None:
            torch.default_generator.set_state(self.borrowed[0])
            random.setstate(self.borrowed[1])
            set_bit_generator(self.borrowed[2])
            self.borrowed = None

    def _borrow(self) -> None:
        # Swapping NumPy's generator takes a hundredth of the time that copying its state does.
        self.borrowed = torch.default_generator.get_state(), random.getstate(), get_bit_generator()
        if self._own_numpy is None:
            self._own_numpy = np.random.MT19937(0)
        set_bit_generator(self._own_numpy)
