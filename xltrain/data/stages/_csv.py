"""Reads CSV and TSV files, whose first row names the columns. Keys are as in `_lines`, with a row's first line."""

from __future__ import annotations

import codecs
import contextlib
import importlib.util
from collections.abc import Generator, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from xltrain.data.stages import _lines
from xltrain.data.stages._files import File, OnBad, refuse
from xltrain.data.stages._stage import Entry, Key
from xltrain.errors import DataError

_DELIMITERS = {"csv": ",", "tsv": "\t"}
_DELIMITER_NAMES = {";": "semicolons", "\t": "tabs", ",": "commas", "|": "bars"}
_ROWS_COMPARED = 20


def _own_csv() -> Any:
    """A second instance of the module behind `csv`, whose limit on a field's size is not the whole process's."""
    spec: Any = importlib.util.find_spec("_csv")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(_lines.LONGEST_LINE)  # The default is shorter than many a document.
    return module


csv = _own_csv()


class _Row(NamedTuple):
    line: int
    start: int
    end: int
    fields: list[str]
    fault: DataError | None


def read(file: File, index: int, phase: int, stride: int, after: Key | None, on_bad: OnBad = refuse) -> Iterator[Entry]:
    """The rows whose number leaves `phase` when divided by `stride`, from the one that follows `after`."""
    header = _header(file)
    if header is None:
        return
    _, last, line, start, _ = after or (index, -1, header.line, header.start, header.end)
    with contextlib.closing(_rows(file, start, line - 1)) as rows:
        next(rows, None)  # A row may span lines, and only reading it again tells how many.
        for number, row in enumerate(rows, last + 1):
            if number % stride == phase:
                fault = row.fault or _mismatch(file, header, row)
                if fault is None:
                    yield (index, number, *row[:3]), dict(zip(header.fields, row.fields, strict=True))
                else:
                    on_bad(fault)


def fetch(file: File, keys: Sequence[Key]) -> list[Any]:
    """The records with these keys, which are in the file's order."""
    header, records = _header(file), []
    for key, text in zip(keys, _lines.spans(file, keys), strict=True):
        row = next(_parsed(file, iter(text.splitlines(keepends=True)), key[3], key[2] - 1), None)
        if header is None or row is None:
            break
        if fault := row.fault or _mismatch(file, header, row):
            raise fault
        records.append(dict(zip(header.fields, row.fields, strict=True)))
    return records


def _rows(file: File, offset: int, line: int) -> Generator[_Row, None, None]:
    with contextlib.closing(_lines.chunks(file, offset, line)) as chunks:
        yield from _parsed(file, (text for texts in chunks for text in texts), offset, line)


def _parsed(file: File, texts: Iterator[bytes], offset: int, line: int) -> Iterator[_Row]:
    """The rows that are not blank, in lines that begin at `offset`, which that many lines precede."""
    start, first_line = offset, line + 1
    fault: DataError | None = None

    def decoded() -> Iterator[str]:
        nonlocal offset, line, fault
        for text in texts:
            line += 1
            offset += len(text)
            if line == first_line:
                text = text.removeprefix(codecs.BOM_UTF8)
            try:
                yield _lines.decode(text, file, line, strip=b"")
            except DataError as error:
                fault = fault or error
                yield text.replace(b"\0", b"?").decode(errors="replace")  # Its quotes still say where the row ends.

    reader = csv.reader(decoded(), delimiter=_DELIMITERS[file.format], strict=True)
    while True:
        try:
            fields = next(reader, None)
        except csv.Error as error:
            fields = []
            fault = fault or DataError(
                f"{file.name}, line {first_line}: its quotes or its delimiter are not {file.format.upper()}'s "
                f"({error}). Fields are separated by {_DELIMITER_NAMES[_DELIMITERS[file.format]]}. One that has a "
                'quote is itself in quotes, with its own doubled: "a ""b"" c". Save the table so, or split its lines '
                'yourself after format="text".'
            )
            if line > first_line:  # It may have swallowed any number of rows, so it can't be skipped as one.
                raise fault from None
        if fields is None:
            return
        if fault or any(map(str.strip, fields)):
            yield _Row(first_line, start, offset, fields, fault)
        start, first_line, fault = offset, line + 1, None


def _header(file: File) -> _Row | None:
    with contextlib.closing(_rows(file, 0, 0)) as rows:
        header = next(rows, None)
        if header is None:
            return None
        # One name may be a title above a table with another delimiter.
        below = ["".join(row.fields) for row in islice(rows, _ROWS_COMPARED)] if len(header.fields) == 1 else []
    if header.fault:
        raise header.fault
    names, delimiter = header.fields, _DELIMITERS[file.format]
    begins = f"{file.name}, line {header.line}: {delimiter.join(names)[:60]!r}"
    for other, plural in _DELIMITER_NAMES.items():
        if other != delimiter and any(other in name for name in names) and (len(names) == 1 or other in ";\t"):
            raise DataError(
                f"{begins} has {plural}, but {file.format.upper()} separates its columns by "
                f"{_DELIMITER_NAMES[delimiter]}. Remove the line if it is a title, or convert the table: "
                f"pandas.read_csv(path, sep={other!r}, dtype=str).to_csv('new.csv', index=False)."
            )
        if other != delimiter and len(below) > 1 and _is_table(below, other):
            raise DataError(
                f"{begins} names one column, but the lines below it are a table with {plural}. Remove the title, and "
                f'separate the columns by {_DELIMITER_NAMES[delimiter]}; or read the lines with format="text".'
            )
    # pandas leaves the column of its index without a name.
    if not all(map(str.strip, names[1:])) or len(set(map(str.strip, names))) < len(names):
        raise DataError(
            f"{begins} must give each column a name of its own. Remove any title above the header, and empty columns."
        )
    return header._replace(fields=[name.strip() for name in names])


def _is_table(lines: list[str], delimiter: str) -> bool:
    """Whether all have as many columns as the first, which names them. Prose puts a space after its punctuation."""
    names = lines[0].split(delimiter)
    is_header = len(names) > 1 and all(name and name == name.strip() for name in names)
    return is_header and all(line.count(delimiter) == len(names) - 1 for line in lines)


def _mismatch(file: File, header: _Row, row: _Row) -> DataError | None:
    """What is wrong with this row alone. What shows that the header is wrong is raised, so it can't be skipped."""
    if len(header.fields) == 1 < len(row.fields):
        raise DataError(
            f"{file.name}, line {header.line}: {header.fields[0][:60]!r} names one column, but line {row.line} has "
            f"{len(row.fields)}. Remove any title above the header, and put quotes around fields that have "
            f"{_DELIMITER_NAMES[_DELIMITERS[file.format]]}."
        )
    if len(row.fields) != len(header.fields):
        fault = f"has {len(row.fields)} fields, but the header on line {header.line} has {len(header.fields)}"
    elif len(row.fields) > 1 and row.fields == header.fields:
        fault = "repeats the header"
    else:
        return None
    return DataError(
        f"{file.name}, line {row.line}: it {fault}. A table is one header and its rows, with no title or footer. "
        'Mend the line, or pass over such rows with on_error="skip".'
    )
