"""Builds the device, the engine's parts and the task from a validated config."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

import xltrain as xt
from xltrain._utils import random_state
from xltrain._utils.weight_names import as_patterns
from xltrain.accel import Accelerator, choose
from xltrain.app.config._job import Job
from xltrain.app.config._schema import Accel, Config, Epoch, Node, OwnAccel
from xltrain.app.config._unused import no_effect
from xltrain.app.run import _targets
from xltrain.distributed._building import parameters_on_disk
from xltrain.engine.optim import NoDecay
from xltrain.errors import ConfigError

T = TypeVar("T")


def accelerator(config: Accel | OwnAccel) -> Accelerator:
    if isinstance(config, OwnAccel):
        return _instance(config.node, "accel", Accelerator, "xltrain.accel.Accelerator")
    return choose(config.name, config.processes, config.devices)


def engine_keywords(job: Job) -> dict[str, Any]:
    """`Engine`'s keywords, but for `accel`, `config` and `run_dir`."""
    config = job.config
    keywords = {**config.engine, "epoch": epoch(config.epoch), "callbacks": _callbacks(job)}
    keywords["trackers"] = [_instance(node, key, xt.Tracker, "xltrain.Tracker") for key, node in config.tracker.items()]
    if config.parallel.name == "fsdp":
        keywords["parallel"] = xt.Fsdp(config.parallel.shards, config.parallel.blocks)
    if config.optim:
        keywords["optimizer"] = _optimizer(config.optim)
    if config.schedule:
        keywords["scheduler"] = _schedule(dict(config.schedule))
    return keywords


def _instance(node: Node, path: str, base: type[T], base_name: str) -> T:
    made = _targets.build(node, path)
    if not isinstance(made, base):
        raise ConfigError(
            f"{path}._target_={node['_target_']} must make an {base_name}, and made a {type(made).__name__}. "
            f"Derive it from {base_name}."
        )
    return made


def _optimizer(node: Node) -> Callable[..., Any]:
    if "no_decay" not in node or _targets.takes(node, "no_decay", "optim"):
        return _plain_optimizer(node)
    factory = _plain_optimizer({key: value for key, value in node.items() if key != "no_decay"})
    patterns = as_patterns("optim.no_decay", node["no_decay"])
    if not patterns:
        return factory
    return NoDecay(factory, patterns)


def _plain_optimizer(node: Node) -> Callable[..., Any]:
    factory = _targets.factory(node, "optim")
    # torch's optimizers know the rules for their own values, and making one has no side effect.
    if node["_target_"].startswith("torch.optim."):
        try:
            factory([torch.zeros(1, 1, requires_grad=True)])
        except (ValueError, TypeError, RuntimeError) as error:
            raise ConfigError(f"{node['_target_']} refuses its settings: {error}. Change them under optim.") from None
    return factory


def _schedule(node: Node) -> xt.Schedule:
    timing = {key: node.pop(key) for key in ("interval", "monitor") if key in node}
    # The engine gives the first argument, which is the optimizer, and the total.
    missing = _targets.unfilled({**node, "total_steps": None}, "schedule")[1:]
    if missing:
        key = missing[0]
        raise ConfigError(f"{node['_target_']} needs the argument {key}, which schedule lacks. Add schedule.{key}=...")
    return xt.Schedule(_targets.factory(node, "schedule"), **timing)


def epoch(config: Epoch) -> Any:
    if config.name == "steps" and config.steps:
        return xt.Steps(config.steps)
    if config.name == "exhaust":
        return xt.Exhaust(count=config.count)
    if config.name == "length":
        return xt.Length()
    return None


def task(config: Config) -> xt.Task:
    seed = int(config.engine.get("seed", 0))
    random_state.seed(seed)
    torch.manual_seed(seed)  # The devices' generators too, for a model that is built on one.
    with parameters_on_disk() if config.parallel.name == "fsdp" else contextlib.nullcontext():
        made = _targets.build(config.model, "model")
    if not isinstance(made, xt.Task):
        raise ConfigError(
            f"model._target_={config.model['_target_']} must make an xltrain.Task, and made a {type(made).__name__}. "
            "Wrap the model in a Task whose step(batch) returns the loss."
        )
    return made


def _callbacks(job: Job) -> list[xt.Callback]:
    nodes = job.config.callbacks
    made = {name: _instance(node, f"callbacks.{name}", xt.Callback, "xltrain.Callback") for name, node in nodes.items()}
    # One under a name of the user's takes the place of the default.
    own = [name for name, each in made.items() if name != "checkpoint" and isinstance(each, xt.callbacks.Checkpoint)]
    for key in filter(job.origins.is_typed, job.origins.under("callbacks.checkpoint")):
        if own and "checkpoint" in made:
            raise no_effect(job, key, f"as callbacks.{own[0]} takes the default's place. Set the key there.")
        if not own and "checkpoint" not in made:
            raise no_effect(job, key, "as every run saves checkpoints. For fewer, set callbacks.checkpoint.keep=1.")
    if own:
        made.pop("checkpoint", None)
    return list(made.values())
