"""An exponential moving average of the weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from xltrain import _lazy
from xltrain.engine._session import Builtin, session_of
from xltrain.errors import ConfigError
from xltrain.hooks import Run


class EMA(Builtin):
    """After each step, `average = decay * average + (1 - decay) * weights`, starting from the first weights.

    Validation and `best.pt` use the averages. The task, and `last.pt`, keep the trained weights.
    """

    def __init__(self, decay: float) -> None:
        if isinstance(decay, bool) or not isinstance(decay, (int, float)) or not 0 <= decay < 1:
            raise ConfigError(f"decay={decay!r} must be at least 0 and below 1. Try decay=0.999.")
        self.decay = decay
        self._weights: dict[str, Tensor] = {}
        self._averages: dict[str, Tensor] = {}
        self._aliases: dict[str, str] = {}

    def on_start(self, run: Run) -> None:
        if run.stage != "train":
            return
        _lazy.refuse(run.task, "EMA needs")
        trained = {id(param) for each in run.optimizers for group in each.param_groups for param in group["params"]}
        entries = run.task.state_dict(keep_vars=True).items()
        params = {name: each for name, each in entries if id(each) in trained and each.is_floating_point()}
        first_names = {id(param): name for name, param in reversed(params.items())}
        self._aliases = {name: first_names[id(param)] for name, param in params.items()}
        self._weights = {name: params[name] for name in self._aliases.values()}
        # In half precision, a small step of the average would round to nothing.
        self._averages = {
            name: param.detach().to(torch.promote_types(param.dtype, torch.float32), copy=True)
            for name, param in self._weights.items()
        }
        session_of(run).accel._flush()

    @torch.no_grad()
    def _on_update(self, run: Run) -> None:
        averages = list(self._averages.values())
        weights = [weight.to(average.dtype) for weight, average in zip(self._weights.values(), averages, strict=True)]
        torch._foreach_lerp_(averages, weights, 1 - self.decay)

    def _evaluation_weights(self) -> dict[str, Tensor]:
        return {alias: self._averages[name] for alias, name in self._aliases.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"averages": self._averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._averages.keys() & state["averages"].keys():
            self._averages[name] = state["averages"][name].to(self._averages[name].device)
