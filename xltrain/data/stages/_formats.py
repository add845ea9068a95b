"""Picks the reader of a file's format. All keys begin with the file's number and the record's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from xltrain.data.stages import _csv, _json_array, _lines, _parquet, _webdataset
from xltrain.data.stages._files import File, OnBad, refuse
from xltrain.data.stages._stage import Entry, Key

_READERS = {
    "text": _lines,
    "jsonl": _lines,
    "json": _lines,
    "csv": _csv,
    "tsv": _csv,
    "parquet": _parquet,
    "arrow": _parquet,
    "webdataset": _webdataset,
}


def read(file: File, index: int, phase: int, stride: int, after: Key | None, on_bad: OnBad = refuse) -> Iterator[Entry]:
    """The records whose number leaves `phase` when divided by `stride`, from the one that follows `after`.

    `on_bad` gets the error of each bad record among them. If it returns, the record is left out and keeps its number.
    """
    return _reader(file).read(file, index, phase, stride, after, on_bad)


def fetch(file: File, keys: Sequence[Key]) -> list[Any]:
    """The records with these keys, which are in the file's order."""
    return _reader(file).fetch(file, keys)


def place(file: File, key: Key) -> str:
    """Where a record is, as an error says it."""
    if len(key) == 5:
        return f"{file.name}, line {key[2]}"
    return f"{file.name}, {'row' if _READERS[file.format] is _parquet else 'record'} {key[1] + 1}"


def _reader(file: File) -> ModuleType:
    named_json = file.format == "json" or (file.format == "jsonl" and file.suffix == ".json")
    return _json_array if named_json and _json_array.is_array(file) else _READERS[file.format]
