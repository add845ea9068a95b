"""Notices when a resumed run validates on other data, so that no new metric is compared with an old one.

Fingerprints prove that the data is the same, or that it has other samples. Where they prove neither (other batches,
an unseeded transform, no earlier fingerprint), the best checkpoints are validated again on the present data.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from xltrain._utils.digests import sample_digests
from xltrain._utils.tree import map_leaves
from xltrain.data._window import MicroBatches
from xltrain.data.feed import Feed, closing
from xltrain.distributed.comm import Communicator
from xltrain.errors import DataError

_MODULUS = 1 << 62

Fingerprint = list[int]
"""A pass's number of samples, the sum of their digests, and its number of batches. Order doesn't change it."""
MetricsByStep = dict[int, dict[str, float]]


class ValidationData:
    """Fingerprints each loader's first pass after each start of a run. All processes must call each method together.

    `reopen` gives new feeds of the same loaders, by name.
    """

    def __init__(self, reopen: Callable[[], dict[str, Feed]], comm: Communicator, say: Callable[[str], None]) -> None:
        self._reopen = reopen
        self._comm = comm
        self._say = say
        self._known: dict[str, dict[str, Any]] = {}
        """For each loader: a `fingerprint`, the `passes` state that led to it, the `version` of its samples, and
        the best checkpoints' metrics as `revalidated`, if those have come out differently."""
        self._unchecked = set(reopen())
        self._unproven: set[str] = set()
        self.revalidate: Callable[[str], tuple[MetricsByStep, MetricsByStep]] | None = None
        """In a resumed run, gives the best checkpoints' metrics on a loader: those saved, and those of today."""

    def version(self, metric: str) -> int | None:
        """A number that changes with the samples behind `metric`, and is None while they are the run's first."""
        names = self._loaders_of(metric)
        for name in sorted(self._unchecked.intersection(names)):
            self._check(name, None, self._known[name]["passes"])
        return sum(self._known[name]["version"] or 0 for name in names) or None

    def revalidated(self, metric: str) -> MetricsByStep | None:
        """The best checkpoints' metrics on the present data, or None if the saved values of `metric` still hold."""
        found: MetricsByStep | None = None
        for name in self._loaders_of(metric):
            known = self._known[name]
            if name in self._unproven and self.revalidate is not None:
                self._unproven.discard(name)
                saved, now = self.revalidate(name)
                if not (now and _alike(saved | known.get("revalidated", {}), now)):
                    self._say(f"resume: the best checkpoints are judged again on the present {name} data")
                    known["revalidated"] = now
            if "revalidated" in known:
                earlier = found or {}
                found = earlier | {step: earlier.get(step, {}) | each for step, each in known["revalidated"].items()}
        return found

    def expect(self, metrics: Iterable[str]) -> None:
        """Doubt the loaders that have given some of the resumed run's `metrics`, but have no fingerprint."""
        unknown = self._unchecked.difference(self._known)
        self._unproven.update(name for name in unknown for metric in metrics if metric.startswith(f"{name}/"))

    def _loaders_of(self, metric: str) -> list[str]:
        if metric.startswith("train/"):
            return []
        # What a callback logs under a name of its own may come from any loader.
        return [name for name in self._known if metric.startswith(f"{name}/")] or list(self._known)

    def watching(self, name: str, windows: Iterable[MicroBatches], passes: dict[str, Any]) -> Iterator[MicroBatches]:
        """The `windows` of a loader's pass, which began from the feed's state `passes`."""
        if name not in self._unchecked:
            yield from windows
            return
        own = [0, 0, 0]
        for window in windows:
            _add(own, window)
            yield window
        found = self._combined(own)
        if name in self._known:
            self._check(name, found, passes)
        else:
            self._unchecked.discard(name)
            self._known[name] = {"fingerprint": found, "passes": passes, "version": None}

    def _check(self, name: str, found: Fingerprint | None, passes: dict[str, Any]) -> None:
        """Compare the loader with the earlier start's. `found` is its present pass's fingerprint, if one was read."""
        self._unchecked.discard(name)
        known = self._known[name]
        if found and _agree(found, known["fingerprint"]):
            if found[2] != known["fingerprint"][2]:
                self._unproven.add(name)
            self._known[name] = {**known, "fingerprint": found, "passes": passes}
            return
        # Random transforms and a shuffled subset differ from pass to pass, so only the same pass can be compared.
        again = self._read(name, known["passes"])
        if again and _agree(again, known["fingerprint"]):
            if again[2] != known["fingerprint"][2]:
                self._unproven.add(name)
                known["fingerprint"] = again
            return
        if again and again[0] == known["fingerprint"][0] and again != self._read(name, known["passes"]):
            self._unproven.add(name)  # Its randomness is unseeded.
            return
        self._say(f"resume: the {name} data has other samples than before, so its metrics are compared afresh")
        fingerprint, passes = (again, known["passes"]) if again else (found or [0, 0, 0], passes)
        self._known[name] = {"fingerprint": fingerprint, "passes": passes, "version": sum(fingerprint) + 1}

    def _read(self, name: str, passes: dict[str, Any]) -> Fingerprint | None:
        """None if the loader can't be read an extra time."""
        feed, own = self._reopen()[name], [0, 0, 0]
        feed.load_state_dict(passes)
        with closing(feed):
            if any(self._comm.all_gather(feed.is_one_shot())):
                return None
            try:
                for window in feed.one_pass():
                    _add(own, window)
            except DataError:
                return None
        return self._combined(own)

    def _combined(self, own: Fingerprint) -> Fingerprint:
        return [sum(column) % _MODULUS for column in zip(*self._comm.all_gather(own), strict=True)]

    def state_dict(self) -> dict[str, Any]:
        return {name: {**known, "unproven": name in self._unproven} for name, known in self._known.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._known.update(state)
        self._unproven.update(name for name, known in state.items() if known.get("unproven"))


def _agree(first: Fingerprint, second: Fingerprint) -> bool:
    """In batches of another size, samples get other padding and other random masks, so only their number tells."""
    return first[0] == second[0] and (first[1] == second[1] or first[2] != second[2])


def _alike(saved: MetricsByStep, now: MetricsByStep) -> bool:
    """Whether the metrics that both have are equal, but for the rounding that other batches bring."""
    pairs = [(saved[step][name], value) for step in now for name, value in now[step].items() if name in saved[step]]
    return all(math.isclose(before, after, rel_tol=1e-5) for before, after in pairs)


def _without_folder(leaf: Any) -> Any:
    """A requeued job may have its files in another place."""
    return leaf.rpartition("/")[2] if isinstance(leaf, str) and leaf.startswith("/") else leaf


def _add(fingerprint: Fingerprint, window: MicroBatches) -> None:
    for batch, size in zip(window.batches, window.sizes, strict=True):
        fingerprint[0] += size or 1
        fingerprint[1] += sum(sample_digests(map_leaves(_without_folder, batch)))
        fingerprint[2] += 1
