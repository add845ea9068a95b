"""A few samples of a map-style dataset, loaded in a fork with all the randomness that can be reached held still."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import getitem
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from xltrain._utils.batches import columns
from xltrain._utils.digests import digest
from xltrain.data._loaders import act_as_worker, has_own_iteration, without_workers
from xltrain.data._makeup import Makeup, differing
from xltrain.data.scope import Scope

LOADED_SAMPLES = 16

Sample = list[int | None]
"""A fingerprint for each column of a sample; None where two loads of it differ."""


@dataclass(frozen=True)
class Loaded:
    """What one process's fork has found."""

    samples: list[Sample]
    first_batch: Sample
    """The loader's own, if its code could drop samples."""
    inner: Sample
    """The first sample of each inner dataset whose makeup differs, as the others may have passed it over."""
    exact_columns: set[int]
    """Those that hold no floating-point numbers."""
    scratch: set[str]
    """The parts of the makeup that loading changes, such as caches."""


def load(loader: DataLoader[Any], keys: list[Any], inner: list[Any], scope: Callable[[], Scope]) -> Loaded:
    """Load each sample twice, under generators that are alike on all processes. Call it only in a fork."""
    dataset = loader.dataset
    before = Makeup(dataset).fingerprints()
    act_as_worker(loader)
    generators = [*Makeup((dataset, loader.collate_fn)).generators, _seed_new_generators()]
    twice = partial(_twice, generators, scope)
    samples, exact_columns = [], set()
    for key in keys:
        sample, parts = twice(partial(getitem, dataset, key))
        samples.append(sample)
        exact_columns |= {at for at, part in enumerate(parts) if not _is_float(part)}
    first_batch: Sample = []
    if loader.batch_size and (has_own_iteration(loader) or loader.collate_fn is not default_collate):
        with contextlib.suppress(Exception):
            first_batch, _ = twice(partial(_first_batch, loader, keys))
    inner_samples: Sample = []
    for each in inner[:LOADED_SAMPLES]:
        with contextlib.suppress(Exception):
            inner_samples += twice(partial(getitem, each, 0))[0]
    scratch = differing([before, Makeup(dataset).fingerprints()])
    return Loaded(samples, first_batch, inner_samples, exact_columns, scratch)


def _twice(generators: list[Any], scope: Callable[[], Scope], make: Callable[[], Any]) -> tuple[Sample, list[Any]]:
    """The fingerprints that two results of `make` agree on, and the columns of one."""
    fingerprints = []
    for _ in range(2):
        for generator in generators:
            _reseed(generator)
        with scope():
            parts = list(columns(make()))
        fingerprints.append(list(map(digest, parts)))
    return [first if first == second else None for first, second in zip(*fingerprints, strict=False)], parts


def _seed_new_generators() -> random.Random:
    """From now on, `random.Random()` and `np.random.default_rng()` draw their seeds from the generator returned."""
    seeds, seed = random.Random(0), random.Random.seed

    def seed_from_ours(generator: random.Random, a: Any = None, version: int = 2) -> None:
        seed(generator, seeds.getrandbits(64) if a is None else a, version)

    random.Random.seed = seed_from_ours  # type: ignore[method-assign, assignment]
    vars(np.random.bit_generator)["randbits"] = seeds.getrandbits
    return seeds


def _first_batch(loader: DataLoader[Any], keys: list[Any]) -> Any:
    size = loader.batch_size or 1
    batches = [[keys[(start + at) % len(keys)] for at in range(size)] for start in range(len(keys))]
    return next(iter(without_workers(loader, batch_sampler=batches)))


def is_noisy(loader: DataLoader[Any], keys: list[Any], scope: Callable[[], Scope]) -> bool:
    """Whether loading draws from a generator that the engine doesn't seed. Call it only in a fork."""
    act_as_worker(loader)
    digests = set()
    for _ in range(2):
        with scope():
            samples = [loader.dataset[key] for key in keys]
            digests.add(digest([samples, loader.collate_fn(samples if loader.batch_sampler else samples[0])]))
    return len(digests) > 1


def _reseed(generator: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(0)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(0).state
    elif isinstance(generator, (random.Random, np.random.RandomState)):
        generator.seed(0)


def _is_float(part: Any) -> bool:
    if isinstance(part, torch.Tensor):
        return part.is_floating_point()
    return np.asarray(part).dtype.kind == "f"
