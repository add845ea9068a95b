"""Whether a map-style dataset is the same on every process, or each has a part of it.

Two kinds of evidence decide. The processes compare what the dataset is made of, and a few samples that a forked copy
loads. Samples that match don't prove enough if the makeup differs, and makeups that differ may do so in a mere path.
"""

from __future__ import annotations

import contextlib
import copy
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from xltrain._batches import columns
from xltrain._digests import digest, mostly_distinct
from xltrain._peers import Peers
from xltrain.data._loaders import act_as_worker, has_own_iteration
from xltrain.data._makeup import Makeup, differing, items_of, length_of
from xltrain.data._scope import Scope
from xltrain.data.division._aside import aside
from xltrain.data.division._verdict import DEALT, LIKELY_PARTS, PARTS, Verdict, doubtful

LOADED_SAMPLES = 16
_COMPARED_LISTS = 16

Sample = list[int | None]
"""A fingerprint for each column of a sample; None where two loads of it differ."""


@dataclass(frozen=True)
class _Loaded:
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


@dataclass(frozen=True)
class _Lists:
    """What the lists and arrays that differ between the processes show."""

    disjoint: bool = False
    overlapping: bool = False
    nearly_equal: bool = False


def size_of_dataset(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except Exception:
        return None


class DatasetComparison:
    """Compares one loader's dataset before each pass. All processes must call `judge` together."""

    def __init__(self, loader: DataLoader[Any], peers: Peers) -> None:
        self._loader = loader
        self._peers = peers
        self._scratch: set[str] = set()
        self._verdict = DEALT
        self._judged: tuple[bool, set[str]] | None = None

    def judge(self, keys: list[Any] | None, scope: Callable[[], Scope]) -> Verdict:
        """`keys` are some that the sampler gives on every process, if the dataset is not indexed by position."""
        makeup, size = Makeup(self._loader.dataset), size_of_dataset(self._loader.dataset)
        sizes, views = zip(*self._peers.gather((size, makeup.fingerprints())), strict=True)
        same_size, paths = len(set(sizes)) == 1, differing(list(views))
        if (same_size, paths - self._scratch) == self._judged:
            return self._verdict
        if keys is None:
            keys = sorted({at * ((size or 0) - 1) // (LOADED_SAMPLES - 1) for at in range(LOADED_SAMPLES) if size})
        inner = [each for at, each in makeup.datasets.items() if at and any(path.startswith(at) for path in paths)]
        loaded = self._peers.gather(aside(lambda: _load(self._loader, keys, inner, scope)))
        self._scratch.update(*(each.scratch for each in loaded if each is not None))
        paths -= self._scratch
        samples = _Samples([each for each in loaded if each is not None] if all(loaded) else [])
        self._judged = same_size, paths
        self._verdict = _verdict(same_size, bool(paths), self._compare_lists(makeup, paths, size), samples)
        return self._verdict

    def _compare_lists(self, makeup: Makeup, paths: set[str], size: int | None) -> _Lists:
        if not paths:
            return _Lists()
        lengths = {path: length_of(makeup.parts.get(path)) or 0 for path in sorted(paths)}
        longest = sorted(lengths, key=lambda path: -lengths[path])[:_COMPARED_LISTS]
        own = {
            path: (items_of(makeup.parts[path]), _names_samples(makeup.parts[path], size))
            for path in longest
            if lengths[path]
        }
        views = self._peers.gather(own)
        disjoint = overlapping = nearly_equal = False
        for path in set(views[0]).intersection(*views):
            lists = [view[path][0] for view in views]
            if len(set(map(len, lists))) == 1:
                agreeing = sum(len(set(place)) == 1 for place in zip(*lists, strict=True))
                nearly_equal |= 2 * agreeing > len(lists[0]) > 2
            # Labels and the like are on every process whatever the division, and tell nothing.
            if all(len(set(items)) == len(items) for items in lists):
                shared = sum(map(len, lists)) > len(set().union(*lists))
                disjoint |= not shared
                overlapping |= shared and all(view[path][1] for view in views)
        return _Lists(disjoint, overlapping, nearly_equal)


def _names_samples(part: Any, size: int | None) -> bool:
    """Whether a list seems to hold the dataset's samples, indices or files, rather than settings or offsets."""
    return length_of(part) == size or (isinstance(part, (list, tuple)) and not isinstance(part[0], (int, float)))


class _Samples:
    """What the samples that all processes have loaded show. With none, all of it is false."""

    def __init__(self, loaded: list[_Loaded]) -> None:
        rows = [sample for each in loaded for sample in each.samples]
        # Noise can come out the same twice, so one unsteady sample discredits its column in all.
        noisy = {at for sample in rows for at, value in enumerate(sample) if value is None}
        steady = [
            [{at: value for at, value in enumerate(sample) if at not in noisy} for sample in each.samples]
            for each in loaded
        ]
        places = {at for samples in steady for sample in samples for at in sample}
        varying = {at for at in places if len({tuple(sample.get(at) for sample in each) for each in steady}) > 1}
        wholes = [[hash(tuple(sample.values())) for sample in samples] for samples in steady]
        batches = [each.first_batch for each in loaded if None not in each.first_batch]
        self.differ = bool(varying) or (len(batches) == len(loaded) and len(set(map(tuple, batches))) > 1)
        inner_differ = len({tuple(each.inner) for each in loaded}) > 1
        self.match = bool(rows) and not (noisy or self.differ or inner_differ) and mostly_distinct(wholes[0])
        distinct = bool(varying) and all(len(set(samples)) == len(samples) for samples in wholes)
        self.meet = distinct and sum(map(len, wholes)) > len(set().union(*wholes))
        """Whether one sample was loaded on several processes."""
        self.differ_wholly = varying == places and any(varying & each.exact_columns for each in loaded)
        """Whether they differ in more than a random transform would change."""


def _verdict(same_size: bool, makeups_differ: bool, lists: _Lists, samples: _Samples) -> Verdict:
    if same_size and not samples.differ:
        if not makeups_differ or (samples.match and not lists.nearly_equal):
            return DEALT
        return doubtful("its dataset holds other values on each, though the samples that were compared don't show that")
    if samples.meet or (lists.overlapping and not lists.disjoint):
        return doubtful("its dataset has some of the same items on several of them, in another order or among others")
    if lists.disjoint:
        return PARTS
    if not same_size or samples.differ_wholly:
        return LIKELY_PARTS
    return doubtful("its samples differ between them, but perhaps only by a random transform")


def _load(loader: DataLoader[Any], keys: list[Any], inner: list[Any], scope: Callable[[], Scope]) -> _Loaded:
    """In the fork: load each sample twice, under generators that are alike on all processes."""
    dataset = loader.dataset
    before = Makeup(dataset).fingerprints()
    act_as_worker(loader)
    generators = Makeup((dataset, loader.collate_fn)).generators

    def twice(load: Callable[[], Any]) -> tuple[Sample, list[Any]]:
        fingerprints = []
        for _ in range(2):
            for generator in generators:
                _reseed(generator)
            with scope():
                parts = list(columns(load()))
            fingerprints.append(list(map(digest, parts)))
        pairs = zip(*fingerprints, strict=False)
        return [first if first == second else None for first, second in pairs], parts

    samples, exact_columns = [], set()
    for key in keys:
        sample, parts = twice(lambda key=key: dataset[key])  # type: ignore[misc]
        samples.append(sample)
        exact_columns |= {at for at, part in enumerate(parts) if not _is_float(part)}
    first_batch: Sample = []
    if loader.batch_size and (has_own_iteration(loader) or loader.collate_fn is not default_collate):
        with contextlib.suppress(Exception):
            first_batch, _ = twice(lambda: _first_batch(loader, keys))
    inner_samples: Sample = []
    for each in inner[:LOADED_SAMPLES]:
        with contextlib.suppress(Exception):
            inner_samples += twice(lambda each=each: each[0])[0]  # type: ignore[misc]
    scratch = differing([before, Makeup(dataset).fingerprints()])
    return _Loaded(samples, first_batch, inner_samples, exact_columns, scratch)


def _first_batch(loader: DataLoader[Any], keys: list[Any]) -> Any:
    size = loader.batch_size or 1
    batches = [[keys[(start + at) % len(keys)] for at in range(size)] for start in range(len(keys))]
    alone = copy.copy(loader)
    changes = {"num_workers": 0, "prefetch_factor": None, "persistent_workers": False, "pin_memory": False}
    vars(alone).update(changes, batch_sampler=batches, timeout=0, _iterator=None)
    return next(iter(alone))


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
