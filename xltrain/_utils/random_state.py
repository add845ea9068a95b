"""Seeds, saves and restores the host's three global RNGs: torch's, Python's and NumPy's, always in that order."""

from __future__ import annotations

import ctypes
import hashlib
import pickle
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator

State = tuple[Any, Any, Any]
"""The states of all three."""
ALL_RNGS = range(3)
"""An RNG is referred to by its index in a `State`."""
TORCH_RNG = 0


def derive(*parts: object) -> int:
    """A 32-bit seed that depends on all of `parts`, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "little")


def seed(for_torch: int, for_python: int | None = None, for_numpy: int | None = None) -> None:
    """Seed all three; with one argument, alike."""
    torch.default_generator.manual_seed(for_torch % 2**64)
    random.seed(for_torch if for_python is None else for_python)
    np.random.seed((for_torch if for_numpy is None else for_numpy) % 2**32)


def seed_selected(rngs: Sequence[int], seed: int) -> None:
    """Seed only these RNGs, each with a seed of its own that follows from `seed`."""
    seeders = torch.default_generator.manual_seed, random.seed, np.random.seed
    for rng in rngs:
        seeders[rng](derive(seed, rng))


def advanced_between(before: State, after: State) -> list[int]:
    """The RNGs whose state has changed."""
    moved = not before[0].equal(after[0]), before[1] != after[1], pickle.dumps(before[2]) != pickle.dumps(after[2])
    return [rng for rng in ALL_RNGS if moved[rng]]


def fingerprints() -> list[int]:
    """A fingerprint of each RNG's state."""
    for_torch, for_python, for_numpy = capture()
    return [derive(for_torch.tolist()), derive(for_python), derive(pickle.dumps(for_numpy))]


def draw() -> tuple[int, int, int]:
    """One number from each RNG."""
    return int(torch.randint(2**31, ())), random.getrandbits(31), int(np.random.randint(2**31))


class _NumpyState:
    """Reads NumPy's state only if its RNG has advanced, as that takes longer than half of a small step."""

    _BYTES = 624 * 4 + 4  # The Mersenne Twister's words, and the index among them.

    def __init__(self) -> None:
        self._known: tuple[bytes | None, Any] = None, None

    def get(self) -> Any:
        raw, (known_raw, state) = self._raw(), self._known
        # A normal deviate that NumPy has kept can be drawn without advancing the RNG.
        if raw is None or raw != known_raw or state[3]:
            state = np.random.get_state()
            self._known = raw, state
        return state

    def set(self, state: Any) -> None:
        if not isinstance(state, tuple):
            np.random.set_state(state)
            self._known = None, None
            return
        np.random.set_state((state[0], state[1].tolist(), *state[2:]))  # A list is taken three times as fast.
        self._known = self._raw(), state

    def _raw(self) -> bytes | None:
        generator = get_bit_generator()
        if type(generator) is not np.random.MT19937:
            return None
        return ctypes.string_at(generator.ctypes.state_address, self._BYTES)


_numpy = _NumpyState()


def capture() -> State:
    """The present states, for `restore`."""
    return torch.default_generator.get_state(), random.getstate(), _numpy.get()


def restore(state: State) -> None:
    torch.default_generator.set_state(state[0])
    random.setstate(state[1])
    _numpy.set(state[2])
