"""The guard against NaN and infinity."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from xltrain.accel import Accelerator, Scalar
from xltrain.engine.metrics._tally import MOST_PENDING, on_host
from xltrain.errors import NonFiniteError

_REMEDY = 'Lower the learning rate, set gradient_clip_val, or check the data; nonfinite="skip" leaves such steps out.'

NO_NORM = -math.inf
"""Stands for the gradient norm of a step whose whole weight was 0 on a device. It is neither logged nor an error."""


def _non_finite(weights: Mapping[str, Any]) -> set[str]:
    floats = {name: value for name, value in weights.items() if isinstance(value, Tensor) and value.is_floating_point()}
    # A finite sum clears a tensor at a fraction of the cost of looking at each element.
    return {name for name, value in floats.items() if not value.sum().isfinite() and not torch.isfinite(value).all()}


def must_leave_out(loss: Scalar, norm: Scalar, skipping: bool, scaled: bool) -> bool | Tensor:
    """Whether an update is spoiled. On a device that is a flag, or unless `skipping`, False until the next check.

    Under fp16 (`scaled`), gradients that overflow are the loss scaler's business.
    """
    if not (isinstance(loss, Tensor) or isinstance(norm, Tensor)):
        return not (math.isfinite(loss) and (scaled or math.isfinite(norm)))
    if not skipping:
        return False
    if scaled:
        return ~torch.as_tensor(loss).isfinite()
    return ~torch.as_tensor(loss * 0 + norm).isfinite()


class FiniteGuard:
    """Stops the run at a spoiled update, or counts it: at once on the host, by the next log on a device."""

    def __init__(self, skipping: bool, scaled: bool, accel: Accelerator, warn: Callable[[str, str], None]) -> None:
        self.skipping = skipping
        self.skipped = 0
        self._scaled = scaled
        self._accel = accel
        self._warn = warn
        self._last_skipped = 0
        self._pending: list[tuple[int, str, Scalar, Scalar]] = []
        self._exempt: set[str] = set()

    def exempt(self, weights: Mapping[str, Any]) -> None:
        """Accept the infinities that the task starts with, such as masks."""
        for name, value in weights.items():
            if not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value):
                continue
            if not value.is_cpu:
                (value,) = self._accel.to_host([value])
            if _non_finite({name: value.detach()}) and not value.isnan().any():
                self._exempt.add(name)

    def judge(self, step: int, phase: str, loss: Scalar, norm: Scalar) -> None:
        if isinstance(loss, Tensor) or isinstance(norm, Tensor):
            self._pending.append((step, phase, loss, norm))
            if len(self._pending) >= MOST_PENDING:
                self.check()
        elif not math.isfinite(loss):
            self._spoiled(step, phase, "the loss")
        elif not (self._scaled or math.isfinite(norm) or norm == NO_NORM):
            self._spoiled(step, phase, "a gradient")

    def check(self) -> None:
        """Judge the updates whose figures were still on the device."""
        pending, self._pending = self._pending, []
        if pending:
            values = iter(on_host(self._accel, [value for entry in pending for value in entry[2:]]))
            for step, phase, _, _ in pending:
                self.judge(step, phase, next(values), next(values))

    def check_weights(self, step: int, weights: Mapping[str, Any]) -> None:
        spoiled = _non_finite(weights) - self._exempt
        if spoiled:
            raise NonFiniteError(
                f"After step {step}, {min(spoiled)} holds NaN or infinite values, so the weights were not saved. "
                "Lower the learning rate, or check the data."
            )

    def _spoiled(self, step: int, phase: str, what: str) -> None:
        if phase:
            what = f"{what} of phase {phase}"
        if not self.skipping:
            raise NonFiniteError(f"At step {step}, {what} is NaN or infinite. No such weights were saved. {_REMEDY}")
        self.skipped += step != self._last_skipped
        self._last_skipped = step
        self._warn(
            "skipped",
            f"At step {step}, {what} is NaN or infinite. Such steps are skipped, and counted in train/skipped_steps.",
        )
