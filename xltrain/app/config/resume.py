"""Composes a run's config and finds its folder. If the command resumes a run, its saved config is the base."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from xltrain._utils.redaction import as_folder_name
from xltrain._utils.urls import checked_url, is_url
from xltrain.app.config.compose import ProjectLoader, UnsetVariableError, composing
from xltrain.app.config.identity import differing_keys
from xltrain.app.config.interpolation import literal, resolving
from xltrain.app.config.keys import Origins, flatten, unresolved_values
from xltrain.app.config.overrides import parse_override
from xltrain.app.config.run_lookup import remote_run_record, remote_run_record_if_ahead
from xltrain.app.config.run_record import REQUEST_KEYS, RunRecord, read_run_record
from xltrain.app.config.schema import FINDERS
from xltrain.app.config.secrets import drop_url_secrets
from xltrain.errors import ConfigError
from xltrain.storage.checkpoint_paths import run_folder_of, split_checkpoint_url
from xltrain.storage.run_folder import RunFolder


@dataclass(frozen=True)
class EarlierRun:
    """What was found of the run that a command resumes."""

    folder: Path | None = None
    record: RunRecord | None = None


@dataclass(frozen=True)
class ComposedRun:
    """A run's config, not yet resolved, and its folder."""

    cfg: DictConfig
    folder: Path
    timestamped: bool = False
    """The folder is this command's alone, as one named after the time is, and may differ from process to process."""
    earlier: EarlierRun = EarlierRun()
    warning: str | None = None


def compose_run(
    loader: ProjectLoader, config_name: str, overrides: list[str], earlier: EarlierRun | None = None
) -> ComposedRun:
    """`earlier` is what rank 0 has found, on a disk that this host may not see. Without it, this process looks."""
    composed = _compose_run(loader, config_name, overrides, earlier)
    mode = _select(composed.cfg, "mode")
    if mode not in FINDERS:
        return composed
    cfg, folder = composed.cfg, composed.folder
    if _select(cfg, "resume") == "auto":
        # On other ranks, the value that rank 0 has found takes the place of this one.
        cfg.resume = _newest_copy(cfg, folder) if earlier is None else None
    if composed.timestamped:
        return composed
    # A folder that was named may hold a run, now or later.
    is_taken = folder.is_dir() and any(not each.name.startswith(FINDERS) for each in folder.iterdir())
    return replace(composed, folder=Path(f"{folder}-{mode}") if is_taken else folder / mode, timestamped=True)


def _newest_copy(cfg: DictConfig, folder: Path) -> str | None:
    """Where `resume=auto` would find its checkpoint, if anywhere: in the remote copy, or in the folder."""
    remote = _select(cfg, "engine.remote")
    if remote is not None and remote_run_record_if_ahead(remote, folder) is not None:
        return literal(remote)
    return literal(str(folder)) if RunFolder(folder).has_checkpoint() else None


def _compose_run(
    loader: ProjectLoader, config_name: str, overrides: list[str], earlier: EarlierRun | None
) -> ComposedRun:
    typed = {line.partition("=")[0].lstrip("+"): line for line in overrides}
    # A command that names a run may set keys that only its saved config has, so it cannot be composed without that.
    resume = parse_override(typed["resume"]).value() if "resume" in typed else None
    if resume in (None, "auto") or "${" in str(resume):
        cfg = loader.load(config_name, overrides)
        resume = _select(cfg, "resume")
        if resume == "auto":
            return _resume_auto(loader, config_name, overrides, _in_own_folder(cfg), earlier)
        if resume is None:
            return _in_own_folder(cfg)

    earlier = earlier or _look_up(str(resume))
    if earlier.record:
        cfg = _on_saved_config(loader, config_name, overrides, earlier.record)
        cfg.resume = literal(str(resume))
        if is_url(resume) and "engine.remote" not in typed:
            _set_remote_to_resumed_url(cfg, str(resume))
    else:
        cfg = loader.load(config_name, overrides)
        if not _select(cfg, "model"):
            raise ConfigError(
                f"resume={resume} has no saved config ({RunFolder(Path()).record}) to go with it. "
                "Give the run's experiment and overrides too. For weights alone, such as a Lightning .ckpt's, use init."
            )
    # The metrics of a `fast_dev_run` must not replace the run's own.
    if earlier.folder is None or "hydra.run.dir" in typed or _select(cfg, "engine.fast_dev_run"):
        return replace(_in_own_folder(cfg), earlier=earlier)
    return ComposedRun(cfg, earlier.folder, earlier=earlier)


def compose_sweep_job(loader: ProjectLoader, config_name: str, overrides: list[str]) -> DictConfig:
    """The config of a sweep's job. One that resumes a run builds on its saved config, but not on its remote copy."""
    typed = {line.partition("=")[0].lstrip("+"): line for line in overrides}
    if "resume" not in typed or parse_override(typed["resume"]).value() in (None, "auto"):
        return loader.load(config_name, overrides)
    composed = compose_run(loader, config_name, overrides)
    if composed.earlier.record and "engine.remote" not in typed:
        OmegaConf.update(composed.cfg, "engine.remote", None, force_add=True)
    return composed.cfg


def _look_up(resume: str) -> EarlierRun:
    if is_url(resume):
        return EarlierRun(record=remote_run_record(resume))
    folder = run_folder_of(_absolute(resume))
    return EarlierRun() if folder is None else EarlierRun(folder, read_run_record(folder))


def _set_remote_to_resumed_url(cfg: DictConfig, url: str) -> None:
    """Training goes on uploading to where the run is now, even if it was moved there. Other modes only read it."""
    remote = None
    if _select(cfg, "mode") == "fit":
        remote = literal(split_checkpoint_url(checked_url("resume", url))[0])
    OmegaConf.update(cfg, "engine.remote", remote, force_add=True)


def _in_own_folder(cfg: DictConfig) -> ComposedRun:
    folder = _absolute(as_folder_name(str(_select(cfg, "hydra.run.dir"))))
    return ComposedRun(cfg, folder, timestamped="${now:" in dict(cfg.hydra.run.items_ex(resolve=False))["dir"])


def _select(cfg: DictConfig, key: str) -> Any:
    with resolving():
        return OmegaConf.select(cfg, key, throw_on_missing=True)


def _absolute(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _resume_auto(
    loader: ProjectLoader, config_name: str, overrides: list[str], fresh: ComposedRun, earlier: EarlierRun | None
) -> ComposedRun:
    """`fresh` if there is no checkpoint in its folder or its remote, else the run that saved it."""
    remote = _select(fresh.cfg, "engine.remote")
    if fresh.timestamped and fresh.cfg.hydra.mode is None and remote is None:
        raise ConfigError(
            "resume=auto looks in the run's own folder, but that is named after the time and new at each start. "
            "Fix it with hydra.run.dir=outputs/NAME."
        )
    if earlier is None and remote is not None:
        record = remote_run_record_if_ahead(remote, fresh.folder)
        if record is not None:
            earlier = EarlierRun(fresh.folder, record)
    if earlier is None and RunFolder(fresh.folder).has_checkpoint():
        earlier = EarlierRun(fresh.folder, read_run_record(fresh.folder))
    if earlier is None or earlier.record is None:
        return fresh
    saved = _on_saved_config(loader, config_name, overrides, earlier.record)
    for key in REQUEST_KEYS:
        saved[key] = _select(fresh.cfg, key)
    if remote is not None:  # The record may have come from a copy that was moved.
        OmegaConf.update(saved, "engine.remote", unresolved_values(fresh.cfg)["engine"]["remote"], force_add=True)
    return ComposedRun(saved, fresh.folder, earlier=earlier, warning=_warning_about_edits(saved, fresh.cfg))


def _warning_about_edits(saved: DictConfig, from_files: DictConfig) -> str | None:
    """Edits to the config files do not reach a resumed run, which the user may not expect."""
    if not from_files.get("model"):
        return None
    old, new = _non_null_values(saved), _non_null_values(from_files)
    edited = [key for key in differing_keys(old, new) if key not in REQUEST_KEYS and "${now:" not in str(new.get(key))]
    if not edited:
        return None
    return (
        f"The run keeps its saved config, which differs from the config files in {', '.join(edited)}. "
        "To change a key, give it on the command line."
    )


def _non_null_values(cfg: DictConfig) -> dict[str, Any]:
    return {key: value for key, value in flatten(unresolved_values(cfg)).items() if value is not None}


def _on_saved_config(loader: ProjectLoader, config_name: str, overrides: list[str], record: RunRecord) -> DictConfig:
    """The saved config with `overrides` applied. Repeating the run's first command changes nothing."""
    chosen = [line for line in record.overrides if loader.is_group(parse_override(line))]
    switches, values = _new_overrides(loader, overrides, record, chosen)
    saved = record.base_config()
    if switches:
        before = loader.load(config_name, chosen)
        switched = {parse_override(line).key_or_group for line in switches}
        chosen = [line for line in chosen if parse_override(line).key_or_group not in switched]
        saved = _with_options_switched(saved, before, loader.load(config_name, [*chosen, *switches]))
    _replace_overridden_corpora(saved, record.overrides, values)
    try:
        cfg = loader.load(config_name, [*chosen, *switches, *values], saved)
    except UnsetVariableError:
        raise
    except ConfigError:
        # The files that the run was composed from may be gone. They would only have supplied the `hydra` node.
        cfg = loader.load(config_name, values, saved)
        with composing():
            cfg.hydra.runtime.choices = record.choices
    added = [line for line in overrides if not line.lstrip("+").startswith(("hydra.", "hydra/"))]
    origins = Origins()
    origins.add_overrides(parse_override(line) for line in (*switches, *values) if line not in record.overrides)
    with composing():
        origins.save_in(cfg.hydra)
        cfg.hydra.overrides.task = [*(line for line in drop_url_secrets(record.overrides) if line not in added), *added]
    return cfg


def _new_overrides(
    loader: ProjectLoader, overrides: list[str], record: RunRecord, chosen: list[str]
) -> tuple[list[str], list[str]]:
    """The overrides that switch a group to another option than the run's, and those that set a value."""
    last = {parse_override(line).key_or_group: line for line in chosen}
    switches, values = [], []
    for line in overrides:
        override = parse_override(line)
        key = override.key_or_group
        if key in record.choices and (line == last.get(key) or override.value() == record.choices[key]):
            continue
        if loader.is_group(override):
            switches.append(line)
        elif not (override.is_delete() and line in record.overrides):
            values.append(line)
    return switches, values


def _replace_overridden_corpora(saved: dict[str, Any], earlier: list[str], values: list[str]) -> None:
    """Make a dict of corpora on the command line replace that of an earlier command. Hydra would merge the two."""
    typed_before = {each.key_or_group: each.value() for each in map(parse_override, earlier)}
    for override in map(parse_override, values):
        *parents, last = override.key_or_group.split(".")
        before, now = typed_before.get(override.key_or_group), override.value()
        is_of_corpora = parents[:1] == ["dataset"] and last in ("path", "weights") and not override.is_add()
        if is_of_corpora and isinstance(before, dict) and isinstance(now, dict):
            node = functools.reduce(lambda each, key: each.get(key) or {}, parents, saved)
            if isinstance(node.get(last), dict):
                node[last] = {name: each for name, each in node[last].items() if name in now or name not in before}
                node[last] |= {name: None for name in now if name not in node[last]}


def _with_options_switched(saved: dict[str, Any], before: DictConfig, after: DictConfig) -> dict[str, Any]:
    """Apply to the saved config the difference between what the files give `before` and `after` a switch."""
    old, new = unresolved_values(before), unresolved_values(after)
    merged = _three_way_merge(saved, old, new)
    for group, option in after.hydra.runtime.choices.items():
        if group in new and group != "callbacks" and option != before.hydra.runtime.choices.get(group):
            merged[group] = new[group]
    return merged


def _three_way_merge(saved: Any, old: Any, new: Any) -> Any:
    """`saved` with the changes from `old` to `new`, which win a conflict."""
    if old == new:
        return saved
    if not all(isinstance(each, dict) for each in (saved, old, new)):
        return new
    kept = {key: value for key, value in saved.items() if key in new or key not in old}
    changed = [key for key in new if key not in old or old[key] != new[key]]
    return kept | {key: _three_way_merge(saved.get(key), old.get(key, ...), new[key]) for key in changed}
