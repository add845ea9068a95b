"""The host's three global generators: torch's, Python's and NumPy's."""

from __future__ import annotations

import hashlib
import pickle
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

State = tuple[Any, Any, Any]


def derive(*parts: object) -> int:
    """A 32-bit seed that depends on all of `parts`, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "little")


def seed(for_torch: int, for_python: int | None = None, for_numpy: int | None = None) -> None:
    torch.default_generator.manual_seed(for_torch % 2**64)
    random.seed(for_torch if for_python is None else for_python)
    np.random.seed((for_torch if for_numpy is None else for_numpy) % 2**32)


def seed_some(generators: Sequence[int], seed: int) -> None:
    """Seed only those generators, which are given by their place in a `State`."""
    seeders = torch.default_generator.manual_seed, random.seed, np.random.seed
    for at in generators:
        seeders[at](derive(seed, at))


def drawn_between(before: State, after: State) -> list[int]:
    """The generators whose state has moved."""
    moved = not before[0].equal(after[0]), before[1] != after[1], pickle.dumps(before[2]) != pickle.dumps(after[2])
    return [at for at in range(3) if moved[at]]


def draw() -> tuple[int, int, int]:
    """One number from each generator."""
    return int(torch.randint(2**31, ())), random.getrandbits(31), int(np.random.randint(2**31))


def capture() -> State:
    return torch.default_generator.get_state(), random.getstate(), np.random.get_state()


def restore(state: State) -> None:
    torch.default_generator.set_state(state[0])
    random.setstate(state[1])
    numpy_state = state[2]
    if isinstance(numpy_state, tuple):  # NumPy takes its keys three times as fast from a list.
        numpy_state = (numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:])
    np.random.set_state(numpy_state)
