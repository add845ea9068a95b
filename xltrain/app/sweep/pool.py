"""The launcher for this machine: a process a job, some side by side."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn, JobStatus, filter_overrides, run_job
from hydra.types import HydraContext
from omegaconf import DictConfig

from xltrain._utils import stop_signals
from xltrain._utils.console import logger
from xltrain.app.config._job import Job
from xltrain.app.config._schema import Accel
from xltrain.app.process import threads_per_process
from xltrain.app.run.summary import error_line, result_metrics, run_result
from xltrain.app.sweep.job_process import JobProcess
from xltrain.app.sweep.search_space import set_job_number
from xltrain.app.sweep.table import relative_to_cwd
from xltrain.errors import ConfigError, Interrupted, XltrainError
from xltrain.storage.run_folder import RunFolder, lock

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class _PoolJob:
    """A job on its way through the pool."""

    config: DictConfig
    job: Job
    result: JobReturn

    @property
    def label(self) -> str:
        return f"#{self.config.hydra.job.num}"


class _StartCallbacks:
    """Hydra's callbacks for `run_job`, which here returns while the job is still running."""

    def __init__(self, callbacks: Any) -> None:
        self.on_job_start = callbacks.on_job_start

    def on_job_end(self, **_: Any) -> None:
        pass


def checked_n_jobs(n_jobs: object) -> int:
    if isinstance(n_jobs, bool) or not isinstance(n_jobs, int) or n_jobs < 1:
        raise ConfigError(f"hydra.launcher.n_jobs={n_jobs}, but it must be a whole number, 1 or more.")
    return n_jobs


class JobPool:
    """Runs up to `n_jobs` jobs at a time. Hydra builds it, so the sweep hands it its parts afterwards."""

    def __init__(self, n_jobs: int) -> None:
        self.devices = DeviceAllocator(checked_n_jobs(n_jobs))
        self.on_job_end: Callable[[], None] = lambda: None
        self.objective = ""
        """The metric that the sweep ranks by, which a job's own config may leave to the default."""
        self._quiet = n_jobs > 1
        self._running: dict[JobProcess, tuple[_PoolJob, _Allocation]] = {}
        self._signal: int | None = None

    def setup(self, *, hydra_context: HydraContext, config: DictConfig, **_: Any) -> None:
        self._context = hydra_context
        self.compose = lambda overrides: hydra_context.config_loader.load_sweep_config(config, list(overrides))

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        """Run the jobs. After a signal, let the running ones save, start no more, and raise `Interrupted`."""
        results = [JobReturn() for _ in job_overrides]
        slots = map(self._slot, job_overrides, range(initial_job_idx, initial_job_idx + len(results)), results)
        with on_stop_signal(self._pass_on), contextlib.ExitStack() as stack:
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

    def _wait_for_room(self, job: Job) -> _Allocation | None:
        """None once a signal has come."""
        while self._signal is None:
            grant = self.devices.take(job)
            if grant is not None:
                return grant
            self._finish_next()
        return None

    def _slot(self, overrides: Sequence[str], position: int, result: JobReturn) -> _PoolJob:
        config = self.compose(overrides)
        set_job_number(config, config.hydra.job.get("num", position))
        folder = Path(config.hydra.sweep.dir, str(config.hydra.sweep.subdir)).absolute()
        job = Job.from_config(config, folder).in_sweep(str(config.hydra.sweep.subdir))
        return _PoolJob(config, job, result)

    def _pass_on(self, number: int) -> None:
        self._signal = self._signal or number
        for attempt in self._running:
            attempt.send(number)
        # Not through the logger: the signal may have arrived in the middle of one of its writes.
        with contextlib.suppress(OSError):
            os.write(1, b"\nStopping the sweep, once the jobs that are running have saved.\n")

    def _start(self, slot: _PoolJob, grant: _Allocation) -> None:
        where = ""
        if grant.gpus:
            where = f" on GPU {','.join(grant.gpus)}"
        logger.info(f"{slot.label} starts{where}: {' '.join(filter_overrides(slot.job.overrides))}")
        started: list[JobProcess] = []

        def start(_: DictConfig) -> None:
            started.append(JobProcess(slot.job, self.devices.environment(grant), self._quiet))

        context = HydraContext(self._context.config_loader, _StartCallbacks(self._context.callbacks))  # type: ignore[arg-type]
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

    def _finish(self, attempt: JobProcess) -> None:
        slot, grant = self._running.pop(attempt)
        status = attempt.finish()
        self.devices.give_back(grant)
        result = run_result(slot.job.folder)
        line = f"{slot.label} {status}"
        if status == "completed":
            slot.result.return_value = None
            objective = self.objective or str(slot.job.config.objective)
            value = result_metrics(result).get(objective)
            if value is not None:
                slot.result.return_value = value
                line += f": {objective} {value:.4g}"
        else:
            if status == "failed":
                line += f": {error_line(result)}"
            if status == "failed" and self._quiet:
                line += f" Its output is in {relative_to_cwd(RunFolder(slot.job.folder).job_output)}"
            slot.result.status, slot.result.return_value = JobStatus.FAILED, XltrainError(line)
        logger.info(line)
        self._context.callbacks.on_job_end(config=slot.config, job_return=slot.result)
        self.on_job_end()


_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class _Allocation:
    """What one job holds while it runs."""

    gpus: tuple[str, ...] = ()
    tpu: bool = False


@contextlib.contextmanager
def deduplicated_visible_gpus() -> Iterator[list[str] | None]:
    """Yield the GPUs as the user has listed them, or None if there is no list.

    A GPU that is named twice is offered to two jobs. To CUDA that makes the list invalid, so neither this process
    nor any job may see it so.
    """
    listed = os.environ.get(_VISIBLE_GPUS)
    if listed is None:
        yield None
        return
    names = [name.strip() for name in listed.split(",")]
    # CUDA reads the list up to its first invalid entry, of which -1 is the usual one.
    names = list(itertools.takewhile(lambda name: name and not name.startswith("-"), names))
    os.environ[_VISIBLE_GPUS] = ",".join(dict.fromkeys(names))
    try:
        yield names
    finally:
        os.environ[_VISIBLE_GPUS] = listed


class DeviceAllocator:
    """`listed_gpus` is what `each_gpu_named_once` gave."""

    def __init__(self, side_by_side: int, listed_gpus: list[str] | None = None) -> None:
        self._side_by_side = side_by_side
        self._listed_gpus = listed_gpus
        self._grants: list[_Allocation] = []

    def check(self, job: Job) -> None:
        """Refuse a job whose device this machine lacks."""
        accel = job.config.accel
        if isinstance(accel, Accel) and accel.name not in ("auto", "cpu"):
            _accelerator_type(accel.name, accel.processes, accel.devices)
        wanted = self._gpus_wanted(job)
        if wanted and wanted > len(set(self._gpus())):
            raise ConfigError(
                f"accel.processes={wanted} needs as many GPUs, but {len(set(self._gpus()))} are visible. Lower it."
            )

    def take(self, job: Job) -> _Allocation | None:
        """Reserve what the job needs, or return None until other jobs give it back."""
        if len(self._grants) >= self._side_by_side:
            return None
        wanted = self._gpus_wanted(job)
        grant = _Allocation(self._free_gpus(wanted), self._wants_tpu(job))
        if len(grant.gpus) < wanted or (grant.tpu and any(other.tpu for other in self._grants)):
            return None
        self._grants.append(grant)
        return grant

    def give_back(self, grant: _Allocation) -> None:
        self._grants.remove(grant)

    def environment(self, grant: _Allocation) -> dict[str, str]:
        env = {}
        if grant.gpus:
            env[_VISIBLE_GPUS] = ",".join(grant.gpus)
        if self._side_by_side > 1 and "OMP_NUM_THREADS" not in os.environ:
            env["OMP_NUM_THREADS"] = str(threads_per_process(self._side_by_side))
        return env

    def _gpus(self) -> list[str]:
        if self._listed_gpus is None:
            return [str(index) for index in range(_gpu_count())]
        return self._listed_gpus

    def _free_gpus(self, most: int) -> tuple[str, ...]:
        """Different ones that have a place left, the least used first."""
        if not most:
            return ()
        offered = self._gpus()
        held = [gpu for grant in self._grants for gpu in grant.gpus]
        free = [gpu for gpu in dict.fromkeys(offered) if held.count(gpu) < offered.count(gpu)]
        return tuple(sorted(free, key=held.count)[:most])

    def _gpus_wanted(self, job: Job) -> int:
        """Nothing is shared out to a job that runs alone: it sees every GPU, as a single run does."""
        if not self._shares(job, "gpu") or not self._gpus():
            return 0
        return job.config.accel.processes or 1

    def _wants_tpu(self, job: Job) -> bool:
        """One process owns all of a host's TPU chips."""
        return self._shares(job, "tpu") and (job.config.accel.name == "tpu" or _accelerator_type("auto") == "Tpu")

    def _shares(self, job: Job, name: str) -> bool:
        accel = job.config.accel
        return self._side_by_side > 1 and isinstance(accel, Accel) and accel.name in ("auto", name)


@functools.cache
def _accelerator_type(name: str, processes: int | None = None, devices: int | None = None) -> str:
    # Imported late: it loads torch, which a sweep on the CPU does not need in this process.
    from xltrain import accel

    return type(accel.choose(name, processes, devices)).__name__


@functools.cache
def _gpu_count() -> int:
    from xltrain import accel

    found = accel.choose("auto")
    if isinstance(found, accel.Gpu):
        return found.processes
    return 0


def on_stop_signal(handler: Callable[[int], None]) -> contextlib.AbstractContextManager[None]:
    """Call `handler` with the number of any stop signal."""
    return stop_signals.handled(dict.fromkeys(stop_signals.to_handle(), lambda number, _: handler(number)))


def raise_interrupted(number: int) -> None:
    raise Interrupted(number)
