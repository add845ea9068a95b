"""Checks a resolved config against `schema.py`, and gives each node the one form that the rest of the code reads."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from xltrain._utils.console import nearest
from xltrain.app.config.keys import SYNONYMS, did_you_mean
from xltrain.app.config.schema import (
    BUILT_IN_CALLBACKS,
    KNOWN_TARGETS,
    SPLITS,
    TOP_LEVEL_KEYS,
    TRAINING_ONLY,
    AccelConfig,
    Config,
    CustomAccelConfig,
    LoaderKeys,
    Node,
    ParallelConfig,
    ScheduleKeys,
    SplitLoaderKeys,
    TargetKeys,
)
from xltrain.app.config.typecheck import (
    as_mapping,
    as_override,
    check_keys,
    check_type,
    parse_scalar,
    require_known_key,
)
from xltrain.errors import ConfigError
from xltrain.settings import Fsdp, Settings

# A mode needs at least one of these splits.
_SPLITS_OF_MODES = {
    "fit": ("train",),
    "validate": ("val",),
    "test": ("test",),
    "predict": ("predict", "test"),
    "check": SPLITS,
    "find_lr": ("train",),
    "find_batch_size": ("train",),
}


def validate(values: Node) -> Config:
    """The `Config` for resolved `values`, or a `ConfigError` about the first value that is wrong."""
    for key in values:
        if key not in TOP_LEVEL_KEYS:
            match = nearest(str(key), TOP_LEVEL_KEYS, cutoff=0.7, synonyms=SYNONYMS)
            remedy = f"Did you mean {match}?" if match else f"Your own keys go under vars, as vars.{key}."
            raise ConfigError(f"{key} is not a top-level key. {remedy}")
    # These have rules that an annotation cannot express.
    checks: dict[str, Callable[[Any], Any]] = {
        "accel": _accel,
        "parallel": _parallel,
        "engine": _engine,
        "loader": _loaders,
        "optim": lambda node: _target_node(node, "optim") if node else {},
        "schedule": _schedule,
        "callbacks": _callbacks,
        "tracker": _trackers,
        "model": lambda node: _target_node(node, "model") if node else {},
        "dataset": _dataset,
    }
    others = check_keys(Config, {key: value for key, value in values.items() if key not in checks}, "")
    config = Config(**others, **{key: check(values.get(key)) for key, check in checks.items()})
    _require_what_the_mode_needs(config)
    return config


def _require_what_the_mode_needs(config: Config) -> None:
    for group, node, exempt_mode in (("model", config.model, "check"), ("dataset", config.dataset, "export")):
        if not node and config.mode != exempt_mode:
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
    if not 0 < config.find_lr.start < config.find_lr.end < math.inf:
        raise ConfigError(
            f"find_lr.start={config.find_lr.start:g} must be above 0 and below find_lr.end={config.find_lr.end:g}. Try "
            "find_lr.start=1e-7 find_lr.end=10."
        )
    engine = config.engine
    budgets = (engine.max_epochs, engine.max_steps, engine.max_tokens, engine.max_time)
    if config.mode == "fit" and all(budget is None for budget in budgets) and not engine.fast_dev_run:
        raise ConfigError(
            "A run needs an end, and this one has none. Set engine.max_epochs, engine.max_steps or engine.max_time."
        )


def _engine(node: Any) -> Settings:
    """`Settings` checks the values, as it does for the Python API. Its errors get the `engine.` prefix here."""
    node = as_mapping(node, "engine")
    names = [each.name for each in fields(Settings)]
    for name in node:
        require_known_key(name, names, "engine")
    try:
        return Settings(**{name: parse_scalar(value) for name, value in node.items()})
    except ConfigError as error:
        raise ConfigError(re.sub(rf"(?<![\w.])({'|'.join(names)})=", r"engine.\1=", str(error))) from None


def _accel(node: Any) -> AccelConfig | CustomAccelConfig:
    node = as_mapping(node, "accel")
    if node.get("_target_") is None:
        return check_type(AccelConfig, _without(node, "_target_"), "accel")
    # `name` comes from the group's option, which the target replaces.
    return CustomAccelConfig(_target_node(_without(node, "name"), "accel"))


def _parallel(node: Any) -> ParallelConfig:
    parallel = check_type(ParallelConfig, node, "parallel")
    Fsdp(parallel.shards, parallel.blocks, parallel.tensor, parallel.plan)  # It checks `blocks` and `plan`.
    if parallel.name == "replicate" and parallel != ParallelConfig():
        raise ConfigError("parallel.shards, blocks, tensor and plan say how to split a model. Add parallel=fsdp.")
    return parallel


def _loaders(node: Any) -> dict[str, Node]:
    # A `DataLoader` subclass may take arguments of its own.
    train = check_keys(LoaderKeys, node, "loader", allow_unknown="_target_" in as_mapping(node, "loader"))
    own = {split: train.pop(split, None) or {} for split in SPLITS[1:]}
    for split, keys in own.items():
        own[split] = check_keys(SplitLoaderKeys, keys, f"loader.{split}", allow_unknown="_target_" in train | keys)
    own["predict"] = own["test"] | own["predict"]
    inherited = _without(train, *TRAINING_ONLY)
    return {"train": train} | {split: inherited | keys for split, keys in own.items()}


def _schedule(node: Any) -> Node:
    node = as_mapping(node, "schedule")
    if node.get("_target_") is not None:
        return _target_node(node, "schedule", ScheduleKeys)
    keys = list(_without(node, "_target_"))
    if keys:
        raise ConfigError(
            f"{as_override(f'schedule.{keys[0]}', node[keys[0]])} needs a schedule, and there is none. "
            "Add schedule=cosine, for instance, or schedule=constant for a warm-up alone."
        )
    return {}


def _callbacks(nodes: Any) -> dict[str, Node]:
    callbacks = {}
    for name, node in as_mapping(nodes, "callbacks").items():
        path = f"callbacks.{name}"
        if node is None:
            continue
        if "_target_" not in as_mapping(node, path):
            if name not in BUILT_IN_CALLBACKS:
                remedy = did_you_mean(str(name), BUILT_IN_CALLBACKS, "callbacks.")
                raise ConfigError(f"{path} is not built in, so it needs a _target_. {remedy}")
            node = {"_target_": BUILT_IN_CALLBACKS[name], **node}
        callbacks[name] = _target_node(node, path)
    return callbacks


def _trackers(nodes: Any) -> dict[str, Node]:
    """`tracker` is one node, or several in a list or under names."""
    if isinstance(nodes, list):
        nodes = dict(enumerate(nodes))
    nodes = as_mapping(nodes, "tracker")
    if "_target_" in nodes and nodes["_target_"] is None:
        return {}
    if not _holds_only_nodes(nodes):
        return {"tracker": _target_node(nodes, "tracker")}
    named = {f"tracker.{name}": node for name, node in nodes.items() if node is not None}
    return {path: _target_node(node, path) for path, node in named.items()}


def _dataset(node: Any) -> dict[str, Node]:
    node = as_mapping(node, "dataset")
    if node.get("_target_") is not None:  # A DataModule. Which splits it has shows only once it is built.
        return dict.fromkeys(SPLITS, _target_node(node, "dataset"))
    absent = [split for split in SPLITS if node.get(split) is None]
    for key, value in node.items():
        meant = nearest(str(key), SPLITS, cutoff=0.75, synonyms=SYNONYMS)
        if key not in SPLITS and meant in absent and isinstance(value, dict) and "_target_" in value:
            raise ConfigError(f"dataset.{key} is not a split, so nothing would read it. Did you mean dataset.{meant}?")
    splits = {split: _split(node[split], split) for split in SPLITS if split not in absent}
    return {split: nodes for split, nodes in splits.items() if nodes}


def _split(node: Any, split: str) -> Node:
    """`train` is one node. The other splits may also be several, in a list or under names."""
    path = f"dataset.{split}"
    if split == "train":
        return _target_node(node, path)
    if isinstance(node, list):
        node = dict(enumerate(node))
    if not _holds_only_nodes(as_mapping(node, path)):
        return _optional_data(node, path)
    named = {str(name): _optional_data(each, f"{path}.{name}") for name, each in node.items()}
    return {name: each for name, each in named.items() if each}


def _optional_data(node: Node | None, path: str) -> Node:
    """Empty if the node's `path` is null, which means that the user has no file for it."""
    if node is None or node.get("path", "") is None:
        return {}
    return _target_node(node, path)


def _target_node(node: Any, path: str, common_keys: type = TargetKeys) -> Node:
    """Check a node with a `_target_`: all its keys if the target is a known one, else only `common_keys`."""
    target = as_mapping(node, path).get("_target_")
    if not isinstance(target, str):
        typos = [key for key in node if key != "_target_" and nearest(str(key), ["_target_"], cutoff=0.8)]
        found = f"; it has {typos[0]}" if typos else ""
        raise ConfigError(f"{path} needs a _target_{found}. Name the class or function: {path}._target_=module.Name.")
    return check_keys(KNOWN_TARGETS.get(target, common_keys), node, path, allow_unknown=target not in KNOWN_TARGETS)


def _holds_only_nodes(node: Node) -> bool:
    return all(isinstance(value, dict | None) for value in node.values())


def _without(node: Node, *names: str) -> Node:
    return {name: value for name, value in node.items() if name not in names}
