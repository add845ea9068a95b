"""File operations under a URL, through fsspec, with one kind of error and a time limit on each call.

`Remote` is the interface. The functions below it make the fsspec calls. For a network file system they run in a
subprocess (`remote_process.py`), which can be killed when a call hangs.
"""

from __future__ import annotations

import contextlib
import errno
import posixpath
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from xltrain._utils.urls import checked_url, protocols
from xltrain.errors import ConfigError
from xltrain.storage.remote_process import RemoteError, RemoteProcess, describe_error
from xltrain.storage.run_folder import LAYOUT

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")

# A call may take _BASE_TIMEOUT_SECONDS, plus the time for its bytes at the slowest rate that we accept.
_BASE_TIMEOUT_SECONDS = 120.0
_MIN_BYTES_PER_SECOND = 100_000
_MAX_TIMEOUT_SECONDS = 24 * 3600.0
# It also fails if no data moves for this long. A server sends nothing while it copies an object.
_STALLED_SECONDS = 180.0
_SERVER_COPY_STALLED_SECONDS = 900.0

_RETRY_PAUSES = (0.2, 1.0, 4.0, 15.0)
_PERMANENT_ERRORS = ("FileNotFoundError", "PermissionError", f"OSError: [Errno {errno.ENOSPC}]")
_LOCAL_PROTOCOLS = ("file", "local", "memory")
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "az"}


class Remote:
    """The files under `url`. Each `name` is a path relative to it, and is never read as a glob pattern.

    Every method raises `RemoteError` if the storage fails, or once this object is closed.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self._process = RemoteProcess(url) if _needs_subprocess(url) else None
        self._closed = False

    def is_file(self) -> bool:
        """Whether `url` itself is a file."""
        return self._call(_is_file)

    def list_files(self, folder: Path | str = "") -> dict[Path, int]:
        """The size of each file under `folder`, by name. The earlier runs' results in `previous/` must be asked for."""
        return self._call(_list_files, str(folder))

    def read(self, name: Path, limit: int) -> bytes | None:
        """A small file's first `limit` bytes, or None if there is no such file."""
        return self._call(_read, name, 0, limit)

    def read_range(self, name: Path, start: int, size: int) -> bytes | None:
        """`size` bytes from `start` on, or fewer if the file ends. It is retried as a download is."""
        for pause in _RETRY_PAUSES:
            with self._retrying():
                return self._call(_read, name, start, start + size, size=size)
            time.sleep(pause)
        return self._call(_read, name, start, start + size, size=size)

    def download(self, name: Path | None, file: Path, size: int | None) -> None:
        """Download `name`, or `url` itself for None. A broken download is retried, as not all libraries do that."""
        for pause in (*_RETRY_PAUSES, None):
            with contextlib.nullcontext() if pause is None else self._retrying():
                self._call(_download, name, file, size=size)
                if pause is None or file.stat().st_size >= (size or 0):
                    return
                # Either the download ended early, or a shorter file has replaced the one that was listed.
                size = self.list_files().get(name) if name else None
                if file.stat().st_size == size:
                    return
            time.sleep(pause or 0)

    def upload(self, file: Path, name: Path, duplicate: Path | None = None) -> None:
        """Upload atomically. `duplicate` names a remote file with the same bytes, which an object store copies."""
        self._call(_upload, file, name, duplicate, size=file.stat().st_size, may_copy=duplicate is not None)

    def remove(self, name: Path) -> None:
        self._call(_remove, name)

    def archive(self, files: dict[Path, int]) -> str:
        """Move these files, given with their sizes, to the next `previous/N`, in order. Returns that folder's URL."""
        numbers = [int(entry) for entry, _ in self._call(_list_folder, str(LAYOUT.archives)) if entry.isdecimal()]
        folder = LAYOUT.archives / str(max(numbers, default=0) + 1)
        for name, size in files.items():
            self._call(_move, name, folder / name, size=size, may_copy=True)
        return f"{self.url}/{folder}"

    def check_access(self) -> None:
        """Try each permission that a remote copy needs: to write, list, read and delete."""
        name = Path(f".{uuid.uuid4().hex}.partial")
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_text("xltrain")
            self.upload(Path(file.name), name)
        try:
            self._call(_list_folder, "")
            if self.read(name, 100) != b"xltrain":
                raise RemoteError("a file that was written there cannot be read back")
        finally:
            self.remove(name)

    @contextlib.contextmanager
    def as_config_error(self, setting: str) -> Iterator[None]:
        """For use before training: turn a failure into a `ConfigError` that names the `setting` with this URL."""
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
        """Any thread may call this. It aborts a network call in progress."""
        self._closed = True
        if self._process is not None:
            self._process.kill()

    @contextlib.contextmanager
    def _retrying(self) -> Iterator[None]:
        """Suppress an error that another try may not meet."""
        try:
            yield
        except RemoteError as error:
            if self._closed or str(error).startswith(_PERMANENT_ERRORS):
                raise

    def _call(self, operation: Callable[..., T], *arguments: object, size: int | None = 0, may_copy: bool = False) -> T:
        """Run `operation(fs, root, *arguments)`, where `root` is the path of `url` in the file system `fs`.

        `size` is how many bytes it transfers, or None if unknown. With `may_copy`, the server may copy them instead.
        """
        if self._closed:
            raise RemoteError("its time limit has passed")
        if self._process is None:
            import fsspec

            try:
                return operation(*fsspec.core.url_to_fs(self.url), *arguments)
            except Exception as error:
                raise RemoteError(describe_error(error)) from None
        timeout = _MAX_TIMEOUT_SECONDS
        if size is not None:
            timeout = min(timeout, _BASE_TIMEOUT_SECONDS + size / _MIN_BYTES_PER_SECOND)
        stall_timeout = _SERVER_COPY_STALLED_SECONDS if may_copy else _STALLED_SECONDS
        return self._process.call(operation, arguments, timeout, stall_timeout)


@contextlib.contextmanager
def open_remote(setting: str, url: str) -> Iterator[Remote]:
    """A `Remote` for a look-up before training. A bad URL, or a failure, is a `ConfigError` that names `setting`."""
    with contextlib.closing(Remote(checked_url(setting, url))) as remote, remote.as_config_error(setting):
        yield remote


def _needs_subprocess(url: str) -> bool:
    """True for fsspec's own network file systems. One that the program has registered exists only in this process."""
    from fsspec.registry import known_implementations

    innermost = protocols(url)[-1]
    return innermost in known_implementations and innermost not in _LOCAL_PROTOCOLS


def _is_object_store(fs: AbstractFileSystem) -> bool:
    """These show an object only once it is complete, and copy on the server. `makedirs` there would make a bucket."""
    return not _OBJECT_STORES.isdisjoint([fs.protocol] if isinstance(fs.protocol, str) else fs.protocol)


def _join(root: str, name: Path | str | None) -> str:
    return posixpath.join(root, name) if name else root


def _is_file(fs: AbstractFileSystem, root: str) -> bool:
    try:
        return bool(fs.info(root)["type"] == "file")
    except FileNotFoundError:
        return False


def _list_folder(fs: AbstractFileSystem, root: str, folder: str) -> list[tuple[str, int | None]]:
    """The name and size of each entry of `folder`. A subfolder's size is None."""
    path = _join(root, folder).rstrip("/")
    fs.invalidate_cache()
    try:
        listing = fs.ls(path, detail=True)
    except FileNotFoundError:
        return []
    entries = []
    for entry in listing:
        inner = entry["name"].rstrip("/")
        if inner != path:  # A cloud's web console marks a folder by an empty object of the same name.
            entries.append((posixpath.basename(inner), None if entry["type"] == "directory" else entry["size"] or 0))
    return entries


def _list_files(fs: AbstractFileSystem, root: str, folder: str) -> dict[Path, int]:
    """fsspec's `find` does not serve: it hides errors, so an outage would look like an empty folder."""
    files = {}
    for entry, size in _list_folder(fs, root, folder):
        name = posixpath.join(folder, entry)
        if size is not None:
            files[Path(name)] = size
        elif name != str(LAYOUT.archives):
            files.update(_list_files(fs, root, name))
    return files


def _read(fs: AbstractFileSystem, root: str, name: Path, start: int, end: int) -> bytes | None:
    fs.invalidate_cache()
    try:
        return bytes(fs.cat_file(_join(root, name), start=start, end=end))
    except FileNotFoundError:
        return None


def _download(fs: AbstractFileSystem, root: str, name: Path | None, file: Path) -> None:
    fs.get_file(_join(root, name), str(file))


def _upload(fs: AbstractFileSystem, root: str, file: Path, name: Path, duplicate: Path | None) -> None:
    path = _join(root, name)
    if not _is_object_store(fs):
        folder, base = posixpath.split(path)
        partial = posixpath.join(folder, f".{base}.partial")
        fs.makedirs(folder, exist_ok=True)
        fs.put_file(str(file), partial)
        fs.mv(partial, path)
    elif duplicate is not None:
        fs.cp_file(_join(root, duplicate), path)
    else:
        fs.put_file(str(file), path)


def _move(fs: AbstractFileSystem, root: str, name: Path, new_name: Path) -> None:
    path, new_path = _join(root, name), _join(root, new_name)
    if _is_object_store(fs):
        fs.cp_file(path, new_path)
        fs.rm_file(path)
    else:
        fs.makedirs(posixpath.dirname(new_path), exist_ok=True)
        fs.mv(path, new_path)


def _remove(fs: AbstractFileSystem, root: str, name: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        fs.rm_file(_join(root, name))
