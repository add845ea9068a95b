"""The layout of a run folder, and the lock that gives the folder to one run at a time.

`RunFolder` and `CheckpointFolder` know the name of every file that a run writes. No other module spells those names.

A checkpoint is stored as the file `NAME.pt` (format 1), or as the folder `NAME` or a symlink to one (format 2, which
sharded runs write). Code passes `NAME.pt` around for both, and `stored_path` gives the form that exists.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from xltrain.errors import ConfigError

SWEEP_JOBS = "jobs.json"
"""The list of a sweep's jobs. A folder that has this file is a sweep's."""
SWEEP_TABLE = "sweep.csv"
"""A sweep's results, with the best job first."""
MANIFEST = "manifest.json"
"""The index of a sharded checkpoint, inside its folder."""
SHARD_FILE_PREFIX = "pieces-"
"""Each rank writes its shards to `pieces-RANK.bin` in that folder."""


class RunFolder:
    """The paths of the files of the run in `path`, which need not exist."""

    HPARAMS_SUFFIX = "~hparams"
    """Ends the event file with the run's row in TensorBoard's HParams tab. Files load by name, and "~" sorts last."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.summary = path / "summary.json"
        self.metrics = path / "metrics.jsonl"
        self.checkpoints = CheckpointFolder(path / "checkpoints")
        self.tensorboard = path / "tensorboard"
        self.profile = self.tensorboard / "profile"
        self.tracker_ids = path / "trackers.json"
        self.unsent = path / "unsent"
        """Holds a file for each tracker with logs that an outage has kept from its server."""
        self.run_id = path / "run-id.txt"
        """A random id, which tells this run's remote copy from another run's."""
        self.skipped_batches = path / "skipped-batches.json"
        """The latest `skip_batches`, for a run that is killed before a checkpoint has it."""
        self.archives = path / "previous"
        """Holds a numbered folder for each set of earlier results that had to make way."""
        self.predictions = path / "predictions"
        self.matrices = path / "matrices"
        self.nonfinite = path / "nonfinite"
        """Holds each rank's batches of a step that ended the run with a `NonFiniteError`."""
        self.export = path / "export"
        self.record = path / "run.json"
        """The command line's record of the run, with its saved config."""
        self.log = path / "xltrain.log"
        self.hydra = path / ".hydra"
        self.lock_file = path / ".lock"
        self.saving = path / ".saving"
        """Exists while rank 0 of several writes a checkpoint or ends its run, so that the launcher waits."""
        self.job_output = path / "output.log"
        """What a sweep's job printed."""
        self.job_result = path / "result.json"
        """The summary as a sweep's job left it."""

    @classmethod
    def around(cls, checkpoint: Path) -> RunFolder | None:
        """The run folder that contains `checkpoint`, if any. Some users keep whole runs in a `checkpoints/` too."""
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
        """The files and folders that belong to one run, and are archived when another starts in the same folder."""
        records = self.metrics, self.summary, self.tensorboard, self.tracker_ids, self.record, self.run_id
        return [
            self.checkpoints.path,
            self.predictions,
            self.matrices,
            self.nonfinite,
            self.export,
            self.unsent,
            self.skipped_batches,
            *records,
        ]

    def prediction_file(self, loader: str, rank: int | str) -> Path:
        return self.predictions / loader / f"rank{rank}.pt"

    def prediction_lines(self, loader: str) -> Path:
        return self.predictions / loader / "predictions.jsonl"

    def next_archive(self) -> Path:
        """Create the next `previous/N`, for results that must make way but are not ours to delete."""
        candidates = (self.archives / str(number) for number in itertools.count(1))
        archive = next(path for path in candidates if not path.exists())
        archive.mkdir(parents=True)
        return archive

    def archive_results(self) -> Path | None:
        """Move an earlier run's results to a new archive folder, and return that; None if there are no results."""
        if not self.has_results():
            return None
        archive = self.next_archive()
        for path in self.results():
            with contextlib.suppress(FileNotFoundError):
                path.rename(archive / path.name)
        return archive


class CheckpointFolder:
    """The paths of the checkpoints in `path`: `last`, `best`, the recent `step-N`, and any `top-N` and `kept-N`.

    The methods that end in `_among` search a given listing, such as a remote copy's, instead of the disk.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.last = self.named("last")
        self.best = self.named("best")
        self.store = path / "shards"
        """Holds the files of sharded checkpoints in a remote copy, and on a host that doesn't see rank 0's folder."""

    def named(self, name: str) -> Path:
        return self.path / f"{name}.pt"

    def at_step(self, step: int) -> Path:
        return self.named(f"step-{step:09}")

    def top_at(self, step: int) -> Path:
        return self.named(f"top-{step:09}")

    def kept_at(self, step: int) -> Path:
        return self.named(f"kept-{step:09}")

    def top(self) -> list[Path]:
        """The top-k checkpoints that exist, in the order of their steps."""
        return sorted({path.with_suffix(".pt") for path in self.top_among(self.path.glob("top-*"))})

    def top_among(self, paths: Iterable[Path]) -> list[Path]:
        return sorted(path for path in paths if path.parent == self.path and re.fullmatch(r"top-\d+(\.pt)?", path.name))

    def numbered(self, kind: str = "step") -> dict[int, Path]:
        """The `step-N` checkpoints that exist, or those of another `kind`, by step, newest first."""
        paths = (path.with_name(f"{path.name.removesuffix('.pt')}.pt") for path in self.path.glob(f"{kind}-*"))
        return {step: stored_path(name) for step, name in self.numbered_among(paths, kind).items()}

    def numbered_among(self, paths: Iterable[Path], kind: str = "step") -> dict[int, Path]:
        matches = [(re.fullmatch(kind + r"-(\d+)\.pt", path.name), path) for path in paths if path.parent == self.path]
        return dict(sorted(((int(match[1]), path) for match, path in matches if match), reverse=True))

    def newest_first(self) -> list[Path]:
        """The checkpoints that exist, in the order in which a resume tries them. Of symlinks to one, the first."""
        paths = (stored_path(self.last), *self.numbered().values(), stored_path(self.best))
        by_target = {path.resolve(): path for path in reversed(paths)}
        return [path for path in paths if path.exists() and by_target[path.resolve()] == path]

    def newest_among(self, paths: Collection[Path]) -> list[Path]:
        """The newest `step-N` comes before `last` here, as it is uploaded first and so may be the newer."""
        numbered = list(self.numbered_among(paths).values())
        return [path for path in (*numbered[:1], self.last, *numbered[1:], self.best) if path in paths]

    def holds(self, checkpoint: Path) -> bool:
        return checkpoint.resolve().parent == self.path.resolve()

    def sharded_folder(self, name: Path, step: int) -> Path:
        """The folder that stores the sharded checkpoint `name`. For `last` and `best`, `name` is a symlink to it."""
        if name == self.last:
            return self.at_step(step).with_suffix("")
        if name == self.best:
            return self.path / f"best-at-{step:09}"
        return name.with_suffix("")

    def is_target_of_best(self, folder_name: str) -> bool:
        """Whether `sharded_folder` gives such a name to the folder that `best` links to."""
        return folder_name.startswith("best-at-")


LAYOUT = RunFolder(Path())
"""The same names relative to a run's root, as its remote copy uses them."""


def stored_path(checkpoint: Path) -> Path:
    """The form in which `NAME.pt` exists: that file, or the folder `NAME`. If a kill has left both, the newer."""
    folder = checkpoint.with_suffix("")
    if checkpoint.suffix != ".pt" or not folder.is_dir():
        return checkpoint
    with contextlib.suppress(OSError):
        if checkpoint.stat().st_mtime_ns > folder.lstat().st_mtime_ns:
            return checkpoint
    return folder


def is_checkpoint_folder(path: Path) -> bool:
    """Whether `path` is one sharded checkpoint, complete or not."""
    return (path / MANIFEST).is_file() or (path / shard_file_name(0)).is_file()


def shard_file_name(rank: int) -> str:
    return f"{SHARD_FILE_PREFIX}{rank}.bin"


def make_unique_folder(folder: Path) -> Path:
    """Create `folder`, or the first free one of `folder_2`, `folder_3`...: runs may start within the same second."""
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


# A POSIX lock belongs to the process, so forked workers never keep it alive. But a process cannot ask whether it
# holds one, so these sets have the folders that it has locked, and those in which it has a run in progress.
_locked: set[Path] = set()
_running: set[Path] = set()
os.register_at_fork(after_in_child=_locked.clear)
os.register_at_fork(after_in_child=_running.clear)


@contextlib.contextmanager
def lock(folder: Path) -> Iterator[None]:
    """Create `folder` and keep other processes out of it. Calls from this process may nest."""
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
                raise _in_use_error(folder, file.read().decode() or "?") from None
        with contextlib.suppress(OSError):
            file.truncate(0)
            file.write(str(os.getpid()).encode())
        _locked.add(folder)
        stack.callback(_locked.discard, folder)
        yield


@contextlib.contextmanager
def lock_for_run(folder: Path) -> Iterator[None]:
    """As `lock`, but this does not nest: it also refuses a second run from this process."""
    folder = folder.resolve()
    if folder in _running:
        raise _in_use_error(folder, str(os.getpid()))
    with lock(folder):
        _running.add(folder)
        try:
            yield
        finally:
            _running.discard(folder)


def holds_lock(folder: Path) -> bool:
    return folder.resolve() in _locked


def inherit_lock(folder: Path) -> None:
    """Treat `folder` as locked by this process, because the launcher that started it holds the lock."""
    _locked.add(folder.resolve())


def _in_use_error(folder: Path, holder: str) -> ConfigError:
    return ConfigError(
        f"The run folder {folder} is in use by process {holder}, and a folder holds one run at a time. "
        "Wait for that run, stop it, or choose another folder."
    )
