"""Reads a JSON file that is one array of objects. A record's key is the file's number and the item's."""

from __future__ import annotations

import codecs
import json
from collections.abc import Iterator, Sequence
from typing import Any

from xltrain.data.stages._files import File, OnBad, reading, refuse
from xltrain.data.stages._stage import Entry, Key
from xltrain.errors import DataError

LARGEST = 64 * 2**20
"""In bytes, decompressed. `json` parses a file only as a whole, and each reader does."""
_BEGINNING = 4096


def is_array(file: File) -> bool:
    """JSON Lines is often named `.json` too. Its records are objects, so it never begins with a bracket."""
    with reading(file, "line 1"), file.open(read_ahead=False) as opened:
        return bool(opened.read(_BEGINNING).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["))


def read(file: File, index: int, phase: int, stride: int, after: Key | None, on_bad: OnBad = refuse) -> Iterator[Entry]:
    """The items whose number leaves `phase` when divided by `stride`, from the one that follows `after`."""
    items, first = _items(file), 0 if after is None else after[1] + 1
    for number in range(first + (phase - first) % stride, len(items), stride):
        if type(items[number]) is dict:
            yield (index, number), items[number]
        else:
            on_bad(
                DataError(
                    f"{file.name}, record {number + 1}: {items[number]!r:.60} is not a JSON object. "
                    'Mend it, or pass over such records with on_error="skip".'
                )
            )


def fetch(file: File, keys: Sequence[Key]) -> list[Any]:
    """The records with these keys, which are in the file's order."""
    items = _items(file)
    return [items[key[1]] for key in keys if key[1] < len(items)]


def _items(file: File) -> list[Any]:
    with reading(file, "line 1"), file.open() as opened:
        text = opened.read(LARGEST + 1)
    if len(text) > LARGEST:
        raise DataError(
            f"{file.name} is a JSON array of more than {LARGEST // 2**20} MB, which each reader would hold in memory. "
            f"Convert it to JSON Lines: jq -c '.[]' {file.short_name} > records.jsonl"
        )
    try:
        return list(json.loads(text))
    except json.JSONDecodeError as error:
        raise DataError(
            f"{file.name}, line {error.lineno}, column {error.colno}: it is not JSON ({error.msg}). "
            "Mend the file, or copy it again if it is cut short."
        ) from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{file.name} is not JSON in UTF-8 ({error}). Save it as that.") from None
