"""Reads files that have a record on each line: JSON Lines and text.

A record's key is the file's number, the record's, the line's, and the offsets at which the line begins and ends.
Lines are split as bytes, because only an offset in bytes can be sought.
"""

from __future__ import annotations

import codecs
import contextlib
import io
import json
from collections.abc import Iterator, Sequence
from typing import IO, Any

from xltrain.data.stages._files import File
from xltrain.data.stages._stage import Entry, Key
from xltrain.errors import DataError

LONGEST_LINE = 64 * 2**20
_CHUNK = 2**16
_BOM = codecs.BOM_UTF8
_decode_json = json.JSONDecoder().decode


def read(file: File, index: int, phase: int, stride: int, after: Key | None) -> Iterator[Entry]:
    """The records whose number leaves `phase` when divided by `stride`, from the one that follows `after`."""
    _, number, line, _, end = after or (index, -1, 0, 0, 0)
    parse = _PARSERS[file.format]
    with file.open() as opened:
        chunks = _chunks(opened, end)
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


def fetch(file: File, keys: Sequence[Key]) -> Iterator[Any]:
    """The records with these keys, which are in the file's order."""
    parse = _PARSERS[file.format]
    with file.open() as opened:
        for _, _, line, start, end in keys:
            with _reading(file, line):
                opened.seek(start)
                text = opened.read(end - start)
            yield parse(text.removeprefix(_BOM), file, line)


class _LongLine(Exception):
    pass


def _chunks(opened: IO[bytes], offset: int) -> Iterator[list[bytes]]:
    """Whole lines, with their ends, a few at a time."""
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
            f"{file.path}, line {line}: it is longer than the limit of {LONGEST_LINE // 2**20} MB. "
            "Put each record on a line of its own."
        ) from None
    except Exception as error:  # Each decompressor and file system has errors of its own.
        raise DataError(
            f"{file.path}, line {line} or soon after: the file is cut short, damaged or out of reach ({error}). "
            "Copy it again, or leave it out."
        ) from error


def _parse_text(text: bytes, file: File, line: int) -> str:
    try:
        return text.rstrip(b"\r\n").decode()
    except UnicodeDecodeError as error:
        raise DataError(
            f"{file.path}, line {line}: byte {error.start + 1} is not UTF-8 ({error.reason}). Save the file as UTF-8. "
            "If it is compressed, its name must say so, as in .gz."
        ) from None


def _parse_json(text: bytes, file: File, line: int) -> dict[str, Any]:
    try:
        record = _decode_json(text.decode())
    except (ValueError, RecursionError) as error:
        raise _not_a_record(text, file, line, f"is not JSON ({getattr(error, 'msg', error)})") from None
    if type(record) is not dict:
        raise _not_a_record(text, file, line, "is not a JSON object")
    return record


def _not_a_record(text: bytes, file: File, line: int, fault: str) -> DataError:
    return DataError(
        f"{file.path}, line {line}: {_parse_text(text, file, line)[:60]!r} {fault}. JSON Lines has one whole "
        'object on each line. Mend or remove the line, or read the lines as they are with format="text".'
    )


_PARSERS = {"text": _parse_text, "jsonl": _parse_json}
