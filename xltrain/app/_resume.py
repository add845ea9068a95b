"""Composes a command's config, on top of the saved one where it resumes a run, and finds its folder."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from xltrain.app import _record
from xltrain.app._compose import Loader
from xltrain.app._nearest import nearest
from xltrain.app._overrides import parse
from xltrain.app._quoting import literal
from xltrain.app._record import Record
from xltrain.errors import ConfigError


@dataclass(frozen=True)
class Plan:
    cfg: DictConfig
    folder: Path
    timestamped: bool
    """The folder is named after the time, so it is this command's alone and differs from process to process."""
    note: str | None = None


def plan(loader: Loader, name: str, overrides: list[str]) -> Plan:
    typed = {line.partition("=")[0].lstrip("+"): line for line in overrides}
    # A command that names a run may set keys that only its saved config has, so it cannot be composed without it.
    resume = parse(typed["resume"]).value() if "resume" in typed else None
    cfg = None
    if resume in (None, "auto") or "${" in str(resume):
        cfg = loader.load(name, overrides)
        resume = _select(cfg, "resume")
        if resume == "auto":
            return _auto(loader, name, overrides, cfg)
        if resume is None:
            return _in_own_folder(cfg)

    folder = run_folder(Path(os.path.abspath(os.path.expanduser(str(resume)))))
    record = _record.read(folder) if folder else None
    if record:
        cfg = _on_top(loader, name, overrides, record)
        cfg.resume = literal(str(resume))
    elif cfg is None:
        cfg = loader.load(name, overrides)
        if not cfg.get("model"):
            raise ConfigError(
                f"resume={resume} has no saved config ({_record.NAME}) to go with it. "
                "Give the run's experiment and overrides too."
            )
    # The figures of a one-batch try-out must not take the place of the run's own.
    if folder is None or "hydra.run.dir" in typed or OmegaConf.select(cfg, "engine.fast_dev_run", default=False):
        return _in_own_folder(cfg)
    return Plan(cfg, folder, timestamped=False)


def _select(cfg: DictConfig, key: str) -> Any:
    try:
        return OmegaConf.select(cfg, key, throw_on_missing=True)
    except OmegaConfBaseException as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(f"{key} cannot be resolved: {reason}. Give it a plain value.") from None


def _in_own_folder(cfg: DictConfig) -> Plan:
    folder = Path(os.path.abspath(os.path.expanduser(_select(cfg, "hydra.run.dir"))))
    return Plan(cfg, folder, timestamped="${now:" in dict(cfg.hydra.run.items_ex(resolve=False))["dir"])


def run_folder(path: Path) -> Path | None:
    """The folder of the run that `path` is, or is a checkpoint of. A checkpoint may also lie on its own."""
    if not path.exists():
        match = nearest(path.name, os.listdir(path.parent), cutoff=0.8) if path.parent.is_dir() else None
        advice = f"Did you mean {path.with_name(match)}?" if match else "Give a run folder, a checkpoint file, or auto."
        raise ConfigError(f"resume={path} does not exist. {advice}")
    inside = path.parent if path.is_file() else path
    if inside.name == "checkpoints" and any((inside.parent / name).exists() for name in (_record.NAME, "summary.json")):
        return inside.parent
    if path.is_file():
        return None
    if not (path / "checkpoints").is_dir() and not (path / _record.NAME).exists():
        runs = sorted(file.parent for file in path.glob(f"*/{_record.NAME}"))
        advice = f"Did you mean {runs[-1]}?" if runs else "Give the folder that holds checkpoints/."
        raise ConfigError(f"resume={path} is not a run folder. {advice}")
    return path


def _auto(loader: Loader, name: str, overrides: list[str], cfg: DictConfig) -> Plan:
    fresh = _in_own_folder(cfg)
    if fresh.timestamped and cfg.hydra.mode is None:
        raise ConfigError(
            "resume=auto looks in the run's own folder, but that is named after the time and new at each start. "
            "Fix it with hydra.run.dir=outputs/NAME."
        )
    record = _record.read(fresh.folder) if any(fresh.folder.glob("checkpoints/*.pt")) else None
    if record is None:
        return fresh
    saved = _on_top(loader, name, overrides, record)
    for key in _record.REQUEST_KEYS:
        saved[key] = cfg.get(key)
    stale = list(_differences(_values(saved), _values(cfg))) if cfg.get("model") else []
    note = (
        f"The run keeps its saved config, which differs from the config files in {', '.join(stale)}. "
        "To change a key, give it on the command line."
    )
    return Plan(saved, fresh.folder, timestamped=False, note=note if stale else None)


def _on_top(loader: Loader, name: str, overrides: list[str], record: Record) -> DictConfig:
    """The saved config with `overrides` applied. Repeating the run's first command changes nothing."""
    chosen = [line for line in record.overrides if loader.is_group(parse(line))]
    last = {parse(line).key_or_group: line for line in chosen}
    switches, values = [], []
    for line in overrides:
        override = parse(line)
        key = override.key_or_group
        if key in record.choices and (line == last.get(key) or override.value() == record.choices[key]):
            continue
        if loader.is_group(override):
            switches.append(line)
        elif not (override.is_delete() and line in record.overrides):
            values.append(line)

    base = record.values()
    if switches:
        before = loader.load(name, chosen)
        chosen = [line for line in chosen if parse(line).key_or_group not in {parse(s).key_or_group for s in switches}]
        base = _switched(base, before, loader.load(name, [*chosen, *switches]))
    try:
        cfg = loader.load(name, [*chosen, *switches, *values], base)
    except ConfigError:
        # The files that the run was composed from may be gone. They would only have given Hydra's own settings.
        cfg = loader.load(name, values, base)
        cfg.hydra.runtime.choices = record.choices
    added = [line for line in overrides if not line.lstrip("+").startswith(("hydra.", "hydra/"))]
    cfg.hydra.overrides.task = [*(line for line in record.overrides if line not in added), *added]
    return cfg


def _switched(saved: dict[str, Any], before: DictConfig, after: DictConfig) -> dict[str, Any]:
    """Carry what a switch of options changes in the files over to the saved config."""
    old, new = _values(before), _values(after)
    merged = _merged(saved, old, new)
    for group, option in after.hydra.runtime.choices.items():
        if group in new and group != "callbacks" and option != before.hydra.runtime.choices.get(group):
            merged[group] = new[group]
    return merged


def _merged(saved: Any, old: Any, new: Any) -> Any:
    if old == new:
        return saved
    if not all(isinstance(each, dict) for each in (saved, old, new)):
        return new
    kept = {key: value for key, value in saved.items() if key in new or key not in old}
    changed = [key for key in new if key not in old or old[key] != new[key]]
    return {**kept, **{key: _merged(saved.get(key), old.get(key, ...), new[key]) for key in changed}}


def _values(cfg: DictConfig) -> dict[str, Any]:
    values: Any = OmegaConf.to_container(cfg)
    del values["hydra"]
    return values


def _differences(one: Any, other: Any, path: str = "") -> Iterator[str]:
    if isinstance(one, dict) and isinstance(other, dict):
        for key in {**one, **other}:
            yield from _differences(one.get(key), other.get(key), f"{path}{key}.")
    elif one != other and "${now:" not in str(other):
        yield path.rstrip(".")
