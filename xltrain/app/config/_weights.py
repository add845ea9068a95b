"""Which checkpoint a test, a prediction or an export uses. Rank 0 decides, since the others may not see its disk."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from xltrain._utils.console import nearest
from xltrain._utils.urls import is_url
from xltrain.app.config import _remote
from xltrain.app.config._job import Job
from xltrain.app.config._resume import run_folder
from xltrain.errors import ConfigError
from xltrain.storage.run_folder import RunFolder, is_checkpoint_folder, stored_path

_NAMED = ("best", "last", "average")
_MODES = ("validate", "test", "predict", "export")


def require_checkpoint(job: Job) -> None:
    """Refuse a `checkpoint` that is not there. The engine would only look for it after training."""
    config = job.config
    if config.checkpoint is None:
        return
    if config.checkpoint in _NAMED:
        has_run = config.resume or config.init or job.remote or job.folder.exists()
        if config.mode in _MODES and not has_run:
            raise ConfigError(f"checkpoint={config.checkpoint} needs a run to take it from. Add resume=FOLDER.")
        return
    if is_url(config.checkpoint):
        _remote.require_checkpoint(config.checkpoint)
        return
    path = Path(config.checkpoint)
    if stored_path(path).exists() or path.is_relative_to(job.folder):
        return
    advice = "Give best, last, average or a checkpoint file."
    match = nearest(path.name, _NAMED)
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
    if config.checkpoint not in (None, *_NAMED):
        return config.checkpoint
    which = config.checkpoint or "best"
    source = config.resume or config.init
    if source is None and config.checkpoint is None and not RunFolder(job.folder).has_checkpoint():
        return None
    if source is None or source == "auto":
        return which
    if is_url(source):
        return _remote.checkpoint_under(source, config.checkpoint)
    if (Path(source).is_file() or is_checkpoint_folder(Path(source))) and config.checkpoint is None:
        return source
    folder = run_folder(Path(source))
    if folder is None:
        raise ConfigError(f"checkpoint={which} needs a run folder, but {source} is a file on its own. Leave it out.")
    if folder == job.folder:
        return which
    checkpoints = RunFolder(folder).checkpoints
    if which == "average" or stored_path(checkpoints.named(which)).exists():
        return str(stored_path(checkpoints.named(which)))
    return str(stored_path(checkpoints.last))
