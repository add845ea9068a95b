"""The first stages of a seekable chain: the `Records` of files, and the `Indices` of a sequence.

They decide which reader gets which data. A reader gets whole files where that will do, and else every n-th record.
"""

from __future__ import annotations

import functools
import heapq
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

import torch

from xltrain._utils.random_state import derive
from xltrain.data.stages.bad_records import RecordOrigin, SkipPolicy
from xltrain.data.stages.files import File
from xltrain.data.stages.formats import fetch_records, read_records, record_location
from xltrain.data.stages.seeding import permutation
from xltrain.data.stages.stage import Entry, Key, ReadContext, Stage, StageState, StateDict, split_evenly
from xltrain.errors import DataError

_FETCH_THREADS = 4
_FINGERPRINTED_ITEMS = 1000
_SMALL_CORPUS_BYTES, _SMALL_CORPUS_FILES = 2**24, 64
"""Every reader can afford to go through a corpus within both limits, so it is sharded exactly, by record."""
_MAX_IMBALANCE = 0.02
"""The share of a corpus that may be unread when each reader has read an equal part of it."""


class FileSlice(NamedTuple):
    """The records of a file with `number % stride == phase` that follow the record with the key `after`."""

    file: int
    phase: int = 0
    stride: int = 1
    after: Key | None = None

    def count_up_to(self, key: Key | None) -> int:
        """How many records with this phase the file has up to the one with `key`."""
        return 0 if key is None else key[1] // self.stride + 1


class Records(Stage):
    """`records(...)`. Each reader goes through a list of `FileSlice`s.

    Key: `(file number, record number, ...)`, followed by whatever the format needs to seek to the record.
    State: how many slices are "finished", how many "records" those had, and the key of the "last" record. The list
    itself follows from the seed, and is saved as "pieces" only after a resharding.
    """

    def __init__(self, files: list[File], shuffle: bool, seed: int, skip_policy: SkipPolicy | None = None) -> None:
        self.files = files
        self.shuffle = shuffle
        self.seed = derive(seed)
        self.sizes = tuple(file.size for file in files)
        self.aliases: list[int] | None = None
        """The numbers that the files had when the pass began, if files have been added or removed since."""
        self._skip_policy = skip_policy
        self._fingerprint = derive([(file.short_name, file.size, file.format) for file in files])

    def describe(self) -> str:
        return f"Records({len(self.files)} files {self._fingerprint:08x}, shuffle={self.shuffle}, seed {self.seed:08x})"

    def read(self, context: ReadContext, state: StageState) -> Iterator[Entry]:
        updates = state.updates
        counter = self._skip_policy and context.skip_counters[self._skip_policy]
        remaining, records = self._remaining(context, state.saved), state.saved.get("records", 0)
        if counter:
            counter.begin_at(records + sum(part.count_up_to(part.after) for part in remaining))
        for finished, part in enumerate(remaining, state.saved.get("finished", 0) + 1):
            file, entry = self.files[part.file], (part.after, None)
            if counter:
                entries = counter.counting(read_records(file, *part, on_bad=counter.skip_unparsed))
            else:
                entries = read_records(file, *part)
            for entry in entries:
                updates["last"] = entry[0]
                yield entry
            records += part.count_up_to(entry[0])
            updates.update(finished=finished, records=records, last=None)
        if counter:
            counter.finish()

    def rebuild(self, context: ReadContext, keys: Sequence[Key]) -> list[Any]:
        by_file = [list(own) for _, own in groupby(sorted(set(keys)), key=lambda key: key[0])]
        found: dict[Key, Any] = {}
        # Waiting for storage and decompressing release the GIL. A stuck thread of this pool does not block the exit.
        with ThreadPool(min(len(by_file), _FETCH_THREADS)) as pool:
            for records in pool.imap(self._fetch, by_file):
                found.update(records)
        return [found[key] for key in keys]

    def reshard(self, context: ReadContext, states: Sequence[StateDict | None], readers: int) -> list[StateDict]:
        remaining = []
        for reader, saved in enumerate(states):
            if saved is not None:
                remaining += self._remaining(replace(context, reader=reader), saved)
        return [
            {"pieces": [tuple(part) for part in _shard_slices(remaining, shard, readers)]} for shard in range(readers)
        ]

    def seed_key(self, key: Key) -> object:
        return key[:2] if self.aliases is None else (self.aliases[key[0]], key[1])

    def origin(self, key: Key) -> RecordOrigin | None:
        return RecordOrigin(record_location(self.files[key[0]], key), self._skip_policy)

    def _fetch(self, keys: list[Key]) -> dict[Key, Any]:
        file = self.files[keys[0][0]]
        records = fetch_records(file, keys)
        if len(records) < len(keys):
            raise DataError(f"{file.name} has fewer records than when the position was saved. Restore the file.")
        return dict(zip(keys, records, strict=True))

    def _remaining(self, context: ReadContext, saved: StateDict) -> list[FileSlice]:
        """What this reader has still to read."""
        if "pieces" in saved:
            slices = [FileSlice(*part) for part in saved["pieces"]]
        elif context.rounds and context.balance_by_size and context.readers > 1:
            slices = self._shard_by_size(context)
        else:
            slices = self._shard_by_count(context)
        slices = slices[saved.get("finished", 0) :]
        if saved.get("last"):
            slices[0] = slices[0]._replace(after=saved["last"])
        return slices

    def _shard_by_count(self, context: ReadContext) -> list[FileSlice]:
        """Every n-th file. Before a `repeat`, the files that are left over are shared by record."""
        count, shard, readers = len(self.sizes), context.shard, context.readers
        whole = count - count % readers if context.rounds else count
        files: Sequence[int] = range(count)
        if self.shuffle:
            files = _shuffled_order(self, context, count, whole, readers).tolist()
        return shard_files(files[:whole], shard, readers) + shard_files(files[whole:], shard, readers)

    def _shard_by_size(self, context: ReadContext) -> list[FileSlice]:
        """For a `repeat`: a reader with less to read would begin its next round while others have unread records."""
        count = len(self.sizes)
        if not self.shuffle:
            return _balanced_shards(tuple(range(count)), self.sizes, context.readers)[context.shard]
        order = tuple(permutation(count, context.sharding_seed(self)).tolist())
        own = _balanced_shards(order, self.sizes, context.readers)[context.shard]
        return [
            own[index] for index in permutation(len(own), derive(context.shared_seed(self), context.shard)).tolist()
        ]


class Indices(Stage):
    """The indices of the sequence in `source(seek=True)`; a `Lookup` follows it. An index is its own key.

    A reader takes every n-th offset into the pass's order of the indices.
    State: how many it has "read". After a resharding, also its "ranges" of offsets, and the number of
    "first_readers" of the pass, on which the order depends.
    """

    def __init__(self, items: Any, shuffle: bool, seed: int) -> None:
        self.seed = derive(seed)
        self._items = items
        self._shuffle = shuffle

    def describe(self) -> str:
        items = f"{len(self._items)} items{_fingerprint(self._items)}"
        return f"Indices({items}, shuffle={self._shuffle}, seed {self.seed:08x})"

    def set_epoch(self, pass_index: int) -> None:
        forward_set_epoch(self._items, pass_index)

    def read(self, context: ReadContext, state: StageState) -> Iterator[Entry]:
        updates, count = state.updates, state.saved.get("read", 0)
        for index in self._indices(context, state.saved):
            count += 1
            updates["read"] = count
            yield index, index

    def rebuild(self, context: ReadContext, keys: Sequence[Key]) -> list[Any]:
        return list(keys)

    def reshard(self, context: ReadContext, states: Sequence[StateDict | None], readers: int) -> list[StateDict]:
        remaining: list[range] = []
        first_readers = context.readers
        for reader, saved in enumerate(states):
            if saved is not None:
                remaining += self._remaining(replace(context, reader=reader), saved)
                first_readers = saved.get("first_readers", first_readers)
        new_states = []
        for own in split_evenly(range(sum(map(len, remaining))), readers):
            ranges = _slice_ranges(remaining, own[0], own[-1] + 1) if own else []
            new_states.append({"ranges": [(r.start, r.stop, r.step) for r in ranges], "first_readers": first_readers})
        return new_states

    def _remaining(self, context: ReadContext, saved: StateDict) -> list[range]:
        size = len(self._items)
        ranges = [range(*each) for each in saved.get("ranges", [(context.shard, size, context.readers)])]
        return _slice_ranges(ranges, saved.get("read", 0), size)

    def _indices(self, context: ReadContext, saved: StateDict) -> Iterator[int]:
        if not self._shuffle:
            for offsets in self._remaining(context, saved):
                yield from offsets
            return
        size = len(self._items)
        order = _shuffled_order(self, context, size, size, saved.get("first_readers", context.readers))
        for offsets in self._remaining(context, saved):
            for start in range(0, len(offsets), 1024):
                chunk = offsets[start : start + 1024]
                yield from order[chunk.start : chunk.stop : chunk.step].tolist()


def forward_set_epoch(data: object, pass_index: int) -> None:
    """Call `set_epoch` on the user's dataset or iterable, if it has that method."""
    set_epoch = getattr(data, "set_epoch", None)
    if callable(set_epoch) and not isinstance(data, type):
        set_epoch(pass_index)


def shard_files(files: Sequence[int], shard: int, readers: int) -> list[FileSlice]:
    """One reader's shard of the files with these numbers."""
    if len(files) >= readers:
        return [FileSlice(file) for file in files[shard::readers]]
    return _shard_slices([FileSlice(file) for file in files], shard, readers)


def _shard_slices(slices: list[FileSlice], shard: int, readers: int) -> list[FileSlice]:
    """Every n-th slice; or, if there are fewer slices than readers, every n-th record of one of them."""
    if not slices or len(slices) >= readers:
        return slices[shard::readers]
    offset, which = divmod(shard, len(slices))
    sharers = len(range(which, readers, len(slices)))
    shared = slices[which]
    return [shared._replace(phase=shared.phase + offset * shared.stride, stride=shared.stride * sharers)]


@functools.lru_cache(maxsize=32)
def _balanced_shards(order: tuple[int, ...], sizes: tuple[int | None, ...], readers: int) -> list[list[FileSlice]]:
    """Each reader's slices of the files in `order`, such that all have about the same number of bytes to read."""
    known = [size for size in sizes if size]
    if len(order) <= _SMALL_CORPUS_FILES and sum(known) <= _SMALL_CORPUS_BYTES:
        # The phases rotate, or the first readers would get the leftover records of every file.
        return [[FileSlice(file, (shard + file) % readers, readers) for file in order] for shard in range(readers)]
    weights = [size or (sum(known) / len(known) if known else 1) for size in sizes]
    whole = len(order) - len(order) % readers
    shards = [shard_files(order[:whole], n, readers) + shard_files(order[whole:], n, readers) for n in range(readers)]
    max_weight = mean = sum(weights) / readers
    # This ends at the latest when all readers share each file.
    while sum(max(_total_weight(shard, weights) - mean, 0) for shard in shards) > _MAX_IMBALANCE * mean * readers:
        shards = _largest_first(order, weights, readers, max_weight)
        max_weight /= 1.5
    return shards


def _total_weight(slices: list[FileSlice], weights: Sequence[float]) -> float:
    return sum(weights[part.file] / part.stride for part in slices)


def _largest_first(
    order: Sequence[int], weights: Sequence[float], readers: int, max_weight: float
) -> list[list[FileSlice]]:
    """Cut the files into slices of at most `max_weight`, and give each to the reader that has the least so far."""
    strides = {file: min(math.ceil(weights[file] / max_weight), readers) for file in order}
    slices = [FileSlice(file, phase, stride) for file, stride in strides.items() for phase in range(stride)]
    loads, owners = [(0.0, shard) for shard in range(readers)], {}
    for part in sorted(slices, key=lambda part: -weights[part.file] / part.stride):
        load, owners[part] = loads[0]
        heapq.heapreplace(loads, (load + weights[part.file] / part.stride, owners[part]))
    shards: list[list[FileSlice]] = [[] for _ in range(readers)]
    for part in slices:
        shards[owners[part]].append(part)
    return shards


def _shuffled_order(stage: Stage, context: ReadContext, size: int, sharded: int, readers: int) -> torch.Tensor:
    """A pass's permutation of `range(size)`. Each reader takes every n-th of its first `sharded` numbers.

    Readers may be in different rounds or have different salts, so those only reorder each shard within itself.
    """
    order = permutation(size, context.sharding_seed(stage))
    if context.salt or any(context.rounds):
        for shard in range(min(readers, sharded)):
            own = order[shard:sharded:readers]
            order[shard:sharded:readers] = own[permutation(len(own), derive(context.shared_seed(stage), shard))]
    return order


def _slice_ranges(ranges: list[range], start: int, stop: int) -> list[range]:
    """The slice `[start:stop]` of the concatenated ranges."""
    kept = []
    for each in ranges:
        kept.append(each[max(start, 0) : max(stop, 0)])
        start, stop = start - len(each), stop - len(each)
    return [each for each in kept if each]


def _fingerprint(items: Any) -> str:
    """A fingerprint of a list of names or numbers, since an unsorted `glob` may give another order on a resume."""
    if type(items) not in (list, tuple):
        return ""
    sample = items[:: len(items) // _FINGERPRINTED_ITEMS + 1]
    names = [str(each) for each in sample if isinstance(each, (str, os.PathLike, int))]
    # Leave the common folder out, as the files may have been moved. `commonpath` would refuse names that are no paths.
    common = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071
    return f" {derive([name[common:][-200:] for name in names]):08x}"
