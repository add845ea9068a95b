"""The file formats of `records`. Each has two functions, and this module picks the pair for a file.

One reads the file in order, and yields each record with a key that begins `(file number, record number)`. The other
fetches the records for some of those keys, to refill the buffers on a resume. To add a format, write the pair, and
name it in `_FORMATS` here and in `FORMAT_NAMES` and `_SUFFIXES` in `files.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from xltrain.data.stages.files import File, OnBadRecord, raise_bad_record
from xltrain.data.stages.formats import binary, text
from xltrain.data.stages.stage import Entry, Key


class _FileFormat(NamedTuple):
    read: Callable[[File, int, int, int, Key | None, OnBadRecord], Iterator[Entry]]
    fetch: Callable[[File, Sequence[Key]], list[Any]]


_JSON_ARRAY = _FileFormat(text.read_json_array, text.fetch_json_array)
_FORMATS = {
    **dict.fromkeys(["text", "jsonl", "json"], _FileFormat(text.read_lines, text.fetch_lines)),
    **dict.fromkeys(["csv", "tsv"], _FileFormat(text.read_csv, text.fetch_csv)),
    **dict.fromkeys(["parquet", "arrow"], _FileFormat(binary.read_table, binary.fetch_table)),
    "webdataset": _FileFormat(binary.read_webdataset, binary.fetch_webdataset),
}


def read_records(
    file: File,
    file_number: int,
    phase: int = 0,
    stride: int = 1,
    after: Key | None = None,
    on_bad: OnBadRecord = raise_bad_record,
) -> Iterator[Entry]:
    """The records with `number % stride == phase` that follow the one with the key `after`.

    `on_bad` gets the error of each bad record among them. If it returns, the record is left out but keeps its number.
    """
    return _format_for(file).read(file, file_number, phase, stride, after, on_bad)


def fetch_records(file: File, keys: Sequence[Key]) -> list[Any]:
    """The records with these keys, which must be in the file's order. There may be fewer if the file has changed."""
    return _format_for(file).fetch(file, keys)


def record_location(file: File, key: Key) -> str:
    """Where a record is, for an error message."""
    if len(key) == 5:  # Only the formats that are read by line have such keys.
        return f"{file.name}, line {key[2]}"
    return f"{file.name}, {'row' if file.format in ('parquet', 'arrow') else 'record'} {key[1] + 1}"


def _format_for(file: File) -> _FileFormat:
    may_be_array = file.format == "json" or (file.format == "jsonl" and file.suffix == ".json")
    return _JSON_ARRAY if may_be_array and text.is_json_array(file) else _FORMATS[file.format]
