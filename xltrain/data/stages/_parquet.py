"""Reads Parquet and Arrow files, a few rows at a time. A record's key is the file's number and the row's."""

from __future__ import annotations

import contextlib
import os
from bisect import bisect_left
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import islice
from typing import Any

from fsspec.implementations.local import LocalFileOpener

from xltrain.data.stages._files import File, OnBad, reading, refuse
from xltrain.data.stages._stage import Entry, Key
from xltrain.errors import DataError

_ROWS = 256
_BUFFER_BYTES = 2**20

_Wanted = Callable[[int, int], Sequence[int]]
"""Picks row numbers from those between a start and a stop."""
_Rows = Generator[tuple[int, Any], None, None]


def read(file: File, index: int, phase: int, stride: int, after: Key | None, on_bad: OnBad = refuse) -> Iterator[Entry]:
    """The rows whose number leaves `phase` when divided by `stride`, from the one that follows `after`."""
    first = 0 if after is None else after[1] + 1

    def wanted(start: int, stop: int) -> range:
        start = max(start, first)
        return range(start + (phase - start) % stride, stop, stride)

    for number, record in _ROWS_OF[file.format](file, wanted, on_bad):
        yield (index, number), record


def fetch(file: File, keys: Sequence[Key]) -> list[Any]:
    """The records with these keys, which are in the file's order."""
    numbers = [number for _, number in keys]

    def wanted(start: int, stop: int) -> list[int]:
        return numbers[bisect_left(numbers, start) : bisect_left(numbers, stop)]

    with contextlib.closing(_ROWS_OF[file.format](file, wanted, refuse)) as rows:
        return [record for _, record in islice(rows, len(numbers))]


def _parquet_rows(file: File, wanted: _Wanted, on_bad: OnBad) -> _Rows:
    """Row groups with no wanted row are not read."""
    import pyarrow.parquet

    with contextlib.ExitStack() as stack:
        with reading(file, "row 1"):
            opened = stack.enter_context(file.open(read_ahead=False))
            table = pyarrow.parquet.ParquetFile(opened, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        end = 0
        for group in range(table.num_row_groups):
            start, end = end, end + table.metadata.row_group(group).num_rows
            # Threads would not survive into a forked worker.
            batches = table.iter_batches(_ROWS, row_groups=[group], use_threads=False)
            while wanted(start, end):
                with reading(file, f"row {start + 1}"):
                    batch = next(batches)
                yield from _picked(file, batch, start, wanted, on_bad)
                start += len(batch)
        with reading(file, f"row {end}"):
            stack.close()


def _arrow_rows(file: File, wanted: _Wanted, on_bad: OnBad) -> _Rows:
    start = 0
    with contextlib.closing(_arrow_batches(file)) as batches:
        while True:
            with reading(file, f"row {start + 1}"):
                batch = next(batches, None)
            if batch is None:
                return
            yield from _picked(file, batch, start, wanted, on_bad)
            start += len(batch)


def _arrow_batches(file: File) -> Generator[Any, None, None]:
    """Arrow has two layouts under one suffix: Feather's, with an index, and the stream that `datasets` saves."""
    import pyarrow.ipc

    with file.open() as opened, contextlib.ExitStack() as stack:
        # A whole table may be one record batch, which only a memory map keeps out of memory.
        mapped = isinstance(opened, LocalFileOpener)
        source = stack.enter_context(pyarrow.memory_map(opened.path)) if mapped else opened
        has_index = source.read(6) == b"ARROW1"
        source.seek(0)
        options = pyarrow.ipc.IpcReadOptions(use_threads=False)
        if has_index:
            indexed = pyarrow.ipc.open_file(source, options=options)
            batches = map(indexed.get_batch, range(indexed.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(source, options=options)
        for batch in batches:
            for start in range(0, len(batch), _ROWS):
                yield batch.slice(start, _ROWS)
                # Touching a mapped page past the file's end would kill the process.
                if mapped and os.fstat(opened.fileno()).st_size < source.size():
                    raise EOFError("it has shrunk")


def _picked(file: File, batch: Any, start: int, wanted: _Wanted, on_bad: OnBad) -> Iterator[tuple[int, Any]]:
    """The wanted rows of a batch whose first has the number `start`."""
    numbers = wanted(start, start + len(batch))
    records = None
    if len(numbers) == len(batch):
        with contextlib.suppress(ValueError, OverflowError):  # Row by row, the error gets its place.
            records = batch.to_pylist()
    if records is not None:
        yield from zip(numbers, records, strict=True)
        return
    for number in numbers:
        try:
            (record,) = batch.slice(number - start, 1).to_pylist()
        except (ValueError, OverflowError) as error:
            on_bad(
                DataError(
                    f"{file.name}, row {number + 1}: Python cannot hold one of its values ({error}). "
                    'Mend the row, or pass over such rows with on_error="skip".'
                )
            )
        else:
            yield number, record


_ROWS_OF = {"parquet": _parquet_rows, "arrow": _arrow_rows}
