"""Builds the accelerator, the engine's arguments and the task from a validated config.

It also refuses `optim` and `schedule` keys that the user has set but that the task's own `optimizers` ignores.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, TypeGuard, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

import xltrain as xt
from xltrain._utils import random_state
from xltrain._utils.parameters import needs_master_weights
from xltrain._utils.weight_names import as_patterns
from xltrain.accel import Accelerator, choose
from xltrain.app.config.job import Job
from xltrain.app.config.schema import FINDERS, AccelConfig, Config, CustomAccelConfig, EpochConfig, Node
from xltrain.app.config.unused import is_referred_to, no_effect
from xltrain.app.process import gc_paused
from xltrain.app.run.instantiate import accepts_argument, build_node, missing_arguments, node_factory
from xltrain.distributed.mesh import Launch
from xltrain.distributed.model_init import CAN_SHARE_FILES, parameters_on_disk
from xltrain.distributed.shared_build import build_once_per_host
from xltrain.engine.optim import NoDecay
from xltrain.errors import ConfigError
from xltrain.settings import parse_duration

T = TypeVar("T")


def build_accelerator(config: AccelConfig | CustomAccelConfig) -> Accelerator:
    if isinstance(config, CustomAccelConfig):
        return _build_instance(config.node, "accel", Accelerator, "xltrain.accel.Accelerator")
    return choose(config.name, config.processes, config.devices)


def engine_keywords(job: Job) -> dict[str, Any]:
    """`Engine`'s keyword arguments, except for `accel`, `config` and `run_dir`."""
    config = job.config
    keywords = {**asdict(config.engine), "epoch": build_epoch_policy(config.epoch), "callbacks": _build_callbacks(job)}
    keywords["trackers"] = [
        _build_instance(node, key, xt.Tracker, "xltrain.Tracker") for key, node in config.tracker.items()
    ]
    if (parallel := config.parallel).name == "fsdp":
        keywords["parallel"] = xt.Fsdp(parallel.shards, parallel.blocks, parallel.tensor, parallel.plan)
    if config.optim:
        keywords["optimizer"] = _optimizer_factory(config.optim)
    if config.schedule:
        keywords["scheduler"] = _build_schedule(dict(config.schedule))
    return keywords


def build_epoch_policy(config: EpochConfig) -> xt.Steps | xt.Exhaust | xt.Length | None:
    """None for `epoch=auto`, which leaves the choice to the engine."""
    if config.name == "steps" and config.steps:
        return xt.Steps(config.steps)
    if config.name == "exhaust":
        return xt.Exhaust(count=config.count)
    if config.name == "length":
        return xt.Length()
    return None


def build_model(config: Config) -> nn.Module:
    """Build the `model` node: a task or a LightningModule. Its initial weights depend on `engine.seed` alone.

    Under `parallel=fsdp`, once the processes have joined, this is a collective.
    """
    if config.parallel.name != "fsdp":
        return _build_seeded(config)
    if not (CAN_SHARE_FILES and dist.is_initialized() and dist.get_world_size() > 1):
        with parameters_on_disk():
            return _build_seeded(config)

    def needs_fp32(model: nn.Module) -> bool:
        # A LightningModule's `setup` may yet freeze its weights.
        is_final = config.mode in ("fit", *FINDERS) and lightning_module_of(model) is None
        return is_final and needs_master_weights(model, config.engine.precision)

    launch = Launch.detect(parse_duration("timeout", config.engine.timeout))
    return build_once_per_host(lambda: _build_seeded(config), needs_fp32, launch)


def _build_seeded(config: Config) -> nn.Module:
    seed = config.engine.seed
    random_state.seed(seed)
    torch.manual_seed(seed)  # The devices' RNGs too, for a model that is built on one.
    built = build_node(config.model, "model")
    if not is_model(built):
        raise ConfigError(
            f"model._target_={config.model['_target_']} must make an xltrain.Task, and made a {type(built).__name__}. "
            "Wrap the model in a Task whose step(batch) returns the loss, or give a LightningModule."
        )
    return built


def is_model(value: object) -> TypeGuard[nn.Module]:
    """Whether `value` is a task or a LightningModule."""
    if isinstance(value, xt.Task):
        return True
    from xltrain.lightning import is_lightning_module

    return is_lightning_module(value)


def as_task(model: nn.Module) -> xt.Task:
    if isinstance(model, xt.Task):
        return model
    from xltrain.lightning import LightningTask

    return LightningTask(model)


def lightning_module_of(model: nn.Module) -> Any:
    """The LightningModule that `model` is or wraps, or None. Other tasks don't import `xltrain.lightning`."""
    return vars(model).get("lightning_module") if isinstance(model, xt.Task) else model


def optimizers_method(task: nn.Module) -> str:
    """For messages: the user's method that makes the optimizers."""
    module = lightning_module_of(task)
    if module is None:
        return f"{type(task).__name__}.optimizers()"
    return f"{type(module).__name__}.configure_optimizers()"


def refuse_unused_optimizer_keys(job: Job, task: xt.Task) -> None:
    """Wrap `task.optimizers` for the engine's one call of it, to see which `optim` and `schedule` keys it uses.

    A callback could refuse them only after the run folder has changed.
    """
    build = task.optimizers

    def optimizers(make: Callable[..., Optimizer]) -> Any:
        del task.optimizers
        config = task.run.config
        assert config is not None
        tracked, optim = _TrackedOptimConfig(make, config.get("optim") or {}), config.get("optim")
        config["optim"] = optim and tracked
        try:
            built = build(tracked.make)
        finally:
            config["optim"] = optim
        _check_optimizer_keys(job, task, tracked, list(built) if isinstance(built, Sequence) else [built])
        return built

    task.optimizers = optimizers  # type: ignore[method-assign]


def _build_instance(node: Node, path: str, base: type[T], base_name: str) -> T:
    built = build_node(node, path)
    if not isinstance(built, base):
        raise ConfigError(
            f"{path}._target_={node['_target_']} must make an {base_name}, and made a {type(built).__name__}. "
            f"Derive it from {base_name}."
        )
    return built


def _optimizer_factory(node: Node) -> Callable[..., Any]:
    """xltrain handles the `no_decay` key, unless the optimizer has an argument of that name."""
    if "no_decay" not in node or accepts_argument(node, "no_decay", "optim"):
        return _checked_optimizer_factory(node)
    factory = _checked_optimizer_factory({key: value for key, value in node.items() if key != "no_decay"})
    patterns = as_patterns("optim.no_decay", node["no_decay"])
    if not patterns:
        return factory
    return NoDecay(factory, patterns)


def _checked_optimizer_factory(node: Node) -> Callable[..., Any]:
    factory = node_factory(node, "optim")
    # torch's optimizers validate their own settings, and building one has no side effect.
    if node["_target_"].startswith("torch.optim."):
        try:
            with gc_paused():  # A process's first optimizer imports torch's compiler.
                factory([torch.zeros(1, 1, requires_grad=True)])
        except (ValueError, TypeError, RuntimeError) as error:
            raise ConfigError(f"{node['_target_']} refuses its settings: {error}. Change them under optim.") from None
    return factory


def _build_schedule(node: Node) -> xt.Schedule:
    timing = {key: node.pop(key) for key in ("interval", "monitor") if key in node}
    # The engine gives the first argument, which is the optimizer, and the total.
    missing = missing_arguments({**node, "total_steps": None}, "schedule")[1:]
    if missing:
        key = missing[0]
        raise ConfigError(f"{node['_target_']} needs the argument {key}, which schedule lacks. Add schedule.{key}=...")
    return xt.Schedule(node_factory(node, "schedule"), **timing)


def _build_callbacks(job: Job) -> list[xt.Callback]:
    nodes = job.config.callbacks
    built = {
        name: _build_instance(node, f"callbacks.{name}", xt.Callback, "xltrain.Callback")
        for name, node in nodes.items()
    }
    # A `Checkpoint` under a name of the user's replaces the default one.
    own = [name for name, each in built.items() if name != "checkpoint" and isinstance(each, xt.callbacks.Checkpoint)]
    for key in filter(job.origins.is_typed, job.origins.under("callbacks.checkpoint")):
        if own and "checkpoint" in built:
            raise no_effect(job, key, f"as callbacks.{own[0]} takes the default's place. Set the key there.")
        if not own and "checkpoint" not in built:
            raise no_effect(job, key, "as every run saves checkpoints. For fewer, set callbacks.checkpoint.keep=1.")
    if own:
        built.pop("checkpoint", None)
    return list(built.values())


class _TrackedOptimConfig(dict[str, Any]):
    """Stands in for the config's `optim` node, and records the keys that the task reads or overrides in `make`."""

    def __init__(self, make: Callable[..., Optimizer], values: dict[str, Any]) -> None:
        super().__init__(values)
        self._make = make
        self._read: set[str] = set()
        self._replaced: list[set[str]] = []

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return super().get(name, default)

    def make(self, params: Any, **changes: Any) -> Optimizer:
        groups = list(params.parameters() if isinstance(params, nn.Module) else params)
        in_groups = [set(group) if isinstance(group, dict) else set() for group in groups] or [set()]
        self._replaced.append(set(changes) | set.intersection(*in_groups))
        return self._make(groups, **changes)

    def is_used(self, name: str) -> bool:
        """Whether the task has read the key, or has built an optimizer without overriding it."""
        return name in self._read or any(name not in replaced for replaced in self._replaced)


def _check_optimizer_keys(job: Job, task: xt.Task, tracked: _TrackedOptimConfig, built: list[Any]) -> None:
    optimizers = [one for each in built for one in (each.optimizers if isinstance(each, xt.Phase) else [each])]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        return  # The engine says what is wrong with them.
    module, kind, method = lightning_module_of(task), type(task).__name__, optimizers_method(task)
    remedy = "Leave it to make(parameters) there, or drop the key."
    if module is not None:
        remedy = "Set the module's argument under model, or pass the key on to it, as in 'model.lr=${optim.lr}'."
    for key in _user_keys(job, "optim") if job.config.optim else ():
        name = [*key.split("."), "_target_"][1]
        if not tracked.is_used(name) and not _has_value(name, job.config.optim.get(name), optimizers):
            raise no_effect(job, key, f"as {method} sets its own. {remedy}")
    if job.config.schedule and all(isinstance(each, xt.Phase) and each.scheduler is not None for each in built):
        for key in _user_keys(job, "schedule"):
            raise no_effect(job, key, f"as each phase of {kind} has a scheduler of its own. Drop one or the other.")
    if job.config.schedule and module is not None and module.trainer.lr_scheduler_configs:
        raise ConfigError(
            f"schedule={job.choices.get('schedule')} would change the learning rate beside the scheduler of "
            f"{method}. Choose schedule=none, or return no scheduler there."
        )


def _user_keys(job: Job, node: str) -> list[str]:
    """The keys under `node` that the user has set, and that no interpolation refers to."""
    return [key for key in job.origins.under(node) if not is_referred_to(job, key)]


def _has_value(name: str, value: Any, optimizers: list[Optimizer]) -> bool:
    """Whether any of the optimizers has this setting anyway."""
    if name == "_target_":
        return any(type(each).__name__ == value.rpartition(".")[2] for each in optimizers)
    values = [group.get(f"initial_{name}", group.get(name)) for each in optimizers for group in each.param_groups]
    return any((list(each) if isinstance(each, tuple) else each) == value for each in values)
