"""Reads WebDataset's tars, in which neighbours such as `7.jpg` and `7.cls` make up one sample.

A record's key is the file's number, the sample's, and the offset of its first member.
"""

from __future__ import annotations

import contextlib
import tarfile
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import groupby, islice
from typing import Any

from xltrain.data.stages._files import File, OnBad, format_of, reading, refuse
from xltrain.data.stages._stage import Entry, Key
from xltrain.errors import DataError

_CHUNK = 2**16


def read(file: File, index: int, phase: int, stride: int, after: Key | None, on_bad: OnBad = refuse) -> Iterator[Entry]:
    """The samples whose number leaves `phase` when divided by `stride`, from the one that follows `after`."""
    last = -1 if after is None else after[1]
    return _samples(file, after or (index, 0, 0), lambda number: number > last and number % stride == phase, on_bad)


def fetch(file: File, keys: Sequence[Key]) -> list[Any]:
    """The records with these keys, which are in the file's order."""
    numbers = {key[1] for key in keys}
    with contextlib.closing(_samples(file, keys[0], numbers.__contains__, refuse)) as samples:
        return [sample for _, sample in islice(samples, len(keys))]


def _samples(file: File, first: Key, wanted: Callable[[int], bool], on_bad: OnBad) -> Generator[Entry, None, None]:
    index, first_number, offset = first
    with contextlib.closing(_members(file, offset)) as members:
        for number, (name, own) in enumerate(groupby(members, lambda pair: _split(pair[0].name)[0]), first_number):
            if not wanted(number):
                continue
            sample: dict[str, Any] = {"__key__": name}
            offsets, fault = [], None
            for member, archive in own:
                offsets.append(member.offset)
                field = _split(member.name)[1]
                if not member.isfile() or not field or field in sample:
                    fault = member.name
                    continue
                with reading(file, f"record {number + 1}"):
                    sample[field] = archive.extractfile(member).read()
            if fault is None:
                yield (index, number, offsets[0]), sample
            else:
                on_bad(
                    DataError(
                        f"{file.name}, record {number + 1}: {fault} is a link, has no suffix or comes twice. A sample "
                        'is files of one stem and different suffixes. Remove it, or pass over it with on_error="skip".'
                    )
                )


def _members(file: File, offset: int) -> Generator[tuple[tarfile.TarInfo, Any], None, None]:
    """Each member from `offset` on, but for folders and hidden files, with the archive to extract it from."""
    with reading(file, f"byte {offset}"), file.open() as opened:
        opened.seek(offset)
        with tarfile.open(fileobj=opened, mode="r:", tarinfo=_CheckedInfo) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
                if member.isdir() or member.name.rpartition("/")[2].startswith("."):
                    continue
                _check_is_field(file, member.name)
                yield member, archive
        # This also takes a decompressor to its checksum.
        while rest := opened.read(_CHUNK):
            if rest.strip(b"\0"):
                raise tarfile.ReadError("more follows the archive's end")


class _CheckedInfo(tarfile.TarInfo):
    """`tarfile` takes a missing or damaged header for the archive's end, which is really a block of zeros."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset}") from None


def _split(name: str) -> tuple[str, str]:
    """A member's sample and field, which the first dot of its own name separates."""
    folder, slash, own = name.rpartition("/")
    stem, _, field = own.partition(".")
    return folder + slash + stem, field.lower()


def _check_is_field(file: File, name: str) -> None:
    stem, field = _split(name)
    is_shard = format_of(name) != "text" and not field.endswith("json") and field != "json.gz"
    if is_shard or stem.rpartition("/")[2].upper() == "README":
        raise DataError(
            f"{file.name} holds {name}, so it is an archive of files, and not a shard of WebDataset. "
            f"Unpack it, or name its members: 'tar://*.jsonl::{file.name}'."
        )
