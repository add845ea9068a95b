"""One run from the command line: its folder, the lock on it, and Hydra's files in it."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra.core.utils import run_job
from hydra.types import HydraContext, RunMode

from xltrain._utils import stop_signals
from xltrain._utils.console import logger
from xltrain.app.config import _record, _unused
from xltrain.app.config._job import Job
from xltrain.app.config._quoting import literal
from xltrain.app.config._resume import Composed
from xltrain.app.config._weights import require_checkpoint, with_checkpoint_chosen
from xltrain.app.launch import _slurm, _start
from xltrain.app.process import REFUSED, print_error
from xltrain.storage.run_folder import RunFolder, lock, make_unique_folder


def run(
    hydra: Hydra, composed: Composed, overrides: list[str], announce: Callable[[Job], None] = lambda job: None
) -> int:
    """Run as the only process, or as rank 0. `announce` is given the job once its folder has been claimed."""
    job = Job.from_config(composed.cfg, composed.folder)
    require_checkpoint(job)
    _unused.refuse_hydras_keys(overrides, is_sweep=False)
    _unused.refuse([job], _repeated_keys(job, overrides))
    if composed.note:
        print_error(f"Warning: {composed.note}")
    if job.config.mode == "check":
        announce(job)
        return _start.run(job)

    if composed.timestamped:
        folder = make_unique_folder(composed.folder)
        if folder != job.folder:
            job = Job.from_config(composed.cfg, folder)
    status = REFUSED
    try:
        with lock(job.folder):
            job = with_checkpoint_chosen(job)
            announce(job)
            status = _as_hydra_job(hydra, composed, job)
    finally:
        if status == REFUSED and composed.timestamped:
            _remove_if_unused(job.folder)
    if status - 128 in stop_signals.TIME_LIMIT_WARNINGS:
        _requeue_if_it_carries_on(job)
    return status


def _repeated_keys(job: Job, overrides: list[str]) -> list[str]:
    """A run's first command may be given again with another mode, in its folder or with its weights."""
    config = job.config
    if config.mode == "fit" or config.resume not in (None, "auto"):
        return []
    weights = [Path(each) for each in (config.checkpoint, config.init) if each]
    runs = [RunFolder.around(path) or RunFolder(path) for path in weights]
    record = _record.read(next((run.path for run in runs if os.path.isfile(run.record)), job.folder))
    return [line.lstrip("+").partition("=")[0] for line in overrides if record and line in record.overrides]


def _as_hydra_job(hydra: Hydra, composed: Composed, job: Job) -> int:
    cfg = composed.cfg
    cfg.hydra.mode = RunMode.RUN
    cfg.hydra.run.dir = literal(str(job.folder))
    if job.config.mode != "fit" and (job.folder / str(cfg.hydra.output_subdir)).exists():
        cfg.hydra.output_subdir = None  # It keeps describing the training.
    callbacks = Callbacks(cfg)
    name = cfg.hydra.job.config_name
    callbacks.on_run_start(config=cfg, config_name=name)
    returned = run_job(
        task_function=lambda _: _start.run(job),
        config=cfg,
        job_dir_key="hydra.run.dir",
        job_subdir_key=None,
        hydra_context=HydraContext(hydra.config_loader, callbacks),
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


def _requeue_if_it_carries_on(job: Job) -> None:
    """A command that would begin at the same point again would go round for ever."""
    slurm_job = _slurm.job()
    if slurm_job.get("BatchFlag", "0") == "0" or slurm_job.get("JobState") != "RUNNING":
        return
    if job.config.mode == "fit" and job.config.resume in ("auto", str(job.folder), job.remote or "auto"):
        logger.info("Asking Slurm to requeue the job, which will carry on from here.")
        _slurm.requeue()
    else:
        logger.info("The job is not requeued, as it would start over. For that, give resume=auto and a hydra.run.dir.")
