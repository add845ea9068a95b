"""Joins token sequences and cuts them into rows of one length."""

from __future__ import annotations

import array
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import from_numpy
from torch.utils.data._utils.collate import default_collate_fn_map

from xltrain.data.stages._notes import Notes
from xltrain.data.stages._skipping import Origin
from xltrain.data.stages._stage import Entry, Holder, Key, Lane, Stage, changed_item, rebuilt_once
from xltrain.errors import DataError

_Piece = tuple[Key, int, int]
"""A document's key, and where a stretch of its tokens starts and stops. The separator is its last token."""


class Packed(NamedTuple):
    """A batch from `pack(length).batch(rows)`, with three int64 tensors of rows by length; or one row of it.

    `segments` numbers the documents of each row from 1, and is 0 where `tokens` is padding. `positions` counts from 0
    in each segment, so a document that runs over into the next row starts again there. `num_samples` is the number
    of rows that hold tokens, and `num_tokens` the number of tokens without the padding.
    """

    tokens: torch.Tensor
    segments: torch.Tensor
    positions: torch.Tensor
    num_samples: int
    num_tokens: int


def stack(rows: Sequence[Packed], count: int = 0, **_: Any) -> Packed:
    """The rows as one batch, with rows of padding if there are fewer than `count`."""
    fields = []
    for field in list(zip(*rows, strict=True))[:3]:
        filler = [torch.zeros_like(field[0])] * (count - len(rows))
        fields.append(torch.stack([*field, *filler]))
    return Packed(fields[0], fields[1], fields[2], len(rows), sum(row.num_tokens for row in rows))


# torch documents this table as the way to teach a DataLoader's default collate_fn a type.
default_collate_fn_map[Packed] = stack


@functools.cache
def _countings(longest: int) -> list[np.ndarray]:
    """For each size up to `longest`, the numbers below it, as views of one array."""
    numbers = np.arange(longest, dtype=np.int64)
    return [numbers[:size] for size in range(longest + 1)]


class Pack(Holder):
    """Gives single rows or, with `rows`, whole batches, which is quicker. An output's key is its pieces."""

    def __init__(self, before: Stage, length: int, separator: int | None, rows: int | None = None) -> None:
        super().__init__(before)
        self.length = length
        self.separator = separator
        self.rows = rows
        self.tokens_per_item = self._room = length * (rows or 1)
        self._extra = int(separator is not None)

    def order_settings(self) -> object:
        return self.rows

    def describe(self) -> str:
        return f"Pack({self.length}, separator={self.separator}, batched={self.rows is not None})"

    def read(self, lane: Lane, notes: Notes) -> Iterator[Entry]:
        written, begun, room, extra = notes.written, self._begun(notes), self._room, self._extra
        pieces: list[_Piece] = []
        documents: list[np.ndarray] = []
        for key, sequence in self._take_in(lane, notes):
            tokens = _as_array(sequence)
            start, size = 0, len(tokens) + extra
            if begun:
                start = begun.pop(key, 0)
                if start and start >= size:
                    raise changed_item("pack")
            while size - start >= room:
                pieces.append((key, start, start + room))
                documents.append(tokens)
                start += room
                written["held"] = ((key, start),) if start < size else ()
                yield tuple(pieces), self._lay_out(pieces, documents)
                pieces, documents, room = [], [], self._room
            if start < size:
                pieces.append((key, start, size))
                documents.append(tokens)
                room -= size - start
        written["held"] = ()
        if pieces:
            yield tuple(pieces), self._lay_out(pieces, documents)

    def rebuild(self, lane: Lane, keys: Sequence[Key]) -> list[Any]:
        pieces = [piece for key in keys for piece in key]
        found = rebuilt_once(self.input, lane, [key for key, _, _ in pieces])
        documents = {key: _as_array(sequence) for key, sequence in found.items()}
        if any(len(documents[key]) + self._extra < stop for key, _, stop in pieces):
            raise changed_item("pack")
        return [self._lay_out(key, [documents[piece[0]] for piece in key]) for key in keys]

    def seed_key(self, key: Key) -> object:
        return self.input.seed_key(key[0][0]), key[0][1]

    def origin(self, key: Key) -> Origin | None:
        return None

    def count_corpora(self, key: Key, corpus: str, amount: int, counts: Counter[str]) -> None:
        for document, start, stop in key:
            self.input.count_corpora(document, corpus, stop - start, counts)

    def _lay_out(self, pieces: Sequence[_Piece], documents: list[np.ndarray]) -> Packed:
        length, count = self.length, sum([stop - start for _, start, stop in pieces])
        used = -(-count // length)
        # A batch that was saved in a buffer may be from a run with larger batches.
        rows = max(used, self.rows or 1)
        # Three arrays of one size, freed together, would make the C library shrink the heap and fault it in again.
        fields = np.empty((3, rows * length), np.int64)
        tokens, segments, positions = fields[0], fields[1], fields[2]
        if count < rows * length:
            fields[:, count:] = 0
        at, segment, row_end, counting = 0, 0, length, _countings(length)
        for (_, start, stop), document in zip(pieces, documents, strict=True):
            end = at + stop - start
            if stop <= len(document):
                tokens[at:end] = document[start:stop]
            else:
                tokens[at : end - 1] = document[start:]
                tokens[end - 1] = self.separator
            while at < end:
                if at == row_end:
                    segment, row_end = 0, row_end + length
                segment, until = segment + 1, min(end, row_end)
                segments[at:until] = segment
                positions[at:until] = counting[until - at]
                at = until
        shaped = fields if self.rows is None else fields.reshape(3, rows, length)
        return Packed(from_numpy(shaped[0]), from_numpy(shaped[1]), from_numpy(shaped[2]), used, count)


def _as_array(sequence: Any) -> np.ndarray:
    if type(sequence) is np.ndarray and sequence.ndim == 1 and sequence.dtype.kind in "iu":
        return sequence
    if isinstance(sequence, (bytes, bytearray)):
        return np.frombuffer(sequence, np.uint8)
    try:
        if isinstance(sequence, (list, tuple, range)):
            return np.frombuffer(array.array("q", sequence), np.int64)
        tokens = np.asarray(sequence)
    except (TypeError, ValueError, OverflowError):
        tokens = np.asarray(None)
    if tokens.ndim != 1 or (tokens.dtype.kind not in "iu" and len(tokens)):
        raise DataError(
            f"pack() needs sequences of whole numbers (a list, bytes, or an array or tensor of one axis), but got "
            f"{sequence!r:.80}. Put a map() before it that gives each record's token ids."
        )
    return tokens
