"""One run from the command line: its folder, the lock on it, and Hydra's files in it."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra.core.utils import run_job
from hydra.types import HydraContext, RunMode

from xltrain import _folder
from xltrain.app import _launch, _torchrun
from xltrain.app._job import Job
from xltrain.app._nearest import nearest
from xltrain.app._outcome import REFUSED, complain
from xltrain.app._quoting import literal
from xltrain.app._resume import Plan
from xltrain.errors import ConfigError

_EPOCH_KEYS = {"epoch.steps": "steps", "epoch.count": "exhaust"}


def run(hydra: Hydra, plan: Plan, overrides: list[str]) -> int:
    job = Job.from_config(plan.cfg, plan.folder)
    leader = _torchrun.rank() == 0
    if leader:
        _require_checkpoint(job)
        _warn_of_what_is_ignored(job, plan, overrides)
    if job.config.mode == "check":
        return _launch.run(job) if leader else 0

    folder = _folder.make_unused(plan.folder) if leader and plan.timestamped else plan.folder
    with contextlib.ExitStack() as stack:
        if leader:
            stack.enter_context(_folder.lock(folder))
        if _torchrun.world_size() > 1:
            os.environ.update(job.env)
            folder = stack.enter_context(_torchrun.leaders_folder(folder, plan.timestamped))
        if folder != job.folder:
            job = Job.from_config(plan.cfg, folder)
        status = _as_hydra_job(hydra, plan, job) if leader else _launch.run(job)
    if leader and status == REFUSED and plan.timestamped:
        _remove_if_unused(folder)
    return status


def _require_checkpoint(job: Job) -> None:
    """The engine would only look for it after training."""
    config = job.config
    if config.checkpoint in ("best", "last"):
        if config.mode in ("test", "predict") and not (config.resume or config.init or job.folder.exists()):
            raise ConfigError(f"checkpoint={config.checkpoint} needs a run to take it from. Add resume=FOLDER.")
    elif config.checkpoint and not (path := Path(config.checkpoint)).exists() and not path.is_relative_to(job.folder):
        match = nearest(path.name, ("best", "last"))
        advice = f"Did you mean checkpoint={match}?" if match else "Give best, last or a checkpoint file."
        raise ConfigError(f"checkpoint={job.values['checkpoint']} does not exist. {advice}")


def _warn_of_what_is_ignored(job: Job, plan: Plan, overrides: list[str]) -> None:
    if plan.note:
        complain(f"Warning: {plan.note}")
    for line in overrides:
        policy = _EPOCH_KEYS.get(line.lstrip("+").partition("=")[0])
        if policy not in (None, job.config.epoch.name):
            complain(f"Warning: {line} has no effect under epoch={job.config.epoch.name}. Add epoch={policy}.")


def _as_hydra_job(hydra: Hydra, plan: Plan, job: Job) -> int:
    cfg = plan.cfg
    cfg.hydra.mode = RunMode.RUN
    cfg.hydra.run.dir = literal(str(job.folder))
    if job.config.mode != "fit" and (job.folder / str(cfg.hydra.output_subdir)).exists():
        cfg.hydra.output_subdir = None  # It keeps describing the training.
    callbacks = Callbacks(cfg)
    name = cfg.hydra.job.config_name
    callbacks.on_run_start(config=cfg, config_name=name)
    returned = run_job(
        task_function=lambda _: _launch.run(job),
        config=cfg,
        job_dir_key="hydra.run.dir",
        job_subdir_key=None,
        hydra_context=HydraContext(hydra.config_loader, callbacks),
    )
    callbacks.on_run_end(config=cfg, config_name=name, job_return=returned)
    return returned.return_value


def _remove_if_unused(folder: Path) -> None:
    """A command that was refused before it trained leaves no run behind."""
    if {entry.name for entry in folder.iterdir()} <= {".hydra", ".lock", "xltrain.log", "summary.json", "tensorboard"}:
        shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            folder.parent.rmdir()
