"""Puts a command's overrides on top of a run's saved config."""

from __future__ import annotations

import functools
from typing import Any

from omegaconf import DictConfig

from xltrain.app.config._keys import as_written
from xltrain.app.config._loader import ProjectLoader
from xltrain.app.config._origins import Origins
from xltrain.app.config._overrides import parse
from xltrain.app.config._record import Record
from xltrain.app.config._refusals import composing
from xltrain.app.config._secrets import left_out
from xltrain.errors import ConfigError


def on_top(loader: ProjectLoader, name: str, overrides: list[str], record: Record) -> DictConfig:
    """The saved config with `overrides` applied. Repeating the run's first command changes nothing."""
    chosen = [line for line in record.overrides if loader.is_group(parse(line))]
    switches, values = _what_is_new(loader, overrides, record, chosen)
    base = record.values()
    if switches:
        before = loader.load(name, chosen)
        switched = {parse(line).key_or_group for line in switches}
        chosen = [line for line in chosen if parse(line).key_or_group not in switched]
        base = _switched(base, before, loader.load(name, [*chosen, *switches]))
    _name_corpora_anew(base, record.overrides, values)
    try:
        cfg = loader.load(name, [*chosen, *switches, *values], base)
    except ConfigError:
        # The files that the run was composed from may be gone. They would only have given Hydra's own settings.
        cfg = loader.load(name, values, base)
        with composing():
            cfg.hydra.runtime.choices = record.choices
    added = [line for line in overrides if not line.lstrip("+").startswith(("hydra.", "hydra/"))]
    origins = Origins()
    origins.add_typed(parse(line) for line in (*switches, *values) if line not in record.overrides)
    with composing():
        origins.save_in(cfg.hydra)
        cfg.hydra.overrides.task = [*(line for line in left_out(record.overrides) if line not in added), *added]
    return cfg


def _what_is_new(
    loader: ProjectLoader, overrides: list[str], record: Record, chosen: list[str]
) -> tuple[list[str], list[str]]:
    """The overrides that switch a group's option, and those that set a value."""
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
    return switches, values


def _name_corpora_anew(saved: dict[str, Any], earlier: list[str], values: list[str]) -> None:
    """Let a dict of corpora take the place of the one that was typed before. Hydra would merge the two."""
    typed_before = {each.key_or_group: each.value() for each in map(parse, earlier)}
    for override in map(parse, values):
        *parents, last = override.key_or_group.split(".")
        before, now = typed_before.get(override.key_or_group), override.value()
        is_of_corpora = parents[:1] == ["dataset"] and last in ("path", "weights") and not override.is_add()
        if is_of_corpora and isinstance(before, dict) and isinstance(now, dict):
            node = functools.reduce(lambda each, key: each.get(key) or {}, parents, saved)
            if isinstance(node.get(last), dict):
                node[last] = {name: each for name, each in node[last].items() if name in now or name not in before}
                node[last] |= {name: None for name in now if name not in node[last]}


def _switched(saved: dict[str, Any], before: DictConfig, after: DictConfig) -> dict[str, Any]:
    """Carry what a switch of options changes in the files over to the saved config."""
    old, new = as_written(before), as_written(after)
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
