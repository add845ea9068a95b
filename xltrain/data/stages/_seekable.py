"""The two beginnings of a chain that resumes by position: the records of files, and a sequence's indices."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import torch

from xltrain._randomness import derive
from xltrain.data.stages import _lines, _parquet
from xltrain.data.stages._files import File
from xltrain.data.stages._notes import Notes, State
from xltrain.data.stages._origins import forward_epoch
from xltrain.data.stages._seeding import permutation
from xltrain.data.stages._stage import Entry, Key, Lane, Stage, cut
from xltrain.errors import DataError

_READERS = {"jsonl": _lines, "text": _lines, "parquet": _parquet}


class _Piece(NamedTuple):
    """Every `stride`-th record of a file, counted from `phase`, that follows the record `after`."""

    file: int
    phase: int = 0
    stride: int = 1
    after: Key | None = None


class Records(Stage):
    """Each reader has a list of pieces. Its state is how many it has finished, and the key of its last record."""

    def __init__(self, files: list[File], shuffle: bool, seed: int) -> None:
        self.seed = derive(seed)
        self._files = files
        self._shuffle = shuffle
        self._contents = derive([(posixpath.basename(file.path), file.size, file.format) for file in files])

    def describe(self) -> str:
        return f"Records({len(self._files)} files {self._contents:08x}, shuffle={self._shuffle}, seed {self.seed:08x})"

    def read(self, lane: Lane, notes: Notes) -> Iterator[Entry]:
        written = notes.written
        for finished, piece in enumerate(self._left(lane, notes.saved), notes.saved.get("finished", 0) + 1):
            file = self._files[piece.file]
            for entry in _READERS[file.format].read(file, *piece):
                written["last"] = entry[0]
                yield entry
            written.update(finished=finished, last=None)

    def rebuild(self, lane: Lane, keys: Sequence[Key]) -> list[Any]:
        found: dict[Key, Any] = {}
        for index, grouped in groupby(sorted(set(keys)), key=lambda key: key[0]):
            file, own = self._files[index], list(grouped)
            records = list(_READERS[file.format].fetch(file, own))
            if len(records) < len(own):
                raise DataError(f"{file.path} has fewer records than when the position was saved. Restore the file.")
            found.update(zip(own, records, strict=True))
        return [found[key] for key in keys]

    def deal(self, lane: Lane, states: Sequence[State | None], readers: int) -> list[State]:
        pieces = []
        for reader, state in enumerate(states):
            if state is not None:
                pieces += self._left(replace(lane, reader=reader), state)
        return [{"pieces": [tuple(piece) for piece in _part(pieces, turn, readers)]} for turn in range(readers)]

    def identify(self, key: Key) -> object:
        return key[:2]

    def _left(self, lane: Lane, state: State) -> list[_Piece]:
        if "pieces" in state:
            pieces = [_Piece(*piece) for piece in state["pieces"]]
        else:
            files: Sequence[int] = range(len(self._files))
            if self._shuffle:
                files = _order(self, len(self._files), lane, lane.readers).tolist()
            pieces = _part([_Piece(file) for file in files], lane.turn, lane.readers)
        pieces = pieces[state.get("finished", 0) :]
        if state.get("last"):
            pieces[0] = pieces[0]._replace(after=state["last"])
        return pieces


def _part(pieces: list[_Piece], turn: int, readers: int) -> list[_Piece]:
    """One reader's whole pieces; or, if there are too few, its share of the records of one."""
    if not pieces or len(pieces) >= readers:
        return pieces[turn::readers]
    place, which = divmod(turn, len(pieces))
    sharers = len(range(which, readers, len(pieces)))
    piece = pieces[which]
    return [piece._replace(phase=piece.phase + place * piece.stride, stride=piece.stride * sharers)]


class Indices(Stage):
    """The indices of a sequence. Each reader has ranges of places in the pass's order, and counts those read."""

    def __init__(self, items: Any, shuffle: bool, seed: int) -> None:
        self.seed = derive(seed)
        self._items = items
        self._shuffle = shuffle

    def describe(self) -> str:
        return f"Indices({len(self._items)} items, shuffle={self._shuffle}, seed {self.seed:08x})"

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

    def deal(self, lane: Lane, states: Sequence[State | None], readers: int) -> list[State]:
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
        order = _order(self, len(self._items), lane, state.get("first_readers", lane.readers))
        for places in self._left(lane, state):
            for start in range(0, len(places), 1024):
                some = places[start : start + 1024]
                yield from order[some.start : some.stop : some.step].tolist()


def _between(ranges: list[range], start: int, stop: int) -> list[range]:
    """The slice `[start:stop]` of the ranges laid end to end."""
    kept = []
    for each in ranges:
        kept.append(each[max(start, 0) : max(stop, 0)])
        start, stop = start - len(each), stop - len(each)
    return [each for each in kept if each]


def _order(stage: Stage, size: int, lane: Lane, readers: int) -> torch.Tensor:
    """A pass's order, of which each reader takes every n-th. A round or a salt reorders each of those parts."""
    order = permutation(size, lane.division_seed(stage))
    if lane.salt or any(lane.rounds):
        for turn in range(min(readers, size)):
            part = order[turn::readers]
            order[turn::readers] = part[permutation(len(part), derive(lane.common_seed(stage), turn))]
    return order
