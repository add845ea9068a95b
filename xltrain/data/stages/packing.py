"""`pack`: joins token sequences end to end, and cuts them into rows of one length."""

from __future__ import annotations

import array
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import from_numpy

from xltrain._compat.streams import register_collate_fn, require_collate_registry
from xltrain.data.stages.bad_records import RecordOrigin
from xltrain.data.stages.stage import BufferedTransform, Entry, Key, ReadContext, Stage, StageState, changed_item_error
from xltrain.errors import DataError

_Span = tuple[Key, int, int]
"""A document's key, and the start and stop of a slice of its tokens. The separator counts as its last token."""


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


class Pack(BufferedTransform):
    """Yields single rows or, with `rows`, whole batches, which is quicker than a `Batch` after it.

    Key: the `_Span` of each document in the output. The buffered item is the document that did not fit.
    """

    def __init__(self, input: Stage, length: int, separator: int | None, rows: int | None = None) -> None:
        super().__init__(input)
        self.length = length
        self.separator = separator
        self.rows = rows
        self.tokens_per_item = self._output_size = length * (rows or 1)
        self._separator_size = int(separator is not None)

    def describe(self) -> str:
        return f"Pack({self.length}, separator={self.separator}, batched={self.rows is not None})"

    def order_settings(self) -> object:
        return self.rows

    def read(self, context: ReadContext, state: StageState) -> Iterator[Entry]:
        if self.rows is None:  # A DataLoader may batch these rows.
            require_collate_registry("pack() without a batch(size) right after it")
        updates, consumed = state.updates, dict(self._backlog(state.saved))
        room, separator_size = self._output_size, self._separator_size
        spans: list[_Span] = []
        documents: list[np.ndarray] = []
        for key, sequence in self._read_input(context, state):
            tokens = _as_array(sequence)
            start, size = 0, len(tokens) + separator_size
            if consumed:
                start = consumed.pop(key, 0)
                if start and start >= size:
                    raise changed_item_error("pack")
            while size - start >= room:
                spans.append((key, start, start + room))
                documents.append(tokens)
                start += room
                updates["held"] = ((key, start),) if start < size else ()
                yield tuple(spans), self._assemble(spans, documents)
                spans, documents, room = [], [], self._output_size
            if start < size:
                spans.append((key, start, size))
                documents.append(tokens)
                room -= size - start
        updates["held"] = ()
        if spans:
            yield tuple(spans), self._assemble(spans, documents)

    def rebuild(self, context: ReadContext, keys: Sequence[Key]) -> list[Any]:
        spans = [span for key in keys for span in key]
        found = self._rebuild_inputs(context, [document for document, _, _ in spans])
        documents = {document: _as_array(sequence) for document, sequence in found.items()}
        if any(len(documents[document]) + self._separator_size < stop for document, _, stop in spans):
            raise changed_item_error("pack")
        return [self._assemble(key, [documents[span[0]] for span in key]) for key in keys]

    def seed_key(self, key: Key) -> object:
        return self.input.seed_key(key[0][0]), key[0][1]

    def origin(self, key: Key) -> RecordOrigin | None:
        return None

    def count_corpora(self, key: Key, corpus: str, amount: int, counts: Counter[str]) -> None:
        for document, start, stop in key:
            self.input.count_corpora(document, corpus, stop - start, counts)

    def _assemble(self, spans: Sequence[_Span], documents: list[np.ndarray]) -> Packed:
        """Copy each span of its document into the rows, and pad what is left of them."""
        length, count = self.length, sum([stop - start for _, start, stop in spans])
        used_rows = -(-count // length)
        # A batch that was saved in a later stage's buffer may be from a run with larger batches.
        rows = max(used_rows, self.rows or 1)
        # Three arrays of one size, freed together, would make the C library shrink the heap and fault it in again.
        fields = np.empty((3, rows * length), np.int64)
        tokens, segments, positions = fields[0], fields[1], fields[2]
        if count < rows * length:
            fields[:, count:] = 0
        at, segment, row_end, aranges = 0, 0, length, _aranges(length)
        for (_, start, stop), document in zip(spans, documents, strict=True):
            end = at + stop - start
            if stop <= len(document):
                tokens[at:end] = document[start:stop]
            else:
                tokens[at : end - 1] = document[start:]
                tokens[end - 1] = self.separator
            while at < end:  # One segment for each row that the span reaches into.
                if at == row_end:
                    segment, row_end = 0, row_end + length
                segment, until = segment + 1, min(end, row_end)
                segments[at:until] = segment
                positions[at:until] = aranges[until - at]
                at = until
        shaped = fields if self.rows is None else fields.reshape(3, rows, length)
        return Packed(from_numpy(shaped[0]), from_numpy(shaped[1]), from_numpy(shaped[2]), used_rows, count)


def stack_rows(rows: Sequence[Packed], min_rows: int = 0, **_: Any) -> Packed:
    """The rows as one batch, with rows of padding if there are fewer than `min_rows`."""
    fields = []
    for field in list(zip(*rows, strict=True))[:3]:
        filler = [torch.zeros_like(field[0])] * (min_rows - len(rows))
        fields.append(torch.stack([*field, *filler]))
    return Packed(fields[0], fields[1], fields[2], len(rows), sum(row.num_tokens for row in rows))


# On import, so that it also holds in a spawned worker, and in a DataLoader that is used without the engine.
register_collate_fn(Packed, stack_rows)


@functools.cache
def _aranges(longest: int) -> list[np.ndarray]:
    """`np.arange(size)` for each size up to `longest`, as views of one array."""
    numbers = np.arange(longest, dtype=np.int64)
    return [numbers[:size] for size in range(longest + 1)]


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
