"""Composes a command's config, on top of the saved one where it resumes a run, and finds its folder."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from xltrain._utils.redaction import as_folder_name
from xltrain._utils.urls import checked_url, is_url
from xltrain.app.config import _identity, _record, _remote
from xltrain.app.config._keys import as_written, flatten
from xltrain.app.config._loader import ProjectLoader
from xltrain.app.config._overlay import on_top
from xltrain.app.config._overrides import parse
from xltrain.app.config._quoting import literal
from xltrain.app.config._record import Record
from xltrain.app.config._refusals import resolving
from xltrain.errors import ConfigError
from xltrain.storage.checkpoint_paths import run_folder_of, split_checkpoint_url
from xltrain.storage.run_folder import RunFolder


@dataclass(frozen=True)
class EarlierRun:
    """What the disk holds of the run that a command carries on."""

    folder: Path | None = None
    record: Record | None = None


@dataclass(frozen=True)
class Composed:
    cfg: DictConfig
    folder: Path
    timestamped: bool = False
    """The folder is named after the time, so it is this command's alone and differs from process to process."""
    earlier: EarlierRun = EarlierRun()
    note: str | None = None


def compose(loader: ProjectLoader, name: str, overrides: list[str], earlier: EarlierRun | None = None) -> Composed:
    """`earlier` is what rank 0 has found, on a disk that this host may not see. Without it, this one looks."""
    typed = {line.partition("=")[0].lstrip("+"): line for line in overrides}
    # A command that names a run may set keys that only its saved config has, so it cannot be composed without it.
    resume = None
    if "resume" in typed:
        resume = parse(typed["resume"]).value()
    if resume in (None, "auto") or "${" in str(resume):
        cfg = loader.load(name, overrides)
        resume = _select(cfg, "resume")
        if resume == "auto":
            return _auto(loader, name, overrides, _in_own_folder(cfg), earlier)
        if resume is None:
            return _in_own_folder(cfg)

    if earlier is None and is_url(resume):
        earlier = EarlierRun(record=_remote.record_under(str(resume)))
    earlier = earlier or _look_up(_absolute(resume))
    if earlier.record:
        cfg = on_top(loader, name, overrides, earlier.record)
        cfg.resume = literal(str(resume))
        if is_url(resume) and "engine.remote" not in typed:
            _carry_on_under(str(resume), cfg)
    else:
        cfg = loader.load(name, overrides)
        if not _select(cfg, "model"):
            raise ConfigError(
                f"resume={resume} has no saved config ({RunFolder(Path()).record}) to go with it. "
                "Give the run's experiment and overrides too."
            )
    # The figures of a one-batch try-out must not take the place of the run's own.
    if earlier.folder is None or "hydra.run.dir" in typed or _select(cfg, "engine.fast_dev_run"):
        return replace(_in_own_folder(cfg), earlier=earlier)
    return Composed(cfg, earlier.folder, earlier=earlier)


def _carry_on_under(url: str, cfg: DictConfig) -> None:
    """A run carries on where it lies, even if it was moved there. A test only reads it."""
    remote = None
    if _select(cfg, "mode") == "fit":
        remote = literal(split_checkpoint_url(checked_url("resume", url))[0])
    OmegaConf.update(cfg, "engine.remote", remote, force_add=True)


def _select(cfg: DictConfig, key: str) -> Any:
    with resolving():
        return OmegaConf.select(cfg, key, throw_on_missing=True)


def _absolute(path: object) -> Path:
    return Path(os.path.abspath(os.path.expanduser(str(path))))


def _in_own_folder(cfg: DictConfig) -> Composed:
    folder = _absolute(as_folder_name(str(_select(cfg, "hydra.run.dir"))))
    return Composed(cfg, folder, timestamped="${now:" in dict(cfg.hydra.run.items_ex(resolve=False))["dir"])


def _look_up(path: Path) -> EarlierRun:
    folder = run_folder_of(path)
    if folder is None:
        return EarlierRun()
    return EarlierRun(folder, _record.read(folder))


def _auto(
    loader: ProjectLoader, name: str, overrides: list[str], fresh: Composed, earlier: EarlierRun | None
) -> Composed:
    remote = _select(fresh.cfg, "engine.remote")
    if fresh.timestamped and fresh.cfg.hydra.mode is None and remote is None:
        raise ConfigError(
            "resume=auto looks in the run's own folder, but that is named after the time and new at each start. "
            "Fix it with hydra.run.dir=outputs/NAME."
        )
    if earlier is None and remote is not None:
        record = _remote.record_if_ahead(remote, fresh.folder)
        if record is not None:
            earlier = EarlierRun(fresh.folder, record)
    if earlier is None and RunFolder(fresh.folder).has_checkpoint():
        earlier = EarlierRun(fresh.folder, _record.read(fresh.folder))
    if earlier is None or earlier.record is None:
        return fresh
    saved = on_top(loader, name, overrides, earlier.record)
    for key in _record.REQUEST_KEYS:
        saved[key] = _select(fresh.cfg, key)
    if remote is not None:  # The record may have come from a copy that was moved.
        OmegaConf.update(saved, "engine.remote", as_written(fresh.cfg)["engine"]["remote"], force_add=True)
    return Composed(saved, fresh.folder, earlier=earlier, note=_note_on_edits(saved, fresh.cfg))


def _note_on_edits(saved: DictConfig, from_files: DictConfig) -> str | None:
    if not from_files.get("model"):
        return None
    new = flatten(as_written(from_files))
    edited = _identity.differences(_set_keys(flatten(as_written(saved))), _set_keys(new))
    edited = [key for key in edited if key not in _record.REQUEST_KEYS and "${now:" not in str(new.get(key))]
    if not edited:
        return None
    return (
        f"The run keeps its saved config, which differs from the config files in {', '.join(edited)}. "
        "To change a key, give it on the command line."
    )


def _set_keys(flat: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flat.items() if value is not None}
