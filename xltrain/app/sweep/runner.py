"""One sweep from start to end: check it, run it, report it."""

from __future__ import annotations

import logging
import os
import shlex
import shutil
from pathlib import Path
from typing import Any, cast

from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from xltrain._utils.console import counted, logger, redact_logs
from xltrain._utils.redaction import as_folder_name
from xltrain.app.config import _remote, _unused
from xltrain.app.config._loader import ProjectLoader
from xltrain.app.config._quoting import literal, quoted
from xltrain.app.config._refusals import composing
from xltrain.app.process import FAILED, program_name
from xltrain.app.sweep.dispatcher import Dispatcher
from xltrain.app.sweep.job_index import JobIndex, SweepJob
from xltrain.app.sweep.job_process import is_from_submitit, run_under_launcher
from xltrain.app.sweep.objective import NoResultError, Objective, require_objective_data
from xltrain.app.sweep.pool import (
    DeviceAllocator,
    checked_n_jobs,
    deduplicated_visible_gpus,
    on_stop_signal,
    raise_interrupted,
)
from xltrain.app.sweep.search_space import JobComposer, has_grid_sampler, is_grid, overrides_to_check, task_overrides
from xltrain.app.sweep.table import print_table, relative_to_cwd
from xltrain.errors import ConfigError, Interrupted, XltrainError
from xltrain.storage.run_folder import lock, make_unique_folder

_RANK_AGAIN = "To rank the jobs without training again, repeat the command with one of those and hydra.sweep.dir={}."


def run_sweep(hydra: Hydra, config_name: str, overrides: list[str]) -> int:
    """Run a sweep and return its exit status."""
    with deduplicated_visible_gpus() as listed_gpus:
        return _check_and_run(hydra, config_name, overrides, listed_gpus)


def _check_and_run(hydra: Hydra, config_name: str, overrides: list[str], listed_gpus: list[str] | None) -> int:
    config = hydra.compose_config(config_name, overrides, run_mode=RunMode.MULTIRUN, with_log_configuration=True)
    redact_logs()
    with composing():
        _check_launcher(config)
        probes = overrides_to_check(config, hydra.config_loader)
    logger.info(f"Checking {counted(len(probes), 'config')}.")
    composer = JobComposer(hydra.config_loader, config)
    jobs = [composer.compose(probe).job for probe in probes]
    _unused.refuse_hydras_keys(overrides, is_sweep=True)
    _unused.refuse(jobs)
    _remote.try_out(jobs)
    is_default = not cast(ProjectLoader, hydra.config_loader).names_objective
    devices = DeviceAllocator(side_by_side=1)
    if _is_local(config):
        devices = DeviceAllocator(checked_n_jobs(config.hydra.launcher.n_jobs), listed_gpus)
        for job in jobs:
            devices.check(job)
    if not is_default:
        require_objective_data(jobs)
    objective = Objective.of(config, composer.compose(probes[0]), may_run=_is_local(config))

    folder = _claim_folder(config)
    with lock(folder):
        ledger = JobIndex(folder)
        if is_default:
            objective = objective.named(ledger.default_objective, jobs[0])
        _configure_optuna(config, objective, ledger.seed)
        dispatcher = Dispatcher(composer, ledger, objective, searching=not is_grid(config))
        callbacks = Callbacks(config)
        callbacks.on_multirun_start(config=config, config_name=config_name)
        try:
            with on_stop_signal(raise_interrupted):
                _run_sweeper(config, HydraContext(hydra.config_loader, callbacks), dispatcher, devices)
        except Interrupted as stop:
            status = 128 + stop.signal
        else:
            callbacks.on_multirun_end(config=config, config_name=config_name)
            status = 0
            if _unfinished(dispatcher.entries):
                status = FAILED
        finally:
            print_table(ledger, objective)
    complaint = objective.among(ledger.entries).complaint(ledger.entries)
    if complaint and not is_default and not status:
        raise ConfigError(f"{complaint} {_RANK_AGAIN.format(quoted(relative_to_cwd(folder)))}")
    if status:
        _print_resume_command(dispatcher.entries, overrides, folder)
    return status


def _claim_folder(config: DictConfig) -> Path:
    folder = Path(os.path.abspath(os.path.expanduser(as_folder_name(config.hydra.sweep.dir))))
    if "${now:" in dict(config.hydra.sweep.items_ex(resolve=False))["dir"]:
        folder = make_unique_folder(folder)
    config.hydra.sweep.dir = literal(str(folder))
    return folder


def _run_sweeper(config: DictConfig, context: HydraContext, dispatcher: Dispatcher, devices: DeviceAllocator) -> None:
    sweeper = Plugins.instance().instantiate_sweeper(
        config=config, hydra_context=context, task_function=run_under_launcher
    )
    # Hydra's plugins keep their launcher in an inner sweeper, which they import late.
    inner: Any = getattr(sweeper, "sweeper", sweeper)
    inner.launcher = dispatcher.in_front_of(inner.launcher, devices)
    # The dispatcher makes a stricter check of its own, and each one costs a composition a job.
    inner.validate_batch_is_legal = lambda batch: None
    try:
        sweeper.sweep(arguments=task_overrides(config))
    except ValueError as error:
        # Optuna ends by asking for the best trial, and raises if there is none.
        if "No trials are completed" not in str(error) and "Record does not exist" not in str(error):
            raise
        raise NoResultError("No trial gave a value for the objective, so the search has no result.") from None
    except Exception as error:
        if not is_from_submitit(error):
            raise
        raise XltrainError(
            f"submitit could not start a job, or has lost one: {error}\nOther jobs may still be queued or running. "
            f"When they have ended, repeat the command with hydra.sweep.dir={quoted(config.hydra.sweep.dir)}."
        ) from None


def _is_local(config: DictConfig) -> bool:
    return str(config.hydra.launcher._target_).startswith("hydra_plugins.xltrain_launcher.")


def _check_launcher(config: DictConfig) -> None:
    if str(config.hydra.launcher._target_).endswith(".SlurmLauncher") and not shutil.which("srun"):
        raise ConfigError(
            "hydra/launcher=submitit_slurm needs Slurm, but there is no srun here. "
            "Run it on the cluster's login node, or try it out with hydra/launcher=submitit_local."
        )
    # Of several tasks, each would run the whole job, in the same folder.
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise ConfigError("-m cannot run under torchrun: a sweep starts its own processes. Use accel.processes=N.")
    for key in ("nodes", "tasks_per_node"):
        count = OmegaConf.select(config, f"hydra.launcher.{key}", default=1)
        if count != 1:
            raise ConfigError(
                f"hydra.launcher.{key}={count}, but a sweep's job is one task on one node, and starts a process for "
                "each of its GPUs itself. Leave it at 1 and set hydra.launcher.gpus_per_node."
            )


def _unfinished(entries: list[SweepJob]) -> list[SweepJob]:
    return [entry for entry in entries if entry.status != "completed"]


def _print_resume_command(entries: list[SweepJob], overrides: list[str], folder: Path) -> None:
    kept = [override for override in overrides if not override.lstrip("+").startswith("hydra.sweep.dir=")]
    command = shlex.join(["-m", *kept, f"hydra.sweep.dir={quoted(relative_to_cwd(folder))}"])
    count = f"{len(_unfinished(entries))} of {counted(len(entries), 'job')}"
    logger.info(f"{count} did not complete. To carry on without repeating the others:\n  {program_name()} {command}")


def _configure_optuna(config: DictConfig, objective: Objective, seed: int) -> None:
    """Give Optuna the direction, and defaults under which a search outlives a failure and can be run again."""
    sweeper = config.hydra.sweeper
    if not str(sweeper._target_).endswith(".OptunaSweeper"):
        return
    logging.getLogger("alembic").setLevel(logging.WARNING)  # Optuna imports it, and it logs every step of that.
    if has_grid_sampler(config):
        from optuna.samplers import GridSampler

        # After its last trial the sampler stops the study, which raises if that trial failed. The sweeper counts
        # the grid's trials itself.
        GridSampler.after_trial = lambda *args, **kwargs: None  # type: ignore[method-assign]
    sweeper.direction = objective.direction
    typed = any("hydra.sweeper.max_failure_rate=" in line for line in config.hydra.overrides.hydra)
    if not sweeper.max_failure_rate and not typed:
        sweeper.max_failure_rate = 1.0
    # With the same seed and the same results the sampler proposes the same trials, so a second run finds them done.
    # A stored study goes on from its trials, where a fixed seed would only repeat them.
    if sweeper.storage is None and OmegaConf.select(sweeper, "sampler.seed", default=0) is None:
        sweeper.sampler.seed = seed
