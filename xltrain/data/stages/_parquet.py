"""Reads Parquet files, a few rows at a time. A record's key is the file's number and the row's."""

from __future__ import annotations

import contextlib
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from xltrain.data.stages._files import File
from xltrain.data.stages._stage import Entry, Key
from xltrain.errors import DataError

_ROWS = 256
_BUFFER_BYTES = 2**20


def read(file: File, index: int, phase: int, stride: int, after: Key | None) -> Iterator[Entry]:
    """The rows whose number leaves `phase` when divided by `stride`, from the one that follows `after`."""
    first = 0 if after is None else after[1] + 1

    def wanted(start: int, stop: int) -> range:
        start = max(start, first)
        return range(start + (phase - start) % stride, stop, stride)

    for number, record in _rows(file, wanted):
        yield (index, number), record


def fetch(file: File, keys: Sequence[Key]) -> list[Any]:
    """The records with these keys, which are in the file's order."""
    numbers = [number for _, number in keys]
    rows = _rows(file, lambda start, stop: numbers[bisect_left(numbers, start) : bisect_left(numbers, stop)])
    return [record for _, record in rows]


def _rows(file: File, wanted: Callable[[int, int], Sequence[int]]) -> Iterator[tuple[int, Any]]:
    """`wanted(start, stop)` picks rows from a stretch. Row groups with none of them are not read."""
    import pyarrow.parquet

    with contextlib.ExitStack() as stack:
        with _reading(file, 0):
            opened = stack.enter_context(file.open())
            table = pyarrow.parquet.ParquetFile(opened, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        end = 0
        for group in range(table.num_row_groups):
            start, end = end, end + table.metadata.row_group(group).num_rows
            # Threads would not survive into a forked worker.
            batches = table.iter_batches(_ROWS, row_groups=[group], use_threads=False)
            while wanted(start, end):
                with _reading(file, start):
                    batch = next(batches)
                    numbers = wanted(start, start + len(batch))
                    records = _picked(batch, [number - start for number in numbers])
                start += len(batch)
                yield from zip(numbers, records, strict=True)


def _picked(batch: Any, rows: list[int]) -> list[Any]:
    if len(rows) == len(batch):
        return batch.to_pylist()
    return [batch.slice(row, 1).to_pylist()[0] for row in rows]


@contextlib.contextmanager
def _reading(file: File, row: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # pyarrow, each decompressor and each file system have errors of their own.
        raise DataError(
            f"{file.name}, row {row + 1} or soon after: the file is cut short, out of reach or not Parquet ({error}). "
            "Copy it again, or leave it out."
        ) from error
