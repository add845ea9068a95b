"""`jobs.json`: which job has which folder, so that a second run finds its jobs in any order and in a grown grid."""

from __future__ import annotations

import errno
import json
import os
import random
from collections.abc import Collection
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from xltrain.app.config import _identity, _overrides, _secrets, _stored
from xltrain.app.run.summary import read_result, result_metrics, run_result
from xltrain.errors import ConfigError
from xltrain.storage.files import atomic_write
from xltrain.storage.records import Result
from xltrain.storage.run_folder import SWEEP_JOBS, RunFolder

_FORMAT = 1
_SEEDS = range(2**31)


@dataclass(frozen=True)
class SweepJob:
    """One job. Its state is read from its folder, where it is up to date even if the sweep was killed."""

    number: int
    folder: Path
    overrides: list[str]
    settings: dict[str, Any]

    @cached_property
    def fingerprint(self) -> str:
        return _identity.fingerprint(self.settings)

    @property
    def result(self) -> Result | None:
        return self._final_result() or run_result(self.folder)

    @property
    def metrics(self) -> dict[str, float]:
        return result_metrics(self.result)

    @property
    def is_stale(self) -> bool:
        """Whether it has trained on after its last validation, as jobs of earlier releases could."""
        result = self.result
        if result is None or self.settings.get("mode", "fit") != "fit":
            return False
        return result.metric_steps.get("val", result.steps) < result.steps

    @property
    def status(self) -> str:
        if self._final_result():
            return "completed"
        latest = run_result(self.folder)
        if latest and latest.status == "failed":
            return "failed"
        if self.folder.exists():
            return "interrupted"
        return "pending"

    def _final_result(self) -> Result | None:
        """A copy of the summary, which itself says "completed" before the final test and changes on a later resume."""
        return read_result(RunFolder(self.folder).job_result)


@dataclass(frozen=True)
class _StoredJob:
    number: int
    folder: str
    overrides: list[str]
    settings: dict[str, Any]


@dataclass(frozen=True)
class _StoredSweep:
    seed: int
    jobs: list[_StoredJob]
    objective: Any
    """The folder's default. One that records none ranks by the last validation loss."""


class JobIndex:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.seed = random.SystemRandom().choice(_SEEDS)
        self.default_objective = "best/val/loss"
        self.entries: list[SweepJob] = []
        self._path = folder / SWEEP_JOBS
        if self._path.exists():
            self._read()

    def _read(self) -> None:
        try:
            stored = _stored.read(self._path, _StoredSweep, _FORMAT)
            _verify(stored)
        except _stored.LaterFormatError:
            raise
        except ConfigError as error:
            raise ConfigError(
                f"{self._path} must list this sweep's jobs, but cannot be read: {error}\n"
                "Restore it, or choose another hydra.sweep.dir."
            ) from None
        self.seed, self.default_objective = stored.seed, stored.objective or "val/loss"
        jobs = _secrets.left_out(stored.jobs)
        self.entries = [SweepJob(job.number, self.folder / job.folder, job.overrides, job.settings) for job in jobs]

    def save(self) -> None:
        jobs = [_StoredJob(each.number, self.subdir(each), each.overrides, each.settings) for each in self.entries]
        stored = _StoredSweep(self.seed, jobs, self.default_objective)
        with atomic_write(self._path) as file:
            file.write(json.dumps({"format": _FORMAT, **asdict(stored)}, indent=1).encode())

    def subdir(self, entry: SweepJob) -> str:
        if entry.folder.is_relative_to(self.folder):
            return str(entry.folder.relative_to(self.folder))
        return str(entry.folder)

    def find(self, settings: dict[str, Any], but: Collection[int]) -> SweepJob | None:
        """The first job with these settings whose number is not in `but`."""
        wanted = _identity.fingerprint(settings)
        return next((each for each in self.entries if each.fingerprint == wanted and each.number not in but), None)

    def add(self, subdir: str, overrides: list[str], settings: dict[str, Any]) -> SweepJob:
        """Enter a new job, in `subdir` or, if another job or run has that folder, beside it."""
        number = len(self.entries)
        taken = {entry.folder for entry in self.entries} | {self.folder}
        folder = self.folder / subdir
        while folder in taken or folder.exists():
            subdir = f"{subdir}_{number}"
            folder = self.folder / subdir
        self.entries.append(SweepJob(number, folder, overrides, settings))
        return self.entries[-1]


def _verify(stored: _StoredSweep) -> None:
    if stored.seed not in _SEEDS:
        raise ConfigError(f"seed must be from 0 to {_SEEDS[-1]}.")
    if not isinstance(stored.objective, str | None):
        raise ConfigError("objective must be text.")
    taken = {"."}
    for index, job in enumerate(stored.jobs):
        if job.number != index:
            raise ConfigError(f"jobs[{index}].number must be {index}.")
        if not _is_path(job.folder) or os.path.normpath(job.folder) in taken:
            raise ConfigError(f"jobs[{index}].folder must name a folder of that job's own.")
        taken.add(os.path.normpath(job.folder))
    for line in {line for job in stored.jobs for line in job.overrides}:
        _overrides.parse(line)


def _is_path(text: str) -> bool:
    try:
        os.stat(text)
    except ValueError:
        return False
    except OSError as error:
        return error.errno != errno.ENAMETOOLONG
    return True
