"""`checkpoint=average`: the mean of several checkpoints' weights."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from xltrain._utils.weight_names import match_names
from xltrain.errors import ConfigError


def averaged(best: dict[str, Any], others: Iterator[dict[str, Any]]) -> dict[str, Any]:
    """A state of weights alone. What has no mean, such as a count, is the best's. One of `others` is held at a time."""
    model = copy.copy(best["model"])
    sums = {
        name: value.to(torch.promote_types(value.dtype, torch.float64), copy=True)
        for name, value in model.items()
        if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
    }
    steps = [best.get("step")]
    for state in others:
        if state.get("step") in steps or _criterion(state) != _criterion(best):
            continue
        weights = match_names(state["model"], model)
        if weights.keys() != model.keys() or any(weights[name].shape != sums[name].shape for name in sums):
            raise ConfigError(
                f"The checkpoints of steps {steps[0]} and {state.get('step')} hold different weights, as they do under "
                "save_frozen=false once a layer has thawed, so they have no average. Use checkpoint=best."
            )
        for name, total in sums.items():
            total += weights[name]
        steps.append(state.get("step"))
    model.update({name: (total / len(steps)).to(model[name].dtype) for name, total in sums.items()})
    kept: dict[str, Any] = {key: best[key] for key in ("step", "epoch", "frozen") if key in best}
    return {**kept, "model": model, "averaged": steps}


def _criterion(state: dict[str, Any]) -> dict[str, Any]:
    """What the checkpoint was chosen by: the metric, its mode and its data."""
    return {**(state.get("best") or {}), "value": None}
