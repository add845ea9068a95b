"""Crash-safe writes: neither a kill nor a full disk leaves a partial file or a partial record behind."""

from __future__ import annotations

import contextlib
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file, which replaces `path` only once it is complete and synced to disk."""
    partial = partial_path(path)
    try:
        # A leftover may be a hard link to a good file, which opening it would truncate.
        partial.unlink(missing_ok=True)
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def partial_path(path: Path) -> Path:
    """The hidden name under which a file or a link is prepared, before it is renamed to `path`."""
    return path.with_name(f".{path.name}.partial")


def sync_folder(folder: Path) -> None:
    """`fsync` a folder, so that the renames in it survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems cannot sync a folder.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


class AppendOnlyFile:
    """A file that grows by whole records. A failed write is rolled back, so the next follows the last good record."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: io.FileIO | None = None
        self._partial_record_at: int | None = None

    def write(self, record: bytes) -> None:
        if self._file is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = io.FileIO(self.path, "ab")
        self._roll_back(self._file)
        written = 0
        try:
            while written < len(record):
                written += self._file.write(record[written:])
        except OSError:
            if written:
                self._partial_record_at = self._file.tell() - written
                self._roll_back(self._file)
            raise

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _roll_back(self, file: io.FileIO) -> None:
        # Where even shrinking a file takes space, this fails too, and the next write tries again.
        if self._partial_record_at is not None:
            file.truncate(self._partial_record_at)
            self._partial_record_at = None


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has no NaN or infinity: they become null."""
    try:
        return json.dumps(value, indent=indent, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value), parse_constant=lambda name: None), indent=indent)


def read_json(path: Path) -> dict[str, Any] | None:
    """The JSON object in the file; None if the file is missing or damaged, or holds another type."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    if isinstance(content, dict):
        return content
    return None


def write_json(path: Path, content: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        file.write((to_json(content, indent=1) + "\n").encode())


def disk_warning(folder: Path | None, error: OSError) -> str:
    """The warning for a run whose metrics cannot be written."""
    return (
        f"Metrics could not be written to {folder}: {error.strerror or error}. The run goes on, with gaps in its "
        "record. Free some space there."
    )
