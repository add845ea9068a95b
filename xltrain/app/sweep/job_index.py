"""A sweep's `jobs.json`: each job's settings and folder.

A repeated command looks its jobs up by their settings, so it finds them in any order, and in a larger grid.
"""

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

from xltrain.app.config.identity import job_fingerprint
from xltrain.app.config.overrides import parse_override
from xltrain.app.config.run_record import NewerFormatError, read_versioned_json
from xltrain.app.config.secrets import drop_url_secrets
from xltrain.app.run.summary import read_result, result_metrics, run_result
from xltrain.errors import ConfigError
from xltrain.storage.files import atomic_write
from xltrain.storage.records import Result
from xltrain.storage.run_folder import SWEEP_JOBS, RunFolder

_FORMAT = 1
_SEEDS = range(2**31)


class JobIndex:
    """The jobs of the sweep in `folder`, read from its `jobs.json` if there is one. `seed` is for the sampler."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.seed = random.SystemRandom().choice(_SEEDS)
        self.default_objective = "best/val/loss"
        self.jobs: list[SweepJob] = []
        self._path = folder / SWEEP_JOBS
        if self._path.exists():
            self._read()

    def _read(self) -> None:
        try:
            stored = read_versioned_json(self._path, _StoredSweep, _FORMAT)
            _check_stored(stored)
        except NewerFormatError:
            raise
        except ConfigError as error:
            raise ConfigError(
                f"{self._path} must list this sweep's jobs, but cannot be read: {error}\n"
                "Restore it, or choose another hydra.sweep.dir."
            ) from None
        self.seed, self.default_objective = stored.seed, stored.objective or "val/loss"
        redacted = drop_url_secrets(stored.jobs)
        self.jobs = [SweepJob(job.number, self.folder / job.folder, job.overrides, job.settings) for job in redacted]

    def save(self) -> None:
        jobs = [_StoredJob(each.number, self.subdir(each), each.overrides, each.settings) for each in self.jobs]
        stored = _StoredSweep(self.seed, jobs, self.default_objective)
        with atomic_write(self._path) as file:
            file.write(json.dumps({"format": _FORMAT, **asdict(stored)}, indent=1).encode())

    def subdir(self, job: SweepJob) -> str:
        if job.folder.is_relative_to(self.folder):
            return str(job.folder.relative_to(self.folder))
        return str(job.folder)

    def find(self, settings: dict[str, Any], exclude: Collection[int]) -> SweepJob | None:
        """The first job with these settings whose number is not in `exclude`."""
        wanted = job_fingerprint(settings)
        return next((each for each in self.jobs if each.fingerprint == wanted and each.number not in exclude), None)

    def add(self, subdir: str, overrides: list[str], settings: dict[str, Any]) -> SweepJob:
        """Add a new job, in `subdir` or, if another job or run has that folder, beside it."""
        number = len(self.jobs)
        taken = {job.folder for job in self.jobs} | {self.folder}
        folder = self.folder / subdir
        while folder in taken or folder.exists():
            subdir = f"{subdir}_{number}"
            folder = self.folder / subdir
        self.jobs.append(SweepJob(number, folder, overrides, settings))
        return self.jobs[-1]


@dataclass(frozen=True)
class SweepJob:
    """One job of the index. Its status is read from its folder, where it is up to date even if the sweep was killed."""

    number: int
    folder: Path
    overrides: list[str]
    settings: dict[str, Any]

    @cached_property
    def fingerprint(self) -> str:
        return job_fingerprint(self.settings)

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
        """The copy of the summary made when the job completed.

        The summary itself says "completed" before the final test, and changes if the run is resumed later.
        """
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
    """The sweep's default objective. The first release recorded none, and ranked by the last validation loss."""


def _check_stored(stored: _StoredSweep) -> None:
    if stored.seed not in _SEEDS:
        raise ConfigError(f"seed must be from 0 to {_SEEDS[-1]}.")
    if not isinstance(stored.objective, str | None):
        raise ConfigError("objective must be text.")
    taken = {"."}
    for index, job in enumerate(stored.jobs):
        if job.number != index:
            raise ConfigError(f"jobs[{index}].number must be {index}.")
        if not _is_valid_path(job.folder) or os.path.normpath(job.folder) in taken:
            raise ConfigError(f"jobs[{index}].folder must name a folder of that job's own.")
        taken.add(os.path.normpath(job.folder))
    for line in {line for job in stored.jobs for line in job.overrides}:
        parse_override(line)


def _is_valid_path(text: str) -> bool:
    try:
        os.stat(text)
    except ValueError:
        return False
    except OSError as error:
        return error.errno != errno.ENAMETOOLONG
    return True
