"""Stands between any sweeper and any launcher: skips finished jobs, and keeps a failure from ending the sweep."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn, JobStatus, filter_overrides
from hydra.plugins.launcher import Launcher
from omegaconf import DictConfig

from xltrain._utils.console import counted, logger
from xltrain.app.config import _identity
from xltrain.app.config._quoting import quoted
from xltrain.app.run.summary import mark_failed
from xltrain.app.sweep.job_index import JobIndex, SweepJob
from xltrain.app.sweep.objective import NoResultError, Objective
from xltrain.app.sweep.pool import DeviceAllocator, JobPool
from xltrain.app.sweep.search_space import JobComposer
from xltrain.app.sweep.table import write_csv
from xltrain.errors import ConfigError


class Dispatcher:
    """Has a launcher's `launch`, which is all that a sweeper calls."""

    def __init__(self, composer: JobComposer, ledger: JobIndex, objective: Objective, searching: bool) -> None:
        self.entries: list[SweepJob] = []
        self._composer = composer
        self._ledger = ledger
        self._objective = objective
        self._searching = searching
        self._refused: set[int] = set()
        self._due: dict[tuple[str, ...], tuple[SweepJob, Sequence[str]]] = {}

    def in_front_of(self, launcher: Launcher, devices: DeviceAllocator) -> Any:
        self._launcher = launcher
        pool = getattr(launcher, "pool", None)
        if isinstance(pool, JobPool):
            pool.compose, pool.on_job_end, pool.devices = self._composed, self._write_table, devices
            pool.objective = self._objective.name
        return self

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        entries = [self._enter(overrides) for overrides in job_overrides]
        self._ledger.save()
        self._write_table()
        finished = {entry.number for entry in entries if entry.status == "completed" and not entry.is_stale}
        if finished:
            numbers = ", ".join(f"#{number}" for number in sorted(finished))
            logger.info(f"Skipping {counted(len(finished), 'finished job')}: {numbers}")
        self._due = {
            (*overrides, *self._placed(entry)): (entry, overrides)
            for entry, overrides in zip(entries, job_overrides, strict=True)
            if entry.number not in finished | self._refused
        }
        if self._due:
            self._launcher.launch(list(self._due), initial_job_idx=initial_job_idx)
            self._write_table()
        return [self._result(entry) for entry in entries]

    def _enter(self, proposed: Sequence[str]) -> SweepJob:
        overrides = list(filter_overrides(proposed))
        used = {entry.number for entry in self.entries}
        number = len(self._ledger.entries)
        try:
            proposal = self._composer.compose(proposed)
        except ConfigError as error:
            # A search can draw a bad mix of values that are each good.
            settings = {"overrides": overrides}
            entry = self._ledger.find(settings, used) or self._ledger.add(str(number), overrides, settings)
            entry.folder.mkdir(parents=True, exist_ok=True)
            mark_failed(entry.folder, str(error))
            logger.error(f"#{entry.number} failed: {error}")
            self._refused.add(entry.number)
        else:
            settings = proposal.settings()
            found = self._ledger.find(settings, used)
            entry = found or self._ledger.add(proposal.subdir(number), overrides, settings)
            if not found:
                self._explain_namesake(entry)
        self.entries.append(entry)
        return entry

    def _explain_namesake(self, new: SweepJob) -> None:
        for old in reversed(self._ledger.entries):
            if old.overrides == new.overrides and old.fingerprint != new.fingerprint:
                keys = sorted(_identity.differences(_identity.settings(old.settings), new.settings))
                logger.info(
                    f"#{new.number} has the overrides of #{old.number}, but the config files have changed "
                    f"({', '.join(keys[:5])}), so it is a new job."
                )
                return

    def _placed(self, entry: SweepJob) -> list[str]:
        """Overrides that give the job its own folder, whatever the launcher would count."""
        return [
            f"hydra.sweep.dir={quoted(str(self._ledger.folder))}",
            f"hydra.sweep.subdir={quoted(self._ledger.subdir(entry))}",
        ]

    def _composed(self, placed: Sequence[str]) -> DictConfig:
        """What composing `placed` would give. Composing is slow, and the job's check has done it already."""
        entry, overrides = self._due[tuple(placed)]
        return self._composer.compose(overrides).placed(entry.number, self._ledger.folder, self._ledger.subdir(entry))

    def _write_table(self) -> None:
        write_csv(self._ledger, self._objective)

    def _result(self, entry: SweepJob) -> JobReturn:
        objective = self._objective.among(self.entries)
        value = objective.value(entry)
        result = JobReturn(overrides=entry.overrides, status=JobStatus.COMPLETED, _return_value=value)
        # A grid stops at a failed result, and has no use for values. A search must hear of a failure.
        if self._searching and (value is None or not math.isfinite(value)):
            complaint = objective.complaint([entry])
            if complaint:
                raise ConfigError(complaint)
            result.status = JobStatus.FAILED
            result.return_value = NoResultError(f"#{entry.number} gave no {objective.name}")
        return result
