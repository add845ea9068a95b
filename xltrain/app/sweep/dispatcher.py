"""Skips a sweep's finished jobs, and keeps a failed job from ending the sweep.

In Hydra, a sweeper proposes jobs as lists of overrides, and a launcher runs them. `Dispatcher` sits between the two.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from hydra.core.utils import JobReturn, JobStatus, filter_overrides
from hydra.plugins.launcher import Launcher
from omegaconf import DictConfig

from xltrain._utils.console import counted, logger
from xltrain.app.config.identity import differing_keys, job_settings
from xltrain.app.config.overrides import quoted
from xltrain.app.run.summary import mark_failed
from xltrain.app.sweep.device_allocator import DeviceAllocator
from xltrain.app.sweep.job_index import JobIndex, SweepJob
from xltrain.app.sweep.objective import NoResultError, Objective
from xltrain.app.sweep.pool import JobPool
from xltrain.app.sweep.search_space import JobComposer
from xltrain.app.sweep.table import write_csv
from xltrain.errors import ConfigError


class Dispatcher:
    """Takes the launcher's place in the sweeper, which only ever calls `launch`.

    Args:
        composer: Builds and checks a job's config from its overrides.
        index: The sweep folder's list of jobs, including those of earlier commands.
        objective: The metric whose value is a job's result.
        is_search: Whether the sweeper may use the results, as Optuna does. False for Hydra's basic grid sweeper.
    """

    def __init__(self, composer: JobComposer, index: JobIndex, objective: Objective, is_search: bool) -> None:
        self.jobs: list[SweepJob] = []
        """The jobs that the sweeper has proposed in this command. The index may hold more."""
        self._composer = composer
        self._index = index
        self._objective = objective
        self._is_search = is_search
        self._invalid: set[int] = set()
        """The numbers of the jobs whose config is invalid."""
        self._to_launch: dict[tuple[str, ...], tuple[SweepJob, Sequence[str]]] = {}
        """From the overrides that the launcher gets, to the job and the overrides that the sweeper proposed."""

    def wrap(self, launcher: Launcher, devices: DeviceAllocator | None) -> Dispatcher:
        """Pass jobs on to `launcher`, and return self. `devices` is None unless it is xltrain's own launcher."""
        self._launcher = launcher
        if devices is not None:
            pool: JobPool = launcher.pool  # type: ignore[attr-defined]
            pool.compose, pool.on_job_end, pool.devices = self._config_for_launch, self._write_results_csv, devices
            pool.objective = self._objective.name
        return self

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        """Launch those of the proposed jobs that have not completed, and return a result for every one."""
        jobs = [self._find_or_add(overrides) for overrides in job_overrides]
        self._index.save()
        self._write_results_csv()
        finished = {job.number for job in jobs if job.status == "completed" and not job.is_stale}
        if finished:
            numbers = ", ".join(f"#{number}" for number in sorted(finished))
            logger.info(f"Skipping {counted(len(finished), 'finished job')}: {numbers}")
        self._to_launch = {
            (*overrides, *self._folder_overrides(job)): (job, overrides)
            for job, overrides in zip(jobs, job_overrides, strict=True)
            if job.number not in finished | self._invalid
        }
        if self._to_launch:
            self._launcher.launch(list(self._to_launch), initial_job_idx=initial_job_idx)
            self._write_results_csv()
        return [self._result(job) for job in jobs]

    def _find_or_add(self, proposed: Sequence[str]) -> SweepJob:
        """The index's job for these overrides. One whose config is invalid is recorded as failed."""
        overrides = list(filter_overrides(proposed))
        used = {job.number for job in self.jobs}
        number = len(self._index.jobs)
        try:
            proposed_job = self._composer.compose(proposed)
        except ConfigError as error:
            # A search can sample values that are valid one by one, but not together.
            settings = {"overrides": overrides}
            job = self._index.find(settings, used) or self._index.add(str(number), overrides, settings)
            job.folder.mkdir(parents=True, exist_ok=True)
            mark_failed(job.folder, str(error))
            logger.error(f"#{job.number} failed: {error}")
            self._invalid.add(job.number)
        else:
            settings = proposed_job.settings()
            found = self._index.find(settings, used)
            job = found or self._index.add(proposed_job.subdir(number), overrides, settings)
            if not found:
                self._explain_changed_config(job)
        self.jobs.append(job)
        return job

    def _explain_changed_config(self, new: SweepJob) -> None:
        """If an earlier job had the same overrides, tell the user why `new` runs all the same."""
        for old in reversed(self._index.jobs):
            if old.overrides == new.overrides and old.fingerprint != new.fingerprint:
                keys = sorted(differing_keys(job_settings(old.settings), new.settings))
                logger.info(
                    f"#{new.number} has the overrides of #{old.number}, but the config files have changed "
                    f"({', '.join(keys[:5])}), so it is a new job."
                )
                return

    def _folder_overrides(self, job: SweepJob) -> list[str]:
        """Overrides that give the job its folder from the index, whatever number the launcher would give it."""
        return [
            f"hydra.sweep.dir={quoted(str(self._index.folder))}",
            f"hydra.sweep.subdir={quoted(self._index.subdir(job))}",
        ]

    def _config_for_launch(self, launched: Sequence[str]) -> DictConfig:
        """What composing the `launched` overrides would give, from the composer's cache."""
        job, overrides = self._to_launch[tuple(launched)]
        return self._composer.compose(overrides).config_in_folder(
            job.number, self._index.folder, self._index.subdir(job)
        )

    def _write_results_csv(self) -> None:
        write_csv(self._index, self._objective)

    def _result(self, job: SweepJob) -> JobReturn:
        """The job's result for the sweeper, read from its folder."""
        objective = self._objective.resolved_for(self.jobs)
        value = objective.value(job)
        result = JobReturn(overrides=job.overrides, status=JobStatus.COMPLETED)
        result.return_value = value
        # Hydra's grid sweeper would raise at a failed result, so only a search is told of a failure.
        if self._is_search and (value is None or not math.isfinite(value)):
            message = objective.missing_metric_message([job])
            if message:
                raise ConfigError(message)
            result.status = JobStatus.FAILED
            result.return_value = NoResultError(f"#{job.number} gave no {objective.name}")
        return result
