"""`optim.no_decay`: parameters that the optimizer's weight decay leaves alone."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from xltrain._utils.weight_names import names_matching
from xltrain.errors import ConfigError

_AUTO = "auto"
# Libraries' norms, such as LlamaRMSNorm, share no base class with torch's.
_NORM = re.compile(r"Norm(?![a-z])")


@dataclass(frozen=True)
class NoDecay:
    """An optimizer's factory, which the engine binds to the task whose parameters the patterns name."""

    factory: Callable[..., Optimizer]
    patterns: list[str]

    def __call__(self, task: nn.Module, params: list[Any], **changes: Any) -> Optimizer:
        spared = self._spared(task)
        groups = params if isinstance(params[0], dict) else [{"params": params}]
        optimizer = self.factory([part for group in groups for part in _split(group, spared)], **changes)
        if "weight_decay" not in optimizer.defaults:
            raise ConfigError(f"optim.no_decay is set, but {type(optimizer).__name__} has no weight_decay. Remove it.")
        return optimizer

    def _spared(self, task: nn.Module) -> set[int]:
        named = dict(task.named_parameters(remove_duplicate=False))
        names = names_matching("optim.no_decay", [each for each in self.patterns if each != _AUTO], named)
        if _AUTO in self.patterns:
            names |= {name for name in named if _is_bias_or_norm(task, name)}
        return {id(named[name]) for name in names}


def _is_bias_or_norm(task: nn.Module, name: str) -> bool:
    module, _, own = name.rpartition(".")
    kinds = type(task.get_submodule(module)).__mro__
    return "bias" in own.split("_") or any(_NORM.search(kind.__name__) for kind in kinds)


def _split(group: dict[str, Any], spared: set[int]) -> list[dict[str, Any]]:
    members = group["params"]
    if isinstance(members, nn.Parameter):
        members = [members]
    decayed, others = [], []
    for member in members:
        param = member[1] if isinstance(member, tuple) else member  # torch also takes (name, parameter).
        if id(param) in spared:
            others.append(member)
        else:
            decayed.append(member)
    parts = [{**group, "params": decayed}, {**group, "params": others, "weight_decay": 0.0}]
    return [part for part in parts if part["params"]] or [{**group, "params": []}]
