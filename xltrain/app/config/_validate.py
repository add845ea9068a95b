"""Holds a resolved config against the schema, and puts its nodes in one form."""

from __future__ import annotations

import re
from dataclasses import fields, replace
from typing import Any

from xltrain._utils.console import nearest
from xltrain.app.config._remedy import SYNONYMS, remedy
from xltrain.app.config._schema import (
    BUILT_IN_CALLBACKS,
    KEYS,
    KNOWN_TARGETS,
    SPLITS,
    TRAINING_ONLY,
    Accel,
    Config,
    LoaderKeys,
    Node,
    OwnAccel,
    Parallel,
    ScheduleKeys,
    SplitLoaderKeys,
    TargetKeys,
)
from xltrain.app.config._typed import checked, mapping, read, shown, unquoted
from xltrain.errors import ConfigError
from xltrain.settings import Fsdp, Settings

_BUDGETS = ("max_epochs", "max_steps", "max_tokens", "max_time")
_SPLITS_OF_MODES = {
    "fit": ("train",),
    "validate": ("val",),
    "test": ("test",),
    "predict": ("predict", "test"),
    "check": SPLITS,
}


def validate(values: Node) -> Config:
    """The typed config for resolved `values`, or a `ConfigError` about the first that is wrong."""
    for key in values:
        if key not in KEYS:
            raise ConfigError(f"{key} is not a top-level key. {_top_level_remedy(str(key))}")
    config = read(Config, values, "")
    config = replace(
        config,
        accel=_accel(mapping(config.accel, "accel")),
        parallel=_parallel(config.parallel),
        engine=_engine(mapping(config.engine, "engine")),
        loader=_loaders(config.loader),
        optim=_node_unless_empty(config.optim, "optim"),
        schedule=_schedule(mapping(config.schedule, "schedule")),
        callbacks=_callbacks(mapping(config.callbacks, "callbacks")),
        tracker=_trackers(config.tracker),
        model=_node_unless_empty(config.model, "model"),
        dataset=_dataset(mapping(config.dataset, "dataset")),
    )
    _require_what_the_mode_needs(config)
    return config


def _top_level_remedy(key: str) -> str:
    match = nearest(key, KEYS, cutoff=0.7, synonyms=SYNONYMS)
    if match:
        return f"Did you mean {match}?"
    return f"Your own keys go under vars, as vars.{key}."


def _require_what_the_mode_needs(config: Config) -> None:
    for group in ("model", "dataset"):
        if not getattr(config, group) and (config.mode, group) not in (("check", "model"), ("export", "dataset")):
            raise ConfigError(
                f"mode={config.mode} needs a {group}, and none is chosen. "
                f"Give experiment=NAME or {group}=NAME; --help lists them."
            )
    needed = _SPLITS_OF_MODES.get(config.mode, ())
    if needed and not any(split in config.dataset for split in needed):
        raise ConfigError(
            f"mode={config.mode} needs dataset.{needed[0]}, but the dataset only has {', '.join(config.dataset)}. "
            f"Add it, or reuse a split: 'dataset.{needed[0]}=${{dataset.{list(config.dataset)[-1]}}}'."
        )
    if config.epoch.name == "steps" and config.epoch.steps is None:
        raise ConfigError("epoch=steps needs the number of steps in an epoch. Add epoch.steps=1000, for instance.")
    unbounded = all(config.engine.get(key) is None for key in _BUDGETS) and not config.engine.get("fast_dev_run")
    if config.mode == "fit" and unbounded:
        raise ConfigError(
            "A run needs an end, and this one has none. Set engine.max_epochs, engine.max_steps or engine.max_time."
        )


def _accel(node: Node) -> Accel | OwnAccel:
    keys = {key: value for key, value in node.items() if key != "_target_"}
    if node.get("_target_") is None:
        return read(Accel, keys, "accel")
    # `name` comes from the group's option, which the target takes the place of.
    own = {key: value for key, value in node.items() if key != "name"}
    return OwnAccel(_node(own, "accel", TargetKeys))


def _parallel(given: Parallel) -> Parallel:
    Fsdp(given.shards, given.blocks)
    if given.name == "replicate" and given != Parallel():
        raise ConfigError("parallel.shards and parallel.blocks say how to split a model. Add parallel=fsdp.")
    return given


def _engine(node: Node) -> Node:
    names = [each.name for each in fields(Settings)]
    for key in node:
        if key not in names:
            raise ConfigError(f"engine.{key} is not a key. {remedy(str(key), names, 'engine.')}")
    node = {key: unquoted(value) for key, value in node.items()}
    try:
        Settings(**node)
    except ConfigError as error:
        raise ConfigError(re.sub(rf"(?<![\w.])({'|'.join(names)})=", r"engine.\1=", str(error))) from None
    return node


def _node(node: Any, path: str, general: type) -> Node:
    target = mapping(node, path).get("_target_")
    if not isinstance(target, str):
        typos = [key for key in node if key != "_target_" and nearest(str(key), ["_target_"], cutoff=0.8)]
        found = "".join(f"; it has {typo}" for typo in typos[:1])
        raise ConfigError(f"{path} needs a _target_{found}. Name the class or function: {path}._target_=module.Name.")
    return checked(KNOWN_TARGETS.get(target, general), node, path, more_keys=target not in KNOWN_TARGETS)


def _node_unless_empty(node: Any, path: str) -> Node | None:
    if not node:
        return None
    return _node(node, path, TargetKeys)


def _trackers(nodes: Any) -> dict[str, Node]:
    """One node, or several in a list or under names."""
    if isinstance(nodes, list):
        nodes = dict(enumerate(nodes))
    nodes = mapping(nodes, "tracker")
    if "_target_" in nodes and nodes["_target_"] is None:
        return {}
    if not all(isinstance(node, dict | None) for node in nodes.values()):
        return {"tracker": _node(nodes, "tracker", TargetKeys)}
    named = {f"tracker.{name}": node for name, node in nodes.items() if node is not None}
    return {path: _node(node, path, TargetKeys) for path, node in named.items()}


def _schedule(node: Node) -> Node | None:
    if node.get("_target_") is not None:
        return _node(node, "schedule", ScheduleKeys)
    keys = [key for key in node if key != "_target_"]
    if keys:
        raise ConfigError(
            f"{shown(f'schedule.{keys[0]}', node[keys[0]])} needs a schedule, and there is none. "
            "Add schedule=cosine, for instance, or schedule=constant for a warm-up alone."
        )
    return None


def _callbacks(nodes: Node) -> dict[str, Node]:
    callbacks = {}
    for name, node in nodes.items():
        path = f"callbacks.{name}"
        if node is None:
            continue
        if "_target_" not in mapping(node, path):
            if name not in BUILT_IN_CALLBACKS:
                advice = remedy(str(name), BUILT_IN_CALLBACKS, "callbacks.")
                raise ConfigError(f"{path} is not built in, so it needs a _target_. {advice}")
            node = {"_target_": BUILT_IN_CALLBACKS[name], **node}
        callbacks[name] = _node(node, path, TargetKeys)
    return callbacks


def _loaders(node: Any) -> dict[str, Node]:
    # A DataLoader subclass may take arguments of its own.
    train = checked(LoaderKeys, node, "loader", more_keys="_target_" in mapping(node, "loader"))
    own = {split: train.pop(split, None) or {} for split in SPLITS[1:]}
    for split, keys in own.items():
        own[split] = checked(SplitLoaderKeys, keys, f"loader.{split}", more_keys="_target_" in {**train, **keys})
    own["predict"] = {**own["test"], **own["predict"]}
    shared = {key: value for key, value in train.items() if key not in TRAINING_ONLY}
    return {"train": train, **{split: {**shared, **keys} for split, keys in own.items()}}


def _dataset(node: Node) -> dict[str, Node]:
    absent = [split for split in SPLITS if node.get(split) is None]
    for key, value in node.items():
        meant = nearest(str(key), SPLITS, cutoff=0.75, synonyms=SYNONYMS)
        if key not in SPLITS and meant in absent and isinstance(value, dict) and "_target_" in value:
            raise ConfigError(f"dataset.{key} is not a split, so nothing would read it. Did you mean dataset.{meant}?")
    if "_target_" in node:
        raise ConfigError("dataset has a _target_ of its own, but each split needs one. Move it to dataset.train.")
    splits = {split: _split(node[split], split) for split in SPLITS if split not in absent}
    return {split: nodes for split, nodes in splits.items() if nodes}


def _split(node: Any, split: str) -> Node | None:
    path = f"dataset.{split}"
    if split != "train" and isinstance(node, list):
        node = dict(enumerate(node))
    if split == "train":
        return _node(node, path, TargetKeys)
    if not all(isinstance(each, dict | None) for each in mapping(node, path).values()):
        return _optional(node, path)
    named = {str(name): _optional(each, f"{path}.{name}") for name, each in node.items()}
    return {name: each for name, each in named.items() if each}


def _optional(node: Node | None, path: str) -> Node | None:
    """A file-backed split whose `path` is null is one that the user has no file for."""
    if node is None or node.get("path", "") is None:
        return None
    return _node(node, path, TargetKeys)
