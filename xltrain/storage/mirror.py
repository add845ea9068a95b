"""A run folder and its copy under a URL: what goes up or comes down, and in which order.

A checkpoint travels after the records and the best checkpoint that go with it. So wherever a transfer is broken off,
the newest checkpoint on either side is a place to carry on from.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from xltrain.storage.files import atomic_write
from xltrain.storage.remote import LAYOUT, Remote, RemoteError
from xltrain.storage.run_folder import MANIFEST, RunFolder, is_checkpoint_folder, pack_folder, stored_path

Version = tuple[int, int, int]
"""Tells a file's content from what it was before. Hard links have the same."""

_TRANSFER = ".transfer-"
_ID_BYTES = 100
_LOGS = (LAYOUT.log, LAYOUT.job_output)


def _version(status: os.stat_result) -> Version:
    return status.st_size, status.st_mtime_ns, status.st_ino


def _version_at(path: Path) -> Version:
    if path.is_dir():
        return _version((path / MANIFEST).stat())
    return _version(path.stat())


def _is_copied(name: Path) -> bool:
    """Hidden files stay behind: half-written ones, and the lock, which even reading it would release."""
    hidden = any(part.startswith(".") and part != LAYOUT.hydra.name for part in name.parts)
    return not hidden and not name.is_relative_to(LAYOUT.archives) and name != LAYOUT.job_result


def _is_checkpoint(name: Path) -> bool:
    return name.is_relative_to(LAYOUT.checkpoints.path)


def _is_hparams(name: Path) -> bool:
    return name.parent == LAYOUT.tensorboard and name.name.endswith(RunFolder.HPARAMS_SUFFIX)


def _is_result(name: Path) -> bool:
    return any(map(name.is_relative_to, [*LAYOUT.results(), *_LOGS, LAYOUT.hydra]))


def _pin(file: Path, pinned: Path) -> Version:
    """Keep a file's present bytes under another name. Checkpoints are replaced whole, so a link serves for them."""
    if file.is_dir():
        version = _version_at(file)
        pack_folder(file, pinned)
        return version
    if file.parent.name == LAYOUT.checkpoints.path.name:
        with contextlib.suppress(OSError):
            os.link(file, pinned)
            return _version(pinned.stat())
    with open(file, "rb") as original, open(pinned, "wb") as copy:
        version = _version(os.fstat(original.fileno()))
        shutil.copyfileobj(original, copy)
    return version


class Mirror:
    """The holder of the folder's lock makes it. Its methods raise `RemoteError`, and `OSError` on a full disk."""

    def __init__(self, folder: RunFolder, remote: Remote) -> None:
        self.folder = folder
        self.remote = remote
        self._there: dict[Path, int] = {}
        self._sent: dict[Path, Version] = {}

    def look(self) -> dict[Path, int]:
        """The files that are there now, and their sizes."""
        self._there = self.remote.list_files()
        self._sent = {name: version for name, version in self._sent.items() if name in self._there}
        return self._there

    def is_same_run(self) -> bool:
        """Whether the folder and the copy have one id. Folders that were never uploaded have none."""
        return self.remote.read(LAYOUT.run_id, _ID_BYTES) == self._own_id()

    def checkpoint_versions(self) -> dict[Path, Version]:
        return self._versions(self.folder.checkpoints.path)

    def record_versions(self) -> dict[Path, Version]:
        return {name: each for name, each in self._versions(self.folder.path).items() if not _is_checkpoint(name)}

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder for files on their way, on the run folder's disk."""
        self.folder.path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory("", _TRANSFER, self.folder.path, ignore_cleanup_errors=True) as path:
            yield Path(path)

    def download_records(self) -> None:
        """Bring all that `look` has found, but the checkpoints."""
        names = [name for name in self._there if _is_copied(name) and not _is_checkpoint(name)]
        with self.scratch() as scratch:
            for name in sorted(names, key=lambda name: name != LAYOUT.run_id):
                if name.is_relative_to(LAYOUT.hydra) and self.folder.hydra.exists():
                    continue
                self.remote.get(name, scratch / "file", self._there[name])
                if name in _LOGS:
                    _put_in_front(scratch / "file", self.folder.path / name)
                else:
                    self.install(scratch / "file", name)

    def install(self, download: Path, name: Path) -> None:
        """Move a downloaded file to its place, and note that it need not go up again."""
        file = self.folder.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        os.replace(download, file)
        self._sent[name] = _version(file.stat())

    def take_new_id(self) -> None:
        with atomic_write(self.folder.run_id) as file:
            file.write(f"{uuid.uuid4().hex}\n".encode())

    def begin_anew(self) -> str | None:
        """Make the copy that of a new run. An earlier run's files move to the archive, whose URL is returned."""
        earlier = {name: size for name, size in self.look().items() if _is_result(name)}
        archive = None
        if LAYOUT.metrics in earlier or any(map(_is_checkpoint, earlier)):
            # If this is broken off, what remains is the newest checkpoint and its records.
            oldest_first = LAYOUT.checkpoints.newest_among(earlier)[::-1]
            order = sorted(earlier, key=lambda name: name == LAYOUT.run_id)
            archive = self.remote.archive({name: earlier[name] for name in [*oldest_first, *order]})
        self.take_new_id()
        self._sent.clear()
        self._begin()
        return archive

    def carry_on(self, step: int) -> str | None:
        """Make the copy that of a run which goes on from `step`. Later checkpoints move to the archive, as above."""
        there, checkpoints = self.look(), LAYOUT.checkpoints
        later = [name for at, name in checkpoints.numbered_among(there).items() if at > step]
        if later and checkpoints.last in there and checkpoints.last not in self._sent:
            later.append(checkpoints.last)
        # Another machine's curves, which led to no checkpoint here, would hide a part of this one's.
        curves = [name for name in there if name.is_relative_to(LAYOUT.tensorboard) and _is_copied(name)]
        astray = [name for name in curves if not (_is_hparams(name) or (self.folder.path / name).exists())]
        archive = None
        if later or astray:
            archive = self.remote.archive({name: there[name] for name in [*later, *astray]})
        if self._own_id() is None:
            self.take_new_id()
        self._trust_sizes()
        self._begin()
        if later:
            return archive
        return None

    def upload(self, keep: int) -> None:
        """Bring the copy up to the folder's newest checkpoint. It keeps the `keep` most recent."""
        checkpoints = LAYOUT.checkpoints
        self._require_own_copy()
        with self.scratch() as scratch:
            here = self.checkpoint_versions()
            numbered = list(checkpoints.numbered_among(here).values())
            others = [name for name in here if name not in (*numbered, checkpoints.last, checkpoints.best)]
            # The summary is pinned first and sent last, and so on inwards: each speaks of what is pinned after it.
            names = [LAYOUT.summary, checkpoints.last, *numbered[:1], checkpoints.best]
            pinned = self._pin_changed(names, scratch)
            self._upload_records(but=[LAYOUT.summary])
            for name in reversed(pinned):
                self._send(name, *pinned[name])
        self._upload_each(others)
        self._prune(keep)

    def upload_older(self, keep: int, is_urgent: Callable[[], bool]) -> None:
        """Send the checkpoints that a slow line or an outage has left out, until something else `is_urgent`."""
        for name in list(LAYOUT.checkpoints.numbered_among(self.checkpoint_versions()).values())[1:keep]:
            if is_urgent():
                return
            self._upload_each([name])
            self._prune(keep)

    def upload_records(self) -> bool:
        """Send what was added to a run after its training. False if the copy is not at the folder's checkpoint."""
        there = self.look()
        steps = [
            max(LAYOUT.checkpoints.numbered_among(each), default=0) for each in (there, self.checkpoint_versions())
        ]
        if steps[0] != steps[1] or (there and not self.is_same_run()):
            return False
        self._trust_sizes()
        self._upload_records(but=[])
        return True

    def _own_id(self) -> bytes | None:
        if not self.folder.run_id.exists():
            return None
        return self.folder.run_id.read_bytes()[:_ID_BYTES]

    def _begin(self) -> None:
        for leftover in self.folder.path.glob(f"{_TRANSFER}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        self._upload_each([LAYOUT.run_id])
        # If this run is killed, an earlier summary must not speak for it.
        if LAYOUT.summary in self._there:
            self._remove(LAYOUT.summary)

    def _require_own_copy(self) -> None:
        if LAYOUT.run_id in self.look() and not self.is_same_run():
            raise RemoteError("another run has begun to write there")

    def _trust_sizes(self) -> None:
        """Curves only grow, and older checkpoints never change, so one that has its size there has gone up."""
        older = list(LAYOUT.checkpoints.numbered_among(self.checkpoint_versions()).values())[1:]
        for name, version in self._versions(self.folder.path).items():
            if (name in older or name.is_relative_to(LAYOUT.tensorboard)) and self._there.get(name) == version[0]:
                self._sent[name] = version

    def _versions(self, below: Path) -> dict[Path, Version]:
        versions = {}
        for path, folders, files in os.walk(below):
            parent = Path(path).relative_to(self.folder.path)
            packed = [each for each in folders if _is_checkpoint(parent) and is_checkpoint_folder(Path(path, each))]
            folders[:] = [each for each in folders if _is_copied(parent / each) and each not in packed]
            files += [f"{each}.pt" for each in packed if not LAYOUT.checkpoints.is_behind_best(each)]
            for name in filter(_is_copied, (parent / each for each in files)):
                with contextlib.suppress(FileNotFoundError):
                    if (self.folder.path / name).is_file() or name.stem in packed:
                        versions[name] = _version_at(stored_path(self.folder.path / name))
        return versions

    def _upload_records(self, but: list[Path]) -> None:
        here = self.record_versions()
        names = [name for name in here if name not in but]
        self._upload_each(sorted(names, key=lambda name: name != LAYOUT.run_id))
        # TensorBoard would show a withdrawn row in place of the new one.
        for name in [name for name in self._there if _is_hparams(name) and name not in here]:
            self._remove(name)

    def _upload_each(self, names: Iterable[Path]) -> None:
        with self.scratch() as scratch:
            for each in names:
                for name, (pinned, version) in self._pin_changed([each], scratch).items():
                    self._send(name, pinned, version)
                    pinned.unlink()

    def _pin_changed(self, names: list[Path], scratch: Path) -> dict[Path, tuple[Path, Version]]:
        pinned: dict[Path, tuple[Path, Version]] = {}
        for name in names:
            file = stored_path(self.folder.path / name)
            with contextlib.suppress(FileNotFoundError):
                version = _version_at(file)
                if self._sent.get(name) != version:
                    twin = next((each for each in pinned.values() if file.is_dir() and each[1] == version), None)
                    pinned[name] = twin or (scratch / name.name, _pin(file, scratch / name.name))
        return pinned

    def _send(self, name: Path, pinned: Path, version: Version) -> None:
        self._sent.pop(name, None)  # An upload that seems to fail may have arrived.
        twin = next((other for other, sent in self._sent.items() if sent == version), None)
        self.remote.put(pinned, name, twin)
        self._sent[name], self._there[name] = version, pinned.stat().st_size

    def _prune(self, keep: int) -> None:
        halves = [name for name in self._there if _is_checkpoint(name) and name.suffix == ".partial"]
        outranked = [
            name
            for name in LAYOUT.checkpoints.top_among(self._there)
            if not stored_path(self.folder.path / name).exists()
        ]
        for name in [*list(LAYOUT.checkpoints.numbered_among(self._there).values())[keep:], *halves, *outranked]:
            self._remove(name)

    def _remove(self, name: Path) -> None:
        self._sent.pop(name, None)
        self.remote.remove(name)
        self._there.pop(name, None)


def _put_in_front(earlier: Path, log: Path) -> None:
    """Put an earlier machine's log before this one's, in place, as the command has the file open."""
    before = earlier.read_bytes()
    log.touch()
    with open(log, "r+b") as file:
        known = set(before.splitlines(keepends=True))
        own = list(itertools.dropwhile(known.__contains__, file))
        file.seek(0)
        file.writelines([before, *own])
        file.truncate()
