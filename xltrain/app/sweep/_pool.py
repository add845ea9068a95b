"""The launcher for this machine: a process a job, some side by side."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn, JobStatus, filter_overrides, run_job
from hydra.types import HydraContext
from omegaconf import DictConfig

from xltrain._utils.console import logger
from xltrain.app.config._job import Job
from xltrain.app.run import _summary
from xltrain.app.sweep import _signals, _table
from xltrain.app.sweep._attempt import Attempt
from xltrain.app.sweep._devices import Devices, Grant
from xltrain.app.sweep._proposal import numbered
from xltrain.errors import ConfigError, Interrupted, XltrainError
from xltrain.storage.run_folder import RunFolder, lock

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class _Slot:
    """A job on its way through the pool."""

    config: DictConfig
    job: Job
    result: JobReturn

    @property
    def label(self) -> str:
        return f"#{self.config.hydra.job.num}"


class _StartOnly:
    """Hydra's callbacks for `run_job`, which here returns while the job is still running."""

    def __init__(self, callbacks: Any) -> None:
        self.on_job_start = callbacks.on_job_start

    def on_job_end(self, **_: Any) -> None:
        pass


def side_by_side(n_jobs: object) -> int:
    if isinstance(n_jobs, bool) or not isinstance(n_jobs, int) or n_jobs < 1:
        raise ConfigError(f"hydra.launcher.n_jobs={n_jobs}, but it must be a whole number, 1 or more.")
    return n_jobs


class Pool:
    """Runs up to `n_jobs` jobs at a time. Hydra builds it, so the sweep hands it its parts afterwards."""

    def __init__(self, n_jobs: int) -> None:
        self.devices = Devices(side_by_side(n_jobs))
        self.on_job_end: Callable[[], None] = lambda: None
        self.objective = ""
        """The metric that the sweep ranks by, which a job's own config may leave to the default."""
        self._quiet = n_jobs > 1
        self._running: dict[Attempt, tuple[_Slot, Grant]] = {}
        self._signal: int | None = None

    def setup(self, *, hydra_context: HydraContext, config: DictConfig, **_: Any) -> None:
        self._context = hydra_context
        self.compose = lambda overrides: hydra_context.config_loader.load_sweep_config(config, list(overrides))

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        """Run the jobs. After a signal, let the running ones save, start no more, and raise `Interrupted`."""
        results = [JobReturn() for _ in job_overrides]
        slots = map(self._slot, job_overrides, range(initial_job_idx, initial_job_idx + len(results)), results)
        with _signals.handled(self._pass_on), contextlib.ExitStack() as stack:
            stack.callback(self._finish_all)
            for slot in slots:
                grant = self._wait_for_room(slot.job)
                if grant is None:
                    break
                self._start(slot, grant)
            while self._running:
                self._finish_next()
        if self._signal is not None:
            raise Interrupted(self._signal)
        return results

    def _wait_for_room(self, job: Job) -> Grant | None:
        """None once a signal has come."""
        while self._signal is None:
            grant = self.devices.take(job)
            if grant is not None:
                return grant
            self._finish_next()
        return None

    def _slot(self, overrides: Sequence[str], position: int, result: JobReturn) -> _Slot:
        config = self.compose(overrides)
        numbered(config, config.hydra.job.get("num", position))
        folder = Path(config.hydra.sweep.dir, str(config.hydra.sweep.subdir)).absolute()
        job = Job.from_config(config, folder).in_sweep(str(config.hydra.sweep.subdir))
        return _Slot(config, job, result)

    def _pass_on(self, number: int) -> None:
        self._signal = self._signal or number
        for attempt in self._running:
            attempt.send(number)
        # Not through the logger: the signal may have arrived in the middle of one of its writes.
        with contextlib.suppress(OSError):
            os.write(1, b"\nStopping the sweep, once the jobs that are running have saved.\n")

    def _start(self, slot: _Slot, grant: Grant) -> None:
        where = ""
        if grant.gpus:
            where = f" on GPU {','.join(grant.gpus)}"
        logger.info(f"{slot.label} starts{where}: {' '.join(filter_overrides(slot.job.overrides))}")
        started: list[Attempt] = []

        def start(_: DictConfig) -> None:
            started.append(Attempt(slot.job, self.devices.environment(grant), self._quiet))

        context = HydraContext(self._context.config_loader, _StartOnly(self._context.callbacks))  # type: ignore[arg-type]
        try:
            # Locked first, since run_job overwrites .hydra/.
            with lock(slot.job.folder):
                pass
        except ConfigError as error:
            logger.error(f"{slot.label} cannot start: {error}")
            self.devices.give_back(grant)
            slot.result.status, slot.result.return_value = JobStatus.FAILED, error
            return
        result = run_job(start, slot.config, "hydra.sweep.dir", "hydra.sweep.subdir", context, configure_logging=False)
        _ = result.return_value  # Raises what `start` raised.
        vars(slot.result).update(vars(result))
        self._running[started[0]] = slot, grant
        if self._signal is not None:
            started[0].send(self._signal)

    def _finish_next(self) -> None:
        while not any(attempt.is_over() for attempt in self._running):
            time.sleep(_POLL_SECONDS)
        self._finish(next(attempt for attempt in self._running if attempt.is_over()))

    def _finish_all(self) -> None:
        for attempt in list(self._running):
            self._finish(attempt)

    def _finish(self, attempt: Attempt) -> None:
        slot, grant = self._running.pop(attempt)
        status = attempt.finish()
        self.devices.give_back(grant)
        result = _summary.of_run(slot.job.folder)
        line = f"{slot.label} {status}"
        if status == "completed":
            slot.result.return_value = None
            objective = self.objective or str(slot.job.config.objective)
            value = _summary.figures(result).get(objective)
            if value is not None:
                slot.result.return_value = value
                line += f": {objective} {value:.4g}"
        else:
            if status == "failed":
                line += f": {_summary.headline(result)}"
            if status == "failed" and self._quiet:
                line += f" Its output is in {_table.shown(RunFolder(slot.job.folder).job_output)}"
            slot.result.status, slot.result.return_value = JobStatus.FAILED, XltrainError(line)
        logger.info(line)
        self._context.callbacks.on_job_end(config=slot.config, job_return=slot.result)
        self.on_job_end()
