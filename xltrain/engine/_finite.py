"""The guard against NaN and infinity."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from xltrain.accel._base import Scalar
from xltrain.engine._session import Session
from xltrain.engine._tally import MOST_PENDING, on_host
from xltrain.errors import NonFiniteError

_REMEDY = 'Lower the learning rate, set gradient_clip_val, or check the data; nonfinite="skip" leaves such steps out.'


def _non_finite(weights: Mapping[str, Any]) -> set[str]:
    floats = {name: value for name, value in weights.items() if isinstance(value, Tensor) and value.is_floating_point()}
    # A finite sum clears a tensor at a fraction of the cost of looking at each element.
    return {name for name, value in floats.items() if not value.sum().isfinite() and not torch.isfinite(value).all()}


class FiniteGuard:
    """Judges each update by its loss and gradient norm: at once on the host, by the next log on a device."""

    def __init__(self, session: Session) -> None:
        self.skipping = session.settings.nonfinite == "skip"
        self.skipped = 0
        self._session = session
        self._scaled = session.settings.precision == "fp16"
        self._last_skipped = 0
        self._pending: list[tuple[int, str, Scalar, Scalar]] = []
        self._exempt: set[str] = set()

    def exempt_present(self) -> None:
        """Accept the infinities that the task starts with, such as masks."""
        for name, value in self._session.task.state_dict().items():
            if isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value):
                (copy,) = [value] if value.is_cpu else self._session.accel._to_host([value])
                if _non_finite({name: copy}) and not copy.isnan().any():
                    self._exempt.add(name)

    def is_bad(self, step: int, phase: str, loss: Scalar, norm: Scalar) -> bool | Tensor:
        """Whether the update must be left out. Unless such steps are skipped, a bad one raises instead."""
        if isinstance(loss, Tensor) or isinstance(norm, Tensor):
            self._pending.append((step, phase, loss, norm))
            if len(self._pending) >= MOST_PENDING:
                self.check()
            # Under fp16, gradients that overflow are the loss scaler's business.
            return self.skipping and ~torch.as_tensor(loss if self._scaled else loss * 0 + norm).isfinite()
        if math.isfinite(loss) and (self._scaled or math.isfinite(norm)):
            return False
        what = ("a gradient" if math.isfinite(loss) else "the loss") + (f" of phase {phase}" if phase else "")
        if not self.skipping:
            raise NonFiniteError(f"At step {step}, {what} is NaN or infinite. No such weights were saved. {_REMEDY}")
        self.skipped += step != self._last_skipped
        self._last_skipped = step
        self._session.console.warn(
            "skipped",
            f"At step {step}, {what} is NaN or infinite. Such steps are skipped, and counted in train/skipped_steps.",
        )
        return True

    def check(self) -> None:
        """Judge the updates whose figures were still on the device."""
        pending, self._pending = self._pending, []
        if pending:
            values = iter(on_host(self._session.accel, [value for entry in pending for value in entry[2:]]))
            for step, phase, _, _ in pending:
                self.is_bad(step, phase, next(values), next(values))

    def check_weights(self, weights: Mapping[str, Any]) -> None:
        if spoiled := sorted(_non_finite(weights) - self._exempt):
            raise NonFiniteError(
                f"After step {self._session.run.step}, {spoiled[0]} holds NaN or infinite values, so the weights were "
                "not saved. Lower the learning rate, or check the data."
            )
