"""Where each file of a run lies. No other module spells these names."""

from __future__ import annotations

import contextlib
import csv
import errno
import fcntl
import itertools
import os
import re
import tarfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from xltrain.errors import ConfigError

SWEEP_JOBS = "jobs.json"
"""What makes a folder a sweep's."""
SWEEP_TABLE = "sweep.csv"
"""A sweep's jobs, best first."""


class CheckpointFolder:
    """The checkpoints in `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.last = self.named("last")
        self.best = self.named("best")

    def named(self, which: str) -> Path:
        """The `"best"` or the `"last"`."""
        return self.path / f"{which}.pt"

    def at_step(self, step: int) -> Path:
        return self.named(f"step-{step:09}")

    def top_at(self, step: int) -> Path:
        """One of the several best."""
        return self.named(f"top-{step:09}")

    def top(self) -> list[Path]:
        return sorted({path.with_suffix(".pt") for path in self.top_among(self.path.glob("top-*"))})

    def top_among(self, paths: Iterable[Path]) -> list[Path]:
        """As `top`, for a listing."""
        return sorted(path for path in paths if path.parent == self.path and re.fullmatch(r"top-\d+(\.pt)?", path.name))

    def folder_behind(self, name: Path, step: int) -> Path:
        """The folder of a checkpoint of format 2. The last's and the best's names are links to it."""
        if name == self.last:
            return self.at_step(step).with_suffix("")
        if name == self.best:
            return self.path / f"best-at-{step:09}"
        return name.with_suffix("")

    def is_behind_best(self, folder_name: str) -> bool:
        return folder_name.startswith("best-at-")

    def numbered(self) -> dict[int, Path]:
        """The checkpoints that are named by their step, newest first."""
        names = self.numbered_among(
            path.with_name(f"{path.name.removesuffix('.pt')}.pt") for path in self.path.glob("step-*")
        )
        return {step: stored_path(name) for step, name in names.items()}

    def numbered_among(self, paths: Iterable[Path]) -> dict[int, Path]:
        """As `numbered`, for a listing."""
        matches = [(re.fullmatch(r"step-(\d+)\.pt", path.name), path) for path in paths if path.parent == self.path]
        return dict(sorted(((int(match[1]), path) for match, path in matches if match), reverse=True))

    def newest_first(self) -> list[Path]:
        """The checkpoints that exist, in the order in which a resume tries them."""
        paths = (stored_path(self.last), *self.numbered().values(), stored_path(self.best))
        by_target = {path.resolve(): path for path in reversed(paths)}
        return [path for path in paths if path.exists() and by_target[path.resolve()] == path]

    def newest_among(self, paths: Collection[Path]) -> list[Path]:
        """As `newest_first`, for the listing of a copy, where the last arrives after the same step's numbered one."""
        numbered = list(self.numbered_among(paths).values())
        return [path for path in (*numbered[:1], self.last, *numbered[1:], self.best) if path in paths]

    def holds(self, checkpoint: Path) -> bool:
        return checkpoint.resolve().parent == self.path.resolve()


class RunFolder:
    """The files of the run in `path`, which need not exist."""

    HPARAMS_SUFFIX = "~hparams"
    """Ends the event file with the run's row in the HParams tab. Such files are read by name, and "~" sorts last."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.summary = path / "summary.json"
        self.metrics = path / "metrics.jsonl"
        self.checkpoints = CheckpointFolder(path / "checkpoints")
        self.tensorboard = path / "tensorboard"
        self.profile = self.tensorboard / "profile"
        self.tracker_ids = path / "trackers.json"
        self.run_id = path / "run-id.txt"
        """Tells a run's remote copy from another run's."""
        self.archives = path / "previous"
        self.predictions = path / "predictions"
        self.matrices = path / "matrices"
        self.export = path / "export"
        self.record = path / "run.json"
        self.log = path / "xltrain.log"
        self.hydra = path / ".hydra"
        self.lock_file = path / ".lock"
        self.job_output = path / "output.log"
        """What a sweep's job printed."""
        self.job_result = path / "result.json"
        """The summary as a sweep's job left it."""

    @classmethod
    def around(cls, checkpoint: Path) -> RunFolder | None:
        """The run folder that `checkpoint` lies in, if any. Users keep whole runs in a `checkpoints/` too."""
        folder = cls(checkpoint.parent.parent)
        if folder.checkpoints.path == checkpoint.parent and not cls(checkpoint).is_run():
            return folder
        return None

    def is_run(self) -> bool:
        return self.checkpoints.path.is_dir() or self.record.exists()

    def has_checkpoint(self) -> bool:
        return any(self.checkpoints.path.glob("*.pt")) or bool(self.checkpoints.newest_first())

    def has_results(self) -> bool:
        return self.metrics.exists() or self.has_checkpoint()

    def results(self) -> list[Path]:
        """The files and folders that belong to one run, and make way for the next."""
        records = self.metrics, self.summary, self.tensorboard, self.tracker_ids, self.record, self.run_id
        return [self.checkpoints.path, self.predictions, self.matrices, self.export, *records]

    def prediction_file(self, loader: str, rank: int | str) -> Path:
        return self.predictions / loader / f"rank{rank}.pt"

    def prediction_lines(self, loader: str) -> Path:
        return self.predictions / loader / "predictions.jsonl"

    def next_archive(self) -> Path:
        """A new folder for results that must make way but are not ours to delete."""
        candidates = (self.archives / str(number) for number in itertools.count(1))
        archive = next(path for path in candidates if not path.exists())
        archive.mkdir(parents=True)
        return archive

    def archive_results(self) -> Path | None:
        """Move an earlier run's results out of the way, and say where to; None if there are none."""
        if not self.has_results():
            return None
        archive = self.next_archive()
        for path in self.results():
            with contextlib.suppress(FileNotFoundError):
                path.rename(archive / path.name)
        return archive


MANIFEST = "manifest.json"


def stored_path(name: Path) -> Path:
    """The spelling that exists. If a kill has left both, the newer."""
    folder = name.with_suffix("")
    if name.suffix != ".pt" or not folder.is_dir():
        return name
    with contextlib.suppress(OSError):
        if name.stat().st_mtime_ns > folder.lstat().st_mtime_ns:
            return name
    return folder


def is_checkpoint_folder(path: Path) -> bool:
    """Whether `path` is one checkpoint of format 2, whole or not."""
    return (path / MANIFEST).is_file() or (path / "pieces-0.bin").is_file()


def pack_folder(folder: Path, file: Path) -> None:
    """Write a tar of a checkpoint, with the manifest last. It is of one checkpoint, even if another takes its name."""
    with contextlib.ExitStack() as stack:
        directory = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, directory)
        names = sorted({*os.listdir(directory), MANIFEST}, key=lambda name: (name == MANIFEST, name))
        members = {
            name: stack.enter_context(open(os.open(name, os.O_RDONLY, dir_fd=directory), "rb")) for name in names
        }
        archive = stack.enter_context(tarfile.open(file, "w"))
        for name, member in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = os.fstat(member.fileno()).st_size
            archive.addfile(entry, member)


def likeliest_run(folder: Path) -> Path | None:
    """A sweep's winner; in any other folder, the last run by name, which is often its time."""
    inner = [*_ranked_jobs(folder), *sorted(folder.glob("*"), reverse=True)]
    return next((path for path in inner if RunFolder(path).has_checkpoint() or RunFolder(path).record.is_file()), None)


def _ranked_jobs(sweep: Path) -> list[Path]:
    try:
        with open(sweep / SWEEP_TABLE, newline="", encoding="utf-8") as file:
            # A quote mark leads a name that a spreadsheet would take for a formula.
            return [sweep / row["folder"].removeprefix("'") for row in csv.DictReader(file) if row.get("folder")]
    except (OSError, ValueError, csv.Error):
        return []


# A POSIX lock belongs to the process, so forked workers never keep it alive, but it takes
# these two sets to know what this process holds.
_locked: set[Path] = set()
_running: set[Path] = set()
os.register_at_fork(after_in_child=_locked.clear)
os.register_at_fork(after_in_child=_running.clear)


def _in_use(folder: Path, holder: str) -> ConfigError:
    return ConfigError(
        f"The run folder {folder} is in use by process {holder}, and a folder holds one run at a time. "
        "Wait for that run, stop it, or choose another folder."
    )


@contextlib.contextmanager
def lock(folder: Path) -> Iterator[None]:
    """Make `folder` and keep other processes out of it. This process may nest the call."""
    folder = folder.resolve()
    if folder in _locked:
        yield
        return
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(open(RunFolder(folder).lock_file, "ab+", buffering=0))
        except OSError as error:
            raise ConfigError(
                f"The run folder {folder} must be writable, but: {error.strerror}. Choose another folder."
            ) from None
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Any other error comes from a file system without locks, which must still be usable.
            if error.errno in (errno.EACCES, errno.EAGAIN):
                file.seek(0)
                raise _in_use(folder, file.read().decode() or "?") from None
        with contextlib.suppress(OSError):
            file.truncate(0)
            file.write(str(os.getpid()).encode())
        _locked.add(folder)
        stack.callback(_locked.discard, folder)
        yield


def make_unique_folder(folder: Path) -> Path:
    """Make a folder of this name, or of the next free one: runs may start within the same second."""
    numbered = (folder.with_name(f"{folder.name}_{number}") for number in itertools.count(2))
    for candidate in itertools.chain([folder], numbered):
        try:
            candidate.mkdir(parents=True)
            break
        except OSError as error:
            if not candidate.exists():
                raise ConfigError(
                    f"The run folder {candidate} cannot be made: {error.strerror}. Choose another with hydra.run.dir."
                ) from None
    return candidate


def holds_lock(folder: Path) -> bool:
    """Whether this process holds the lock of `folder`."""
    return folder.resolve() in _locked


def inherit_lock(folder: Path) -> None:
    """Treat `folder` as locked by this process, because the launcher that started it holds the lock."""
    _locked.add(folder.resolve())


@contextlib.contextmanager
def lock_for_run(folder: Path) -> Iterator[None]:
    """As `lock`, and refuse a second run from this process too."""
    folder = folder.resolve()
    if folder in _running:
        raise _in_use(folder, str(os.getpid()))
    with lock(folder):
        _running.add(folder)
        try:
            yield
        finally:
            _running.discard(folder)
