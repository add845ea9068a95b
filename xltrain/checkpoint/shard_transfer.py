"""Has each rank upload and download its own files of a sharded checkpoint, so that none passes through another host.

Rank 0 decides what moves and when. It broadcasts a method and its arguments, and all ranks then run that method
together. `ShardUploader` does so in the background of a fit, and `CheckpointFetcher` while rank 0 searches for a
checkpoint to load. `xltrain.storage.shard_store` describes the layout, and what a *partial* checkpoint is.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from xltrain.checkpoint import sharded
from xltrain.checkpoint.formats import read_checkpoint, read_checkpoint_lazily
from xltrain.checkpoint.state import UnreadableCheckpoint
from xltrain.checkpoint.transfer import ranks_without_access, readable_copy
from xltrain.distributed.comm import Communicator
from xltrain.distributed.mesh import Launch
from xltrain.distributed.process_group import GlooCommunicator, abort_group, set_group_timeout
from xltrain.errors import ConfigError, PeerError, XltrainError
from xltrain.storage import shard_store
from xltrain.storage.remote import Remote, open_remote
from xltrain.storage.remote_process import RemoteError
from xltrain.storage.run_folder import LAYOUT, SHARD_FILE_PREFIX, RunFolder
from xltrain.storage.shard_store import Index, StoredFile, rank_for, read_index, store_of_run, store_url

T = TypeVar("T")

_IDLE_SECONDS = 365 * 24 * 3600.0
"""A rank waits this long for the next upload. Each transfer has its own time limit, as has the wait for the last."""


class _Upload(NamedTuple):
    """A checkpoint whose files are to be in the run's remote store."""

    folder: Path
    """On rank 0's disk."""
    files: Index
    source: str | None
    """The URL of another run's store, if the files that no rank has are to be copied from there."""


class _Ranks:
    """The ranks of `comm`. All but rank 0 `serve` it. `run_dir` is this host's run folder, and `url` its copy's."""

    def __init__(self, comm: Communicator, run_dir: Path | None, url: str | None) -> None:
        self._comm = comm
        self._host_stores = [] if run_dir is None else [RunFolder(run_dir).checkpoints.store]
        self._remote = None if url is None else Remote(url)
        self._own_store = None if url is None else store_of_run(url)

    def upload(self, folders: list[Path]) -> None:
        """Put the files of these checkpoints in the run's remote store, but for any that are nowhere to be found."""
        sources = [None if url == self._own_store else url for url in map(store_url, folders)]
        self._on_all(_Ranks._upload, list(map(_Upload, folders, map(read_index, folders), sources)))

    def serve(self) -> None:
        """Run what rank 0 passes to `_on_all`, until it broadcasts None."""
        while request := self._comm.broadcast(None):
            method, arguments = request
            with contextlib.suppress(RemoteError, UnreadableCheckpoint, ConfigError):  # Rank 0 raises them too.
                method(self, *arguments)

    def close(self) -> None:
        if self._remote is not None:
            self._remote.close()

    def _on_all(self, method: Callable[..., T], *arguments: object) -> T:
        self._comm.broadcast((method, arguments))
        return method(self, *arguments)

    @contextlib.contextmanager
    def _sharing_errors(self) -> Iterator[None]:
        """A barrier after the block, at which all ranks raise the first rank's error."""
        failure: Exception | None = None
        try:
            yield
        except (RemoteError, OSError) as error:
            failure = RemoteError(f"{error} (on rank {self._comm.rank})" if self._comm.rank else str(error))
        except (UnreadableCheckpoint, ConfigError) as error:
            failure = error
        for first in filter(None, self._comm.all_gather(failure)):
            raise first

    def _upload(self, checkpoints: list[_Upload]) -> None:
        """Each file that the store lacks goes from the rank that wrote it, or else from the first that has it."""
        comm, remote, store = self._comm, self._remote, LAYOUT.checkpoints.store
        assert remote is not None
        with self._sharing_errors():
            stored = remote.list_files(store) if comm.rank == 0 else {}
            held = self._files_on_this_host(checkpoints)
        stored, held_by_rank = comm.broadcast(stored), comm.all_gather(set(held))
        with self._sharing_errors():
            for _, index, source in checkpoints:
                for name, file in index.items():
                    usual = rank_for(name, index, comm.world_size)
                    holders = (rank for rank in (usual, *range(comm.world_size)) if file in held_by_rank[rank])
                    if stored.get(store / file.key) == file.size or next(holders, usual) != comm.rank:
                        continue
                    if file in held:
                        remote.upload(held[file], store / file.key)
                    elif source is not None:
                        _copy_from_store(source, file, remote)
                    stored[store / file.key] = file.size  # Several checkpoints may name it.

    def _files_on_this_host(self, checkpoints: list[_Upload]) -> dict[StoredFile, Path]:
        paths = []
        for folder, index, _ in checkpoints:
            paths += [(file, store / file.key) for file in index.values() for store in self._host_stores]
            if read_index(folder) == index:  # Another host may have an earlier checkpoint under that name.
                paths += [(file, folder / name) for name, file in index.items()]
        return {file: path for file, path in paths if path.is_file() and path.stat().st_size == file.size}


class ShardUploader(_Ranks):
    """Uploads a fit's shards to its remote copy at `url`. All ranks create this together.

    Rank 0 calls it from its upload thread. The others serve on a thread, until they `close` it after rank 0 has ended.
    Unless the model `is_sharded`, rank 0 works alone, on what an earlier start has left in the folder.
    """

    def __init__(self, launch: Launch, run_dir: Path | None, url: str, is_sharded: bool) -> None:
        comm = launch.new_communicator(lambda: "uploading a checkpoint") if is_sharded else Communicator()
        super().__init__(comm, run_dir, url)
        if isinstance(comm, GlooCommunicator):
            set_group_timeout(comm.group, _IDLE_SECONDS)
        self._group, self._closed = comm, False
        self._thread = threading.Thread(target=self._serve_until_closed, name="xltrain-shard-upload", daemon=True)
        self._thread.start()

    def check(self, run_id: bytes) -> None:
        """Raise `RemoteError` unless every rank can use the copy, and finds there the `run_id` that rank 0 wrote."""
        self._on_all(ShardUploader._check, run_id)

    def upload(self, folders: list[Path]) -> None:
        try:
            super().upload(folders)
        except Exception as error:
            if not (self._closed or isinstance(error, PeerError)):
                raise
            self._comm = Communicator()  # A rank has died. On a shared disk, its files can still be saved.
            super().upload(folders)

    def close(self) -> None:
        self._closed = True
        super().close()
        self._group.close(abruptly=True)
        self._thread.join(5)

    def _serve_until_closed(self) -> None:
        if not (self._comm.rank and isinstance(self._comm, GlooCommunicator)):
            return
        try:
            self.serve()
        except Exception as error:
            if not (self._closed or isinstance(error, PeerError)):
                raise
        finally:
            if not self._closed:
                abort_group(self._comm.group)  # Or others might wait for this rank.

    def _check(self, run_id: bytes) -> None:
        with self._sharing_errors():
            if self._comm.rank and self._remote is not None:
                self._remote.check_access()
                if self._remote.read(LAYOUT.run_id, len(run_id)) != run_id:
                    raise RemoteError("under parallel=fsdp all hosts upload there, but it lacks what rank 0 wrote")


class CheckpointFetcher(_Ranks):
    """Downloads and reads checkpoints for one search. All ranks call `search`, in which rank 0 calls the rest.

    Args:
        setting: `"resume"`, `"init"` or `"checkpoint"`. Only a resume needs the optimizers' state.
        remote: The URL of this run's remote copy.
        scratch: A folder for what this rank has fetched, which is needed for as long as the checkpoint is.
            None if the model is not sharded: rank 0 then reads everything.
    """

    def __init__(
        self, setting: str, comm: Communicator, run_dir: Path | None, remote: str | None, scratch: Path | None
    ) -> None:
        super().__init__(Communicator() if scratch is None else comm, run_dir, remote)
        self._world = comm
        self._setting = setting
        self._scratch = scratch
        self._downloaded: dict[str, Path] = {}

    def search(self, find: Callable[[], T]) -> T:
        """A collective: as `Communicator.on_rank_zero`, but the other ranks fetch their shards meanwhile."""

        def lead() -> T:
            # Any other error, such as Ctrl-C, may have left the ranks in the middle of another collective.
            try:
                found = find()
            except XltrainError:
                self._comm.broadcast(None)
                raise
            self._comm.broadcast(None)
            return found

        with contextlib.closing(self):
            if self._comm.rank:
                self.serve()
            return self._world.on_rank_zero(lead)

    def download(self, remote: Remote, name: Path | None, target: Path, size: int | None) -> None:
        """As `Remote.download`. An index becomes a folder, which is partial if ranks are to read by byte ranges."""
        shutil.rmtree(target, ignore_errors=True)
        remote.download(name, target, size)
        if index := read_index(target):
            target.unlink()
            target.mkdir()
            shard_store.write_index(target, index)
            url = shard_store.store_beside(f"{remote.url}/{name}" if name else remote.url)
            self._on_all(CheckpointFetcher._download_files, target, index, url)

    def read(self, path: Path) -> dict[str, Any]:
        """The state of an intact checkpoint, unread if the model is sharded. Raises `UnreadableCheckpoint`."""
        return read_checkpoint(path) if self._scratch is None else self.read_lazily(path)

    def read_lazily(self, path: Path) -> dict[str, Any]:
        """The state of an intact checkpoint, unread. If it is partial, all ranks take part in verifying it."""
        url = store_url(path)
        if url is None or self._scratch is None:
            return read_checkpoint_lazily(path)
        if self._comm.world_size > 1:
            self.require_files(path)
        with open_remote(self._setting, url):  # Makes a ConfigError of any rank's RemoteError.
            self._on_all(CheckpointFetcher._verify, path)
        return read_checkpoint_lazily(path, verify=False, nearby=self._nearby())

    def read_spare(self, path: Path) -> dict[str, Any]:
        """As `read`, for a checkpoint that won't be loaded now: shards that are only in the bucket stay there."""
        if store_url(path) is None:
            return self.read(path)
        self.require_files(path)
        return read_checkpoint_lazily(path, verify=False)

    def open(self, path: Path) -> dict[str, Any]:
        """A collective, after the search: the state, unread, of the checkpoint that rank 0 has found at `path`."""
        return read_checkpoint_lazily(self._readable_copy(path), verify=False, nearby=self._nearby())

    def require_files(self, path: Path) -> None:
        """Raise `UnreadableCheckpoint` if a partial checkpoint's store lacks a file that no host can upload now."""
        url, index = store_url(path), read_index(path)
        if url is None:
            return
        with open_remote(self._setting, url) as store:
            if url == self._own_store:
                self.upload([path])
            stored = store.list_files()
        for name, (key, size) in index.items():
            if stored.get(Path(key)) != size:
                raise UnreadableCheckpoint(f"its {name} is missing from {url}, or cut short")

    def _download_files(self, folder: Path, index: Index, url: str) -> None:
        """A resumed run's folder gets whole checkpoints if all ranks see it. A missing file shows when it is read."""
        comm = self._comm
        self._downloaded = {key: file for key, file in self._downloaded.items() if file.parent != folder}
        is_whole = self._scratch is None or (self._setting == "resume" and not ranks_without_access(folder, comm))
        names = [name for name in index if is_whole or not name.startswith(SHARD_FILE_PREFIX)]
        with self._sharing_errors(), contextlib.closing(Remote(url)) as store:
            for name in names:
                if rank_for(name, index, comm.world_size) == comm.rank:
                    self._download_file(store, index[name], folder / name)
            if comm.rank == 0 and not is_whole:
                shard_store.set_store_url(folder, url)

    def _download_file(self, store: Remote, file: StoredFile, target: Path) -> None:
        if file.key in self._downloaded:  # As when the best checkpoint is the last.
            with contextlib.suppress(OSError):
                return os.link(self._downloaded[file.key], target)
        with _unless_missing():
            store.download(Path(file.key), target, file.size)
            self._downloaded[file.key] = target

    def _verify(self, path: Path) -> None:
        """Each rank verifies the shards that it is likeliest to load, and keeps them. Any others it fetches later."""
        own, comm = self._readable_copy(path), self._comm
        with self._sharing_errors():
            index = read_index(own)
            names = {name for name in index if rank_for(name, index, comm.world_size) == comm.rank}
            sharded.verify_files(own, names, self._setting == "resume", self._nearby())

    def _readable_copy(self, path: Path) -> Path:
        return readable_copy(path, self._comm, Path(tempfile.mkdtemp(dir=self._scratch)))

    def _nearby(self) -> list[Path]:
        assert self._scratch is not None
        return [self._scratch, *self._host_stores]


def _copy_from_store(source: str, file: StoredFile, remote: Remote) -> None:
    with contextlib.closing(Remote(source)) as store, tempfile.TemporaryDirectory() as scratch, _unless_missing():
        store.download(Path(file.key), Path(scratch, file.key), file.size)
        remote.upload(Path(scratch, file.key), LAYOUT.checkpoints.store / file.key)


@contextlib.contextmanager
def _unless_missing() -> Iterator[None]:
    """A file that a store lacks is damage, which the caller finds afterwards. Any other error is an outage."""
    try:
        yield
    except RemoteError as error:
        if not error.is_missing_file:
            raise
