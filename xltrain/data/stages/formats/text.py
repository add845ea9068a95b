"""The text formats of `records`: plain text and JSON Lines, CSV and TSV, and a JSON file that is one array.

All but the last are read by line, and have the key `(file number, record number, line, start, end)`, where `start`
and `end` are byte offsets. Lines are split as bytes, because only a byte offset can be sought. The functions'
arguments are those of `read_records` and `fetch_records`.
"""

from __future__ import annotations

import codecs
import contextlib
import io
import json
from collections.abc import Generator, Iterator, Sequence
from itertools import groupby, islice
from typing import Any, NamedTuple

from xltrain._compat.streams import csv_with_field_limit
from xltrain.data.stages.files import File, OnBadRecord, read_errors
from xltrain.data.stages.stage import Entry, Key
from xltrain.errors import DataError

_MAX_LINE_BYTES = 64 * 2**20
_CHUNK = 2**16
_FETCH_BLOCK = 2**18
"""Records that begin within one block of this many bytes are fetched in one read."""
_BOM = codecs.BOM_UTF8
_decode_json = json.JSONDecoder().raw_decode

_DELIMITERS = {"csv": ",", "tsv": "\t"}
_DELIMITER_NAMES = {";": "semicolons", "\t": "tabs", ",": "commas", "|": "bars"}
_ROWS_COMPARED = 20
"""How many rows below a header of one column are checked for being a table with another delimiter."""

_MAX_ARRAY_BYTES = 64 * 2**20
"""Decompressed. `json` parses a file only as a whole, and each reader holds its own copy."""
_SNIFFED_BYTES = 4096


# Plain text and JSON Lines: a record is a line that is not blank.


def read_lines(
    file: File, file_number: int, phase: int, stride: int, after: Key | None, on_bad: OnBadRecord
) -> Iterator[Entry]:
    _, number, line, _, end = after or (file_number, -1, 0, 0, 0)
    parse = _decode_line if file.format == "text" else _parse_json_line
    with contextlib.closing(_line_chunks(file, end, line)) as chunked:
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
                        yield (file_number, number, line, start, end), record


def fetch_lines(file: File, keys: Sequence[Key]) -> list[Any]:
    parse = _decode_line if file.format == "text" else _parse_json_line
    return [
        parse(text.removeprefix(_BOM), file, key[2]) for text, key in zip(_read_spans(file, keys), keys, strict=True)
    ]


def _read_spans(file: File, keys: Sequence[Key]) -> list[bytes]:
    """The bytes between each key's start and end."""
    texts = []
    with read_errors(file, f"line {keys[0][2]}"), file.open() as opened:
        for _, grouped in groupby([key[3:] for key in keys], lambda offsets: offsets[0] // _FETCH_BLOCK):
            spans = list(grouped)
            first, last = spans[0][0], spans[-1][1]
            opened.seek(first)
            block = opened.read(last - first)
            texts += [block[start - first : end - first] for start, end in spans]
    return texts


def _line_chunks(file: File, offset: int, line: int) -> Generator[list[bytes], None, None]:
    """Lists of whole lines with their line ends, from the byte `offset` on. `line` counts the lines before it."""
    with contextlib.closing(_raw_line_chunks(file, offset)) as chunked:
        while True:
            with read_errors(file, f"line {line + 1}"):
                texts = next(chunked, None)
            if texts is None:
                return
            if texts and len(texts[0]) > _MAX_LINE_BYTES:
                raise DataError(
                    f"{file.name}, line {line + 1}: it is longer than the limit of {_MAX_LINE_BYTES // 2**20} MB. "
                    "Put each record on a line of its own."
                )
            line += len(texts)
            yield texts


def _raw_line_chunks(file: File, offset: int) -> Generator[list[bytes], None, None]:
    with file.open() as opened:
        if offset:
            opened.seek(offset)
        rest = b""
        # Doubling the read size keeps the cost of a long line linear in its length.
        while len(rest) <= _MAX_LINE_BYTES and (
            chunk := opened.read(max(_CHUNK, min(len(rest), _MAX_LINE_BYTES - len(rest))))
        ):
            texts = _split_lines(rest + chunk)
            rest = texts.pop()
            yield texts
    # Closing the file has checked its size, so this last line is not a truncated one.
    yield [rest]


def _split_lines(chunk: bytes) -> list[bytes]:
    """Lines end as they do for `open`: in LF, CRLF or CR. Looking for LF alone is four times as quick."""
    if b"\r" in chunk:
        return chunk.splitlines(keepends=True)
    return io.BytesIO(chunk).readlines()


def _decode_line(text: bytes, file: File, line: int, strip: bytes = b"\r\n") -> str:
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


def _parse_json_line(text: bytes, file: File, line: int) -> dict[str, Any]:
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


def _not_a_record(text: bytes, file: File, line: int, problem: str) -> DataError:
    return DataError(
        f"{file.name}, line {line}: {_decode_line(text, file, line)[:60]!r} {problem}. JSON Lines has one whole "
        'object on each line. Mend the line, pass over such lines with on_error="skip", or read them as they '
        'are with format="text".'
    )


# CSV and TSV: the first row names the columns. A row may span lines, and its key has the first of them.


class _CsvRow(NamedTuple):
    line: int
    start: int
    end: int
    fields: list[str]
    problem: DataError | None


def read_csv(
    file: File, file_number: int, phase: int, stride: int, after: Key | None, on_bad: OnBadRecord
) -> Iterator[Entry]:
    header = _csv_header(file)
    if header is None:
        return
    _, last, line, start, _ = after or (file_number, -1, header.line, header.start, header.end)
    with contextlib.closing(_csv_rows(file, start, line - 1)) as rows:
        next(rows, None)  # A row may span lines, and only reading it again tells how many.
        for number, row in enumerate(rows, last + 1):
            if number % stride == phase:
                problem = row.problem or _row_problem(file, header, row)
                if problem is None:
                    yield (file_number, number, *row[:3]), dict(zip(header.fields, row.fields, strict=True))
                else:
                    on_bad(problem)


def fetch_csv(file: File, keys: Sequence[Key]) -> list[Any]:
    header, records = _csv_header(file), []
    for key, text in zip(keys, _read_spans(file, keys), strict=True):
        row = next(_parse_csv(file, iter(text.splitlines(keepends=True)), key[3], key[2] - 1), None)
        if header is None or row is None:
            break
        if problem := row.problem or _row_problem(file, header, row):
            raise problem
        records.append(dict(zip(header.fields, row.fields, strict=True)))
    return records


def _csv_rows(file: File, offset: int, line: int) -> Generator[_CsvRow, None, None]:
    with contextlib.closing(_line_chunks(file, offset, line)) as chunks:
        yield from _parse_csv(file, (text for texts in chunks for text in texts), offset, line)


def _parse_csv(file: File, texts: Iterator[bytes], offset: int, line: int) -> Iterator[_CsvRow]:
    """The non-blank rows in `texts`, which are the lines from the byte `offset` on. `line` counts those before."""
    start, first_line = offset, line + 1
    problem: DataError | None = None

    def decoded() -> Iterator[str]:
        nonlocal offset, line, problem
        for text in texts:
            line += 1
            offset += len(text)
            if line == first_line:
                text = text.removeprefix(_BOM)
            try:
                yield _decode_line(text, file, line, strip=b"")
            except DataError as error:
                problem = problem or error
                yield text.replace(b"\0", b"?").decode(errors="replace")  # Its quotes still say where the row ends.

    csv = csv_with_field_limit(_MAX_LINE_BYTES)  # The default limit is shorter than many a document.
    reader = csv.reader(decoded(), delimiter=_DELIMITERS[file.format], strict=True)
    while True:
        try:
            fields = next(reader, None)
        except csv.Error as error:
            fields = []
            problem = problem or DataError(
                f"{file.name}, line {first_line}: its quotes or its delimiter are not {file.format.upper()}'s "
                f"({error}). Fields are separated by {_DELIMITER_NAMES[_DELIMITERS[file.format]]}. One that has a "
                'quote is itself in quotes, with its own doubled: "a ""b"" c". Save the table so, or split its lines '
                'yourself after format="text".'
            )
            if line > first_line:  # It may have swallowed any number of rows, so it can't be skipped as one.
                raise problem from None
        if fields is None:
            return
        if problem or any(map(str.strip, fields)):
            yield _CsvRow(first_line, start, offset, fields, problem)
        start, first_line, problem = offset, line + 1, None


def _csv_header(file: File) -> _CsvRow | None:
    """The first row. It is refused if it looks like a title, has another delimiter, or leaves a column unnamed."""
    with contextlib.closing(_csv_rows(file, 0, 0)) as rows:
        header = next(rows, None)
        if header is None:
            return None
        # One name may be a title above a table with another delimiter.
        below = ["".join(row.fields) for row in islice(rows, _ROWS_COMPARED)] if len(header.fields) == 1 else []
    if header.problem:
        raise header.problem
    names, delimiter = header.fields, _DELIMITERS[file.format]
    location = f"{file.name}, line {header.line}: {delimiter.join(names)[:60]!r}"
    for other, plural in _DELIMITER_NAMES.items():
        if other != delimiter and any(other in name for name in names) and (len(names) == 1 or other in ";\t"):
            raise DataError(
                f"{location} has {plural}, but {file.format.upper()} separates its columns by "
                f"{_DELIMITER_NAMES[delimiter]}. Remove the line if it is a title, or convert the table: "
                f"pandas.read_csv(path, sep={other!r}, dtype=str).to_csv('new.csv', index=False)."
            )
        if other != delimiter and len(below) > 1 and _is_table(below, other):
            raise DataError(
                f"{location} names one column, but the lines below it are a table with {plural}. Remove the title, and "
                f'separate the columns by {_DELIMITER_NAMES[delimiter]}; or read the lines with format="text".'
            )
    # pandas leaves the column of its index without a name.
    if not all(map(str.strip, names[1:])) or len(set(map(str.strip, names))) < len(names):
        raise DataError(
            f"{location} must give each column a name of its own. Remove any title above the header, and empty columns."
        )
    return header._replace(fields=[name.strip() for name in names])


def _is_table(lines: list[str], delimiter: str) -> bool:
    """Whether the lines are a header and rows of as many columns. Prose differs by a space after its punctuation."""
    names = lines[0].split(delimiter)
    is_header = len(names) > 1 and all(name and name == name.strip() for name in names)
    return is_header and all(line.count(delimiter) == len(names) - 1 for line in lines)


def _row_problem(file: File, header: _CsvRow, row: _CsvRow) -> DataError | None:
    """The error for a row that does not fit the header. A wrong header is raised, so that it can't be skipped."""
    if len(header.fields) == 1 < len(row.fields):
        raise DataError(
            f"{file.name}, line {header.line}: {header.fields[0][:60]!r} names one column, but line {row.line} has "
            f"{len(row.fields)}. Remove any title above the header, and put quotes around fields that have "
            f"{_DELIMITER_NAMES[_DELIMITERS[file.format]]}."
        )
    if len(row.fields) != len(header.fields):
        problem = f"has {len(row.fields)} fields, but the header on line {header.line} has {len(header.fields)}"
    elif len(row.fields) > 1 and row.fields == header.fields:
        problem = "repeats the header"
    else:
        return None
    return DataError(
        f"{file.name}, line {row.line}: it {problem}. A table is one header and its rows, with no title or footer. "
        'Mend the line, or pass over such rows with on_error="skip".'
    )


# A JSON array of objects. Key: `(file number, index in the array)`.


def is_json_array(file: File) -> bool:
    """JSON Lines is often named `.json` too. Its records are objects, so it never begins with a bracket."""
    with read_errors(file, "line 1"), file.open(read_ahead=False) as opened:
        return bool(opened.read(_SNIFFED_BYTES).removeprefix(_BOM).lstrip().startswith(b"["))


def read_json_array(
    file: File, file_number: int, phase: int, stride: int, after: Key | None, on_bad: OnBadRecord
) -> Iterator[Entry]:
    items, first = _load_json_array(file), 0 if after is None else after[1] + 1
    for number in range(first + (phase - first) % stride, len(items), stride):
        if type(items[number]) is dict:
            yield (file_number, number), items[number]
        else:
            on_bad(
                DataError(
                    f"{file.name}, record {number + 1}: {items[number]!r:.60} is not a JSON object. "
                    'Mend it, or pass over such records with on_error="skip".'
                )
            )


def fetch_json_array(file: File, keys: Sequence[Key]) -> list[Any]:
    items = _load_json_array(file)
    return [items[key[1]] for key in keys if key[1] < len(items)]


def _load_json_array(file: File) -> list[Any]:
    with read_errors(file, "line 1"), file.open() as opened:
        text = opened.read(_MAX_ARRAY_BYTES + 1)
    if len(text) > _MAX_ARRAY_BYTES:
        raise DataError(
            f"{file.name} is a JSON array of more than {_MAX_ARRAY_BYTES // 2**20} MB, which each reader would hold "
            f"in memory. Convert it to JSON Lines: jq -c '.[]' {file.short_name} > records.jsonl"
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
