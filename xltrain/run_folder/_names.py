"""Where each file of a run lies. No other module spells these names."""

from __future__ import annotations

import contextlib
import itertools
import re
from pathlib import Path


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

    def numbered(self) -> dict[int, Path]:
        """The checkpoints that are named by their step, newest first."""
        matches = [(re.fullmatch(r"step-(\d+)\.pt", path.name), path) for path in self.path.glob("step-*.pt")]
        return dict(sorted(((int(match[1]), path) for match, path in matches if match), reverse=True))

    def newest_first(self) -> list[Path]:
        """The checkpoints that exist, in the order in which a resume tries them."""
        return [path for path in (self.last, *self.numbered().values(), self.best) if path.exists()]

    def holds(self, checkpoint: Path) -> bool:
        return checkpoint.resolve().parent == self.path.resolve()


class RunFolder:
    """The files of the run in `path`, which need not exist."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.summary = path / "summary.json"
        self.metrics = path / "metrics.jsonl"
        self.checkpoints = CheckpointFolder(path / "checkpoints")
        self.tensorboard = path / "tensorboard"
        self.profile = self.tensorboard / "profile"
        self.tracker_ids = path / "trackers.json"
        self.predictions = path / "predictions"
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
        """The run folder that `checkpoint` lies in, if it lies in one."""
        folder = cls(checkpoint.parent.parent)
        if folder.checkpoints.path == checkpoint.parent:
            return folder
        return None

    def has_checkpoint(self) -> bool:
        return any(self.checkpoints.path.glob("*.pt"))

    def prediction_file(self, loader: str, rank: int | str) -> Path:
        return self.predictions / loader / f"rank{rank}.pt"

    def next_archive(self) -> Path:
        """A new folder for results that must make way but are not ours to delete."""
        candidates = (self.path / "previous" / str(number) for number in itertools.count(1))
        archive = next(path for path in candidates if not path.exists())
        archive.mkdir(parents=True)
        return archive

    def archive_results(self) -> Path | None:
        """Move an earlier run's results out of the way, and say where to; None if there are none."""
        if not (self.metrics.exists() or self.has_checkpoint()):
            return None
        archive = self.next_archive()
        records = self.metrics, self.summary, self.tensorboard, self.tracker_ids, self.record
        for path in (self.checkpoints.path, self.predictions, *records):
            with contextlib.suppress(FileNotFoundError):
                path.rename(archive / path.name)
        return archive
