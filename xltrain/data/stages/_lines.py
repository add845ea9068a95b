"""Reads files that have a record on each line: JSON Lines and text.

A record's key is the file's number, the record's, the line's, and the offsets at which the line begins and ends.
Lines are split as bytes, because only an offset in bytes can be sought.
"""

from __future__ import annotations

import codecs
import contextlib
import io
import json
from collections.abc import Generator, Iterator, Sequence
from itertools import groupby
from typing import Any

from xltrain.data.stages._files import File
from xltrain.data.stages._stage import Entry, Key
from xltrain.errors import DataError

LONGEST_LINE = 64 * 2**20
_CHUNK = 2**16
_STRETCH = 2**18
"""Records that begin within this many bytes are fetched in one read."""
_BOM = codecs.BOM_UTF8
_decode_json = json.JSONDecoder().raw_decode


def read(file: File, index: int, phase: int, stride: int, after: Key | None) -> Iterator[Entry]:
    """The records whose number leaves `phase` when divided by `stride`, from the one that follows `after`."""
    _, number, line, _, end = after or (index, -1, 0, 0, 0)
    parse = _PARSERS[file.format]
    with contextlib.closing(_chunks(file, end)) as chunks:
        while True:
            with _reading(file, line + 1):
                texts = next(chunks, None)
            if texts is None:
                return
            for text in texts:
                line += 1
                start, end = end, end + len(text)
                text = text.removeprefix(_BOM)
                if not text or text.isspace():
                    continue
                number += 1
                if number % stride == phase:
                    yield (index, number, line, start, end), parse(text, file, line)


def fetch(file: File, keys: Sequence[Key]) -> list[Any]:
    """The records with these keys, which are in the file's order."""
    texts = []
    with _reading(file, keys[0][2]), file.open() as opened:
        for _, grouped in groupby([key[3:] for key in keys], lambda offsets: offsets[0] // _STRETCH):
            places = list(grouped)
            first, last = places[0][0], places[-1][1]
            opened.seek(first)
            stretch = opened.read(last - first)
            texts += [stretch[start - first : end - first] for start, end in places]
    parse = _PARSERS[file.format]
    return [parse(text.removeprefix(_BOM), file, key[2]) for text, key in zip(texts, keys, strict=True)]


class _LongLine(Exception):
    pass


def _chunks(file: File, offset: int) -> Generator[list[bytes], None, None]:
    """Whole lines, with their ends, a few at a time."""
    with file.open() as opened:
        if offset:
            opened.seek(offset)
        rest = b""
        # Reading as much again as is left over keeps a long line's cost in proportion to its length.
        while chunk := opened.read(max(_CHUNK, min(len(rest), LONGEST_LINE - len(rest)))):
            texts = _split(rest + chunk)
            if len(texts[0]) > LONGEST_LINE:
                raise _LongLine
            rest = texts.pop()
            yield texts
        yield [rest]


def _split(chunk: bytes) -> list[bytes]:
    """Lines end as they do for `open`: in LF, CRLF or CR. Looking for LF alone is four times as quick."""
    if b"\r" in chunk:
        return chunk.splitlines(keepends=True)
    return io.BytesIO(chunk).readlines()


@contextlib.contextmanager
def _reading(file: File, line: int) -> Iterator[None]:
    try:
        yield
    except _LongLine:
        raise DataError(
            f"{file.name}, line {line}: it is longer than the limit of {LONGEST_LINE // 2**20} MB. "
            "Put each record on a line of its own."
        ) from None
    except Exception as error:  # Each decompressor and file system has errors of its own.
        raise DataError(
            f"{file.name}, line {line} or soon after: the file is cut short, damaged or out of reach ({error}). "
            "Copy it again, or leave it out."
        ) from error


def _parse_text(text: bytes, file: File, line: int) -> str:
    try:
        return text.rstrip(b"\r\n").decode()
    except UnicodeDecodeError as error:
        raise DataError(
            f"{file.name}, line {line}: byte {error.start + 1} is not UTF-8 ({error.reason}). Save the file as UTF-8. "
            "If it is compressed, its name must say so, as in .gz."
        ) from None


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
        f"{file.name}, line {line}: {_parse_text(text, file, line)[:60]!r} {fault}. JSON Lines has one whole "
        'object on each line. Mend or remove the line, or read the lines as they are with format="text". If that '
        "changes the file's size, a resume needs loader.on_change=restart, and starts its pass again."
    )


_PARSERS = {"text": _parse_text, "jsonl": _parse_json}
