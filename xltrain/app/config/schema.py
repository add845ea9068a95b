"""The typed `Config`, and every key that a config may hold, with its type. `validate.py` checks a config against it.

The keys under `engine` are the fields of `xltrain.settings.Settings`.

A default here is what a key means when it is left out. Give one to each key that a bundled file gains: stored runs and
sweeps lack that key, and `identity.py` needs its default to recognize their jobs.
"""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

from xltrain.app.config.typecheck import Range
from xltrain.settings import Settings

Node = dict[str, Any]
"""A part of the config as plain values, usually a `_target_` and its arguments."""
Count = Annotated[int, Range(0)]
Positive = Annotated[int, Range(1)]
Rate = Annotated[float, Range(0)]
Ratio = Annotated[float, Range(0, 1)]

SPLITS = ("train", "val", "test", "predict")
FINDERS = ("find_lr", "find_batch_size")
"""The modes that try settings out, and change no run. Each has a node of its name."""
TRAINING_ONLY = ("shuffle", "drop_last", "sampler", "batch_sampler")
"""The loader's keys that evaluation does not inherit: it sees every sample once and in order."""
READING_KEYS = ("shard", "reload", "read_ahead", "on_change", "joinable")
"""The loader's keys that are arguments of `xt.Data`, and so apply to a loader that the user has built too."""


@dataclass(frozen=True)
class AccelConfig:
    name: Literal["auto", "cpu", "gpu", "tpu", "xpu", "mps", "xla_cpu"] = "auto"
    processes: Positive | None = None
    devices: Positive | None = None


@dataclass(frozen=True)
class CustomAccelConfig:
    """An `accel` node with a `_target_`."""

    node: Node


@dataclass(frozen=True)
class ParallelConfig:
    name: Literal["replicate", "fsdp"] = "replicate"
    shards: Positive | None = None
    blocks: Any = "auto"
    tensor: Positive = 1
    plan: Any = None


@dataclass(frozen=True)
class EpochConfig:
    name: Literal["auto", "length", "steps", "exhaust"] = "auto"
    steps: Positive | None = None
    count: bool = False


@dataclass(frozen=True)
class FindLrConfig:
    start: Rate = 1e-7
    end: Rate = 10.0
    steps: Annotated[int, Range(20)] = 100


@dataclass(frozen=True)
class FindBatchSizeConfig:
    key: str | None = None
    limit: Positive = 8192
    steps: Annotated[int, Range(2)] = 3
    host_memory: Annotated[float, Range(0.01, 0.95)] = 0.8


@dataclass(frozen=True)
class Config:
    """A validated config. Its fields are the top-level keys, and a node that is absent or `null` is empty."""

    mode: Literal["fit", "validate", "test", "predict", "export", "check", "find_lr", "find_batch_size"] = "fit"
    resume: str | None = None
    init: str | None = None
    init_skip: Any = None
    init_rename: Any = None
    skip_batches: Positive | None = None
    checkpoint: str | None = None
    predictions: Literal["pt", "jsonl"] = "pt"
    objective: str | None = "val/loss"
    direction: Literal["minimize", "maximize"] | None = None
    detect_anomaly: bool = False
    vars: Any = None
    find_lr: FindLrConfig = field(default_factory=FindLrConfig)
    find_batch_size: FindBatchSizeConfig = field(default_factory=FindBatchSizeConfig)
    epoch: EpochConfig = field(default_factory=EpochConfig)
    accel: AccelConfig | CustomAccelConfig = field(default_factory=AccelConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    engine: Settings = field(default_factory=Settings)
    dataset: dict[str, Node] = field(default_factory=dict)
    """For each split that is present: its node, or several by name. A DataModule's node is under all splits."""
    loader: dict[str, Node] = field(default_factory=dict)
    """For every split: its loader's keys, including those that it inherits."""
    model: Node = field(default_factory=dict)
    optim: Node = field(default_factory=dict)
    schedule: Node = field(default_factory=dict)
    callbacks: dict[str, Node] = field(default_factory=dict)
    """By name."""
    tracker: dict[str, Node] = field(default_factory=dict)
    """By dotted key: `tracker`, or `tracker.NAME` for each of several."""


TOP_LEVEL_KEYS = tuple(each.name for each in fields(Config))


# The classes below are never instantiated, and only list keys. A key that is left out keeps its target's default.
class TargetKeys:
    _target_: str
    _partial_: bool
    _convert_: Literal["none", "partial", "object", "all"]
    _recursive_: bool


class SplitLoaderKeys(TargetKeys):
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
    on_change: Literal["error", "restart"] = "error"
    read_ahead: Annotated[int, Range(0, 48)] = 32
    joinable: bool | None = None


class LoaderKeys(SplitLoaderKeys):
    val: dict | None
    test: dict | None
    predict: dict | None


class _Optimizer(TargetKeys):
    weight_decay: Rate
    lr: Rate
    maximize: bool
    foreach: bool | None
    fused: bool | None
    differentiable: bool
    no_decay: Any = None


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


class _Muon(TargetKeys):
    lr: Rate
    weight_decay: Rate
    momentum: Ratio
    nesterov: bool
    ns_steps: Count
    betas: tuple[Ratio, Ratio]
    eps: Rate
    muon_params: Any = None
    adamw_params: Any = None
    no_decay: Any = None


class ScheduleKeys(TargetKeys):
    interval: Literal["step", "epoch", "eval"]
    monitor: str | None


class _Warmup(ScheduleKeys):
    warmup_steps: Count
    warmup_ratio: Ratio | None = None


class _Decay(_Warmup):
    total_steps: Positive
    final_ratio: Ratio


class _Wsd(_Decay):
    decay_ratio: Ratio
    decay_steps: Count | None = None
    decay_start: Count | None = None


class _Plateau(ScheduleKeys):
    mode: Literal["min", "max"] | None
    factor: Ratio
    patience: Count
    threshold: Rate
    threshold_mode: Literal["rel", "abs"]
    cooldown: Count
    min_lr: Any
    eps: Rate


class _Monitor(TargetKeys):
    monitor: str | None
    mode: Literal["min", "max"] | None


class _Checkpoint(_Monitor):
    every: Positive | str | None
    keep: Positive
    keep_best: Positive = 1
    save_frozen: bool = True
    keep_every: Positive | None = None


class _EarlyStopping(_Monitor):
    patience: Count


class _Ema(TargetKeys):
    decay: Ratio
    buffers: bool = False


class _SpikeGuard(TargetKeys):
    factor: Rate
    window: Positive


class _GradientNorms(TargetKeys):
    depth: Positive | None


class _Profiler(TargetKeys):
    wait: Count
    warmup: Positive
    active: Positive


# A callback under one of these names needs no `_target_`.
BUILT_IN_CALLBACKS = {
    "checkpoint": "xltrain.callbacks.Checkpoint",
    "early_stopping": "xltrain.callbacks.EarlyStopping",
    "ema": "xltrain.callbacks.EMA",
    "gradient_norms": "xltrain.callbacks.GradientNorms",
    "spike_guard": "xltrain.callbacks.SpikeGuard",
    "profiler": "xltrain.callbacks.Profiler",
    "progress": "xltrain.callbacks.Progress",
    "tensorboard": "xltrain.callbacks.TensorBoard",
}

# The keys of these are checked before torch is imported. Those of other targets are checked against their signatures,
# when they are built.
KNOWN_TARGETS: dict[str, type] = {
    "torch.optim.AdamW": _Adam,
    "torch.optim.Adam": _Adam,
    "torch.optim.SGD": _Sgd,
    "xltrain.optim.Muon": _Muon,
    "torch.optim.lr_scheduler.ReduceLROnPlateau": _Plateau,
    "xltrain.schedules.constant": _Warmup,
    "xltrain.schedules.inverse_sqrt": _Warmup,
    "xltrain.schedules.cosine": _Decay,
    "xltrain.schedules.linear": _Decay,
    "xltrain.schedules.wsd": _Wsd,
    "xltrain.callbacks.Checkpoint": _Checkpoint,
    "xltrain.callbacks.EarlyStopping": _EarlyStopping,
    "xltrain.callbacks.EMA": _Ema,
    "xltrain.callbacks.GradientNorms": _GradientNorms,
    "xltrain.callbacks.SpikeGuard": _SpikeGuard,
    "xltrain.callbacks.Profiler": _Profiler,
}
