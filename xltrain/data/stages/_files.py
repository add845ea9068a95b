"""Finds the files that `records` is given, and opens them through fsspec."""

from __future__ import annotations

import functools
import glob
import importlib.util
import os
import posixpath
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from fsspec.compression import compr
from fsspec.core import OpenFile, url_to_fs
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from xltrain.errors import ConfigError

FORMATS = ("jsonl", "text", "parquet")
_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet", ".pq": "parquet"}

Patterns = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class File:
    """It holds no file system, because a connection must not cross into a worker."""

    pattern: str
    path: str
    size: int | None
    format: str

    @property
    def name(self) -> str:
        """What a message calls it: its path, and the archive that it is in."""
        _, separator, archive = self.pattern.partition("::")
        return _without_query(self.path) + separator + _without_query(archive)

    @property
    def short_name(self) -> str:
        """The same without folders, so that it survives a move."""
        return "::".join(map(posixpath.basename, self.name.split("::")))

    def open(self) -> OpenFile:
        """A context that gives the file's bytes, decompressed."""
        compression = infer_compression(_without_query(self.path))
        return OpenFile(url_to_fs(self.pattern)[0], self.path, "rb", compression=compression)


def find(patterns: Patterns, format: str | None) -> list[File]:
    """The matches of each pattern in turn, sorted, each file once. Files of no bytes are left out."""
    if isinstance(patterns, (str, os.PathLike)):
        patterns = [patterns]
    ordered = isinstance(patterns, Iterable) and not isinstance(patterns, (set, frozenset))
    given = list(patterns) if ordered else []
    if not given or not all(isinstance(pattern, (str, os.PathLike)) for pattern in given):
        raise ConfigError(
            f"records() needs a path, a pattern such as 'corpus/*.jsonl', or a list of those, not {patterns!r:.80}."
        )
    files: dict[object, File] = {}
    resolved = functools.cache(os.path.realpath)
    for pattern in [os.fspath(each) for each in given]:
        system, matches = _matches(pattern)
        for path in sorted(matches):
            file = File(pattern, path, matches[path].get("size"), format or _format_of(path))
            _check_readable(file)
            files.setdefault(_identity(system, file, resolved), file)
    return [file for file in files.values() if file.size != 0]


def _identity(system: Any, file: File, resolved: Callable[[str], str]) -> object:
    if isinstance(system, LocalFileSystem):
        # A folder can be reached twice, through a link to it.
        folder, name = os.path.split(file.path)
        return resolved(folder), name
    return system.unstrip_protocol(file.path), system.storage_options.get("host"), file.pattern.partition("::")[2]


def _matches(pattern: str) -> tuple[Any, dict[str, dict[str, Any]]]:
    try:
        system, path = url_to_fs(pattern)
        # A file may have brackets in its name.
        if system.isfile(path):
            return system, {path: system.info(path)}
        found = _listed(system, pattern, path)
    except Exception as error:  # Each file system and kind of archive has errors of its own.
        raise ConfigError(
            f"records() cannot list {pattern}: {error}. Check the name, and that an archive is not cut short."
        ) from error
    matches = {name: info for name, info in found.items() if info["type"] != "directory"}
    if matches:
        return system, matches
    if system.isdir(path):
        raise ConfigError(f"{pattern} is a folder. Give records() a pattern, such as '{pattern.rstrip('/')}/*.jsonl'.")
    raise ConfigError(f"No file matches {pattern}. Give records() a file, or a pattern such as 'corpus/*.jsonl.gz'.")


def _listed(system: Any, pattern: str, path: str) -> dict[str, dict[str, Any]]:
    """What a shell would match: a wildcard goes through links, and leaves out names that begin with a dot."""
    if isinstance(system, LocalFileSystem):
        # As it was typed, since the working folder may have brackets in its name.
        typed = path if "://" in pattern else os.path.expanduser(pattern)
        return {os.path.abspath(name): system.info(name) for name in glob.glob(typed, recursive=True)}
    return {name: info for name, info in system.glob(path, detail=True).items() if not _is_hidden(name, path)}


def _is_hidden(name: str, pattern: str) -> bool:
    asked_for = [part for part in pattern.split("/") if part.startswith(".")]
    dotted = [part for part in name.split("/") if part.startswith(".") and part != "."]
    return not all(any(fnmatchcase(part, each) for each in asked_for) for part in dotted)


def _without_query(path: str) -> str:
    """A link's query says nothing of the format, and may hold a secret that changes."""
    if path.startswith(("http://", "https://")):
        return path.partition("?")[0]
    return path


def _format_of(path: str) -> str:
    path = _without_query(path)
    if infer_compression(path):
        path = posixpath.splitext(path)[0]
    return _SUFFIXES.get(posixpath.splitext(path)[1].lower(), "text")


def _check_readable(file: File) -> None:
    name = _without_query(file.path).lower()
    # fsspec would read a zip's first member alone, and a tar's headers as text.
    if name.endswith((".zip", ".tar", ".tgz")) or posixpath.splitext(name)[0].endswith(".tar"):
        kind = "zip" if name.endswith(".zip") else "tar"
        raise ConfigError(
            f"{file.name} is an archive of files. Unpack it, or name its members: '{kind}://*.jsonl::{file.name}'."
        )
    # fsspec's other reader of Zstandard takes a file that is cut short for a whole one.
    if name.endswith(".zst") and getattr(compr.get("zstd"), "__name__", "") != "ZstdFile":
        raise ConfigError(f"Reading {file.name} needs Zstandard: pip install --upgrade fsspec backports.zstd")
    if name.endswith(".lz4") and "lz4" not in compr:
        raise ConfigError(f"Reading {file.name} needs LZ4: pip install lz4")
    if file.format == "parquet" and importlib.util.find_spec("pyarrow") is None:
        raise ConfigError(f"Reading {file.name} needs pyarrow, which the extra `parquet` has: pip install pyarrow")
