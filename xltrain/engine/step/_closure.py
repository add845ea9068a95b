"""The update of an optimizer that computes the loss by itself, several times a step, as LBFGS does."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from xltrain.accel import Accelerator, Scalar
from xltrain.distributed._gradients import Batches
from xltrain.engine.step._finite import must_leave_out
from xltrain.engine.step._optimizers import params_of
from xltrain.engine.step._update import Outcome, Update
from xltrain.errors import ConfigError
from xltrain.settings import Settings


class _Spoiled(Exception):
    """Breaks off the optimizer's step."""


def check_possible(optimizer: Optimizer, settings: Settings, accel: Accelerator) -> None:
    obstacles = {
        "precision=fp16 may have to drop any of those gradients. Use precision=bf16": settings.precision == "fp16",
        "nonfinite=skip could not undo half of a step. Use nonfinite=stop": settings.nonfinite == "skip",
        f"{accel.kind} would compile each of them anew. Use accel=cpu or accel=gpu": accel.one_program,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise ConfigError(
                f"{type(optimizer).__name__} needs a closure, and so several backward passes in a step, but "
                f"{obstacle}, or another optimizer."
            )


class ClosureUpdate(Update):
    """The closure runs all of the step's batches on all processes. The metrics are those of its first call."""

    _loss_sum = _weight_sum = 0.0

    def apply(self, batches: Batches) -> Outcome | None:
        params = params_of(self.phase.optimizer)
        outcomes: list[Outcome | None] = []

        def closure() -> Tensor:
            self._clear(params)
            self._loss_sum = self._weight_sum = 0.0
            figures_before = len(self._figures.values)
            with torch.enable_grad():
                outcome, _, _ = self._final_gradients(batches, params)
            if outcomes:
                del self._figures.values[figures_before:]
            outcomes.append(outcome)
            if outcome is None:
                self._clear(params)
            elif must_leave_out(float(outcome[0]), float(outcome[1]), skipping=False, scaled=False):
                outcomes[0] = outcome
                raise _Spoiled
            return self._mean_loss()

        with contextlib.suppress(_Spoiled):
            self.phase.optimizer.step(closure)  # type: ignore[arg-type]
        self._clear(params)
        return next(iter(outcomes), None)

    def _forward(self, batch: Any, size: int | None) -> tuple[Tensor, Scalar, Scalar]:
        loss, value, weight = super()._forward(batch, size)
        if weight:
            self._loss_sum += float(value) * float(weight)
            self._weight_sum += float(weight)
        return loss, value, weight

    def _mean_loss(self) -> Tensor:
        losses, weights = zip(*self._strategy.step_comm.all_gather((self._loss_sum, self._weight_sum)), strict=True)
        return torch.tensor(sum(losses) / (sum(weights) or 1), dtype=torch.float64)
