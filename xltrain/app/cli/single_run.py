"""A command that is one run: claims the run folder, and starts the job there as a Hydra job.

Under torchrun or `srun`, every rank runs the command. They may share no disk, so rank 0 chooses the folder and reads
the saved config, and sends both to the others.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from hydra.core.utils import env_override, run_job, setup_globals
from hydra.types import HydraContext, RunMode
from omegaconf import OmegaConf

from xltrain._compat.hydra import hydra_callbacks
from xltrain._utils import stop_signals
from xltrain._utils.console import logger
from xltrain.app.config.compose import ProjectLoader
from xltrain.app.config.interpolation import literal, resolving
from xltrain.app.config.job import Job, as_running, resolved_values
from xltrain.app.config.resume import ComposedRun, EarlierRun
from xltrain.app.config.run_lookup import require_checkpoint, with_checkpoint_chosen
from xltrain.app.config.run_record import read_run_record
from xltrain.app.config.unused import refuse_unused_hydra_keys, refuse_unused_keys
from xltrain.app.launch.rendezvous import Rendezvous, env_rank
from xltrain.app.launch.slurm import SrunTask, join_srun_tasks, requeue_slurm_job, slurm_job_info
from xltrain.app.launch.start import start_job
from xltrain.app.process import REFUSED, gc_paused, print_error
from xltrain.errors import ConfigError, PeerError
from xltrain.storage.run_folder import RunFolder, lock, make_unique_folder

_RENDEZVOUS_SECONDS = 1800.0
# A rank 0 that has refused the command may be the only one that was started.
_REPORT_ERROR_SECONDS = 60.0

Compose = Callable[[EarlierRun | None], ComposedRun]
"""Composes the command's config on top of the given earlier run, or with None, the one that this host's disk has."""


def run_single(
    loader: ProjectLoader,
    composed: ComposedRun,
    overrides: list[str],
    on_folder_claimed: Callable[[Job], None] = lambda job: None,
) -> int:
    """Run as the only process, or as rank 0, and return the exit status."""
    job = Job.from_config(composed.cfg, composed.folder)
    require_checkpoint(job)
    refuse_unused_hydra_keys(overrides, is_sweep=False)
    refuse_unused_keys([job], _repeated_keys(job, overrides))
    if composed.warning:
        print_error(f"Warning: {composed.warning}")
    if job.config.mode == "check":
        on_folder_claimed(job)
        return start_job(job)

    if composed.timestamped:
        folder = make_unique_folder(composed.folder)
        if folder != job.folder:
            job = Job.from_config(composed.cfg, folder)
    status = REFUSED
    try:
        with lock(job.folder):
            job = with_checkpoint_chosen(job)
            on_folder_claimed(job)
            status = _run_as_hydra_job(loader, composed, job)
    finally:
        if status == REFUSED and composed.timestamped:
            _remove_if_unused(job.folder)
    if status - 128 in stop_signals.TIME_LIMIT_WARNINGS:
        _requeue_if_resumable(job)
    return status


def _repeated_keys(job: Job, overrides: list[str]) -> list[str]:
    """The overridden keys that the run was trained with, which are accepted even if this mode has no use for them.

    So a training command may be repeated with another mode, in the run's folder or with its weights.
    """
    config = job.config
    if config.mode == "fit" or config.resume not in (None, "auto"):
        return []
    weights = [Path(each) for each in (config.checkpoint, config.init) if each]
    runs = [RunFolder.around(path) or RunFolder(path) for path in weights]
    record = read_run_record(next((run.path for run in runs if os.path.isfile(run.record)), job.folder))
    return [line.lstrip("+").partition("=")[0] for line in overrides if record and line in record.overrides]


def _run_as_hydra_job(loader: ProjectLoader, composed: ComposedRun, job: Job) -> int:
    """Start the job as `@hydra.main` would: with Hydra's callbacks, its log file, and `.hydra/`."""
    cfg = composed.cfg
    cfg.hydra.mode = RunMode.RUN
    cfg.hydra.run.dir = literal(str(job.folder))
    if job.config.mode != "fit" and (job.folder / str(cfg.hydra.output_subdir)).exists():
        cfg.hydra.output_subdir = None  # `.hydra/` goes on describing the training.
    callbacks = hydra_callbacks(cfg)
    name = cfg.hydra.job.config_name
    callbacks.on_run_start(config=cfg, config_name=name)
    returned = run_job(
        task_function=lambda _: start_job(job),
        config=cfg,
        job_dir_key="hydra.run.dir",
        job_subdir_key=None,
        hydra_context=HydraContext(loader, callbacks),
    )
    callbacks.on_run_end(config=cfg, config_name=name, job_return=returned)
    return returned.return_value


def _remove_if_unused(folder: Path) -> None:
    """A command that was refused before it trained leaves no run behind."""
    files = RunFolder(folder)
    if set(folder.iterdir()) <= {files.hydra, files.lock_file, files.log, files.summary, files.tensorboard}:
        shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            folder.parent.rmdir()


def _requeue_if_resumable(job: Job) -> None:
    """Requeue a Slurm batch job, unless its command would start over, and so loop for ever."""
    slurm_job = slurm_job_info()
    if slurm_job.get("BatchFlag", "0") == "0" or slurm_job.get("JobState") != "RUNNING":
        return
    if job.config.mode == "fit" and job.config.resume in ("auto", str(job.folder), job.remote or "auto"):
        logger.info("Asking Slurm to requeue the job, which will carry on from here.")
        requeue_slurm_job()
    else:
        logger.info("The job is not requeued, as it would start over. For that, give resume=auto and a hydra.run.dir.")


def run_as_rank(loader: ProjectLoader, compose: Compose, overrides: list[str]) -> int:
    """Run as one of the ranks that torchrun or `srun` started. A config error on any rank is raised on all."""
    if env_rank() == 0:
        return _run_as_rank_zero(loader, compose, overrides)
    return _run_as_other_rank(compose)


@dataclass(frozen=True)
class _RankZeroView:
    """All that rank 0 has read from its disk. Each rank adds its own overrides and resolves its own `${oc.env:}`."""

    folder: Path
    earlier: EarlierRun
    resume: str | None
    init: str | None
    checkpoint: str | None


def _run_as_rank_zero(loader: ProjectLoader, compose: Compose, overrides: list[str]) -> int:
    rendezvous: Rendezvous | None = None

    def on_folder_claimed(job: Job) -> None:
        nonlocal rendezvous
        os.environ.update(job.env)
        rendezvous = Rendezvous(_RENDEZVOUS_SECONDS)
        config = job.config
        rendezvous.all_gather(
            _RankZeroView(job.folder, composed.earlier, config.resume, config.init, config.checkpoint)
        )
        _raise_config_errors(rendezvous.all_gather(None))

    try:
        composed = compose(None)
        if composed.cfg.hydra.mode == RunMode.MULTIRUN:
            raise ConfigError("A sweep cannot run under torchrun: it starts its own processes. Use accel.processes=N.")
        return run_single(loader, composed, overrides, on_folder_claimed)
    except ConfigError as error:
        print_error(f"Error: {error}")
        if rendezvous is None:
            with contextlib.suppress(PeerError):
                Rendezvous(_REPORT_ERROR_SECONDS).all_gather(error)
        return REFUSED


def _run_as_other_rank(compose: Compose) -> int:
    # The rendezvous imports torch, which reads some environment variables only on import.
    os.environ.update(_job_environment(compose))
    rendezvous = Rendezvous(_RENDEZVOUS_SECONDS)
    gathered = rendezvous.all_gather(None)
    _raise_config_errors(gathered)
    view: _RankZeroView = gathered[0]
    try:
        job = Job.from_config(compose(view.earlier).cfg, view.folder)
    except ConfigError as error:
        rendezvous.all_gather(error)
        raise
    _raise_config_errors(rendezvous.all_gather(None))
    if job.config.mode == "check":
        return 0
    os.environ.update(job.env)
    config = replace(job.config, resume=view.resume, init=view.init, checkpoint=view.checkpoint)
    return start_job(replace(job, config=config))


def _raise_config_errors(gathered: list[object]) -> None:
    for rank, item in enumerate(gathered):
        if isinstance(item, ConfigError):
            raise ConfigError(f"On rank {rank}: {item}")


@contextlib.contextmanager
def ranks_from_srun(loader: ProjectLoader, name: str, overrides: list[str], compose: Compose) -> Iterator[None]:
    """If this process is one of `srun`'s tasks, and all of them have the same config, give it torchrun's variables."""
    task = SrunTask.of_this_process()
    if task is None:
        yield
        return
    fingerprint = _config_fingerprint(loader, name, overrides)
    # The tasks meet at a store of torch's, and torch reads some environment variables only on import.
    with env_override(_job_environment(compose)), gc_paused():
        importlib.import_module("torch.distributed")
    with join_srun_tasks(task, fingerprint) as rank_environment:
        os.environ.update(rank_environment)
        yield


def _job_environment(compose: Compose) -> dict[str, str]:
    """Those of `hydra.job.env_set` that resolve before the job has a folder.

    A saved config is read only if the command cannot be composed without it.
    """
    for earlier in (EarlierRun(), None):
        try:
            env_set = compose(earlier).cfg.hydra.job.env_set
        except ConfigError:
            continue
        resolved = {}
        for name in env_set:
            with contextlib.suppress(ConfigError), resolving():
                resolved[name] = env_set[name]
        return resolved
    return {}


def _config_fingerprint(loader: ProjectLoader, name: str, overrides: list[str]) -> str | None:
    """Equal for processes that were given the same config and folder. None if the command is not for several ranks."""
    # `${now:}` must not tell them apart. `setup_globals` restores Hydra's resolver.
    OmegaConf.register_new_resolver("now", lambda pattern: pattern, replace=True)
    try:
        cfg = loader.load(name, overrides)
        with resolving(), as_running(cfg, None) as hydra:
            given = [resolved_values(cfg), hydra.runtime.output_dir, dict(hydra.job.env_set)]
            if cfg.get("mode") == "check" or hydra.mode == RunMode.MULTIRUN:
                return None
    except ConfigError:
        # It may only make sense on top of a saved config. If it is wrong, the ranks will report that.
        given = [overrides]
    finally:
        setup_globals()
    return hashlib.sha256(json.dumps([os.getcwd(), given], default=repr).encode()).hexdigest()
