"""Which checkpoint a test, a prediction or an export uses. Rank 0 decides, since the others may not see its disk."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from xltrain._utils.console import nearest
from xltrain._utils.urls import is_url
from xltrain.app.config._job import Job
from xltrain.errors import ConfigError
from xltrain.storage.checkpoint_paths import CHECKPOINT_KEYWORDS, checkpoint_of_run, require_checkpoint_url
from xltrain.storage.run_folder import RunFolder, stored_path

_MODES = ("validate", "test", "predict", "export")


def require_checkpoint(job: Job) -> None:
    """Refuse a `checkpoint` that is not there. The engine would only look for it after training."""
    config = job.config
    if config.checkpoint is None:
        return
    if config.checkpoint in CHECKPOINT_KEYWORDS:
        has_run = config.resume or config.init or job.remote or job.folder.exists()
        if config.mode in _MODES and not has_run:
            raise ConfigError(f"checkpoint={config.checkpoint} needs a run to take it from. Add resume=FOLDER.")
        return
    if is_url(config.checkpoint):
        require_checkpoint_url(config.checkpoint)
        return
    path = Path(config.checkpoint)
    if stored_path(path).exists() or path.is_relative_to(job.folder):
        return
    advice = "Give best, last, average or a checkpoint file."
    match = nearest(path.name, CHECKPOINT_KEYWORDS)
    if match:
        advice = f"Did you mean checkpoint={match}?"
    raise ConfigError(f"checkpoint={job.values['checkpoint']} does not exist. {advice}")


def with_checkpoint_chosen(job: Job) -> Job:
    """A test's or a prediction's job, whose `checkpoint` is the engine's argument: None keeps the model as built."""
    if job.config.mode not in _MODES:
        return job
    return replace(job, config=replace(job.config, checkpoint=_checkpoint(job)))


def _checkpoint(job: Job) -> str | None:
    config = job.config
    if config.checkpoint not in (None, *CHECKPOINT_KEYWORDS):
        return config.checkpoint
    source = config.resume or config.init
    if source is None and config.checkpoint is None and not RunFolder(job.folder).has_checkpoint():
        return None
    if source is None or source == "auto":
        return config.checkpoint or "best"
    return checkpoint_of_run(source, config.checkpoint, job.folder)
