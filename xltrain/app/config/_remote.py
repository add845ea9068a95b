"""What the command line looks up under a URL before it imports torch. Only rank 0 does."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path

from omegaconf import OmegaConf

from xltrain._utils.urls import checked_url, refuse_credentials
from xltrain.app.config import _identity, _record, _yaml
from xltrain.app.config._job import Job
from xltrain.app.config._record import Record
from xltrain.errors import ConfigError
from xltrain.storage.checkpoint_paths import is_remote_ahead, split_checkpoint_url
from xltrain.storage.remote import Remote, open_remote
from xltrain.storage.run_folder import LAYOUT, RunFolder

_URL_KEYS = ("engine", "engine.remote", "resume", "init", "checkpoint")


def refuse_typed_credentials(overrides: list[str]) -> None:
    """This comes before any other check, as those quote what was typed."""
    for line in overrides:
        key, _, value = line.lstrip("+").partition("=")
        if key in _URL_KEYS:
            refuse_credentials(key, value)


def _record_among(remote: Remote, sizes: dict[Path, int]) -> Record | None:
    if LAYOUT.record not in sizes:
        return None
    with tempfile.TemporaryDirectory(prefix="xltrain-") as scratch:
        remote.download(LAYOUT.record, RunFolder(Path(scratch)).record, sizes[LAYOUT.record])
        try:
            return _record.read(Path(scratch))
        except ConfigError as error:
            raise ConfigError(str(error).replace(scratch, remote.url)) from None


def record_under(url: str) -> Record | None:
    """The record of the run that `resume` names, or names a checkpoint of."""
    run_url, _ = split_checkpoint_url(checked_url("resume", url))
    with open_remote("resume", run_url) as remote:
        if remote.is_file():
            return None
        sizes = remote.list_files()
        if not sizes:
            raise ConfigError(f"resume={url} does not exist. Give the URL of a run's copy, or of a checkpoint.")
        return _record_among(remote, sizes)


def record_if_ahead(url: str, folder: Path) -> Record | None:
    """The record in a run's copy, if the copy has the checkpoint that `resume=auto` will take."""
    with open_remote("engine.remote", url) as remote:
        sizes = remote.list_files()
        return _record_among(remote, sizes) if is_remote_ahead(remote, sizes, RunFolder(folder)) else None


def try_out(jobs: list[Job]) -> None:
    """Refuse a sweep whose jobs would each be refused for their remote."""
    for url in {job.remote for job in jobs if job.remote and job.config.mode == "fit"}:
        with open_remote("engine.remote", url) as remote:
            remote.check_access()


def fresh_unless_its_copy(job: Job) -> Job:
    """A sweep that has lost its folder may number its jobs anew, and none must carry on from another's checkpoint."""
    if not (job.is_in_sweep and job.remote and job.config.resume == "auto") or RunFolder(job.folder).has_checkpoint():
        return job
    record = record_if_ahead(job.remote, job.folder)
    if record is None:
        return job
    saved = OmegaConf.to_container(_yaml.parse(record.config, "its config"))
    assert isinstance(saved, dict)
    there = {str(key): value for key, value in saved.items()}
    if _identity.differences(*(_identity.settings(each | {"resume": None}) for each in (there, job.written))):
        return replace(job, config=replace(job.config, resume=None))
    return job
