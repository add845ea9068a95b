"""Where each file of a run lies. No other module spells these names."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from xltrain.run_folder._spellings import on_disk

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
        return {step: on_disk(name) for step, name in names.items()}

    def numbered_among(self, paths: Iterable[Path]) -> dict[int, Path]:
        """As `numbered`, for a listing."""
        matches = [(re.fullmatch(r"step-(\d+)\.pt", path.name), path) for path in paths if path.parent == self.path]
        return dict(sorted(((int(match[1]), path) for match, path in matches if match), reverse=True))

    def newest_first(self) -> list[Path]:
        """The checkpoints that exist, in the order in which a resume tries them."""
        paths = (on_disk(self.last), *self.numbered().values(), on_disk(self.best))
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
