"""Sums weighted gradients over a window's batches, and over the processes."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from xltrain.accel._base import Loaded, Scalar
from xltrain.engine._session import Session
from xltrain.engine._shortcuts import backward

Forward = Callable[[Any, int | None], tuple[Tensor, Scalar, Scalar]]
"""From a batch and its size to the loss, the loss's value and its weight."""


class Scaling:
    """fp16's loss scaler. Weights count in units of the first one, or a sum over many tokens would overflow."""

    def __init__(self, session: Session) -> None:
        self.scaler = torch.amp.GradScaler(session.run.device.type)
        # The scale is made on first use, and a process that idles from the start needs it too.
        self.scaler.scale(torch.zeros((), device=session.run.device))
        self.unit: float | None = None
        self._peers = session.peers

    def relative(self, weight: Scalar) -> Scalar:
        if self.unit is None:
            self.unit = max(self._peers.gather(float(weight))) or 1.0
        return weight / self.unit


class Local:
    """Gradients of one process's batches. On XLA, those are every host's."""

    def __init__(self, forward: Forward, only_own: bool, scaling: Scaling | None) -> None:
        self._forward = forward
        self._only_own = only_own
        self._scaling = scaling

    def backward(self, batches: Loaded, params: list[Tensor]) -> tuple[Scalar, Scalar]:
        """Fill the gradients. Gives what to divide them by, and a number that is finite if the losses were."""
        inputs = [param for param in params if param.requires_grad] if self._only_own else None
        total: Scalar = 0
        losses: Scalar = 0.0
        for batch, size in batches:
            loss, value, weight = self._forward(batch, size)
            if len(batches) == 1 and self._scaling is None and not isinstance(weight, Tensor) and weight:
                backward(loss, inputs)
                return 1, value
            objective, weight = self._weighted(loss, weight)
            if objective is not None:
                backward(objective, inputs)
                total, losses = total + weight, losses + value
        return total, losses

    def _weighted(self, loss: Tensor | None, weight: Scalar) -> tuple[Tensor | None, Scalar]:
        if self._scaling is not None:
            weight = self._scaling.relative(weight)
        if loss is None or not (isinstance(weight, Tensor) or weight):
            return None, 0
        summed = (loss if loss.dtype == torch.float64 else loss.float()) * weight
        return summed if self._scaling is None else self._scaling.scaler.scale(summed), weight

    def close(self) -> None:
        """Leave the task as it can be trained again."""


class _Anchored(nn.Module):
    """What DDP wraps: the parameters to train, no buffers, and an anchor whose gradient is the weight.

    The weight thus travels with the gradients, and a process with no batch still has something to send.
    """

    def __init__(self, params: Sequence[Tensor]) -> None:
        super().__init__()
        self.params = nn.ParameterList(params)
        dtype = torch.float64 if params[0].dtype == torch.float64 else torch.float32
        self.anchor = nn.Parameter(torch.zeros((), dtype=dtype, device=params[0].device))

    def forward(self, compute: Callable[[], tuple[Tensor | None, Scalar]]) -> Tensor:
        objective, weight = compute()
        carried = self.anchor * weight
        return carried if objective is None else objective.reshape(()) + carried


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    """After its first forward pass, DDP's C++ advises turning off a flag that is the engine's, not the user's."""
    kept = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


class Distributed(Local):
    """Gradients of all processes' batches, exchanged once a window."""

    def __init__(self, forward: Forward, only_own: bool, scaling: Scaling | None, session: Session, group: Any) -> None:
        super().__init__(forward, only_own, scaling)
        self._session = session
        self._group = group
        self._trained: list[int] = []
        self._advised = False

    def backward(self, batches: Loaded, params: list[Tensor]) -> tuple[Scalar, Scalar]:
        params = [param for param in params if param.requires_grad]
        if not params:
            return 0, 0.0
        with self._session.peers.explaining():
            if self._trained != list(map(id, params)):  # A callback may freeze or thaw parameters.
                self._wrap(params)
            anchor = self._ddp.module.anchor
            inputs = [*params, anchor] if self._only_own else None
            for at, item in enumerate(batches or [None], start=1):  # type: ignore[list-item]
                with self._ddp.no_sync() if at < len(batches) else contextlib.nullcontext():
                    with contextlib.ExitStack() as after_step:
                        objective = self._ddp(functools.partial(self._compute, item, after_step))
                    objective.backward(inputs=inputs)
        total, anchor.grad = self._session.accel._keep(anchor.grad), None
        return total, total

    def _compute(
        self, item: tuple[Any, int | None] | None, after_step: contextlib.ExitStack
    ) -> tuple[Tensor | None, Scalar]:
        loss, value, weight = (None, 0.0, 0) if item is None else self._forward(*item)
        objective, weight = self._weighted(loss, weight)
        if not self._advised and objective is not None and self._ddp.require_backward_grad_sync:
            self._advised = True
            after_step.enter_context(_without_stderr())
        # A loss that is not finite spoils the total weight, which is how every process learns of it.
        return objective, 0 if objective is None else weight + 0 * value

    def _wrap(self, params: list[Tensor]) -> None:
        self._trained = list(map(id, params))
        self.close()
        self._ddp = DistributedDataParallel(
            _Anchored(params), process_group=self._group, find_unused_parameters=True, gradient_as_bucket_view=True
        )

    def close(self) -> None:
        if ddp := vars(self).pop("_ddp", None):
            ddp._remove_autograd_hooks()
