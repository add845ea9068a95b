"""Every key that a config may hold, with its type. Needs no torch."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, Literal

from xltrain._settings import Settings
from xltrain.app._nearest import nearest, remedy
from xltrain.app._typed import Range, checked, mapping, read, shown, unquoted
from xltrain.errors import ConfigError

Node = dict[str, Any]
Count = Annotated[int, Range(0)]
Positive = Annotated[int, Range(1)]
Rate = Annotated[float, Range(0)]
Ratio = Annotated[float, Range(0, 1)]

SPLITS = ("train", "val", "test", "predict")


@dataclass(frozen=True)
class Accel:
    name: Literal["auto", "cpu", "gpu", "tpu", "xla_cpu"] = "auto"
    processes: Positive | None = None
    devices: Positive | None = None


@dataclass(frozen=True)
class Epoch:
    name: Literal["auto", "length", "steps", "exhaust"] = "auto"
    steps: Positive | None = None
    count: bool = False


@dataclass(frozen=True)
class Config:
    mode: Literal["fit", "test", "predict", "check"] = "fit"
    resume: str | None = None
    init: str | None = None
    checkpoint: str | None = None
    objective: str | None = "val/loss"
    direction: Literal["minimize", "maximize"] | None = None
    detect_anomaly: bool = False
    vars: Any = None
    accel: Accel = Accel()
    epoch: Epoch = Epoch()
    engine: Any = field(default_factory=dict)
    # Once validated, `dataset` maps each split that is present to a node or to named nodes, `loader` maps every
    # split to its own keys, and `schedule` is None or a node.
    dataset: Any = None
    loader: Any = None
    model: Any = None
    optim: Any = None
    schedule: Any = None
    callbacks: Any = None


KEYS = tuple(each.name for each in fields(Config))


# The classes below only list keys and types. A key that a config leaves out keeps its target's own default.
class _Target:
    _target_: str
    _partial_: bool
    _convert_: Literal["none", "partial", "object", "all"]
    _recursive_: bool


class _Loader(_Target):
    batch_size: Positive | None
    shuffle: bool
    drop_last: bool
    num_workers: Count
    persistent_workers: bool
    prefetch_factor: Positive | None
    pin_memory: bool
    pin_memory_device: str
    in_order: bool
    timeout: Rate
    multiprocessing_context: Literal["fork", "spawn", "forkserver"] | None
    collate_fn: str | dict | None
    worker_init_fn: str | dict | None
    sampler: dict | None
    batch_sampler: dict | None
    generator: dict | None
    shard: Literal["auto", "self", "split"]
    reload: bool


class _Loaders(_Loader):
    val: dict | None
    test: dict | None
    predict: dict | None


class _Optimizer(_Target):
    weight_decay: Rate
    lr: Rate
    maximize: bool
    foreach: bool | None
    fused: bool | None
    differentiable: bool


class _Adam(_Optimizer):
    betas: tuple[Ratio, Ratio]
    eps: Rate
    amsgrad: bool
    capturable: bool
    decoupled_weight_decay: bool


class _Sgd(_Optimizer):
    momentum: Rate
    dampening: float
    nesterov: bool


class _Schedule(_Target):
    interval: Literal["step", "epoch", "eval"]
    monitor: str | None


class _Warmup(_Schedule):
    warmup_steps: Count


class _Decay(_Warmup):
    total_steps: Positive
    final_ratio: Ratio


class _Plateau(_Schedule):
    mode: Literal["min", "max"]
    factor: Ratio
    patience: Count
    threshold: Rate
    threshold_mode: Literal["rel", "abs"]
    cooldown: Count
    min_lr: Any
    eps: Rate


class _Monitor(_Target):
    monitor: str | None
    mode: Literal["min", "max"]


class _Checkpoint(_Monitor):
    every: Positive | str | None
    keep: Positive


class _EarlyStopping(_Monitor):
    patience: Count


class _Ema(_Target):
    decay: Ratio


class _Profiler(_Target):
    wait: Count
    warmup: Positive
    active: Positive


# Other targets are checked against their signatures, once they have been imported.
_KNOWN: dict[str, type] = {
    "torch.optim.AdamW": _Adam,
    "torch.optim.Adam": _Adam,
    "torch.optim.SGD": _Sgd,
    "torch.optim.lr_scheduler.ReduceLROnPlateau": _Plateau,
    "xltrain.schedules.constant": _Warmup,
    "xltrain.schedules.inverse_sqrt": _Warmup,
    "xltrain.schedules.cosine": _Decay,
    "xltrain.schedules.linear": _Decay,
    "xltrain.callbacks.Checkpoint": _Checkpoint,
    "xltrain.callbacks.EarlyStopping": _EarlyStopping,
    "xltrain.callbacks.EMA": _Ema,
    "xltrain.callbacks.Profiler": _Profiler,
}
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
        optim=_node(config.optim, "optim", _Target) if config.optim else None,
        schedule=_schedule(mapping(config.schedule, "schedule")),
        callbacks=_callbacks(mapping(config.callbacks, "callbacks")),
        model=_node(config.model, "model", _Target) if config.model else None,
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
    return checked(_KNOWN.get(target, general), node, path, more_keys=target not in _KNOWN)


def _schedule(node: Node) -> Node | None:
    if node.get("_target_") is not None:
        return _node(node, "schedule", _Schedule)
    for key in node.keys() - {"_target_"}:
        raise ConfigError(
            f"{shown(f'schedule.{key}', node[key])} needs a schedule, and there is none. "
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
        callbacks[name] = _node(node, path, _Target)
    return callbacks


def _loaders(node: Any) -> dict[str, Node]:
    # A DataLoader subclass may take arguments of its own.
    train = checked(_Loaders, node, "loader", more_keys="_target_" in mapping(node, "loader"))
    own = {split: train.pop(split, None) or {} for split in SPLITS[1:]}
    for split, keys in own.items():
        own[split] = checked(_Loader, keys, f"loader.{split}", more_keys="_target_" in {**train, **keys})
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
        return _node(node, path, _Target)
    if not named:
        return _optional(node, path)
    return {str(name): found for name, each in node.items() if (found := _optional(each, f"{path}.{name}"))}


def _optional(node: Node | None, path: str) -> Node | None:
    """A file-backed split whose `path` is null is one that the user has no file for."""
    return None if node is None or node.get("path", "") is None else _node(node, path, _Target)
