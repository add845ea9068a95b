"""The binary formats of `records`: Parquet and Arrow tables, and WebDataset's tars.

The functions' arguments are those of `read_records` and `fetch_records`.
"""

from __future__ import annotations

import contextlib
import os
import tarfile
from bisect import bisect_left
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import groupby, islice
from typing import Any

from fsspec.implementations.local import LocalFileOpener

from xltrain.data.stages.files import File, OnBadRecord, infer_format, raise_bad_record, read_errors
from xltrain.data.stages.stage import Entry, Key
from xltrain.errors import DataError

_BATCH_ROWS = 256
_BUFFER_BYTES = 2**20
_CHUNK = 2**16

_Wanted = Callable[[int, int], Sequence[int]]
"""Returns the numbers of the rows to read, out of those between a start and a stop."""
_Rows = Generator[tuple[int, Any], None, None]
"""Row numbers and rows."""


# Parquet and Arrow, a few rows at a time. Key: `(file number, row number)`.


def read_table(
    file: File, file_number: int, phase: int, stride: int, after: Key | None, on_bad: OnBadRecord
) -> Iterator[Entry]:
    first = 0 if after is None else after[1] + 1

    def wanted(start: int, stop: int) -> range:
        start = max(start, first)
        return range(start + (phase - start) % stride, stop, stride)

    for number, record in _table_rows(file, wanted, on_bad):
        yield (file_number, number), record


def fetch_table(file: File, keys: Sequence[Key]) -> list[Any]:
    numbers = [number for _, number in keys]

    def wanted(start: int, stop: int) -> list[int]:
        return numbers[bisect_left(numbers, start) : bisect_left(numbers, stop)]

    with contextlib.closing(_table_rows(file, wanted, raise_bad_record)) as rows:
        return [record for _, record in islice(rows, len(numbers))]


def _table_rows(file: File, wanted: _Wanted, on_bad: OnBadRecord) -> _Rows:
    return _parquet_rows(file, wanted, on_bad) if file.format == "parquet" else _arrow_rows(file, wanted, on_bad)


def _parquet_rows(file: File, wanted: _Wanted, on_bad: OnBadRecord) -> _Rows:
    """Row groups with no wanted row are not read."""
    import pyarrow.parquet

    with contextlib.ExitStack() as stack:
        with read_errors(file, "row 1"):
            opened = stack.enter_context(file.open(read_ahead=False))
            table = pyarrow.parquet.ParquetFile(opened, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        end = 0
        for group in range(table.num_row_groups):
            start, end = end, end + table.metadata.row_group(group).num_rows
            # Threads would not survive into a forked worker.
            batches = table.iter_batches(_BATCH_ROWS, row_groups=[group], use_threads=False)
            while wanted(start, end):
                with read_errors(file, f"row {start + 1}"):
                    batch = next(batches)
                yield from _convert_rows(file, batch, start, wanted, on_bad)
                start += len(batch)
        with read_errors(file, f"row {end}"):
            stack.close()


def _arrow_rows(file: File, wanted: _Wanted, on_bad: OnBadRecord) -> _Rows:
    start = 0
    with contextlib.closing(_arrow_batches(file)) as batches:
        while True:
            with read_errors(file, f"row {start + 1}"):
                batch = next(batches, None)
            if batch is None:
                return
            yield from _convert_rows(file, batch, start, wanted, on_bad)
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
            for start in range(0, len(batch), _BATCH_ROWS):
                yield batch.slice(start, _BATCH_ROWS)
                # Touching a mapped page past the file's end would kill the process.
                if mapped and os.fstat(opened.fileno()).st_size < source.size():
                    raise EOFError("it has shrunk")


def _convert_rows(
    file: File, batch: Any, start: int, wanted: _Wanted, on_bad: OnBadRecord
) -> Iterator[tuple[int, Any]]:
    """The wanted rows of a record batch, as dicts. `start` is the number of its first row."""
    numbers = wanted(start, start + len(batch))
    records = None
    if len(numbers) == len(batch):
        with contextlib.suppress(ValueError, OverflowError):  # Going row by row, below, finds the bad one.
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


# WebDataset: neighbouring members of a tar, such as `7.jpg` and `7.cls`, make up one sample.
# Key: `(file number, sample number, byte offset of its first member)`.


def read_webdataset(
    file: File, file_number: int, phase: int, stride: int, after: Key | None, on_bad: OnBadRecord
) -> Iterator[Entry]:
    last = -1 if after is None else after[1]
    return _tar_samples(
        file, after or (file_number, 0, 0), lambda number: number > last and number % stride == phase, on_bad
    )


def fetch_webdataset(file: File, keys: Sequence[Key]) -> list[Any]:
    numbers = {key[1] for key in keys}
    with contextlib.closing(_tar_samples(file, keys[0], numbers.__contains__, raise_bad_record)) as samples:
        return [sample for _, sample in islice(samples, len(keys))]


def _tar_samples(
    file: File, first: Key, wanted: Callable[[int], bool], on_bad: OnBadRecord
) -> Generator[Entry, None, None]:
    """The wanted samples, from the one with the key `first` on."""
    file_number, first_number, offset = first
    with contextlib.closing(_tar_members(file, offset)) as members:
        for number, (name, own) in enumerate(
            groupby(members, lambda pair: _split_member_name(pair[0].name)[0]), first_number
        ):
            if not wanted(number):
                continue
            sample: dict[str, Any] = {"__key__": name}
            offsets, bad_member = [], None
            for member, archive in own:
                offsets.append(member.offset)
                field = _split_member_name(member.name)[1]
                if not member.isfile() or not field or field in sample:
                    bad_member = member.name
                    continue
                with read_errors(file, f"record {number + 1}"):
                    sample[field] = archive.extractfile(member).read()
            if bad_member is None:
                yield (file_number, number, offsets[0]), sample
            else:
                on_bad(
                    DataError(
                        f"{file.name}, record {number + 1}: {bad_member} is a link, has no suffix or comes twice. "
                        "A sample is files of one stem and different suffixes. Remove it, or pass over it with "
                        'on_error="skip".'
                    )
                )


def _tar_members(file: File, offset: int) -> Generator[tuple[tarfile.TarInfo, Any], None, None]:
    """Each member from `offset` on, except folders and hidden files, with the archive to extract it from."""
    with read_errors(file, f"byte {offset}"), file.open() as opened:
        opened.seek(offset)
        with tarfile.open(fileobj=opened, mode="r:", tarinfo=_StrictTarInfo) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
                if member.isdir() or member.name.rpartition("/")[2].startswith("."):
                    continue
                _check_is_field(file, member.name)
                yield member, archive
        # Reading to the end also makes a decompressor verify its checksum.
        while rest := opened.read(_CHUNK):
            if rest.strip(b"\0"):
                raise tarfile.ReadError("more follows the archive's end")


class _StrictTarInfo(tarfile.TarInfo):
    """`tarfile` takes a missing or damaged header for the archive's end, which is really a block of zeros."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset}") from None


def _split_member_name(name: str) -> tuple[str, str]:
    """A member's sample and field, which the first dot of its base name separates."""
    folder, slash, own = name.rpartition("/")
    stem, _, field = own.partition(".")
    return folder + slash + stem, field.lower()


def _check_is_field(file: File, name: str) -> None:
    """Refuse a member that shows the tar to be an ordinary archive of data files."""
    stem, field = _split_member_name(name)
    is_shard = infer_format(name) != "text" and not field.endswith("json") and field != "json.gz"
    if is_shard or stem.rpartition("/")[2].upper() == "README":
        raise DataError(
            f"{file.name} holds {name}, so it is an archive of files, and not a shard of WebDataset. "
            f"Unpack it, or name its members: 'tar://*.jsonl::{file.name}'."
        )
