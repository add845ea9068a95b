"""Advances a module's schedulers by Lightning's `interval`, `frequency` and `monitor`, and saves their state."""

from __future__ import annotations

from collections import Counter
from typing import Any

from torch import Tensor

from xltrain import ConfigError
from xltrain.lightning import processes
from xltrain.lightning.state import TrainerState


def advance(trainer: TrainerState, interval: str, count: int, plateau: bool) -> None:
    """Step those of this kind that are due after `count` batches or epochs. With `plateau`, it is a collective."""
    for config in trainer.lr_scheduler_configs:
        if config.interval != interval or config.reduce_on_plateau != plateau or count % config.frequency:
            continue
        value = None
        if plateau:
            value = processes.broadcast(trainer.callback_metrics.get(config.monitor))
            if value is None:
                text = f"The plateau scheduler monitors {config.monitor!r}, which has not been logged yet."
                if config.strict:
                    known = ", ".join(trainer.callback_metrics) or "none"
                    raise ConfigError(f"{text} Log it, or monitor one of those that have been: {known}.")
                assert trainer.run is not None
                trainer.run.warn(f"{text} It is left as it is until then.")
                continue
        trainer.lightning_module.lr_scheduler_step(config.scheduler, value)


def state_dict(trainer: TrainerState) -> dict[str, Any]:
    return {
        "schedulers": [_plain(each.scheduler.state_dict()) for each in trainer.lr_scheduler_configs],
        "learning_rates": [group["lr"] for each in trainer.optimizers for group in each.param_groups],
    }


def load_state_dict(trainer: TrainerState, state: dict[str, Any]) -> None:
    if len(state["schedulers"]) != len(trainer.lr_scheduler_configs):
        raise ConfigError(
            f"The checkpoint has {len(state['schedulers'])} schedulers, but configure_optimizers gives "
            f"{len(trainer.lr_scheduler_configs)}. Go back to those, or take the weights alone."
        )
    for config, saved in zip(trainer.lr_scheduler_configs, state["schedulers"], strict=True):
        config.scheduler.load_state_dict(_merged(config.scheduler.state_dict(), saved))
    groups = [group for each in trainer.optimizers for group in each.param_groups]
    if state["schedulers"] and [group["lr"] for group in groups] != state["learning_rates"]:
        assert trainer.run is not None
        trainer.run.warn("The module's scheduler carries on with the checkpoint's learning rates, as in Lightning.")
        for group, rate in zip(groups, state["learning_rates"], strict=True):
            group["lr"] = rate


def _plain(state: Any) -> Any:
    """A scheduler's state with None for its functions and other objects, which `configure_optimizers` makes again."""
    if isinstance(state, (Counter, int, float, str, Tensor)):
        return state
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return type(state)(map(_plain, state)) if type(state) in (list, tuple) else None


def _merged(built: Any, saved: Any) -> Any:
    """Undo `_plain`, from the state of a scheduler that has just been built."""
    if type(saved) is dict and isinstance(built, dict):
        return {key: _merged(built.get(key), value) for key, value in saved.items()}
    if type(saved) is list and isinstance(built, list) and len(built) == len(saved):
        return list(map(_merged, built, saved))
    return built if saved is None else saved
