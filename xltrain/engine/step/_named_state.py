"""An optimizer's state by its parameters' names, as format 2 has it, and back by their places."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from xltrain._utils.weight_names import uncompiled_name
from xltrain.errors import ConfigError


def _names(optimizer: Optimizer, task: nn.Module) -> list[list[str]]:
    """For each group. A parameter that is not the task's goes by its place."""
    names: dict[Tensor, str] = {param: uncompiled_name(name) for name, param in task.named_parameters()}
    return [
        [names.get(param, f"#{number}.{at}") for at, param in enumerate(group["params"])]
        for number, group in enumerate(optimizer.param_groups)
    ]


def by_name(saved: dict[str, Any], optimizer: Optimizer, task: nn.Module) -> dict[str, Any]:
    """`saved` is the optimizer's `state_dict`."""
    names: dict[Any, Any] = {}
    for group, own in zip(saved["param_groups"], _names(optimizer, task), strict=True):
        names.update(zip(group["params"], own, strict=True))
    return {
        **saved,
        "state": {names.get(key, key): value for key, value in saved["state"].items()},
        "param_groups": [
            {**group, "params": [names[key] for key in group["params"]]} for group in saved["param_groups"]
        ],
    }


def by_place(saved: dict[str, Any], optimizer: Optimizer, task: nn.Module) -> dict[str, Any]:
    """The reverse, for an optimizer that may list its parameters in another order. A state by place stays as it is."""
    groups = [list(group["params"]) for group in saved["param_groups"]]
    if not any(isinstance(key, str) for group in groups for key in group):
        return saved
    for at, own in enumerate(_names(optimizer, task)[: len(groups)]):
        if set(own) != set(groups[at]):
            raise ConfigError(
                f"{min(set(own) ^ set(groups[at]))} is in group {at} of only one of the checkpoint's optimizer and "
                "this run's. Go back to that optimizer, or use init in place of resume to take the weights alone."
            )
        groups[at] = own
    places = {name: place for place, name in enumerate(name for group in groups for name in group)}
    return {
        **saved,
        "state": {places.get(key, key): value for key, value in saved["state"].items()},
        "param_groups": [
            {**group, "params": [places[name] for name in names]}
            for group, names in zip(saved["param_groups"], groups, strict=True)
        ],
    }
