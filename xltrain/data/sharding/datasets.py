"""Whether a map-style dataset is the same on every rank, or each has a shard of it.

Two kinds of evidence decide. The ranks compare fingerprints of the dataset's attributes, and a few samples that a fork
loads with all reachable RNGs fixed. Samples that match don't prove enough if the attributes differ, and attributes may
differ in a mere cache path.
"""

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

from xltrain._compat.data_loader import replace_entropy
from xltrain._utils.batches import columns
from xltrain._utils.digests import digest, mostly_distinct
from xltrain.data.loader_copy import act_as_first_worker, overrides_iter, without_workers
from xltrain.data.object_fingerprint import ObjectParts, differing_paths, item_fingerprints, length_of
from xltrain.data.scope import DataScope
from xltrain.data.sharding.duplicates import lists_overlap
from xltrain.data.sharding.verdict import BUILD_ALIKE, ENGINE_SHARDS, PROBABLY_SHARDED, SHARDED, Verdict, unclear
from xltrain.data.subprocesses import run_in_fork
from xltrain.distributed.comm import Communicator

PROBED_SAMPLES = 16
_COMPARED_LISTS = 16
_NAMES_OF_THE_RANK = {"get_rank", "RANK", "LOCAL_RANK", "SLURM_PROCID"}
_OVERLAPPING = unclear(
    "its dataset has some of the same items on several of them, in another order or among others, as after an unseeded "
    "random_split",
    BUILD_ALIKE,
)

_ColumnDigests = list[int | None]
"""A digest of each column of a sample; None where two loads of it differ."""


class DatasetComparison:
    """Compares one loader's dataset between the ranks, before each pass. Its methods are collectives."""

    def __init__(self, loader: DataLoader[Any], group: Communicator) -> None:
        self._loader = loader
        self._group = group
        self._cache_paths: set[str] = set()
        """The attributes that loading changes, which tell nothing."""
        self._verdict = ENGINE_SHARDS
        self._judged_differences: object = None
        """How the ranks differed when `_verdict` was reached."""

    def judge(self, keys: list[Any] | None, scope: Callable[[], DataScope]) -> Verdict:
        """`keys` are some that the sampler gives on every rank, if the dataset is not indexed by integers."""
        group, parts, size = self._group, ObjectParts(self._loader.dataset), length_or_none(self._loader.dataset)
        sizes, fingerprints = zip(*group.all_gather((size, parts.fingerprints())), strict=True)
        if self._differences(sizes, fingerprints) == self._judged_differences:
            return self._verdict
        paths = differing_paths(list(fingerprints))
        keys = _evenly_spaced(size or 0) if keys is None else keys
        inner = [each for at, each in parts.datasets.items() if at and any(path.startswith(at) for path in paths)]
        results = group.all_gather(run_in_fork(lambda: _probe(self._loader, keys, inner, scope)))
        probes = [each for each in results if each is not None]
        self._cache_paths.update(*(each.cache_paths for each in probes))
        paths -= self._cache_paths
        samples = _SampleEvidence(probes if len(probes) == len(results) else [])
        self._judged_differences = self._differences(sizes, fingerprints)
        self._verdict = _weigh(len(set(sizes)) == 1, bool(paths), self._compare_lists(parts, paths, size), samples)
        unproven = self._verdict is ENGINE_SHARDS and None in results
        if unproven and any(group.all_gather(parts.mentioned_names() & _NAMES_OF_THE_RANK)):
            self._verdict = unclear("its dataset may ask for its rank as it loads, and no samples could be compared")
        return self._verdict

    def judge_lists(self) -> Verdict:
        """For a dataset that the user says is the same on all ranks: whether its lists contradict that."""
        parts = ObjectParts(self._loader.dataset)
        paths = differing_paths(self._group.all_gather(parts.fingerprints()))
        lists = self._compare_lists(parts, paths, length_or_none(self._loader.dataset))
        return _OVERLAPPING if lists.overlapping and not lists.nearly_equal else ENGINE_SHARDS

    def _differences(self, sizes: tuple[int | None, ...], fingerprints: tuple[dict[str, int], ...]) -> object:
        """All in which the ranks differ. A shard that is drawn anew for each pass must be judged anew."""
        paths = differing_paths(list(fingerprints)) - self._cache_paths
        return len(set(sizes)) == 1, {path: [own.get(path) for own in fingerprints] for path in paths}

    def _compare_lists(self, parts: ObjectParts, paths: set[str], size: int | None) -> _ListEvidence:
        """Compare the items of the longest lists and arrays among the attributes that differ."""
        if not paths:
            return _ListEvidence()
        lengths = {path: length_of(parts.values.get(path)) or 0 for path in sorted(paths)}
        longest = sorted(lengths, key=lambda path: -lengths[path])[:_COMPARED_LISTS]
        own = {
            path: (item_fingerprints(parts.values[path]), _lists_samples(parts.values[path], size))
            for path in longest
            if lengths[path]
        }
        by_rank = self._group.all_gather(own)
        disjoint = overlapping = nearly_equal = few_shared = False
        for path in set(by_rank[0]).intersection(*by_rank):
            lists = [each[path][0] for each in by_rank]
            if len(set(map(len, lists))) == 1:
                agreeing = sum(len(set(items)) == 1 for items in zip(*lists, strict=True))
                nearly_equal |= 2 * agreeing > len(lists[0]) > 2
            # Labels and the like are on every rank however it is sharded, and tell nothing.
            if all(map(mostly_distinct, lists)):
                shared = sum(len(set(items)) for items in lists) > len(set().union(*lists))
                # Samples may be equal by chance, but not the indices of a Subset.
                copies = shared if path.endswith(".indices") else lists_overlap(lists)
                disjoint |= not copies
                few_shared |= shared and not copies
                overlapping |= copies and all(each[path][1] for each in by_rank)
        return _ListEvidence(disjoint, overlapping, nearly_equal, few_shared)


def length_or_none(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except Exception:
        return None


def has_unseeded_randomness(loader: DataLoader[Any], keys: list[Any], scope: Callable[[], DataScope]) -> bool:
    """Whether loading uses an RNG that the engine doesn't seed. Call it only in a fork."""
    act_as_first_worker(loader)
    digests = set()
    for _ in range(2):
        with scope():
            samples = [loader.dataset[key] for key in keys]
            digests.add(digest([samples, loader.collate_fn(samples if loader.batch_sampler else samples[0])]))
    return len(digests) > 1


# Weighing the evidence.


@dataclass(frozen=True)
class _ListEvidence:
    """What the lists and arrays that differ between the ranks show. Each flag is true if it holds for any of them."""

    disjoint: bool = False
    overlapping: bool = False
    nearly_equal: bool = False
    few_shared: bool = False
    """Whether lists that count as disjoint share a few items, as the data's own duplicates would explain."""


class _SampleEvidence:
    """What the samples that all ranks have loaded show. With none, all of it is false."""

    def __init__(self, probes: list[_DatasetProbe]) -> None:
        samples = [sample for probe in probes for sample in probe.samples]
        # Noise can come out the same twice, so one noisy sample discredits its column in all.
        noisy = {column for sample in samples for column, value in enumerate(sample) if value is None}
        steady = {column for sample in samples for column in range(len(sample))} - noisy
        varying = {column for column in steady if _differ([probe.digests({column}) for probe in probes])}
        by_rank = [probe.digests(steady) for probe in probes]
        batches = [probe.first_batch for probe in probes]
        batches_differ = all(None not in batch for batch in batches) and _differ(batches)
        inner_differ = _differ([probe.inner_samples for probe in probes])
        distinct = all(len(set(own)) == len(own) for own in by_rank)

        self.differ = bool(varying) or batches_differ
        self.match = bool(samples) and not (noisy or self.differ or inner_differ) and mostly_distinct(by_rank[0])
        self.overlap = bool(varying) and distinct and sum(map(len, by_rank)) > len(set().union(*by_rank))
        """Whether they differ, yet one sample was loaded on several ranks."""
        self.differ_wholly = varying == steady and any(varying & probe.exact_columns for probe in probes)
        """Whether they differ in more than a random transform would change."""


def _weigh(same_size: bool, attributes_differ: bool, lists: _ListEvidence, samples: _SampleEvidence) -> Verdict:
    if same_size and not samples.differ:
        if not attributes_differ or (samples.match and not lists.nearly_equal):
            return ENGINE_SHARDS
        reason = "its dataset holds other values on each, though the samples that were compared don't show that"
        return _OVERLAPPING if lists.overlapping else unclear(reason)
    if (samples.overlap or lists.overlapping) and not lists.disjoint:
        return _OVERLAPPING
    if lists.disjoint and not (samples.overlap or lists.few_shared):
        return SHARDED
    if lists.disjoint or not same_size or samples.differ_wholly:
        return PROBABLY_SHARDED
    return unclear("its samples differ between them, but perhaps only by a random transform")


def _lists_samples(value: Any, size: int | None) -> bool:
    """Whether a list seems to hold the dataset's samples, indices or files, rather than settings or offsets."""
    return length_of(value) == size or (isinstance(value, (list, tuple)) and not isinstance(value[0], (int, float)))


def _differ(by_rank: list[Any]) -> bool:
    return any(own != by_rank[0] for own in by_rank)


# Loading samples in a fork.


@dataclass(frozen=True)
class _DatasetProbe:
    """What one rank's fork has found."""

    samples: list[_ColumnDigests]
    first_batch: _ColumnDigests
    """The loader's own, if its code could drop samples."""
    inner_samples: _ColumnDigests
    """The first sample of each inner dataset whose attributes differ, as `samples` may have passed it over."""
    exact_columns: set[int]
    """Those that hold no floating-point numbers."""
    cache_paths: set[str]
    """The attributes that loading has changed."""

    def digests(self, chosen: set[int]) -> list[int]:
        """A fingerprint of each sample, from its `chosen` columns."""
        return [hash(tuple(each for column, each in enumerate(sample) if column in chosen)) for sample in self.samples]


def _evenly_spaced(size: int) -> list[int]:
    return sorted({step * (size - 1) // (PROBED_SAMPLES - 1) for step in range(PROBED_SAMPLES)}) if size else []


def _probe(loader: DataLoader[Any], keys: list[Any], inner: list[Any], scope: Callable[[], DataScope]) -> _DatasetProbe:
    """Load each sample twice, under RNGs that are alike on all ranks. Call it only in a fork."""
    dataset = loader.dataset
    before = ObjectParts(dataset).fingerprints()
    act_as_first_worker(loader)
    entropy = random.Random(0)
    replace_entropy(entropy)
    load_twice = partial(_load_twice, [*ObjectParts((dataset, loader.collate_fn)).rngs, entropy], scope)
    samples, exact_columns = [], set()
    for key in keys:
        sample, parts = load_twice(partial(getitem, dataset, key))
        samples.append(sample)
        exact_columns |= {column for column, part in enumerate(parts) if not _is_float(part)}
    first_batch: _ColumnDigests = []
    if loader.batch_size and (overrides_iter(loader) or loader.collate_fn is not default_collate):
        with contextlib.suppress(Exception):
            first_batch, _ = load_twice(partial(_first_batch, loader, keys))
    inner_samples: _ColumnDigests = []
    for each in inner[:PROBED_SAMPLES]:
        with contextlib.suppress(Exception):
            inner_samples += load_twice(partial(getitem, each, 0))[0]
    cache_paths = differing_paths([before, ObjectParts(dataset).fingerprints()])
    return _DatasetProbe(samples, first_batch, inner_samples, exact_columns, cache_paths)


def _load_twice(
    rngs: list[Any], scope: Callable[[], DataScope], load: Callable[[], Any]
) -> tuple[_ColumnDigests, list[Any]]:
    """The digests that two results of `load` agree on, and the columns of one."""
    digests = []
    for _ in range(2):
        for rng in rngs:
            _reseed(rng)
        with scope():
            parts = list(columns(load()))
        digests.append(list(map(digest, parts)))
    return [first if first == second else None for first, second in zip(*digests, strict=False)], parts


def _first_batch(loader: DataLoader[Any], keys: list[Any]) -> Any:
    size = loader.batch_size or 1
    batches = [[keys[(start + offset) % len(keys)] for offset in range(size)] for start in range(len(keys))]
    return next(iter(without_workers(loader, batch_sampler=batches)))


def _reseed(rng: Any) -> None:
    if isinstance(rng, torch.Generator):
        rng.manual_seed(0)
    elif isinstance(rng, np.random.Generator):
        rng.bit_generator.state = type(rng.bit_generator)(0).state
    elif isinstance(rng, (random.Random, np.random.RandomState)):
        rng.seed(0)


def _is_float(part: Any) -> bool:
    if isinstance(part, torch.Tensor):
        return part.is_floating_point()
    return np.asarray(part).dtype.kind == "f"
