"""Divides files among readers: as whole files where that will do, and else by every n-th record."""

from __future__ import annotations

import functools
import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

from xltrain.data.stages._stage import Key

_SMALL_BYTES = 2**24
_FEW_FILES = 64
"""A corpus within both is cheap for every reader to go through, and is then divided exactly, whatever its records."""
_UNEVEN = 0.02
"""The share of a corpus that may be unread when each reader has read an equal part of it."""


class Piece(NamedTuple):
    """Every `stride`-th record of a file, counted from `phase`, that follows the record `after`."""

    file: int
    phase: int = 0
    stride: int = 1
    after: Key | None = None


def own_pieces(files: Sequence[int], turn: int, readers: int) -> list[Piece]:
    """One reader's part of these files."""
    if len(files) >= readers:
        return [Piece(file) for file in files[turn::readers]]
    return part_of([Piece(file) for file in files], turn, readers)


def part_of(pieces: list[Piece], turn: int, readers: int) -> list[Piece]:
    """One reader's whole pieces; or, if there are too few, its share of the records of one."""
    if not pieces or len(pieces) >= readers:
        return pieces[turn::readers]
    place, which = divmod(turn, len(pieces))
    sharers = len(range(which, readers, len(pieces)))
    piece = pieces[which]
    return [piece._replace(phase=piece.phase + place * piece.stride, stride=piece.stride * sharers)]


@functools.lru_cache(maxsize=32)
def even_parts(order: tuple[int, ...], sizes: tuple[int | None, ...], readers: int) -> list[list[Piece]]:
    """Each reader's pieces of the files in `order`, such that all have about as much to read."""
    known = [size for size in sizes if size]
    if len(order) <= _FEW_FILES and sum(known) <= _SMALL_BYTES:
        # The phases move on, or the first readers would get the odd records of every file.
        return [[Piece(file, (turn + file) % readers, readers) for file in order] for turn in range(readers)]
    weights = [size or (sum(known) / len(known) if known else 1) for size in sizes]
    whole = len(order) - len(order) % readers
    parts = [own_pieces(order[:whole], n, readers) + own_pieces(order[whole:], n, readers) for n in range(readers)]
    largest = mean = sum(weights) / readers
    # This ends at the latest when all readers share each file.
    while sum(max(_load(part, weights) - mean, 0) for part in parts) > _UNEVEN * mean * readers:
        parts = _largest_first(order, weights, readers, largest)
        largest /= 1.5
    return parts


def _load(pieces: list[Piece], weights: Sequence[float]) -> float:
    return sum(weights[piece.file] / piece.stride for piece in pieces)


def _largest_first(order: Sequence[int], weights: Sequence[float], readers: int, largest: float) -> list[list[Piece]]:
    """Cut the files into pieces of at most `largest`, and give each to the reader that has least so far."""
    strides = {file: min(math.ceil(weights[file] / largest), readers) for file in order}
    pieces = [Piece(file, phase, stride) for file, stride in strides.items() for phase in range(stride)]
    loads, owners = [(0.0, turn) for turn in range(readers)], {}
    for piece in sorted(pieces, key=lambda piece: -weights[piece.file] / piece.stride):
        load, owners[piece] = loads[0]
        heapq.heapreplace(loads, (load + weights[piece.file] / piece.stride, owners[piece]))
    parts: list[list[Piece]] = [[] for _ in range(readers)]
    for piece in pieces:
        parts[owners[piece]].append(piece)
    return parts
