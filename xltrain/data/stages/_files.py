"""Finds the files that `records` is given, and opens them, all through fsspec."""

from __future__ import annotations

import importlib.util
import os
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from fsspec.compression import compr
from fsspec.core import OpenFile, url_to_fs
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

    def open(self) -> OpenFile:
        """A context that gives the file's bytes, decompressed."""
        return OpenFile(url_to_fs(self.pattern)[0], self.path, "rb", compression="infer")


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
    files: dict[tuple[int, str], File] = {}
    for pattern in [os.fspath(each) for each in given]:
        system, matches = _matches(pattern)
        for path in sorted(matches):
            file = File(pattern, path, matches[path].get("size"), format or _format_of(path))
            _check_readable(file)
            files.setdefault((id(system), path), file)
    return [file for file in files.values() if file.size != 0]


def _matches(pattern: str) -> tuple[Any, dict[str, dict[str, Any]]]:
    try:
        system, path = url_to_fs(pattern)
        # A file may have brackets in its name.
        if system.isfile(path):
            return system, {path: system.info(path)}
        found = system.glob(path, detail=True)
        # A link's own entry says nothing of what it leads to.
        found |= {name: system.info(name) for name, info in found.items() if info.get("islink")}
    except (ImportError, ValueError, OSError) as error:
        raise ConfigError(f"records() cannot list {pattern}: {error}") from error
    hidden_too = posixpath.basename(path).startswith(".")
    matches = {
        name: info
        for name, info in found.items()
        if info["type"] != "directory" and (hidden_too or not posixpath.basename(name).startswith("."))
    }
    if matches:
        return system, matches
    if system.isdir(path):
        raise ConfigError(f"{pattern} is a folder. Give records() a pattern, such as '{pattern.rstrip('/')}/*.jsonl'.")
    raise ConfigError(f"No file matches {pattern}. Give records() a file, or a pattern such as 'corpus/*.jsonl.gz'.")


def _format_of(path: str) -> str:
    if infer_compression(path):
        path = posixpath.splitext(path)[0]
    return _SUFFIXES.get(posixpath.splitext(path)[1].lower(), "text")


def _check_readable(file: File) -> None:
    name = file.path.lower()
    # fsspec would read a zip's first member alone, and a tar's headers as text.
    if name.endswith((".zip", ".tar", ".tgz")) or posixpath.splitext(name)[0].endswith(".tar"):
        kind = "zip" if name.endswith(".zip") else "tar"
        raise ConfigError(
            f"{file.path} is an archive of files. Unpack it, or name its members: '{kind}://*.jsonl::{file.path}'."
        )
    # fsspec's other reader of Zstandard takes a file that is cut short for a whole one.
    if name.endswith(".zst") and getattr(compr.get("zstd"), "__name__", "") != "ZstdFile":
        raise ConfigError(f"Reading {file.path} needs Zstandard: pip install --upgrade fsspec backports.zstd")
    if name.endswith(".lz4") and "lz4" not in compr:
        raise ConfigError(f"Reading {file.path} needs LZ4: pip install lz4")
    if file.format == "parquet" and importlib.util.find_spec("pyarrow") is None:
        raise ConfigError(f"Reading {file.path} needs pyarrow, which the extra `parquet` has: pip install pyarrow")
