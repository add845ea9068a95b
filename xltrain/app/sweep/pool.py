"""The launcher for this machine: runs each job of a sweep in a process of its own, `n_jobs` at a time.

Hydra finds launchers only in `hydra_plugins`, so `hydra_plugins/xltrain_launcher` forwards to `JobPool`.
"""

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

from xltrain._utils import stop_signals
from xltrain._utils.console import logger
from xltrain.app.config.job import Job
from xltrain.app.run.summary import error_line, result_metrics, run_result
from xltrain.app.sweep.device_allocator import Allocation, DeviceAllocator
from xltrain.app.sweep.job_process import JobProcess
from xltrain.app.sweep.search_space import set_job_number
from xltrain.app.sweep.table import relative_to_cwd
from xltrain.errors import ConfigError, Interrupted, XltrainError
from xltrain.storage.run_folder import RunFolder, lock

_POLL_SECONDS = 0.05


class JobPool:
    """Runs up to `n_jobs` jobs at a time. Hydra builds it, so the `Dispatcher` sets its attributes afterwards."""

    def __init__(self, n_jobs: int) -> None:
        self.devices = DeviceAllocator(checked_n_jobs(n_jobs))
        self.on_job_end: Callable[[], None] = lambda: None
        self.objective = ""
        """The metric that the sweep ranks by, which a job's own config may leave to the default."""
        self._quiet = n_jobs > 1
        self._running: dict[JobProcess, tuple[_QueuedJob, Allocation]] = {}
        self._signal: int | None = None

    def setup(self, *, hydra_context: HydraContext, config: DictConfig, **_: Any) -> None:
        self._context = hydra_context
        self.compose = lambda overrides: hydra_context.config_loader.load_sweep_config(config, list(overrides))

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        """Run the jobs. After a signal, let the running ones save, start no more, and raise `Interrupted`."""
        results = [JobReturn() for _ in job_overrides]
        queue = map(self._prepare, job_overrides, range(initial_job_idx, initial_job_idx + len(results)), results)
        handlers = dict.fromkeys(stop_signals.to_handle(), self._forward_signal)
        with stop_signals.handled(handlers), contextlib.ExitStack() as stack:
            stack.callback(self._finish_all)
            for queued in queue:
                allocation = self._wait_for_devices(queued.job)
                if allocation is None:
                    break
                self._start(queued, allocation)
            while self._running:
                self._finish_next()
        if self._signal is not None:
            raise Interrupted(self._signal)
        return results

    def _wait_for_devices(self, job: Job) -> Allocation | None:
        """Finish running jobs until this one can start. Returns None once a stop signal has come."""
        while self._signal is None:
            allocation = self.devices.allocate(job)
            if allocation is not None:
                return allocation
            self._finish_next()
        return None

    def _prepare(self, overrides: Sequence[str], position: int, result: JobReturn) -> _QueuedJob:
        config = self.compose(overrides)
        set_job_number(config, config.hydra.job.get("num", position))
        folder = Path(config.hydra.sweep.dir, str(config.hydra.sweep.subdir)).absolute()
        job = Job.from_config(config, folder).in_sweep(str(config.hydra.sweep.subdir))
        return _QueuedJob(config, job, result)

    def _forward_signal(self, number: int, frame: object) -> None:
        self._signal = self._signal or number
        for process in self._running:
            process.send_signal(number)
        # Not through the logger: the signal may have arrived in the middle of one of its writes.
        with contextlib.suppress(OSError):
            os.write(1, b"\nStopping the sweep, once the jobs that are running have saved.\n")

    def _start(self, queued: _QueuedJob, allocation: Allocation) -> None:
        where = f" on GPU {','.join(allocation.gpus)}" if allocation.gpus else ""
        logger.info(f"{queued.label} starts{where}: {' '.join(filter_overrides(queued.job.overrides))}")
        started: list[JobProcess] = []

        def start(_: DictConfig) -> None:
            started.append(JobProcess(queued.job, self.devices.environment(allocation), self._quiet))

        context = HydraContext(self._context.config_loader, _StartCallbacks(self._context.callbacks))  # type: ignore[arg-type]
        try:
            # Check that no other process has the folder, before `run_job` overwrites its `.hydra/`.
            with lock(queued.job.folder):
                pass
        except ConfigError as error:
            logger.error(f"{queued.label} cannot start: {error}")
            self.devices.release(allocation)
            queued.result.status, queued.result.return_value = JobStatus.FAILED, error
            return
        result = run_job(
            start, queued.config, "hydra.sweep.dir", "hydra.sweep.subdir", context, configure_logging=False
        )
        _ = result.return_value  # Raises what `start` raised.
        vars(queued.result).update(vars(result))
        self._running[started[0]] = queued, allocation
        if self._signal is not None:
            started[0].send_signal(self._signal)

    def _finish_next(self) -> None:
        while not any(process.has_exited() for process in self._running):
            time.sleep(_POLL_SECONDS)
        self._finish(next(process for process in self._running if process.has_exited()))

    def _finish_all(self) -> None:
        for process in list(self._running):
            self._finish(process)

    def _finish(self, process: JobProcess) -> None:
        """Release the job's devices, log how it ended, and fill in its result."""
        queued, allocation = self._running.pop(process)
        status = process.finish()
        self.devices.release(allocation)
        result = run_result(queued.job.folder)
        line = f"{queued.label} {status}"
        if status == "completed":
            queued.result.return_value = None
            objective = self.objective or str(queued.job.config.objective)
            value = result_metrics(result).get(objective)
            if value is not None:
                queued.result.return_value = value
                line += f": {objective} {value:.4g}"
        else:
            if status == "failed":
                line += f": {error_line(result)}"
            if status == "failed" and self._quiet:
                line += f" Its output is in {relative_to_cwd(RunFolder(queued.job.folder).job_output)}"
            queued.result.status, queued.result.return_value = JobStatus.FAILED, XltrainError(line)
        logger.info(line)
        self._context.callbacks.on_job_end(config=queued.config, job_return=queued.result)
        self.on_job_end()


def checked_n_jobs(n_jobs: object) -> int:
    if isinstance(n_jobs, bool) or not isinstance(n_jobs, int) or n_jobs < 1:
        raise ConfigError(f"hydra.launcher.n_jobs={n_jobs}, but it must be a whole number, 1 or more.")
    return n_jobs


@dataclass(frozen=True)
class _QueuedJob:
    """A job, with its Hydra config and the result that the launcher will return for it."""

    config: DictConfig
    job: Job
    result: JobReturn

    @property
    def label(self) -> str:
        return f"#{self.config.hydra.job.num}"


class _StartCallbacks:
    """Hydra's callbacks without `on_job_end`, since `run_job` here returns while the job is still running."""

    def __init__(self, callbacks: Any) -> None:
        self.on_job_start = callbacks.on_job_start

    def on_job_end(self, **_: Any) -> None:
        pass
