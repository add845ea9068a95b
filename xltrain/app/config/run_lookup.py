"""Looks up the checkpoints and saved configs that a job names, on disk or under a URL, before torch is imported.

Only rank 0 does, since the others may not see its disk. `storage/checkpoint_paths.py` has the rules for the paths.
"""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path

from xltrain._utils.console import nearest
from xltrain._utils.urls import checked_url, is_url
from xltrain.app.config.identity import differing_keys, job_settings
from xltrain.app.config.job import Job
from xltrain.app.config.run_record import RunRecord, read_run_record
from xltrain.errors import ConfigError
from xltrain.storage.checkpoint_paths import (
    CHECKPOINT_KEYWORDS,
    checkpoint_of_run,
    is_remote_ahead,
    require_checkpoint_url,
    split_checkpoint_url,
)
from xltrain.storage.remote import Remote, open_remote
from xltrain.storage.run_folder import LAYOUT, RunFolder, stored_path

_INFERENCE_MODES = ("validate", "test", "predict", "export")


def require_checkpoint(job: Job) -> None:
    """Refuse a `checkpoint` that does not exist. The engine would only look for it after training."""
    config = job.config
    if config.checkpoint is None:
        return
    if config.checkpoint in CHECKPOINT_KEYWORDS:
        has_run = config.resume or config.init or job.remote or job.folder.exists()
        if config.mode in _INFERENCE_MODES and not has_run:
            raise ConfigError(f"checkpoint={config.checkpoint} needs a run to take it from. Add resume=FOLDER.")
        return
    if is_url(config.checkpoint):
        require_checkpoint_url(config.checkpoint)
        return
    path = Path(config.checkpoint)
    if stored_path(path).exists() or path.is_relative_to(job.folder):
        return
    advice = "Give best, last, average, ema or a checkpoint file."
    match = nearest(path.name, CHECKPOINT_KEYWORDS)
    if match:
        advice = f"Did you mean checkpoint={match}?"
    raise ConfigError(f"checkpoint={job.resolved['checkpoint']} does not exist. {advice}")


def with_checkpoint_chosen(job: Job) -> Job:
    """The job, with `checkpoint` as the engine takes it in an inference mode. None keeps the model as it is built."""
    if job.config.mode not in _INFERENCE_MODES:
        return job
    return replace(job, config=replace(job.config, checkpoint=_chosen_checkpoint(job)))


def _chosen_checkpoint(job: Job) -> str | None:
    config = job.config
    if config.checkpoint not in (None, *CHECKPOINT_KEYWORDS):
        return config.checkpoint
    source = config.resume or config.init
    if source is None and config.checkpoint is None and not RunFolder(job.folder).has_checkpoint():
        return None
    if source is None or source == "auto":
        return config.checkpoint or "best"
    return checkpoint_of_run(source, config.checkpoint, job.folder)


def remote_run_record(url: str) -> RunRecord | None:
    """The record of the run that `resume=url` names, or names a checkpoint of."""
    run_url, _ = split_checkpoint_url(checked_url("resume", url))
    with open_remote("resume", run_url) as remote:
        if remote.is_file():
            return None
        sizes = remote.list_files()
        if not sizes:
            raise ConfigError(f"resume={url} does not exist. Give the URL of a run's copy, or of a checkpoint.")
        return _download_record(remote, sizes)


def remote_run_record_if_ahead(url: str, folder: Path) -> RunRecord | None:
    """The record in a run's remote copy, if that copy has the checkpoint that `resume=auto` will take."""
    with open_remote("engine.remote", url) as remote:
        sizes = remote.list_files()
        return _download_record(remote, sizes) if is_remote_ahead(remote, sizes, RunFolder(folder)) else None


def _download_record(remote: Remote, sizes: dict[Path, int]) -> RunRecord | None:
    if LAYOUT.record not in sizes:
        return None
    with tempfile.TemporaryDirectory(prefix="xltrain-") as scratch:
        remote.download(LAYOUT.record, RunFolder(Path(scratch)).record, sizes[LAYOUT.record])
        try:
            return read_run_record(Path(scratch))
        except ConfigError as error:
            raise ConfigError(str(error).replace(scratch, remote.url)) from None


def check_remote_access(jobs: list[Job]) -> None:
    """Refuse a sweep at once if its jobs could not write to their remote."""
    for url in {job.remote for job in jobs if job.remote and job.config.mode == "fit"}:
        with open_remote("engine.remote", url) as remote:
            remote.check_access()


def fresh_if_remote_differs(job: Job) -> Job:
    """A sweep's job, which starts afresh if its remote holds another job's run.

    A sweep that has lost its folder may number its jobs differently, and none must resume from another's checkpoint.
    """
    if not (job.is_in_sweep and job.remote and job.config.resume == "auto") or RunFolder(job.folder).has_checkpoint():
        return job
    record = remote_run_record_if_ahead(job.remote, job.folder)
    if record is None:
        return job
    stored, own = (job_settings(config | {"resume": None}) for config in (record.unresolved(), job.unresolved))
    return replace(job, config=replace(job.config, resume=None)) if differing_keys(stored, own) else job
