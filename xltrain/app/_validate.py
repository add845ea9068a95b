"""Holds a resolved config against the schema, and puts its nodes in one form. Needs no torch."""

from __future__ import annotations

import re
from dataclasses import fields, replace
from typing import Any

from xltrain._settings import Settings
from xltrain.app._nearest import nearest, remedy
from xltrain.app._schema import (
    KEYS,
    KNOWN_TARGETS,
    SPLITS,
    Config,
    LoaderKeys,
    Node,
    ScheduleKeys,
    SplitLoaderKeys,
    TargetKeys,
)
from xltrain.app._typed import checked, mapping, read, shown, unquoted
from xltrain.errors import ConfigError

_CALLBACKS = {
    "checkpoint": "Checkpoint",
    "early_stopping": "EarlyStopping",
    "ema": "EMA",
    "profiler": "Profiler",
    "progress": "Progress",
    "tensorboard": "TensorBoard",
}
_BUDGETS = ("max_epochs", "max_steps", "max_time")
# Evaluation sees every sample once and in order, whatever training does.
_TRAINING_ONLY = ("shuffle", "drop_last", "sampler", "batch_sampler")


def validate(values: Node) -> Config:
    """The typed config for resolved `values`, or a `ConfigError` about the first that is wrong."""
    for key in values:
        if key not in KEYS:
            match = nearest(str(key), KEYS, cutoff=0.7)
            advice = f"Did you mean {match}?" if match else f"Your own keys go under vars, as vars.{key}."
            raise ConfigError(f"{key} is not a top-level key. {advice}")
    config = read(Config, values, "")
    config = replace(
        config,
        engine=_engine(mapping(config.engine, "engine")),
        loader=_loaders(config.loader),
        optim=_node(config.optim, "optim", TargetKeys) if config.optim else None,
        schedule=_schedule(mapping(config.schedule, "schedule")),
        callbacks=_callbacks(mapping(config.callbacks, "callbacks")),
        model=_node(config.model, "model", TargetKeys) if config.model else None,
        dataset=_dataset(mapping(config.dataset, "dataset")),
    )
    _require_what_the_mode_needs(config)
    return config


def _require_what_the_mode_needs(config: Config) -> None:
    for group in ("dataset",) if config.mode == "check" else ("model", "dataset"):
        if not getattr(config, group):
            raise ConfigError(
                f"mode={config.mode} needs a {group}, and none is chosen. "
                f"Give experiment=NAME or {group}=NAME; --help lists them."
            )
    needed = {"fit": ("train",), "test": ("test",), "predict": ("predict", "test"), "check": SPLITS}[config.mode]
    if not any(split in config.dataset for split in needed):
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
        typo = next((key for key in node if nearest(str(key), ["_target_"], cutoff=0.8)), "_target_")
        found = f"; it has {typo}" if typo != "_target_" else ""
        raise ConfigError(f"{path} needs a _target_{found}. Name the class or function: {path}._target_=module.Name.")
    return checked(KNOWN_TARGETS.get(target, general), node, path, more_keys=target not in KNOWN_TARGETS)


def _schedule(node: Node) -> Node | None:
    if node.get("_target_") is not None:
        return _node(node, "schedule", ScheduleKeys)
    if keys := [key for key in node if key != "_target_"]:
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
            if name not in _CALLBACKS:
                raise ConfigError(
                    f"{path} is not built in, so it needs a _target_. {remedy(str(name), _CALLBACKS, 'callbacks.')}"
                )
            node = {"_target_": f"xltrain.callbacks.{_CALLBACKS[name]}", **node}
        callbacks[name] = _node(node, path, TargetKeys)
    return callbacks


def _loaders(node: Any) -> dict[str, Node]:
    # A DataLoader subclass may take arguments of its own.
    train = checked(LoaderKeys, node, "loader", more_keys="_target_" in mapping(node, "loader"))
    own = {split: train.pop(split, None) or {} for split in SPLITS[1:]}
    for split, keys in own.items():
        own[split] = checked(SplitLoaderKeys, keys, f"loader.{split}", more_keys="_target_" in {**train, **keys})
    own["predict"] = {**own["test"], **own["predict"]}
    shared = {key: value for key, value in train.items() if key not in _TRAINING_ONLY}
    return {"train": train, **{split: {**shared, **keys} for split, keys in own.items()}}


def _dataset(node: Node) -> dict[str, Node]:
    absent = [split for split in SPLITS if node.get(split) is None]
    for key, value in node.items():
        meant = nearest(str(key), SPLITS, cutoff=0.75)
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
    named = all(isinstance(each, dict | None) for each in mapping(node, path).values())
    if split == "train":
        return _node(node, path, TargetKeys)
    if not named:
        return _optional(node, path)
    return {str(name): found for name, each in node.items() if (found := _optional(each, f"{path}.{name}"))}


def _optional(node: Node | None, path: str) -> Node | None:
    """A file-backed split whose `path` is null is one that the user has no file for."""
    return None if node is None or node.get("path", "") is None else _node(node, path, TargetKeys)
