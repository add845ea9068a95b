"""The two beginnings of a chain that resumes by position: the records of files, and a sequence's indices."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from multiprocessing.pool import ThreadPool
from typing import Any

import torch

from xltrain._utils.random_state import derive
from xltrain.data.stages import _formats
from xltrain.data.stages._files import File
from xltrain.data.stages._notes import Notes, State
from xltrain.data.stages._origins import forward_epoch
from xltrain.data.stages._seeding import permutation
from xltrain.data.stages._shards import Piece, even_parts, own_pieces, part_of
from xltrain.data.stages._skipping import Origin, Skipping
from xltrain.data.stages._stage import Entry, Key, Lane, Stage, cut
from xltrain.errors import DataError

_FILES_AT_ONCE = 4
_NAMES_COMPARED = 1000


class Records(Stage):
    """Each reader has a list of pieces. Its state is how many it has finished, and the key of its last record."""

    def __init__(self, files: list[File], shuffle: bool, seed: int, skipping: Skipping | None = None) -> None:
        self.seed = derive(seed)
        self._files = files
        self._skipping = skipping
        self._shuffle = shuffle
        self.sizes = tuple(file.size for file in files)
        self.aliases: list[int] | None = None
        """The numbers that the files had when the pass began, if files have come or gone since."""
        self._contents = derive([(file.short_name, file.size, file.format) for file in files])

    def describe(self) -> str:
        return f"Records({len(self._files)} files {self._contents:08x}, shuffle={self._shuffle}, seed {self.seed:08x})"

    def read(self, lane: Lane, notes: Notes) -> Iterator[Entry]:
        written = notes.written
        tally = self._skipping and lane.skips.tally(self._skipping)
        read = partial(tally.read, _formats.read) if tally else _formats.read
        for finished, piece in enumerate(self._left(lane, notes.saved), notes.saved.get("finished", 0) + 1):
            file = self._files[piece.file]
            for entry in read(file, *piece):
                written["last"] = entry[0]
                yield entry
            written.update(finished=finished, last=None)
        if tally:
            tally.finish()

    def rebuild(self, lane: Lane, keys: Sequence[Key]) -> list[Any]:
        by_file = [list(own) for _, own in groupby(sorted(set(keys)), key=lambda key: key[0])]
        found: dict[Key, Any] = {}
        # Waiting for storage and decompressing need no interpreter lock. A stuck thread of this pool holds up no exit.
        with ThreadPool(min(len(by_file), _FILES_AT_ONCE)) as pool:
            for records in pool.imap(self._fetch, by_file):
                found.update(records)
        return [found[key] for key in keys]

    def reshard(self, lane: Lane, states: Sequence[State | None], readers: int) -> list[State]:
        pieces = []
        for reader, state in enumerate(states):
            if state is not None:
                pieces += self._left(replace(lane, reader=reader), state)
        return [{"pieces": [tuple(piece) for piece in part_of(pieces, turn, readers)]} for turn in range(readers)]

    def seed_key(self, key: Key) -> object:
        return key[:2] if self.aliases is None else (self.aliases[key[0]], key[1])

    @property
    def files(self) -> list[File]:
        return self._files

    @property
    def shuffle(self) -> bool:
        return self._shuffle

    def origin(self, key: Key) -> Origin | None:
        return Origin(_formats.place(self._files[key[0]], key), self._skipping)

    def _fetch(self, keys: list[Key]) -> dict[Key, Any]:
        file = self._files[keys[0][0]]
        records = _formats.fetch(file, keys)
        if len(records) < len(keys):
            raise DataError(f"{file.name} has fewer records than when the position was saved. Restore the file.")
        return dict(zip(keys, records, strict=True))

    def _pieces(self, lane: Lane, state: State) -> list[Piece]:
        if "pieces" in state:
            return [Piece(*piece) for piece in state["pieces"]]
        if lane.rounds and lane.evens_rounds and lane.readers > 1:
            return self._even_part(lane)
        count = whole = len(self.sizes)
        if lane.rounds:
            whole -= count % lane.readers
        files: Sequence[int] = range(count)
        if self._shuffle:
            files = _order(self, count, whole, lane, lane.readers).tolist()
        return own_pieces(files[:whole], lane.turn, lane.readers) + own_pieces(files[whole:], lane.turn, lane.readers)

    def _even_part(self, lane: Lane) -> list[Piece]:
        """A reader with less to read would begin its next round while the others still have unread records."""
        count = len(self.sizes)
        if not self._shuffle:
            return even_parts(tuple(range(count)), self.sizes, lane.readers)[lane.turn]
        order = tuple(permutation(count, lane.division_seed(self)).tolist())
        own = even_parts(order, self.sizes, lane.readers)[lane.turn]
        return [own[place] for place in permutation(len(own), derive(lane.shared_seed(self), lane.turn)).tolist()]

    def _left(self, lane: Lane, state: State) -> list[Piece]:
        pieces = self._pieces(lane, state)[state.get("finished", 0) :]
        if state.get("last"):
            pieces[0] = pieces[0]._replace(after=state["last"])
        return pieces


class Indices(Stage):
    """The indices of a sequence. Each reader has ranges of places in the pass's order, and counts those read."""

    def __init__(self, items: Any, shuffle: bool, seed: int) -> None:
        self.seed = derive(seed)
        self._items = items
        self._shuffle = shuffle

    def describe(self) -> str:
        return (
            f"Indices({len(self._items)} items{_contents(self._items)}, shuffle={self._shuffle}, seed {self.seed:08x})"
        )

    def set_epoch(self, pass_index: int) -> None:
        forward_epoch(self._items, pass_index)

    def read(self, lane: Lane, notes: Notes) -> Iterator[Entry]:
        written, count = notes.written, notes.saved.get("read", 0)
        for index in self._indices(lane, notes.saved):
            count += 1
            written["read"] = count
            yield index, index

    def rebuild(self, lane: Lane, keys: Sequence[Key]) -> list[Any]:
        return list(keys)

    def reshard(self, lane: Lane, states: Sequence[State | None], readers: int) -> list[State]:
        left: list[range] = []
        first_readers = lane.readers
        for reader, state in enumerate(states):
            if state is not None:
                left += self._left(replace(lane, reader=reader), state)
                first_readers = state.get("first_readers", first_readers)
        dealt = []
        for own in cut(range(sum(map(len, left))), readers):
            ranges = _between(left, own[0], own[-1] + 1) if own else []
            dealt.append({"ranges": [(r.start, r.stop, r.step) for r in ranges], "first_readers": first_readers})
        return dealt

    def _left(self, lane: Lane, state: State) -> list[range]:
        size = len(self._items)
        ranges = [range(*each) for each in state.get("ranges", [(lane.turn, size, lane.readers)])]
        return _between(ranges, state.get("read", 0), size)

    def _indices(self, lane: Lane, state: State) -> Iterator[int]:
        if not self._shuffle:
            for places in self._left(lane, state):
                yield from places
            return
        order = _order(self, len(self._items), len(self._items), lane, state.get("first_readers", lane.readers))
        for places in self._left(lane, state):
            for start in range(0, len(places), 1024):
                some = places[start : start + 1024]
                yield from order[some.start : some.stop : some.step].tolist()


def _contents(items: Any) -> str:
    """A fingerprint of a list of names or numbers, which an unsorted `glob` gives in another order on another day."""
    if type(items) not in (list, tuple):
        return ""
    sample = items[:: len(items) // _NAMES_COMPARED + 1]
    names = [str(each) for each in sample if isinstance(each, (str, os.PathLike, int))]
    # The files may have been moved. `commonpath` would refuse names that are no paths.
    shared = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071
    return f" {derive([name[shared:][-200:] for name in names]):08x}"


def _between(ranges: list[range], start: int, stop: int) -> list[range]:
    """The slice `[start:stop]` of the ranges laid end to end."""
    kept = []
    for each in ranges:
        kept.append(each[max(start, 0) : max(stop, 0)])
        start, stop = start - len(each), stop - len(each)
    return [each for each in kept if each]


def _order(stage: Stage, size: int, unshared: int, lane: Lane, readers: int) -> torch.Tensor:
    """A pass's order. Each reader takes every n-th of the first `unshared`, which a round or a salt reorders."""
    order = permutation(size, lane.division_seed(stage))
    if lane.salt or any(lane.rounds):
        for turn in range(min(readers, unshared)):
            part = order[turn:unshared:readers]
            order[turn:unshared:readers] = part[permutation(len(part), derive(lane.shared_seed(stage), turn))]
    return order
