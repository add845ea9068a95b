"""Reads files that have a record on each line: JSON Lines and text.

A record's key is the file's number, the record's, the line's, and the offsets at which the line begins and ends.
Lines are split as bytes, because only an offset in bytes can be sought.
"""

from __future__ import annotations

import codecs
import contextlib
import io
import json
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import groupby
from typing import Any

from xltrain.data.stages._files import File, OnBad, reading, refuse
from xltrain.data.stages._stage import Entry, Key
from xltrain.errors import DataError

LONGEST_LINE = 64 * 2**20
_CHUNK = 2**16
_STRETCH = 2**18
"""Records that begin within this many bytes are fetched in one read."""
_BOM = codecs.BOM_UTF8
_decode_json = json.JSONDecoder().raw_decode


def read(file: File, index: int, phase: int, stride: int, after: Key | None, on_bad: OnBad = refuse) -> Iterator[Entry]:
    """The records whose number leaves `phase` when divided by `stride`, from the one that follows `after`."""
    _, number, line, _, end = after or (index, -1, 0, 0, 0)
    parse = _PARSERS[file.format]
    with contextlib.closing(chunks(file, end, line)) as chunked:
        for texts in chunked:
            for text in texts:
                line += 1
                start, end = end, end + len(text)
                text = text.removeprefix(_BOM)
                if not text or text.isspace():
                    continue
                number += 1
                if number % stride == phase:
                    try:
                        record = parse(text, file, line)
                    except DataError as error:
                        on_bad(error)
                    else:
                        yield (index, number, line, start, end), record


def fetch(file: File, keys: Sequence[Key]) -> list[Any]:
    """The records with these keys, which are in the file's order."""
    parse = _PARSERS[file.format]
    return [parse(text.removeprefix(_BOM), file, key[2]) for text, key in zip(spans(file, keys), keys, strict=True)]


def spans(file: File, keys: Sequence[Key]) -> list[bytes]:
    """The bytes between each key's offsets."""
    texts = []
    with reading(file, f"line {keys[0][2]}"), file.open() as opened:
        for _, grouped in groupby([key[3:] for key in keys], lambda offsets: offsets[0] // _STRETCH):
            places = list(grouped)
            first, last = places[0][0], places[-1][1]
            opened.seek(first)
            stretch = opened.read(last - first)
            texts += [stretch[start - first : end - first] for start, end in places]
    return texts


def chunks(file: File, offset: int, line: int) -> Generator[list[bytes], None, None]:
    """Whole lines, with their ends, a few at a time. They begin at `offset`, which that many lines precede."""
    with contextlib.closing(_chunks(file, offset)) as chunked:
        while True:
            with reading(file, f"line {line + 1}"):
                texts = next(chunked, None)
            if texts is None:
                return
            if texts and len(texts[0]) > LONGEST_LINE:
                raise DataError(
                    f"{file.name}, line {line + 1}: it is longer than the limit of {LONGEST_LINE // 2**20} MB. "
                    "Put each record on a line of its own."
                )
            line += len(texts)
            yield texts


def _chunks(file: File, offset: int) -> Generator[list[bytes], None, None]:
    with file.open() as opened:
        if offset:
            opened.seek(offset)
        rest = b""
        # Reading as much again as is left over keeps a long line's cost in proportion to its length.
        while len(rest) <= LONGEST_LINE and (
            chunk := opened.read(max(_CHUNK, min(len(rest), LONGEST_LINE - len(rest))))
        ):
            texts = _split(rest + chunk)
            rest = texts.pop()
            yield texts
    # Closing the file has shown that this line is not what is left of a longer one.
    yield [rest]


def _split(chunk: bytes) -> list[bytes]:
    """Lines end as they do for `open`: in LF, CRLF or CR. Looking for LF alone is four times as quick."""
    if b"\r" in chunk:
        return chunk.splitlines(keepends=True)
    return io.BytesIO(chunk).readlines()


def decode(text: bytes, file: File, line: int, strip: bytes = b"\r\n") -> str:
    try:
        decoded = text.rstrip(strip).decode()
    except UnicodeDecodeError as error:
        raise DataError(
            f"{file.name}, line {line}: byte {error.start + 1} is not UTF-8 ({error.reason}). Save the file as UTF-8. "
            "If it is compressed or in another format, its name must say so, as in .gz or .parquet."
        ) from None
    if "\0" in decoded:
        raise DataError(
            f"{file.name}, line {line}: it has NUL bytes, so the file is UTF-16, damaged or no text. "
            "Save it as UTF-8, copy it again, or leave it out."
        )
    return decoded


def _parse_json(text: bytes, file: File, line: int) -> dict[str, Any]:
    try:
        stripped = text.strip().decode()
        record, end = _decode_json(stripped)
    except (ValueError, RecursionError) as error:
        raise _not_a_record(text, file, line, f"is not JSON ({getattr(error, 'msg', error)})") from None
    if end < len(stripped):
        raise _not_a_record(text, file, line, "is not JSON (more follows its first value)")
    if type(record) is not dict:
        raise _not_a_record(text, file, line, "is not a JSON object")
    return record


def _not_a_record(text: bytes, file: File, line: int, fault: str) -> DataError:
    return DataError(
        f"{file.name}, line {line}: {decode(text, file, line)[:60]!r} {fault}. JSON Lines has one whole "
        'object on each line. Mend the line, pass over such lines with on_error="skip", or read them as they '
        'are with format="text".'
    )


_PARSERS: dict[str, Callable[[bytes, File, int], Any]] = {"text": decode, "jsonl": _parse_json, "json": _parse_json}
