"""Reads the beginning of a stream in a fork, to learn what makes it differ between ranks and what its draws decide."""

from __future__ import annotations

import itertools
import mmap
import multiprocessing
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.utils.data import DataLoader

from xltrain._utils import random_state
from xltrain._utils.batch_size import rows_of, size_of
from xltrain._utils.batches import ARRAYS, bytes_in, columns
from xltrain._utils.digests import digest, mostly_distinct, some_values
from xltrain.data._buffer import LOOKING_BYTES
from xltrain.data._loaders import act_as_worker, without_workers
from xltrain.data.fork import run_in_fork
from xltrain.data.scope import Scope
from xltrain.data.stages.stage import current_reader

_MOST_SAMPLES = 4096
_VALUES_A_ROW = 32
_RANK_ATTRIBUTES = frozenset(("rank", "local_rank", "global_rank"))


@dataclass
class Probe:
    """What a fork has read: each batch's digest, and by column each row's digest and some of its values."""

    batches: list[int] = field(default_factory=list)
    rows: dict[int, list[int]] = field(default_factory=dict)
    values: dict[int, list[Any]] = field(default_factory=dict)
    shapes: dict[int, list[Any]] = field(default_factory=dict)
    generators: list[list[int]] = field(default_factory=list)
    """Fingerprints of the global generators: at the start, and after each of the first two batches."""
    has_workers: bool = False
    ended: bool = False
    asked_rank: bool = False

    @property
    def drawn(self) -> list[int]:
        """The global generators that the second batch has drawn from."""
        return [at for at in range(3) if len({states[at] for states in self.generators[1:]}) > 1]

    def note(self, batch: Any) -> None:
        self.batches.append(digest(batch))
        if len(self.batches) <= 2:
            self.generators.append(random_state.fingerprints())
        size = size_of(batch)
        for at, column in enumerate(columns(batch)):
            for row in column if size and rows_of(column) == size else [column]:
                self.rows.setdefault(at, []).append(digest(row))
                self.shapes.setdefault(at, []).append(tuple(getattr(row, "shape", ())))
                numeric = isinstance(row, (*ARRAYS, float, int))
                self.values.setdefault(at, []).append(some_values(row, _VALUES_A_ROW) if numeric else None)


@dataclass(frozen=True)
class Prober:
    """`make` gives the batches from the start of the pass, if it can, and `scope` the generators that they get."""

    make: Callable[[], Iterable[Any]]
    scope: Callable[[], Scope]

    def glance(self) -> Probe | None:
        """The first two batches, and whether making them asked for the rank."""
        return run_in_fork(self._glance)

    def read(self, reseed: Callable[[], None] | None = None, at: int = 0, most: int = sys.maxsize) -> Probe | None:
        """A few thousand samples in at `most` so many batches, with a call of `reseed` before batch `at`."""
        return run_in_fork(lambda: self._read(most, reseed, at))

    def _glance(self) -> Probe:
        asked = mmap.mmap(-1, 1)  # Workers that start in here share it.

        def watch(frame: FrameType, event: str, argument: object) -> None:
            if event == "call" and _asks_rank(frame):
                asked[0] = True
                sys.setprofile(None)

        sys.setprofile(watch)
        probe = self._read(2, None, 0)
        probe.asked_rank = bool(asked[0])
        return probe

    def _read(self, most: int, reseed: Callable[[], None] | None, at: int) -> Probe:
        source, probe, samples, size = self.make(), Probe(), 0, 0
        children = set(multiprocessing.active_children())
        with self.scope():
            if isinstance(source, DataLoader):
                act_as_worker(source)
                source = without_workers(source)
            probe.generators.append(random_state.fingerprints())
            if reseed is not None and not at:
                reseed()
            for number, batch in enumerate(source, 1):
                probe.note(batch)
                probe.has_workers |= number == 1 and not children.issuperset(multiprocessing.active_children())
                samples, size = samples + (size_of(batch) or 1), size + bytes_in(batch)
                if number >= most or (number > 1 and (samples > _MOST_SAMPLES or size > LOOKING_BYTES)):
                    return probe
                if reseed is not None and number == at:
                    reseed()
        probe.ended = True
        return probe


def _asks_rank(frame: FrameType) -> bool:
    code = frame.f_code
    if code is type(os.environ).__getitem__.__code__:
        return str(frame.f_locals.get("key")).endswith(("RANK", "PROCID"))
    if code is dist.get_rank.__code__:
        # Every DataLoader asks, for its own ends.
        return frame.f_back is None or frame.f_back.f_globals.get("__name__") != DataLoader.__module__
    ours = str(frame.f_globals.get("__name__")).startswith(("torch.", "torchdata.", "xltrain."))
    return code is current_reader.__code__ or (not ours and not _RANK_ATTRIBUTES.isdisjoint(code.co_names))


def same_samples(one: Probe, other: Probe | None) -> bool:
    """Whether both have the same samples in the same order, perhaps under other augmentations. In doubt, they don't."""
    if other is None or one.rows.keys() != other.rows.keys() or one.ended != other.ended:
        return False
    if one.ended and len(one.batches) != len(other.batches):
        return False
    return not is_reordered(one, other) and any(_stays(one, other, at) for at in one.rows)


def is_reordered(one: Probe, other: Probe) -> bool:
    """Whether some column has the same rows in other places."""
    return any(_is_reordered(rows, other.rows.get(at, [])) for at, rows in one.rows.items())


def redrawn_columns(one: Probe, other: Probe | None, inputs: Iterable[int]) -> set[int]:
    """The columns that have changed, though one of the `inputs` columns shows that the samples are the same."""
    if other is None or one.rows.keys() != other.rows.keys() or not any(_stays(one, other, at) for at in inputs):
        return set()
    return {at for at, rows in one.rows.items() if rows != other.rows[at]}


def is_augmented(one: Probe, other: Probe | None, by_ids: bool = True) -> bool:
    """Whether samples that both have, in one place or `by_ids` in a column, have other values. In doubt, they don't."""
    if other is None or one.rows.keys() != other.rows.keys():
        return False
    if same_samples(one, other):
        return one.batches != other.batches
    if not by_ids:
        return False
    columns = [at for at in one.rows if len(one.rows[at]) == max(map(len, one.rows.values()))]
    columns = [at for at in columns if len(other.rows[at]) == max(map(len, other.rows.values()))]
    for ids in filter(lambda at: mostly_distinct(one.rows[at]), columns):
        here, there = _places(one.rows[ids]), _places(other.rows[ids])
        pairs = [(here[row], there[row]) for row in here.keys() & there.keys()]
        for at in columns:
            # Among other neighbours, a sample is padded to another shape.
            changed = sum(
                one.rows[at][i] != other.rows[at][j] and one.shapes[at][i] == other.shapes[at][j] for i, j in pairs
            )
            if changed > max(4, len(pairs) // 10):
                return True
    return False


def _places(rows: list[int]) -> dict[int, int]:
    """Where each row is that comes just once."""
    counts = Counter(rows)
    return {row: at for at, row in enumerate(rows) if counts[row] == 1}


def _stays(one: Probe, other: Probe, at: int) -> bool:
    return _is_kept(one.rows[at], other.rows[at]) or _is_near(one.values[at], other.values[at])


def _is_reordered(rows: list[int], others: list[int]) -> bool:
    known = set(rows)
    moved = sum(other != row and other in known for row, other in zip(rows, others, strict=False))
    return mostly_distinct(rows) and moved > len(rows) // 10


def _is_kept(rows: list[int], others: list[int]) -> bool:
    """Whether a column is unchanged that varies too often to stay so under a shuffle."""
    changes = sum(row != following for row, following in itertools.pairwise(rows))
    return changes >= max(4, len(rows) / 4) and all(row == other for row, other in zip(rows, others, strict=False))


def _is_near(rows: list[Any], others: list[Any]) -> bool:
    """Whether each row is nearer to the other reading's at its place than to that one's neighbours."""
    count = min(len(rows), len(others))
    arrays = [*rows[:count], *others[:count]]
    if count < 8 or any(each is None or each.dtype.kind not in "iuf" or each.shape != rows[0].shape for each in arrays):
        return False
    one, other = np.array(arrays, dtype=np.float64).reshape(2, count, -1)
    near, before, after = (np.abs(one - np.roll(other, shift, 0)).sum(1) for shift in (0, 1, -1))
    return bool((near < np.minimum(before, after)).all())
