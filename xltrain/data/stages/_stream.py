"""`Stream`, which chains the stages, and the two ways to begin one."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from xltrain.data import _share
from xltrain.data._share import Share, current_share
from xltrain.data.stages import _batching, _items
from xltrain.data.stages._origins import Borrowed, Divided, Reading
from xltrain.data.stages._padding import Padder, Width
from xltrain.data.stages._samples import Length, measure
from xltrain.errors import ConfigError


def source(sequence: Any, *, shuffle: bool = False, seed: int = 0) -> Stream:
    """Begin a stream with a list of samples or files, or anything else that has a length and takes an index.

    Each worker of each process reads its own part, and nothing is repeated to even the parts out. `shuffle` deals
    the items anew in each pass. `seed` is mixed with the engine's, for this and all later stages.
    """
    if isinstance(sequence, (str, bytes, os.PathLike)):
        raise ConfigError(f"source() needs a list, but got the one path {sequence!r}. Use source(sorted(glob(...))).")
    indexed = hasattr(sequence, "__len__") and hasattr(sequence, "__getitem__")
    if not indexed or isinstance(sequence, (Mapping, IterableDataset)):
        raise ConfigError(
            f"source() needs a sequence, which is in the same order on all processes, but got a "
            f"{type(sequence).__name__}. Use source(sorted(...)), or stream(...) for what can only be iterated."
        )
    return Stream(Divided(sequence, shuffle), seed)


def stream(iterable: Iterable[Any] | Callable[[], Iterable[Any]], *, seed: int = 0) -> Stream:
    """Begin a stream with your own iterable, or with a function that makes one for each pass. It is not divided."""
    if isinstance(iterable, (str, bytes)) or not (isinstance(iterable, Iterable) or callable(iterable)):
        raise ConfigError(
            f"stream() needs an iterable or a function that returns one, but got {iterable!r:.60}. "
            "For a list of files or a map-style dataset, use source(...)."
        )
    return Stream(Borrowed(iterable), seed)


@dataclass(frozen=True)
class _Stage:
    run: Callable[..., Iterator[Any]]
    seeded: bool = False


class Stream(IterableDataset[Any]):
    """A chain of stages, begun by `source` or `stream`. Each method returns a longer chain and leaves this one as is.

    Nothing is read until the stream is iterated, and it can be iterated any number of times.
    """

    def __init__(self, origin: Divided | Borrowed, seed: int, stages: tuple[_Stage, ...] = ()) -> None:
        self._origin = origin
        self._seed = seed
        self._stages = stages
        self._pass_index: int | None = None
        self._parent_share = Share()

    def map(self, function: Callable[[Any], Any]) -> Stream:
        """Replace each item by `function(item)`."""
        return self._then(partial(_items.mapped, function=_function("map", function)))

    def flat_map(self, function: Callable[[Any], Iterable[Any]]) -> Stream:
        """Replace each item by all that `function(item)` yields, such as a file by its records."""
        return self._then(partial(_items.flattened, function=_function("flat_map", function)))

    def filter(self, keep: Callable[[Any], object]) -> Stream:
        """Keep the items for which `keep(item)` is true."""
        return self._then(partial(_items.filtered, keep=_function("filter", keep)))

    def shuffle(self, buffer: int) -> Stream:
        """Draw at random from a buffer of that many items, differently in each pass."""
        return self._then(partial(_items.shuffled, buffer=_count("shuffle(buffer)", buffer)), seeded=True)

    def sort(self, window: int, key: Length = None) -> Stream:
        """Sort each `window` items, shortest first. `key` is a field or a function; by default the longest sequence."""
        window = _count("sort(window)", window)
        return self._then(partial(_items.sorted_in_windows, window=window, key=partial(measure, key)))

    def batch(
        self,
        size: int | None = None,
        *,
        budget: float | None = None,
        buckets: Sequence[int] | None = None,
        length: Length = None,
        multiple_of: int = 1,
        drop_last: bool = False,
    ) -> Stream:
        """Group samples into lists of at most `size`, and of at most `budget` once padded (rows times longest).

        With `buckets`, a list of lengths, a sample joins the shortest bucket that holds it, and `pad` gives all
        batches of a bucket one shape. Its rows are rounded down to a `multiple_of`, if there are that many.
        `length` measures a sample, as `key` does in `sort`.
        """
        if size is None and budget is None:
            raise ConfigError("batch() needs a size or a budget, as in batch(32) or batch(budget=4000).")
        if size is not None:
            size = _count("batch(size)", size)
        if budget is not None and not (isinstance(budget, Real) and 0 < float(budget) < float("inf")):
            raise ConfigError(f"batch(budget={budget!r}) must be a number above 0, such as 4000.")
        measured = partial(measure, length)
        if buckets is not None:
            shapes = _batching.bucket_shapes(_widths(buckets), size, budget, _count("batch(multiple_of)", multiple_of))
            return self._then(partial(_batching.by_bucket, shapes=shapes, length=measured, drop_last=drop_last))
        if multiple_of != 1:
            raise ConfigError(f"batch(multiple_of={multiple_of!r}) rounds the rows of buckets. Give buckets too.")
        if budget is None:
            assert size is not None
            return self._then(partial(_batching.by_count, size=size, drop_last=drop_last))
        if drop_last:
            raise ConfigError("batch(drop_last=True) needs batches of a known size. Give buckets, or no budget.")
        return self._then(partial(_batching.by_budget, budget=budget, size=size, length=measured))

    def pad(self, value: float | Mapping[Any, float] = 0, *, to: Width | Mapping[Any, Width] | None = None) -> Stream:
        """Turn each list of samples into a `Padded`. Sequences are padded along their first axis with `value`.

        They grow to the bucket's length, or without buckets to the batch's longest. `to` replaces that length by a
        number, or by a function of it. `value` and `to` may be dicts, by field.
        """
        for rule in to.values() if isinstance(to, Mapping) else () if to is None else (to,):
            if not callable(rule):
                _count("pad(to)", rule)
        return self._then(Padder(value, to))

    def set_epoch(self, pass_index: int) -> None:
        """Choose the order of the next pass. The engine calls this."""
        self._pass_index = pass_index
        self._origin.set_epoch(pass_index)

    def __iter__(self) -> Iterator[Any]:
        reading = self._begin()
        flow = self._origin.read(reading)
        for position, stage in enumerate(self._stages):
            if stage.seeded:
                flow = stage.run(flow, seed=reading.own_seed(position, self._origin.reader(reading)))
            else:
                flow = stage.run(flow)
        return flow

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask for its rank.
        return {**self.__dict__, "_parent_share": current_share()}

    @property
    def _divides_itself(self) -> bool:
        return self._origin.divides_itself

    def _begin(self) -> Reading:
        share, pass_index = current_share(), self._pass_index
        if get_worker_info() is not None and _share._current is None:  # A worker of a plain PyTorch loop.
            if share == Share():
                share = self._parent_share
            if pass_index is not None:
                # The loop's `set_epoch` doesn't reach persistent workers, so they count on by themselves.
                self._pass_index = pass_index + 1
        return Reading(share, self._seed, pass_index)

    def _then(self, run: Callable[..., Iterator[Any]], seeded: bool = False) -> Stream:
        return Stream(self._origin, self._seed, (*self._stages, _Stage(run, seeded)))


def _count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ConfigError(f"{name[:-1]}={value!r}) must be a whole number of at least 1.")
    return int(value)


def _widths(buckets: Any) -> list[int]:
    widths = list(buckets) if isinstance(buckets, Iterable) else []
    if not widths or not all(isinstance(width, Integral) and int(width) > 0 for width in widths):
        raise ConfigError(f"batch(buckets={buckets!r}) must list whole lengths above 0, such as [128, 256, 512].")
    return [int(width) for width in widths]


def _function(stage: str, function: Any) -> Any:
    if not callable(function):
        raise ConfigError(f"{stage}() needs a function of one item, but got {function!r:.60}.")
    return function
