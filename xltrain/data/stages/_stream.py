"""`Stream`, which chains the stages, and `SeekingStream`, which also knows its position."""

from __future__ import annotations

import mmap
import multiprocessing.context
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Integral, Real
from operator import itemgetter
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from xltrain.data.scope import DataRank, current_data_rank, engine_is_reading
from xltrain.data.stages import _batching, _items
from xltrain.data.stages._buffers import Batch, Shuffle, Sort
from xltrain.data.stages._functions import Filter, FlatMap, Map
from xltrain.data.stages._manifest import encoded_manifest
from xltrain.data.stages._migration import own_position
from xltrain.data.stages._mixing import Repeat
from xltrain.data.stages._origins import current_reader
from xltrain.data.stages._packing import Pack
from xltrain.data.stages._padding import Padder, Width
from xltrain.data.stages._position import Cursor, Position, signature
from xltrain.data.stages._probe import find_hidden_state
from xltrain.data.stages._replayed import Replayed, Step
from xltrain.data.stages._samples import Length, measure
from xltrain.data.stages._seeding import Seeder
from xltrain.data.stages._stage import Stage
from xltrain.errors import ConfigError


class Stream(IterableDataset[Any]):
    """A chain of stages, begun by `records`, `source`, `stream` or `mix`.

    Each method returns a longer chain and leaves this one as it is. Nothing is read until the stream is iterated,
    and it can be iterated any number of times.
    """

    def __init__(self, last: Stage) -> None:
        self._last = last
        self._pass_index: int | None = None
        self._passes_begun = 0
        self._parent_share = DataRank()

    def map(self, function: Callable[[Any], Any], *, random: bool = True, stateful: bool = False) -> Stream:
        """Replace each item by `function(item)`.

        In a chain that resumes by position, the global generators are seeded for each call. `random=False` promises
        that the function draws nothing from them, and saves that time. `stateful=True` says that its result depends
        on earlier items, so that a resume must replay the pass.
        """
        stage = Map(self._last, _function("map", function), random, stateful)
        return self._then(stage, Step(partial(_items.mapped, function=function)))

    def flat_map(
        self, function: Callable[[Any], Iterable[Any]], *, random: bool = True, stateful: bool = False
    ) -> Stream:
        """Replace each item by all that `function(item)` yields. `random` and `stateful` are as in `map`."""
        stage = FlatMap(self._last, _function("flat_map", function), random, stateful)
        return self._then(stage, Step(partial(_items.flattened, function=function, divided=self._divides_itself)))

    def filter(self, keep: Callable[[Any], object], *, random: bool = True, stateful: bool = False) -> Stream:
        """Keep the items for which `keep(item)` is true. `random` and `stateful` are as in `map`."""
        stage = Filter(self._last, _function("filter", keep), random, stateful)
        return self._then(stage, Step(partial(_items.filtered, keep=keep)))

    def shuffle(self, buffer: int) -> Stream:
        """Draw at random from a `buffer` of that many items, differently in each pass."""
        buffer = _count("shuffle(buffer)", buffer)
        return self._then(Shuffle(self._last, buffer), Step(partial(_items.shuffled, buffer=buffer), seeded=True))

    def sort(self, window: int, key: Length = None) -> Stream:
        """Sort each `window` items, shortest first. `key` is a field or a function; by default the longest sequence."""
        window, length = _count("sort(window)", window), partial(measure, key)
        stage = Sort(self._last, window, length, random=callable(key))
        return self._then(stage, Step(partial(_items.sorted_in_windows, window=window, key=length)))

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
        `length` measures a sample, as `key` does in `sort`. `drop_last` leaves out batches that are not full.
        Rows from `pack` become a `Packed` instead of a list, and the last one is filled up with padding.
        """
        grouping = _grouping(size, budget, buckets, partial(measure, length), multiple_of, drop_last)
        last = self._last
        if isinstance(last, Pack) and last.rows is None and grouping.only_counts and not drop_last:
            return chain_of(Pack(last.input, last.length, last.separator, rows=grouping.size))
        return self._then(Batch(last, grouping), Step(grouping))

    def pad(self, value: float | Mapping[Any, float] = 0, *, to: Width | Mapping[Any, Width] | None = None) -> Stream:
        """Turn each list of samples into a `Padded`. Sequences are padded along their first axis with `value`.

        They grow to the bucket's length, or without buckets to the batch's longest. `to` replaces that length by a
        number, or by a function of it. `value` and `to` may be dicts, by field.
        """
        for rule in to.values() if isinstance(to, Mapping) else [to]:
            if rule is not None and not callable(rule):
                _count("pad(to)", rule)
        padder = Padder(value, to)
        return self._then(Map(self._last, padder.pad, random=False), Step(padder))

    def pack(self, length: int, separator: int | None = None) -> Stream:
        """Join sequences of token ids, each followed by any `separator`, and cut them into rows of `length`.

        No token is dropped: the last row is padded. Follow it with `batch` to get `Packed` batches.
        """
        if separator is not None and (isinstance(separator, bool) or not isinstance(separator, Integral)):
            raise ConfigError(f"pack(separator={separator!r}) must be one token's id, such as the end-of-text token's.")
        return chain_of(Pack(self._last, _count("pack(length)", length), separator and int(separator)))

    def repeat(self, times: int | None = None) -> Stream:
        """Read the chain so far that many `times`, or for ever. Whatever it shuffles, it shuffles anew each round."""
        if times is not None:
            times = _count("repeat(times)", times)
        return chain_of(Repeat(self._last, times))

    def set_epoch(self, pass_index: int) -> None:
        """Choose the order of the next pass by its number, `pass_index`. The engine calls this."""
        self._pass_index = pass_index
        self._last.set_epoch(pass_index)

    def __iter__(self) -> Iterator[Any]:
        share = self._share()
        start = self._start(share)
        self._count_pass(start)
        if isinstance(self._last, Replayed):
            return self._last.items(start.lane(share, Seeder(borrows=False)))
        return map(itemgetter(1), Cursor(self._last, start, share, restore_rng=True).entries())

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask for its rank.
        return {**self.__dict__, "_parent_share": current_data_rank()}

    @property
    def _divides_itself(self) -> bool:
        return self._last.divides_itself

    def _then(self, stage: Stage, step: Step) -> Stream:
        """A chain that is replayed takes the `step`, and any other the `stage`."""
        if isinstance(self._last, Replayed):
            return Stream(self._last.then(step))
        return chain_of(stage)

    def _share(self) -> DataRank:
        share = current_data_rank()
        if _in_plain_worker() and share == DataRank():
            return self._parent_share
        return share

    def _start(self, share: DataRank) -> Position:
        """The beginning of the next pass."""
        # Copies of a chain that nothing divides must stay alike, so that the engine can tell that they are copies.
        divided = any(stage.divides_itself for stage in self._last.walk())
        reader, readers = current_reader(share) if divided and not isinstance(self._last, Replayed) else (0, 1)
        salt = 0
        if self._pass_index is None:
            worker = get_worker_info()
            # Workers that are started for each pass can't count the passes, but torch gives them a new seed.
            salt = self._passes_begun + (0 if worker is None else worker.seed)
        return Position(signature(self._last), reader, readers, share.seed, self._pass_index, salt)

    def _count_pass(self, start: Position) -> None:
        self._passes_begun += 1
        if _in_plain_worker() and start.pass_index is not None:
            # The loop's `set_epoch` doesn't reach persistent workers, so they count on by themselves.
            self._pass_index = start.pass_index + 1


class SeekingStream(Stream):
    """A chain whose data all comes from `records` or from `source(seek=True)`. It resumes by position."""

    def __init__(self, last: Stage) -> None:
        super().__init__(last)
        self._position: Position | None = None
        """Where the latest pass stood when it was last asked, or where a loaded state says that the next begins."""
        self._reading = last
        """The chain of that pass, which after a resume may have the seeds of the chain that began it."""
        self._manifest: tuple[Stage, str] | None = None
        self._cursor: Cursor | None = None
        self._loaded_by: int | None = None
        """The process that has loaded a state, until a pass begins from it."""
        self._read_by_workers = mmap.mmap(-1, 1)
        """A byte that forked workers share with this process."""

    def state_dict(self) -> dict[str, Any]:
        """This reader's position after the last item that it gave: a few numbers and strings, and none of the data."""
        if self._read_by_workers[0] and get_worker_info() is None:
            raise ConfigError(_WORKERS_HAVE_COPIES)
        if self._position is None:
            return self._with_manifest(self._start(self._share()), self._last)
        if self._cursor is not None:
            if not self._cursor.is_between_items:
                raise ConfigError(_IN_MID_ITEM)
            self._position.advance(self._cursor.take_delta())
        return self._with_manifest(self._position, self._reading)

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Make the next iteration give the rest of the saved pass, unless `set_epoch` chooses another.

        `state` is what `state_dict` gave on this process. With another number of processes, it is the list of what
        it gave on all of them, and what they had left is dealt anew. So it is after a change of files or corpora.
        """
        share = self._share()
        reading, position = own_position(self._last, state, *current_reader(share), share)
        if position.stages and (finding := find_hidden_state(self._last)):
            raise ConfigError(f"The stream cannot resume by position: {finding}.")
        self._reading, self._position = reading, position
        self._cursor, self._loaded_by = None, os.getpid()
        if self._pass_index is None:
            self._pass_index = self._position.pass_index

    def set_epoch(self, pass_index: int) -> None:
        """Choose the order of the next pass by its number, `pass_index`. The engine calls this."""
        super().set_epoch(pass_index)
        if self._position is not None and (self._position.pass_index or 0) != pass_index:
            self._position, self._cursor, self._loaded_by = None, None, None

    def __iter__(self) -> Iterator[Any]:
        share = self._share()
        if self._loaded_by not in (None, os.getpid()):
            raise ConfigError(_WORKERS_HAVE_COPIES)
        if self._position is None or self._loaded_by is None:
            if self._position is not None and self._pass_index not in (None, self._position.pass_index):
                self._last.set_epoch(self._pass_index or 0)  # A loaded state has told the data of another pass.
            self._reading, self._position = self._last, self._start(share)
        elif self._position.pass_index is not None:
            self._last.set_epoch(self._position.pass_index)
        elif get_worker_info() is None:
            self._passes_begun = self._position.salt
        self._count_pass(self._position)
        self._read_by_workers[0] = get_worker_info() is not None
        self._cursor, self._loaded_by = Cursor(self._reading, self._position, share, restore_rng=True), None
        return map(itemgetter(1), self._cursor.entries())

    def __getstate__(self) -> dict[str, Any]:
        if multiprocessing.context.get_spawning_popen() is not None:
            self._read_by_workers[0] = True
        state = {**super().__getstate__(), "_cursor": None, "_read_by_workers": None}
        if self._loaded_by is None:
            state["_position"] = None
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _read_by_workers=mmap.mmap(-1, 1))

    def _with_manifest(self, position: Position, last: Stage) -> dict[str, Any]:
        if self._manifest is None or self._manifest[0] is not last:
            self._manifest = last, encoded_manifest(last)
        return {**position.to_dict(), "manifest": self._manifest[1]}


_IN_MID_ITEM = (
    "The stream failed or was interrupted while it made an item, so a state from now would lose records. Keep the "
    "last state that you saved. To stop on a signal, set a flag in its handler, and call state_dict() in the loop."
)
_WORKERS_HAVE_COPIES = (
    "A DataLoader's workers read copies of the stream, so its own state_dict() and load_state_dict() don't reach "
    "them. Train with xltrain's Engine, use torchdata's StatefulDataLoader and its state_dict(), or set num_workers=0."
)


def chain_of(last: Stage) -> Stream:
    if last.seekable:
        return SeekingStream(last)
    return Stream(last)


def last_stage(data: Any) -> Stage | None:
    """The end of the chain, if `data` is one or is a DataLoader over one."""
    if isinstance(data, DataLoader):
        data = data.dataset
    if isinstance(data, Stream):
        return data._last
    return None


def _in_plain_worker() -> bool:
    return get_worker_info() is not None and not engine_is_reading()


def _grouping(
    size: Any, budget: float | None, buckets: Any, length: Callable[[Any], Any], multiple_of: Any, drop_last: bool
) -> _batching.Grouping:
    if size is None and budget is None:
        raise ConfigError("batch() needs a size or a budget, as in batch(32) or batch(budget=4000).")
    if size is not None:
        size = _count("batch(size)", size)
    if budget is not None and not (isinstance(budget, Real) and 0 < float(budget) < float("inf")):
        raise ConfigError(f"batch(budget={budget!r}) must be a number above 0, such as 4000.")
    shapes = None
    if buckets is not None:
        shapes = _batching.bucket_shapes(_widths(buckets), size, budget, _count("batch(multiple_of)", multiple_of))
    elif multiple_of != 1:
        raise ConfigError(f"batch(multiple_of={multiple_of!r}) rounds the rows of buckets. Give buckets too.")
    elif budget is not None and drop_last:
        raise ConfigError("batch(drop_last=True) needs batches of a known size. Give buckets, or no budget.")
    return _batching.Grouping(size, budget, shapes, length, drop_last)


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
