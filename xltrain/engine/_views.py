"""A fit's model as others must see it: validation, checkpoints, and the user at the end.

That differs from the weights being trained where processes have buffers of their own, where an optimizer has an eval
mode, and where a callback has evaluation weights. All processes must call each method together.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from xltrain.distributed._base import Strategy
from xltrain.engine.step._optimizers import Modes


class Views:
    def __init__(self, strategy: Strategy, modes: Modes, stand_ins: Callable[[], dict[str, Tensor]]) -> None:
        self._strategy = strategy
        self._weights = strategy.weights
        self._modes = modes
        self._stand_ins = stand_ins

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        """Lend the task the weights that are validated."""
        stand_ins = self._stand_ins()
        weights = stand_ins | self._strategy.synced_buffers(stand_ins)
        with self._modes.evaluating(), self._weights.swapped(weights):
            yield

    def model(self) -> dict[str, Any]:
        """The task's `state_dict`, as a checkpoint has it."""
        model = self._weights.state_dict()
        if self._modes.switched:
            with self._modes.evaluating():
                model.update({name: value.detach().clone() for name, value in self._modes.among(model).items()})
        model.update(self._strategy.synced_buffers())
        return model

    def trained_weights(self) -> dict[str, Tensor]:
        """The weights that training goes on from, where `model` has others."""
        if not self._modes.switched:
            return {}
        return self._modes.among(self._weights.state_dict())

    def evaluation_weights(self) -> dict[str, Tensor]:
        """What validation puts in the place of some of `model`."""
        stand_ins = self._stand_ins()
        agreed = self._strategy.synced_buffers(stand_ins)
        return {name: agreed.get(name, value) for name, value in stand_ins.items()}

    def settle(self) -> None:
        """Leave the task with `model`, on every process."""
        self._modes.eval()
        self._weights.assign(self._strategy.synced_buffers())
