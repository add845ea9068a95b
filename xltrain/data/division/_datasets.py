"""Whether a map-style dataset is the same on every process, or each has a part of it.

Two kinds of evidence decide. The processes compare what the dataset is made of, and a few samples that a forked copy
loads. Samples that match don't prove enough if the makeup differs, and makeups that differ may do so in a mere path.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from xltrain._utils.digests import mostly_distinct
from xltrain.data._makeup import Makeup, differing, items_of, length_of
from xltrain.data.division._loaded import LOADED_SAMPLES, Loaded, load
from xltrain.data.division._overlap import are_copies
from xltrain.data.division._verdict import BUILD_ALIKE, DEALT, LIKELY_PARTS, PARTS, Verdict, doubtful
from xltrain.data.fork import run_in_fork
from xltrain.data.scope import Scope
from xltrain.distributed.comm import Communicator

_COMPARED_LISTS = 16
_WAYS_TO_THE_RANK = {"get_rank", "RANK", "LOCAL_RANK", "SLURM_PROCID"}
_OVERLAPPING = doubtful(
    "its dataset has some of the same items on several of them, in another order or among others, as after an unseeded "
    "random_split",
    BUILD_ALIKE,
)


@dataclass(frozen=True)
class _Lists:
    """What the lists and arrays that differ between the processes show."""

    disjoint: bool = False
    overlapping: bool = False
    nearly_equal: bool = False
    touching: bool = False
    """Whether lists that count as disjoint share a few items, as the data's own duplicates would explain."""


def size_of_dataset(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except Exception:
        return None


class DatasetComparison:
    """Compares one loader's dataset before each pass. All processes must call `judge` together."""

    def __init__(self, loader: DataLoader[Any], comm: Communicator) -> None:
        self._loader = loader
        self._comm = comm
        self._scratch: set[str] = set()
        self._verdict = DEALT
        self._judged: object = None
        """How the processes differed when `_verdict` was reached."""

    def judge(self, keys: list[Any] | None, scope: Callable[[], Scope]) -> Verdict:
        """`keys` are some that the sampler gives on every process, if the dataset is not indexed by position."""
        makeup, size = Makeup(self._loader.dataset), size_of_dataset(self._loader.dataset)
        sizes, views = zip(*self._comm.all_gather((size, makeup.fingerprints())), strict=True)
        if self._differences(sizes, views) == self._judged:
            return self._verdict
        paths = differing(list(views))
        keys = _spread_over(size or 0) if keys is None else keys
        inner = [each for at, each in makeup.datasets.items() if at and any(path.startswith(at) for path in paths)]
        found = self._comm.all_gather(run_in_fork(lambda: load(self._loader, keys, inner, scope)))
        loaded = [each for each in found if each is not None]
        self._scratch.update(*(each.scratch for each in loaded))
        paths -= self._scratch
        samples = _Samples(loaded if len(loaded) == len(found) else [])
        self._judged = self._differences(sizes, views)
        self._verdict = _verdict(len(set(sizes)) == 1, bool(paths), self._compare_lists(makeup, paths, size), samples)
        if self._verdict is DEALT and None in found and any(self._comm.all_gather(makeup.names() & _WAYS_TO_THE_RANK)):
            self._verdict = doubtful("its dataset may ask for its rank as it loads, and no samples could be compared")
        return self._verdict

    def judge_lists(self) -> Verdict:
        """For a dataset that is said to be the same on all: whether its lists belie that."""
        makeup = Makeup(self._loader.dataset)
        paths = differing(self._comm.all_gather(makeup.fingerprints()))
        lists = self._compare_lists(makeup, paths, size_of_dataset(self._loader.dataset))
        return _OVERLAPPING if lists.overlapping and not lists.nearly_equal else DEALT

    def _differences(self, sizes: tuple[int | None, ...], views: tuple[dict[str, int], ...]) -> object:
        """All in which the processes differ. A part that is drawn anew for each pass must be judged anew."""
        paths = differing(list(views)) - self._scratch
        return len(set(sizes)) == 1, {path: [view.get(path) for view in views] for path in paths}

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
        views = self._comm.all_gather(own)
        disjoint = overlapping = nearly_equal = touching = False
        for path in set(views[0]).intersection(*views):
            lists = [view[path][0] for view in views]
            if len(set(map(len, lists))) == 1:
                agreeing = sum(len(set(place)) == 1 for place in zip(*lists, strict=True))
                nearly_equal |= 2 * agreeing > len(lists[0]) > 2
            # Labels and the like are on every process whatever the division, and tell nothing.
            if all(map(mostly_distinct, lists)):
                shared = sum(len(set(items)) for items in lists) > len(set().union(*lists))
                # Samples may be equal by chance, but not the indices of a Subset.
                copies = shared if path.endswith(".indices") else are_copies(lists)
                disjoint |= not copies
                touching |= shared and not copies
                overlapping |= copies and all(view[path][1] for view in views)
        return _Lists(disjoint, overlapping, nearly_equal, touching)


def _spread_over(size: int) -> list[int]:
    if not size:
        return []
    return sorted({at * (size - 1) // (LOADED_SAMPLES - 1) for at in range(LOADED_SAMPLES)})


def _names_samples(part: Any, size: int | None) -> bool:
    """Whether a list seems to hold the dataset's samples, indices or files, rather than settings or offsets."""
    return length_of(part) == size or (isinstance(part, (list, tuple)) and not isinstance(part[0], (int, float)))


class _Samples:
    """What the samples that all processes have loaded show. With none, all of it is false."""

    def __init__(self, loaded: list[Loaded]) -> None:
        rows = [sample for each in loaded for sample in each.samples]
        # Noise can come out the same twice, so one unsteady sample discredits its column in all.
        noisy = {at for sample in rows for at, value in enumerate(sample) if value is None}
        steady = {at for sample in rows for at in range(len(sample))} - noisy
        varying = {at for at in steady if _vary([_values(each, {at}) for each in loaded])}
        wholes = [_values(each, steady) for each in loaded]
        batches = [each.first_batch for each in loaded]
        batches_differ = all(None not in batch for batch in batches) and _vary(batches)
        inner_differ = _vary([each.inner for each in loaded])

        self.differ = bool(varying) or batches_differ
        self.match = bool(rows) and not (noisy or self.differ or inner_differ) and mostly_distinct(wholes[0])
        distinct = all(len(set(samples)) == len(samples) for samples in wholes)
        self.meet = bool(varying) and distinct and sum(map(len, wholes)) > len(set().union(*wholes))
        """Whether one sample was loaded on several processes."""
        self.differ_wholly = varying == steady and any(varying & each.exact_columns for each in loaded)
        """Whether they differ in more than a random transform would change."""


def _values(loaded: Loaded, places: set[int]) -> list[int]:
    """A fingerprint of each sample, from its columns at `places`."""
    return [hash(tuple(value for at, value in enumerate(sample) if at in places)) for sample in loaded.samples]


def _vary(views: list[Any]) -> bool:
    return any(view != views[0] for view in views)


def _verdict(same_size: bool, makeups_differ: bool, lists: _Lists, samples: _Samples) -> Verdict:
    if same_size and not samples.differ:
        if not makeups_differ or (samples.match and not lists.nearly_equal):
            return DEALT
        reason = "its dataset holds other values on each, though the samples that were compared don't show that"
        return _OVERLAPPING if lists.overlapping else doubtful(reason)
    if (samples.meet or lists.overlapping) and not lists.disjoint:
        return _OVERLAPPING
    if lists.disjoint and not (samples.meet or lists.touching):
        return PARTS
    if lists.disjoint or not same_size or samples.differ_wholly:
        return LIKELY_PARTS
    return doubtful("its samples differ between them, but perhaps only by a random transform")
