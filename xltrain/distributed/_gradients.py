"""Sums weighted gradients over a window's batches.

It uses torch's private names, as a shortcut around the Python wrappers of `backward`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from xltrain.accel import Scalar
from xltrain.accel._shortcuts import private
from xltrain.distributed.comm import Communicator

Batches = list[tuple[Any, int | None]]
"""Batches on the device, each with its size."""

Forward = Callable[[Any, int | None], tuple[Tensor, Scalar, Scalar]]
"""From a batch and its size to the loss, the loss's value and its weight."""


def zeroed_if(flag: Tensor, grad: Tensor | None) -> Tensor | None:
    """`grad`, or zeros if `flag` is true, without reading that on the host."""
    if grad is None:
        return None
    if grad.is_sparse:
        grad = grad.coalesce()
        grad.values().masked_fill_(flag, 0)
        return grad
    return grad.masked_fill(flag, 0)


class LossScaler:
    """fp16's loss scaler. Weights count in units of the first one, or a sum over many tokens would overflow."""

    def __init__(self, device: torch.device, comm: Communicator) -> None:
        self.scaler = torch.amp.GradScaler(device.type)
        # The scale is made on first use, and a process that idles from the start needs it too.
        self.scaler.scale(torch.zeros((), device=device))
        self._unit: float | None = None
        self._comm = comm

    def relative(self, weight: Scalar) -> Scalar:
        if self._unit is None:
            self._unit = max(self._comm.all_gather(float(weight))) or 1.0
        return weight / self._unit

    def state_dict(self) -> dict[str, Any]:
        return {"scaler": self.scaler.state_dict(), "unit": self._unit}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scaler.load_state_dict(state["scaler"])
        self._unit = state["unit"]


class GradientAccumulator:
    """Gradients of one process's batches. On XLA, those are every host's."""

    def __init__(self, forward: Forward, only_own: bool, scaling: LossScaler | None) -> None:
        self._forward = forward
        self._only_own = only_own
        self._scaling = scaling
        self._run_backward = private("torch.autograd.graph:_engine_run_backward")
        # That wrapper hands the Python context to a device's thread, and the CPU's backward pass has none.
        self._run_on_this_thread = private("torch.autograd:Variable._execution_engine.run_backward")
        self._one = torch.ones((), dtype=torch.float32, device="cpu")

    def compute(self, batches: Batches, params: list[Tensor]) -> tuple[Scalar, Scalar]:
        """Fill the gradients. Gives what to divide them by, and a number that is finite if the losses were.

        A divisor of 0 says that nothing was learnt, and the gradients may then be NaN. A bool tensor is 0 or 1.
        """
        total: Scalar = 0
        losses: Scalar = 0.0
        for batch, size in batches:
            loss, value, weight = self._forward(batch, size)
            if len(batches) == 1 and self._scaling is None and (isinstance(weight, Tensor) or weight):
                self._backward(loss, params)
                return weight != 0, value
            objective, weight = self._weighted(loss, weight)
            if objective is not None:
                self._masked_backward(objective, weight, params)
                total, losses = total + weight, losses + value
        return total, losses

    def close(self) -> None:
        """Leave the task as it can be trained again."""

    def _weighted(self, loss: Tensor | None, weight: Scalar) -> tuple[Tensor | None, Scalar]:
        """The loss as a sum over its items, and their weight; or None, if it is known to add nothing."""
        if self._scaling is not None:
            weight = self._scaling.relative(weight)
        if loss is None or not (isinstance(weight, Tensor) or weight):
            return None, 0
        if loss.dtype != torch.float64:
            loss = loss.float()
        if self._scaling is not None:
            return self._scaling.scaler.scale(loss * weight), weight
        return loss * weight, weight

    def _masked_backward(self, loss: Tensor, weight: Scalar, params: list[Tensor]) -> None:
        """A backward pass that adds nothing if `weight` is 0. Multiplying by 0 would leave a NaN as it is."""
        if not isinstance(weight, Tensor):
            self._backward(loss, params)
            return
        mask = functools.partial(zeroed_if, weight == 0)
        hooks = [param.register_hook(mask) for param in params if param.requires_grad]
        try:
            self._backward(loss, params)
        finally:
            for hook in hooks:
                hook.remove()

    def _backward(self, loss: Tensor, params: list[Tensor]) -> None:
        if self._only_own:
            loss.backward(inputs=[param for param in params if param.requires_grad])
        elif self._run_backward and type(loss) is Tensor and loss.requires_grad and loss.is_floating_point():
            run, seed = self._run_on_this_thread, self._one
            # A custom backward function may have changed the last seed in place.
            if not (run and loss.is_cpu and loss.dtype is seed.dtype and not loss.ndim) or seed._version:
                run, seed = self._run_backward, torch.ones_like(loss)
            run((loss,), (seed,), False, False, (), True, True)
        else:
            loss.backward()
