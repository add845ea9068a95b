"""The files of `records`: finds them by pattern, infers format and compression, and opens them through fsspec.

`formats/` parses what they hold.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import importlib.util
import os
import posixpath
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import fsspec
from fsspec.compression import compr
from fsspec.core import url_to_fs
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from xltrain._utils.redaction import MASK, replace_url_secrets
from xltrain._utils.urls import protocols
from xltrain.errors import ConfigError, DataError

FORMAT_NAMES = ("jsonl", "text", "parquet", "json", "csv", "tsv", "arrow", "webdataset")
_SUFFIXES = {
    **dict.fromkeys([".jsonl", ".ndjson", ".jsonlines", ".ldjson", ".jl", ".json"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq", ".parq"], "parquet"),
    **dict.fromkeys([".arrow", ".arrows", ".feather"], "arrow"),
    **dict.fromkeys([".tar", ".tgz"], "webdataset"),
    ".csv": "csv",
    ".tsv": "tsv",
}
_BINARY_FORMATS = ("parquet", "arrow", "webdataset")
_COMPRESSIONS = {".gzip": "gzip", ".tgz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
"""Endings that fsspec doesn't know, or knows only where their library is installed."""
_PARQUET_CODECS = (".snappy", ".br", ".brotli")
_SHARD_NUMBER = re.compile(r"[-_.]\d+(-of-\d+)?$")
_DOCUMENTATION = re.compile(r"(readme|licen[cs]e)(\.(md|txt|rst))?", re.IGNORECASE)
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_GCSFS_GRPC_VARIABLE = "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"

OnBadRecord = Callable[[DataError], None]
"""Gets the error of a bad record. It raises, or returns to have the record skipped."""
Patterns = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class File:
    """One data file. It holds its `pattern` and no file system, since a connection must not cross into a worker."""

    pattern: str
    path: str
    size: int | None
    format: str

    @property
    def name(self) -> str:
        """Its path and the archive that it is in, with secrets masked, for messages."""
        return _masked(self._location)

    @property
    def short_name(self) -> str:
        """The same without folders, so that it survives a move."""
        return "::".join(map(posixpath.basename, self._location.split("::")))

    @property
    def _location(self) -> str:
        _, separator, archive = self.pattern.partition("::")
        return _without_query(self.path) + separator + _without_query(archive)

    @property
    def suffix(self) -> str:
        """The ending that tells its format, such as `.jsonl` in `a.jsonl.gz`."""
        return _suffix_and_compression(self.path)[0]

    @property
    def compression(self) -> str | None:
        return _suffix_and_compression(self.path)[1]

    @contextlib.contextmanager
    def open(self, read_ahead: bool = True) -> Iterator[Any]:
        """Open it for its decompressed bytes. Turn `read_ahead` off for random access, or a remote store wastes it."""
        fs = url_to_fs(self.pattern)[0]
        self._check_size(fs)
        with contextlib.ExitStack() as stack:
            compression = self.compression
            # `blockcache::` chooses its own cache.
            options = {} if read_ahead or isinstance(fs, CachingFileSystem) else {"cache_type": "none"}
            opened = stack.enter_context(fs.open(self.path, "rb", **options))
            if compression and self.format == "parquet":
                # A name such as `a.parquet.gz` mostly tells the codec of the columns, which pyarrow undoes.
                compression = None if opened.read(4) == b"PAR1" else compression
                opened.seek(0)
            yield stack.enter_context(_decompressed(opened, compression)) if compression else opened
        self._check_size(fs)

    def _check_size(self, fs: Any) -> None:
        """Refuse a file that has shrunk: one that is truncated at a record's end reads like a whole one."""
        size = fs.size(self.path)
        if self.size is not None and size is not None and size < self.size:
            raise DataError(
                f"{self.name} had {self.size} bytes when it was listed, and now has {size}. Copy it again; "
                "or, if it was meant to change, resume the run."
            )


def find_files(patterns: Patterns, format: str | None) -> list[File]:
    """The matches of each pattern in turn, sorted, each file once. Empty text files are left out."""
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
        fs, matches = _expand(pattern)
        for path in sorted(matches):
            file = File(pattern, path, matches[path].get("size"), format or infer_format(path))
            _check_readable(file)
            files.setdefault(_identity(fs, file, resolved), file)
    found = [file for file in files.values() if file.size != 0]
    if format != "text":
        _check_all_are_data(found)
    return found


def infer_format(path: str) -> str:
    return _SUFFIXES.get(_suffix_and_compression(path)[0], "text")


@contextlib.contextmanager
def read_errors(file: File, location: str) -> Iterator[None]:
    """Turns a failure to read into a `DataError` that names the file, and a `location` such as "line 3"."""
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # Each decompressor, file system and format's library has errors of its own.
        raise DataError(
            f"{file.name}, {location} or soon after: the file is cut short, damaged, out of reach or not {file.format} "
            f"({_masked(error)}). Copy it again, or leave it out."
        ) from _safe_cause(error)


def raise_bad_record(error: DataError) -> None:
    """The default `OnBadRecord`."""
    raise error from None


def _identity(fs: Any, file: File, resolved: Callable[[str], str]) -> object:
    """Equal for two names of one file."""
    if isinstance(fs, LocalFileSystem):
        # A folder can be reached twice, through a link to it.
        folder, name = os.path.split(file.path)
        return resolved(folder), name
    return fs.unstrip_protocol(file.path), fs.storage_options.get("host"), file.pattern.partition("::")[2]


def _expand(pattern: str) -> tuple[Any, dict[str, dict[str, Any]]]:
    """The pattern's file system, and fsspec's info on each file that matches, by path."""
    shown = _masked(pattern)
    try:
        _avoid_grpc(pattern)
        fs, path = url_to_fs(pattern)
        # A file may have brackets in its name.
        if fs.isfile(path):
            return fs, {path: fs.info(path)}
        found = _glob(fs, pattern, path)
    except Exception as error:  # Each file system and kind of archive has errors of its own.
        raise ConfigError(
            f"records() cannot list {shown}: {_masked(error)}. Check the name, and that an archive is not cut short."
        ) from _safe_cause(error)
    matches = {name: info for name, info in found.items() if info["type"] != "directory"}
    if matches:
        return fs, matches
    if fs.isdir(path):
        raise ConfigError(f"{shown} is a folder. Give records() a pattern, such as '{shown.rstrip('/')}/*.jsonl'.")
    raise ConfigError(f"No file matches {shown}. Give records() a file, or a pattern such as 'corpus/*.jsonl.gz'.")


def _glob(fs: Any, pattern: str, path: str) -> dict[str, dict[str, Any]]:
    """What a shell would match: a wildcard goes through links, and leaves out names that begin with a dot."""
    if isinstance(fs, LocalFileSystem):
        # As it was typed, since the working folder may have brackets in its name.
        typed = path if "://" in pattern else os.path.expanduser(pattern)
        return {os.path.abspath(name): fs.info(name) for name in glob.glob(typed, recursive=True)}
    return {name: info for name, info in fs.glob(path, detail=True).items() if not _is_hidden(name, path)}


def _avoid_grpc(url: str) -> None:
    """Have fsspec read Google Cloud Storage over HTTP, unless the user has chosen gRPC or another file system.

    gcsfs's default file system asks for a bucket's layout over gRPC, which can hang in a worker that is forked from a
    process that has used it. Its base class uses only HTTP. Setting gcsfs's own variable would not do: it is read on
    import, which may have happened already.
    """
    if _GCSFS_GRPC_VARIABLE in os.environ:
        return
    for protocol in {"gs", "gcs"}.intersection(protocols(url)):
        if fsspec.get_filesystem_class(protocol).__module__.startswith("gcsfs."):
            fsspec.register_implementation(protocol, importlib.import_module("gcsfs.core").GCSFileSystem, clobber=True)


def _is_hidden(name: str, pattern: str) -> bool:
    asked_for = [part for part in pattern.split("/") if part.startswith(".")]
    dotted = [part for part in name.split("/") if part.startswith(".") and part != "."]
    return not all(any(fnmatchcase(part, each) for each in asked_for) for part in dotted)


def _without_query(path: str) -> str:
    """A URL's query says nothing of the format, and may hold a secret that changes."""
    if path.startswith(("http://", "https://")):
        return path.partition("?")[0]
    return path


def _suffix_and_compression(path: str) -> tuple[str, str | None]:
    """The suffix that tells the format, and the compression. A shard's number may follow either."""
    name = _SHARD_NUMBER.sub("", _without_query(path).rpartition("/")[2].lower())
    stem, suffix = posixpath.splitext(name)
    compression = _COMPRESSIONS.get(suffix) or infer_compression(name)
    if suffix != ".tgz" and (compression or suffix in _PARQUET_CODECS):
        inner = posixpath.splitext(_SHARD_NUMBER.sub("", stem))[1]
        if compression or _SUFFIXES.get(inner) == "parquet":
            suffix = inner
    return suffix, compression


def _check_readable(file: File) -> None:
    """Refuse an archive, an empty file that can't be valid, and a file whose library is not installed."""
    suffix, compression = _suffix_and_compression(file.path)
    # fsspec would read a zip's first member alone, and a tar's headers would pass for text.
    if compression == "zip" or (_SUFFIXES.get(suffix) == "webdataset" and file.format != "webdataset"):
        kind = "zip" if compression == "zip" else "tar"
        raise ConfigError(
            f"{file.name} is an archive of files. Unpack it, or name its members: '{kind}://*.jsonl::{file.name}'."
        )
    if file.size == 0 and (compression or _SUFFIXES.get(suffix) in _BINARY_FORMATS):
        raise DataError(
            f"{file.name} has no bytes, but a file of its kind has some even without records. So writing or copying "
            "it has failed. Copy it again, or leave it out."
        )
    if file.format in ("parquet", "arrow") and importlib.util.find_spec("pyarrow") is None:
        raise ConfigError(f"Reading {file.name} needs pyarrow, which the extra `parquet` has: pip install pyarrow")
    if file.format != "parquet":
        if compression == "zstd" and not _has_zstd():
            raise ConfigError(f"Reading {file.name} needs Zstandard: pip install backports.zstd")
        if compression == "lz4" and "lz4" not in compr:
            raise ConfigError(f"Reading {file.name} needs LZ4: pip install lz4")


def _decompressed(opened: Any, compression: str | None) -> Any:
    if compression != "zstd":
        return compr[compression](opened, mode="r")
    # By default, Zstandard refuses the windows of `zstd --long=31`.
    zstd = importlib.import_module(_ZSTD)
    window = zstd.DecompressionParameter.window_log_max
    return zstd.ZstdFile(opened, options={window: window.bounds()[1]})


def _has_zstd() -> bool:
    try:
        importlib.import_module(_ZSTD)
    except ImportError:
        return False
    return True


def _check_all_are_data(files: list[File]) -> None:
    """Refuse stray matches. Any file can be read as lines of text, so a README or checksums would be trained on."""
    has_records = any(file.format != "text" for file in files)
    for file in files:
        is_stray = has_records and file.format == "text" and file.suffix not in (".txt", ".text")
        if is_stray or (len(files) > 1 and _DOCUMENTATION.fullmatch(file.path.rpartition("/")[2])):
            raise ConfigError(
                f"{file.name} is among the files of {_masked(file.pattern)}, but its name is not that of data. "
                'Narrow the pattern, as in "*.jsonl". To read its lines, give it to records(..., format="text").'
            )


def _masked(text: object) -> str:
    return replace_url_secrets(str(text), lambda secret, identity: MASK)


def _safe_cause(error: Exception) -> Exception | None:
    """The error, to be chained as a cause; or None if its traceback would print a secret."""
    text = "".join(traceback.format_exception(error))
    return error if _masked(text) == text else None
