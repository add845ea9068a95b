"""The files under a URL, with one kind of error and a limit on each wait."""

from __future__ import annotations

import contextlib
import errno
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xltrain._utils.urls import protocols, without_secrets
from xltrain.errors import ConfigError
from xltrain.storage._storage import Storage
from xltrain.storage.run_folder import RunFolder

LAYOUT = RunFolder(Path())
"""The names of a run's files under its URL, which are those on disk."""

_ANSWER_SECONDS = 120.0
_SLOWEST_BYTES_A_SECOND = 100_000
_STALLED_SECONDS = 180.0
_COPYING_SECONDS = 900.0
"""A server is silent while it copies an object."""
_RETRY_PAUSES = (0.2, 1.0, 4.0, 15.0)
_LASTING_FAILURES = ("FileNotFoundError", "PermissionError", f"OSError: [Errno {errno.ENOSPC}]")
_WITHOUT_NETWORK = ("file", "local", "memory")


class RemoteError(Exception):
    """The storage has failed. The message says how, and holds no secret."""


def split_checkpoint_url(url: str) -> tuple[str, Path | None]:
    """The URL of a run and the name of the checkpoint in it; or `url` and None, if it names no run's checkpoint."""
    run_url, _, file = url.rpartition(f"/{LAYOUT.checkpoints.path}/")
    if "/" in file or not file.endswith(LAYOUT.checkpoints.last.suffix) or run_url.endswith(":/"):
        return url, None
    return run_url, LAYOUT.checkpoints.path / file


def _needs_courier(url: str) -> bool:
    """A file system that the program has registered itself exists in this process alone."""
    from fsspec.registry import known_implementations

    innermost = protocols(url)[-1]
    return innermost in known_implementations and innermost not in _WITHOUT_NETWORK


class Remote:
    """A name is a path below `url`. Every method raises `RemoteError`, also once the object is closed."""

    def __init__(self, url: str) -> None:
        from xltrain.storage._courier import Courier  # It also runs as a program, so the package must not load it.

        self.url = url
        self._courier = None
        if _needs_courier(url):
            self._courier = Courier(url)
        self._closed = False

    def is_file(self) -> bool:
        return bool(self._call("is_file"))

    def list_files(self) -> dict[Path, int]:
        """The files, but for those that earlier runs left in the archive."""
        return {Path(name): size for name, size in self._call("sizes", [str(LAYOUT.archives)]).items()}

    def read(self, name: Path, limit: int) -> bytes | None:
        """A small file's first `limit` bytes, or None if there is no such file."""
        content: bytes | None = self._call("read", str(name), limit)
        return content

    def get(self, name: Path | None, file: Path, size: int | None) -> None:
        """None names `url` itself. A download that breaks off is tried again, as not all libraries do that."""
        for pause in (*_RETRY_PAUSES, None):
            try:
                self._call("get", str(name or ""), str(file), size=size)
                # A file may also have been replaced by a shorter one since it was listed.
                if pause is None or file.stat().st_size >= (size or 0):
                    return
                size = self.list_files().get(name) if name else None
                if file.stat().st_size == size:
                    return
            except RemoteError as error:
                if pause is None or self._closed or str(error).startswith(_LASTING_FAILURES):
                    raise
            time.sleep(pause)

    def put(self, file: Path, name: Path, twin: Path | None = None) -> None:
        """`name` appears only once it is whole. `twin` is a file there with the same bytes."""
        self._call("put", str(file), str(name), twin and str(twin), size=file.stat().st_size, copies=bool(twin))

    def remove(self, name: Path) -> None:
        self._call("remove", str(name))

    def archive(self, sizes: dict[Path, int]) -> str:
        """Move these files, in their order, to a new folder of the archive. Returns its URL."""
        numbers = [int(entry) for entry in self._call("entries", str(LAYOUT.archives)) if entry.isdecimal()]
        folder = LAYOUT.archives / str(max(numbers, default=0) + 1)
        for name, size in sizes.items():
            self._call("move", str(name), str(folder / name), size=size, copies=True)
        return f"{self.url}/{folder}"

    def check_access(self) -> None:
        """Use each right that keeping a copy takes: to write, list, read and delete."""
        name = Path(f".{uuid.uuid4().hex}.partial")
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_text("xltrain")
            self.put(Path(file.name), name)
        try:
            self._call("entries", "")
            if self.read(name, 100) != b"xltrain":
                raise RemoteError("a file that was written there cannot be read back")
        finally:
            self.remove(name)

    @contextlib.contextmanager
    def as_config_error(self, setting: str) -> Iterator[None]:
        """Before training, a failure is a refusal."""
        try:
            yield
        except RemoteError as error:
            raise ConfigError(
                f"{setting}={self.url} cannot be used: {error}. Check the URL, the network, and that your credentials "
                "give the rights to list and read there, and for a run's own copy, to write and delete."
            ) from None
        except OSError as error:
            raise ConfigError(
                f"{setting}={self.url} needs room on this machine's disk, but: {error}. Free some space."
            ) from None

    def close(self) -> None:
        """Any thread may call this."""
        self._closed = True
        if self._courier is not None:
            self._courier.end()

    def _call(self, method: str, *arguments: Any, size: int | None = 0, copies: bool = False) -> Any:
        """`size` is how many bytes travel, or None if that is not known. With `copies`, they may stay on the server."""
        if self._closed:
            raise RemoteError("the time for it is up")
        if self._courier is None:
            try:
                return getattr(Storage(self.url), method)(*arguments)
            except Exception as error:
                raise RemoteError(without_secrets(f"{type(error).__name__}: {error}").rstrip(".")) from None
        seconds = 24 * 3600.0
        if size is not None:
            seconds = min(seconds, _ANSWER_SECONDS + size / _SLOWEST_BYTES_A_SECOND)
        idle = _COPYING_SECONDS if copies else _STALLED_SECONDS
        result, problem = self._courier.call(method, arguments, seconds, idle)
        if problem is not None:
            raise RemoteError(without_secrets(problem).rstrip("."))
        return result
