"""Keeps a run folder and its remote copy in step: which files are uploaded or downloaded, and in which order.

"Records" are all of a run's files but its checkpoints: metrics, logs, the saved config and so on. A checkpoint is
transferred after the records and the best checkpoint that go with it. So wherever a transfer is interrupted, the run
can resume from the newest checkpoint on either side.

A sharded checkpoint's files go to the store first, and then its index becomes `NAME.pt` (see `shard_store`).
`xltrain.engine.remote_copy` decides when to upload, and `xltrain.checkpoint.resolve` when to download.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from xltrain.storage import shard_store
from xltrain.storage.files import atomic_write
from xltrain.storage.remote import Remote
from xltrain.storage.remote_process import RemoteError
from xltrain.storage.run_folder import LAYOUT, MANIFEST, RunFolder, is_checkpoint_folder, stored_path

SCRATCH_PREFIX = ".transfer-"
_RUN_ID_BYTES = 100
_FINDER_FOLDER = re.compile(r"find_(lr|batch_size)(_\d+)?/")
"""Those modes may have written into the folder before the run began. Their files are no part of it."""
_LOGS = (LAYOUT.log, LAYOUT.job_output)


class FileVersion(NamedTuple):
    """Changes whenever a file's content does. Hard links to one file have the same version."""

    size: int
    mtime_ns: int
    inode: int


class _Staged(NamedTuple):
    """A private copy of a file, which training cannot change while it is being uploaded."""

    copy: Path
    """A folder, for a sharded checkpoint."""
    version: FileVersion


class Mirror:
    """A run folder and its remote copy. Only the holder of the folder's lock may transfer files.

    A `name` is a path relative to either. Methods raise `RemoteError`, and `OSError` on a full disk.

    Args:
        upload_shards: Puts the files of some sharded checkpoints' folders in the remote store. Only `upload` and
            `upload_older` need it.
    """

    def __init__(
        self, folder: RunFolder, remote: Remote, upload_shards: Callable[[list[Path]], None] | None = None
    ) -> None:
        self.folder = folder
        self.remote = remote
        self._upload_shards = upload_shards
        self._indexes: dict[Path, shard_store.Index] = {}
        """What has been read of the remote checkpoints. One that is a single file has an empty index."""
        self._archived: dict[Path, int] | None = None
        self._remote_files: dict[Path, int] = {}
        self._synced: dict[Path, FileVersion] = {}
        """The version of each local file that the remote copy is known to have."""

    def list_remote(self) -> dict[Path, int]:
        """List the remote files afresh. Returns their sizes by name."""
        self._remote_files = self.remote.list_files()
        self._synced = {name: version for name, version in self._synced.items() if name in self._remote_files}
        return self._remote_files

    def is_same_run(self) -> bool:
        """Whether the folder and the remote copy have the same run id. A folder gets one at its first upload."""
        return self.remote.read(LAYOUT.run_id, _RUN_ID_BYTES) == self._local_run_id()

    def assign_new_run_id(self) -> None:
        with atomic_write(self.folder.run_id) as file:
            file.write(f"{uuid.uuid4().hex}\n".encode())

    def checkpoint_versions(self) -> dict[Path, FileVersion]:
        return self._local_versions(self.folder.checkpoints.path)

    def record_versions(self) -> dict[Path, FileVersion]:
        return {name: each for name, each in self._local_versions(self.folder.path).items() if not _is_checkpoint(name)}

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary folder on the run folder's disk, so that files can be hard-linked into it or renamed out."""
        self.folder.path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory("", SCRATCH_PREFIX, self.folder.path, ignore_cleanup_errors=True) as path:
            yield Path(path)

    def download_records(self) -> None:
        """Download the records that `list_remote` has found."""
        names = [name for name in self._remote_files if _is_mirrored(name) and not _is_checkpoint(name)]
        with self.scratch() as scratch:
            for name in _run_id_first(names):
                if name.is_relative_to(LAYOUT.hydra) and self.folder.hydra.exists():
                    continue
                self.remote.download(name, scratch / "file", self._remote_files[name])
                if name in _LOGS:
                    _prepend_log(scratch / "file", self.folder.path / name)
                else:
                    (self.folder.path / name).parent.mkdir(parents=True, exist_ok=True)
                    os.replace(scratch / "file", self.folder.path / name)
                    self.mark_synced(name)

    def mark_synced(self, name: Path) -> None:
        """Remember that a file which has been downloaded into the run folder needs no upload."""
        with contextlib.suppress(FileNotFoundError):
            self._synced[name] = _version_of(stored_path(self.folder.path / name))

    def start_new_run(self) -> str | None:
        """Prepare the remote copy for a new run. If an earlier run's results are archived, return their new URL."""
        earlier = {name: size for name, size in self.list_remote().items() if _is_result(name)}
        archive = None
        if LAYOUT.metrics in earlier or any(map(_is_checkpoint, earlier)):
            # If this is interrupted, what remains is the newest checkpoint and its records.
            oldest_first = LAYOUT.checkpoints.newest_among(earlier)[::-1]
            run_id_last = sorted(earlier, key=lambda name: name == LAYOUT.run_id)
            archive = self.remote.archive({name: earlier[name] for name in [*oldest_first, *run_id_last]})
        self.assign_new_run_id()
        self._synced.clear()
        self._claim_remote()
        return archive

    def resume_run(self, step: int) -> str | None:
        """Prepare the remote copy for a resume from `step`. If later checkpoints are archived, return their new URL."""
        files, checkpoints = self.list_remote(), LAYOUT.checkpoints
        later = [name for at, name in checkpoints.numbered_among(files).items() if at > step]
        if later and checkpoints.last in files and checkpoints.last not in self._synced:
            later.append(checkpoints.last)
        for kind in ("kept", "top") if later else ("kept",):
            later += [name for at, name in checkpoints.numbered_among(files, kind).items() if at > step]
        # Event files of a machine whose steps led to no checkpoint here would hide part of this run's curves.
        events = [name for name in files if name.is_relative_to(LAYOUT.tensorboard) and _is_mirrored(name)]
        orphaned = [name for name in events if not (_is_hparams(name) or (self.folder.path / name).exists())]
        archive = None
        if later or orphaned:
            archive = self.remote.archive({name: files[name] for name in [*later, *orphaned]})
        if self._local_run_id() is None:
            self.assign_new_run_id()
        self._mark_synced_by_size()
        self._claim_remote()
        return archive if later else None

    def adopt_checkpoints(self) -> list[Path]:
        """Copy the files that partial checkpoints have in another run's store, since that run may delete them.

        Returns those of the last and the best checkpoints for which this comes too late.
        """
        own, checkpoints = shard_store.store_of_run(self.remote.url), LAYOUT.checkpoints
        folders = {name: stored_path(self.folder.path / name) for name in self.checkpoint_versions()}
        folders = {name: each for name, each in folders.items() if shard_store.store_url(each) not in (None, own)}
        lacking = self._fill_store(folders)
        for name in folders.keys() - lacking:
            shard_store.set_store_url(folders[name], own)
        return [name for name in lacking if name in (checkpoints.last, checkpoints.best)]

    def upload(self, keep: int) -> None:
        """Upload the records and the newest, best, top-k and kept checkpoints. The `keep` most recent stay."""
        checkpoints = LAYOUT.checkpoints
        if LAYOUT.run_id in self.list_remote() and not self.is_same_run():
            raise RemoteError("another run has begun to write there")
        with self.scratch() as scratch:
            local = self.checkpoint_versions()
            numbered = list(checkpoints.numbered_among(local).values())
            others = [name for name in local if name not in (*numbered, checkpoints.last, checkpoints.best)]
            # Each of these refers to the ones after it. So they are staged in this order, and uploaded in reverse:
            # none is then newer than what it refers to, or arrives before that.
            staged = self._stage_changed([LAYOUT.summary, checkpoints.last, *numbered[:1], checkpoints.best], scratch)
            lacking = self._fill_store({name: staged[name].copy for name in reversed(staged)})
            self._upload_changed_records(exclude=[LAYOUT.summary])
            for name in reversed(staged):
                if name not in lacking and not (lacking and name == LAYOUT.summary):
                    self._upload_staged(name, staged[name])
        self._upload_changed(others)
        self._prune(keep)
        if lacking:
            raise RemoteError(f"no host that is still running has all the shards of {lacking[0].stem}")

    def upload_older(self, keep: int, should_stop: Callable[[], bool]) -> None:
        """Upload the older `step-N` checkpoints that a slow network or an outage has left out."""
        for name in list(LAYOUT.checkpoints.numbered_among(self.checkpoint_versions()).values())[1:keep]:
            if should_stop():
                return
            self._upload_changed([name])
            self._prune(keep)

    def upload_records(self) -> bool:
        """Upload what was added after training. Returns False if the remote copy is of another run or step."""
        files = self.list_remote()
        remote_step, local_step = (
            max(LAYOUT.checkpoints.numbered_among(names), default=0) for names in (files, self.checkpoint_versions())
        )
        if remote_step != local_step or (files and not self.is_same_run()):
            return False
        self._mark_synced_by_size()
        self._upload_changed_records(exclude=[])
        return True

    def _local_run_id(self) -> bytes | None:
        if not self.folder.run_id.exists():
            return None
        return self.folder.run_id.read_bytes()[:_RUN_ID_BYTES]

    def _claim_remote(self) -> None:
        """Upload this run's id, and clear away what an earlier start has left."""
        for leftover in self.folder.path.glob(f"{SCRATCH_PREFIX}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        self._upload_changed([LAYOUT.run_id])
        # If this run is killed, an earlier summary must not be taken for its outcome.
        if LAYOUT.summary in self._remote_files:
            self._remove(LAYOUT.summary)

    def _mark_synced_by_size(self) -> None:
        """Event files only grow, and older checkpoints never change, so for those an equal size means equal content."""
        local = self.checkpoint_versions()
        recent, kept = (LAYOUT.checkpoints.numbered_among(local, kind) for kind in ("step", "kept"))
        older = [name for at, name in (*recent.items(), *kept.items()) if at < max(recent, default=0)]
        for name, version in self._local_versions(self.folder.path).items():
            size_decides = name in older or name.is_relative_to(LAYOUT.tensorboard)
            if size_decides and self._remote_files.get(name) == version.size:
                self._synced[name] = version

    def _local_versions(self, top: Path) -> dict[Path, FileVersion]:
        """The files under `top` that are mirrored. A sharded checkpoint counts as one file, `NAME.pt`."""
        versions = {}
        for path, folders, files in os.walk(top):
            parent = Path(path).relative_to(self.folder.path)
            is_top = parent == LAYOUT.checkpoints.path
            sharded = [each for each in folders if is_top and is_checkpoint_folder(Path(path, each))]
            folders[:] = [each for each in folders if _is_mirrored(parent / each) and each not in sharded]
            files += [f"{each}.pt" for each in sharded if not LAYOUT.checkpoints.is_target_of_best(each)]
            for name in filter(_is_mirrored, (parent / each for each in files)):
                with contextlib.suppress(FileNotFoundError):
                    if (self.folder.path / name).is_file() or name.stem in sharded:
                        versions[name] = _version_of(stored_path(self.folder.path / name))
        return versions

    def _upload_changed_records(self, exclude: list[Path]) -> None:
        local = self.record_versions()
        self._upload_changed(_run_id_first(name for name in local if name not in exclude))
        # TensorBoard would show a deleted HParams row in place of the new one.
        for name in [name for name in self._remote_files if _is_hparams(name) and name not in local]:
            self._remove(name)

    def _upload_changed(self, names: Iterable[Path]) -> None:
        """One at a time, so that the disk holds one staged copy at most."""
        for name in filter(self._has_changed, names):
            with self.scratch() as scratch:
                # One whose shards were lost with their host can't be uploaded, and must not hold up the rest.
                staged = self._stage_changed([name], scratch)
                if staged and not self._fill_store({name: staged[name].copy}):
                    self._upload_staged(name, staged[name])

    def _has_changed(self, name: Path) -> bool:
        """Whether the file exists, and the remote copy lacks this version."""
        with contextlib.suppress(FileNotFoundError):
            return self._synced.get(name) != _version_of(stored_path(self.folder.path / name))
        return False

    def _stage_changed(self, names: list[Path], scratch: Path) -> dict[Path, _Staged]:
        staged: dict[Path, _Staged] = {}
        for name in filter(self._has_changed, names):
            with contextlib.suppress(FileNotFoundError):
                staged[name] = _stage(stored_path(self.folder.path / name), scratch / name.name)
        return staged

    def _fill_store(self, paths: dict[Path, Path]) -> list[Path]:
        """Have the files of the sharded checkpoints among these uploaded. Returns the names that still lack some."""
        folders = {name: path for name, path in paths.items() if path.is_dir()}
        if not folders:
            return []
        assert self._upload_shards is not None
        self._upload_shards(list(folders.values()))
        stored = self.remote.list_files(LAYOUT.checkpoints.store)
        self._remote_files |= stored
        present = {(name.name, size) for name, size in stored.items()}
        return [name for name, each in folders.items() if not present.issuperset(shard_store.read_index(each).values())]

    def _upload_staged(self, name: Path, staged: _Staged) -> None:
        self._synced.pop(name, None)  # An upload that seems to fail may have arrived.
        self._indexes.pop(name, None)
        file = staged.copy / shard_store.INDEX_FILE if staged.copy.is_dir() else staged.copy
        duplicate = next((other for other, version in self._synced.items() if version == staged.version), None)
        self.remote.upload(file, name, duplicate)
        self._synced[name], self._remote_files[name] = staged.version, file.stat().st_size

    def _prune(self, keep: int) -> None:
        """Delete remote checkpoints beyond `keep`, partial uploads, and those that have dropped out of the top k."""
        files, checkpoints = self._remote_files, LAYOUT.checkpoints
        surplus = list(checkpoints.numbered_among(files).values())[keep:]
        partial = [name for name in files if _is_checkpoint(name) and name.suffix == ".partial"]
        outranked = [name for name in checkpoints.top_among(files) if not stored_path(self.folder.path / name).exists()]
        for name in [*surplus, *partial, *outranked]:
            self._remove(name)
        if stored := [name for name in files if name.parent == checkpoints.store]:
            for name in shard_store.unused_among(stored, self._remote_keys() | shard_store.keys_in_use(self.folder)):
                self._remove(name)

    def _remote_keys(self) -> set[str]:
        """The keys in the indexes of the remote checkpoints, archived ones too."""
        if self._archived is None:
            self._archived = self.remote.list_files(LAYOUT.archives)
        files = self._remote_files | self._archived
        names = [name for name in files if name.parent.name == LAYOUT.checkpoints.path.name and name.suffix == ".pt"]
        for name in names:
            if name not in self._indexes:
                is_small = 0 < files[name] <= shard_store.MAX_INDEX_BYTES
                self._indexes[name] = shard_store.parse_index(self.remote.read(name, files[name]) if is_small else None)
        return {each.key for name in names for each in self._indexes[name].values()}

    def _remove(self, name: Path) -> None:
        self._synced.pop(name, None)
        self.remote.remove(name)
        self._remote_files.pop(name, None)


def _is_mirrored(name: Path) -> bool:
    """Hidden files are not: they are half-written, or the lock file, which even reading would unlock."""
    hidden = any(part.startswith(".") and part != LAYOUT.hydra.name for part in name.parts)
    if hidden or name.is_relative_to(LAYOUT.checkpoints.store) or _FINDER_FOLDER.match(name.as_posix()):
        return False
    return not name.is_relative_to(LAYOUT.archives) and name != LAYOUT.job_result


def _is_checkpoint(name: Path) -> bool:
    return name.is_relative_to(LAYOUT.checkpoints.path)


def _is_hparams(name: Path) -> bool:
    return name.parent == LAYOUT.tensorboard and name.name.endswith(RunFolder.HPARAMS_SUFFIX)


def _is_result(name: Path) -> bool:
    """The store is not: it stays where it is, and serves the archived checkpoints too."""
    if name.is_relative_to(LAYOUT.checkpoints.store):
        return False
    return any(map(name.is_relative_to, [*LAYOUT.results(), *_LOGS, LAYOUT.hydra]))


def _run_id_first(names: Iterable[Path]) -> list[Path]:
    return sorted(names, key=lambda name: name != LAYOUT.run_id)


def _version_of(path: Path) -> FileVersion:
    """A sharded checkpoint has the version of its manifest."""
    return _version_from((path / MANIFEST if path.is_dir() else path).stat())


def _version_from(status: os.stat_result) -> FileVersion:
    return FileVersion(status.st_size, status.st_mtime_ns, status.st_ino)


def _stage(path: Path, copy: Path) -> _Staged:
    """Keep the present content of `path` as `copy`. A checkpoint is never changed in place, so a hard link serves."""
    if path.parent.name == LAYOUT.checkpoints.path.name:
        if path.is_dir() or shard_store.read_index(path):
            return _stage_sharded(path, copy)
        with contextlib.suppress(OSError):
            os.link(path, copy)
            return _Staged(copy, _version_of(copy))
    with open(path, "rb") as source, open(copy, "wb") as target:
        version = _version_from(os.fstat(source.fileno()))
        shutil.copyfileobj(source, target)
    return _Staged(copy, version)


def _stage_sharded(path: Path, copy: Path) -> _Staged:
    """Link the files into the folder `copy`. If a newer checkpoint takes the name meanwhile, take that one."""
    version = _version_of(path)
    shutil.rmtree(copy, ignore_errors=True)
    copy.mkdir()
    try:
        for name, file in shard_store.local_files(path).items():
            try:
                os.link(file, copy / name)
            except OSError:
                shutil.copyfile(file, copy / name)
    except FileNotFoundError:
        if version == _version_of(path):  # A part of a folder must not pass for all of it.
            raise
    if version != _version_of(path):
        return _stage_sharded(path, copy)
    if not shard_store.read_index(copy):  # Release 477ae4a wrote none. Its manifest has the checksums of the rest.
        manifest = (copy / MANIFEST).read_bytes()
        files = {each.name: each.stat().st_size for each in copy.glob("[!.]*") if each.name != shard_store.INDEX_FILE}
        shard_store.write_index(copy, {name: shard_store.StoredFile.of(name, manifest, files[name]) for name in files})
    return _Staged(copy, version)


def _prepend_log(earlier: Path, log: Path) -> None:
    """Put an earlier machine's log before this one's, in place, as the running command has the file open."""
    before = earlier.read_bytes()
    log.touch()
    with open(log, "r+b") as file:
        known = set(before.splitlines(keepends=True))
        own = list(itertools.dropwhile(known.__contains__, file))
        file.seek(0)
        file.writelines([before, *own])
        file.truncate()
