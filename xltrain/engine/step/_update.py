"""The tensor work of one phase of a step: forward, backward, the mean, clipping and the optimizer.

Nothing here counts, logs or reads a device. What it finds, it leaves in `Figures` and in its `Outcome`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xltrain.accel import OptimizerStep, Scalar
from xltrain.distributed._base import Strategy
from xltrain.distributed._gradients import Batches, LossScaler
from xltrain.engine.metrics._figures import Figures
from xltrain.engine.step._finite import NO_NORM, must_leave_out
from xltrain.engine.step._optimizers import params_of
from xltrain.errors import ConfigError
from xltrain.task import Phase

Outcome = tuple[Scalar, Scalar]
"""A number that is finite if the losses were, and the gradient's norm before clipping."""


def _in_place(name: str) -> Callable[[list[Tensor], Scalar], object]:
    """An operator on each of a list of tensors: by torch's private name for that, or one by one if it has gone."""

    def one_by_one(tensors: list[Tensor], other: Scalar) -> None:
        for tensor in tensors:
            getattr(tensor, name)(other)

    return getattr(torch, f"_foreach_{name}", one_by_one)


_divide, _multiply = _in_place("div_"), _in_place("mul_")


def _reason_to_hold(empty: Tensor | None, bad: bool | Tensor) -> Tensor | None:
    """A flag on the device that cancels the update, or None if the host knows that it goes ahead."""
    if not isinstance(bad, Tensor):
        return empty
    return bad if empty is None else empty | bad


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What holds for the updates of all phases."""

    clip: float | None
    skipping: bool
    sparse: bool
    scaling: LossScaler | None
    before_update: Callable[[], None] | None
    untrained: list[Tensor]
    """Parameters that get gradients, but belong to no optimizer."""


class Update:
    """One phase at work. `step` is its function, ready for the device, and `optimizer_step` its optimizer's."""

    def __init__(
        self,
        phase: Phase,
        step: Callable[[Any], Any],
        optimizer_step: OptimizerStep,
        rules: Rules,
        strategy: Strategy,
        figures: Figures,
    ) -> None:
        self.phase = phase
        self.prefix = f"train/{phase.name}/" if phase.name else "train/"
        self._step = step
        self._optimizer_step = optimizer_step
        self._rules = rules
        self._strategy = strategy
        self._figures = figures
        self._has_weight = False
        """Whether the host knows of a batch of this step with a weight above 0."""
        self._gradients = strategy.gradient_accumulator(self._forward, bool(phase.name), rules.scaling)

    def apply(self, batches: Batches) -> Outcome | None:
        """Update the weights from `batches`. None says that the host knows that there was nothing to learn from."""
        rules, params = self._rules, params_of(self.phase.optimizer)
        buffers = []
        if rules.skipping:  # A skipped step's forward pass has spoiled BatchNorm's statistics too.
            buffers = [(each.detach(), each.detach().clone()) for each in self._strategy.weights.buffers().values()]
        outcome, empty, bad = self._final_gradients(batches, params)
        if outcome is not None:
            self._step_optimizer(empty, bad, outcome[1])
            if bad is not False:
                for buffer, before in buffers:
                    buffer.copy_(before if bad is True else torch.where(bad, before, buffer))
        self._clear(params)
        return outcome

    def close(self) -> None:
        self._gradients.close()

    def _forward(self, batch: Any, size: int | None) -> tuple[Tensor, Scalar, Scalar]:
        out = self._step(batch)
        loss, value, weight = self._figures.add_step(self.prefix, out, size)
        if not isinstance(loss, Tensor) and (out is None or isinstance(weight, Tensor) or weight):
            raise ConfigError(
                f"The step's loss is {loss!r}, but training needs a tensor to differentiate. Return the loss "
                "tensor, or Out(None, weight=0) to pass over a batch."
            )
        if isinstance(weight, Tensor):
            # A mean over no items is NaN, and counts as 0. A negative weight, which the host would refuse, becomes NaN.
            value = torch.where(weight > 0, value, weight.sqrt())
        elif weight:
            self._has_weight = True
        return loss, value, weight

    def _final_gradients(
        self, batches: Batches, params: list[Tensor]
    ) -> tuple[Outcome | None, Tensor | None, bool | Tensor]:
        """Leave the clipped, weighted mean in each `grad`.

        Also gives whether the total weight is 0, if only the device knows; and whether the update is spoiled.
        """
        rules, self._has_weight = self._rules, False
        total, losses = self._gradients.compute(batches, params)
        grads = self._strategy.local_grads(_dense_gradients(params, rules.sparse))
        if not grads or not (isinstance(total, Tensor) or total):
            return None, None, False
        # A flag makes the host wait if the optimizer is not fused. Under fp16, all processes must take the same way.
        may_be_empty = not self._has_weight or rules.scaling is not None
        empty = total == 0 if may_be_empty and isinstance(total, Tensor) else None
        self._average(grads, total, empty, losses)
        norm = self._strategy.grad_norm(grads)
        bad = must_leave_out(losses, norm, rules.skipping, rules.scaling is not None)
        if empty is not None and isinstance(bad, Tensor):
            bad = bad & ~empty
        if bad is not True:
            if rules.clip:
                _clip(grads, rules.clip / (norm + 1e-6))
            if rules.before_update is not None:
                rules.before_update()
        if empty is not None:
            norm = torch.where(empty, NO_NORM, norm)
        return (losses, norm), empty, bad

    def _average(self, grads: list[Tensor], total: Scalar, empty: Tensor | None, losses: Scalar) -> None:
        scaling = self._rules.scaling
        if scaling is not None:
            total = total + 0 * losses  # The scaler skips a step only if it sees the gradients spoiled.
        if not isinstance(total, Tensor):
            if total != 1:
                _divide(grads, total)
        elif total.dtype != torch.bool:
            _divide(grads, total if empty is None else torch.where(empty, 1.0, total))
        elif empty is not None and self._rules.before_update is not None:
            for grad in grads:  # Only a hook would see the NaN of a step that is held.
                grad.masked_fill_(empty, 0)
        if scaling is not None:
            scaling.scaler.unscale_(self.phase.optimizer)

    def _step_optimizer(self, empty: Tensor | None, bad: bool | Tensor, norm: Scalar) -> None:
        scaling = self._rules.scaling
        if scaling is None:
            if bad is not True:
                self._optimizer_step(_reason_to_hold(empty, bad))
            return
        if empty is None:
            scaling.scaler.step(self.phase.optimizer)
        else:  # The scaler's own step would be held only by an overflow. `NO_NORM` is not finite either.
            self._optimizer_step(~torch.as_tensor(norm).isfinite())
        scaling.scaler.update()

    def _clear(self, params: list[Tensor]) -> None:
        for param in params:
            param.grad = None
        for param in self._rules.untrained:
            param.grad = None


def _dense_gradients(params: list[Tensor], sparse: bool) -> list[Tensor]:
    """Dense tensors through which the gradients, which may be `sparse`, can be measured and scaled."""
    grads = []
    for param in params:
        grad = param.grad
        if grad is None:
            continue
        if sparse and grad.is_sparse:
            param.grad = grad = grad.coalesce()
            grad = grad.values()
        grads.append(grad)
    return grads


def _clip(grads: list[Tensor], factor: Scalar) -> None:
    if isinstance(factor, Tensor):
        _multiply(grads, factor.clamp(max=1.0))
    elif factor < 1:
        _multiply(grads, factor)
