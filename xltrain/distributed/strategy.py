"""`Strategy`: all that the engine asks of a model that may be replicated or sharded over several devices.

The classes here are the single-process case, with plain gradient accumulation. `ddp`, `fsdp` and `spmd` subclass
them, and `strategy_factory` picks one for a run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from xltrain._compat.backward import make_backward
from xltrain._utils import serialization
from xltrain._utils.digests import digest
from xltrain._utils.parameters import refuse_lazy_modules
from xltrain.accel import Accelerator, Scalar, Stepper
from xltrain.distributed.collectives import StepCollectives
from xltrain.distributed.comm import Communicator
from xltrain.distributed.model_state import Weights

T = TypeVar("T")

Batches = list[tuple[Any, int | None]]
"""One step's micro-batches on the device, each with its number of samples if that is known."""

Forward = Callable[[Any, int | None], tuple[Tensor, Scalar, Scalar]]
"""Runs the task's step on a micro-batch of a given size. Returns the loss, its detached value and its weight."""


class Strategy:
    """One process with the whole model. Subclasses override what changes when the model is distributed.

    All ranks must call each method together.

    Attributes:
        weights: The engine's only way to read and write the task's parameters and buffers.
        step_comm: The processes whose steps see different batches, so that their metrics must be combined. That is
            the data-parallel group, except under SPMD, where each process's step sees the batches of all.
        collectives: What a step can ask of the other ranks: `run.gather`.
        devices: The number of devices that train.
        batches_trained: How many batches this process has read and trained on.
        is_sharded: Whether this is `parallel=fsdp`, under which checkpoints are written and read in shards.
        splits_step: Whether each result of the last `batches_to_device` runs as a graph of its own.
    """

    is_sharded = False
    splits_step = False

    def __init__(self, task: nn.Module, accel: Accelerator, comm: Communicator) -> None:
        self.weights = Weights(task, accel)
        self.step_comm = comm
        self.collectives = StepCollectives()
        self.devices = comm.world_size
        self.batches_trained = 0
        self._task = task
        self._accel = accel
        self._comm = comm

    def to_device(self) -> None:
        """Move the model, or this process's shard of it, to the device."""
        self._accel.place(self._task)

    def describe(self) -> str:
        """A line for the log on how the model is distributed. Call it after `to_device`."""
        return "parallel: replicate"

    def broadcast_weights(self) -> None:
        """Give every rank the weights of rank 0, however each has seeded its model."""
        if self._comm.world_size == 1:
            return
        refuse_lazy_modules(self._task, "Several processes need")
        weights = self.weights.on_host()
        if len(set(self._comm.all_gather(digest(weights)))) > 1:
            self.weights.load(serialization.unpack(self._comm.broadcast(weights)), "Rank 0's task")

    def prepare_step(self, step: Callable[[Any], Any], precision: str, compile: bool | str) -> Callable[[Any], Any]:
        """Wrap one of the task's step methods in autocast, compilation, and whatever else it needs to run here."""
        return self._accel.prepare(step, precision, compile)

    def batches_to_device(
        self, batches: list[Any], sizes: list[int | None], same_shapes: bool, counts: Sequence[int]
    ) -> Batches:
        """The micro-batches that this process computes on in a step, given those that it has read, which may be none.

        `counts` says how many batches each rank has read, and `same_shapes` whether they are joinable and of the same
        shapes. Under SPMD, where no process can idle, the result may include other ranks' batches.
        """
        return list(zip(self._accel.send(batches), sizes, strict=True))

    def run_forward_passes(self, forward: Callable[[Any, int | None], T], batches: Batches) -> list[T]:
        """In evaluation and prediction, what `forward` returns for each result of the last `batches_to_device`."""
        return [forward(batch, size) for batch, size in batches]

    def local_outputs(self, outputs: list[Any]) -> list[Any]:
        """Of the outputs for the last `batches_to_device`, those for the batches that this process has read."""
        return outputs

    def gradient_accumulator(
        self, forward: Forward, only_given_params: bool, loss_scaler: LossScaler | None
    ) -> GradientAccumulator:
        """The object that runs the forward and backward passes for one optimizer. See `GradientAccumulator`."""
        return GradientAccumulator(forward, only_given_params, loss_scaler)

    def stepper(self, optimizer: Optimizer, must_hold: bool, fuse: bool) -> Stepper:
        """As `Accelerator.stepper`. A sharded strategy refuses an optimizer that would be wrong on shards."""
        return self._accel.stepper(optimizer, must_hold=must_hold, fuse=fuse)

    def local_grads(self, grads: list[Tensor]) -> list[Tensor]:
        """This process's shards of the gradients, as plain tensors that can be scaled in place."""
        return grads

    def grad_norm(self, grads: list[Tensor]) -> Scalar:
        """The 2-norm of all `grads` together, however they are sharded."""
        return self._accel.norm(grads)

    def sum_over_ranks(self, values: Tensor) -> Tensor:
        """All-reduce a device tensor over `step_comm`, in place."""
        return values

    def synced_buffers(self, overrides: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """The buffers that this process must load so that all ranks evaluate and save the same model.

        `overrides` has values to use in place of the buffers of those names, such as an EMA's.
        """
        return {}

    def local_buffers(self) -> dict[str, Tensor]:
        """The buffers that may differ between ranks, as BatchNorm's do, and that each rank needs back on a resume."""
        return {}

    def close(self, error: BaseException | None) -> None:
        """End the run. After an `error` on this rank alone, the others must not be left waiting in a collective."""


class GradientAccumulator:
    """Accumulates the gradients of one step's micro-batches, each loss multiplied by its weight.

    A micro-batch's weight is the number of items that its loss is a mean over, such as samples or tokens. The caller
    divides by the total weight, so the result does not depend on how the samples were batched.

    Args:
        forward: Gives the loss of a micro-batch.
        only_given_params: Whether only the parameters that are passed to `compute` may get gradients, as with several
            optimizers.
        loss_scaler: Under fp16, the loss scaler.
    """

    def __init__(self, forward: Forward, only_given_params: bool, loss_scaler: LossScaler | None) -> None:
        self._forward = forward
        self._only_given_params = only_given_params
        self._loss_scaler = loss_scaler
        self._backward = make_backward()

    def compute(self, batches: Batches, params: list[Tensor]) -> tuple[Scalar, Scalar]:
        """Fill `.grad`. Returns what to divide the gradients by, and a number that is finite if all losses were.

        The divisor is the batches' total weight. If it is 0, the gradients may be NaN. It is a bool if they are a mean
        already and need no division: whether the weight is above 0.
        """
        total_weight: Scalar = 0
        loss_sum: Scalar = 0.0
        for batch, size in batches:
            loss, value, weight = self._forward(batch, size)
            if len(batches) == 1 and self._loss_scaler is None and (isinstance(weight, Tensor) or weight):
                # The weight of a single batch would cancel out.
                self._backward(loss, params if self._only_given_params else None)
                return weight != 0, value
            objective, weight = self._weighted_loss(loss, weight)
            if objective is not None:
                self._masked_backward(objective, weight, params)
                total_weight, loss_sum = total_weight + weight, loss_sum + value
        return total_weight, loss_sum

    def close(self) -> None:
        """Remove any hooks from the task's parameters."""

    def _weighted_loss(self, loss: Tensor | None, weight: Scalar) -> tuple[Tensor | None, Scalar]:
        """`loss * weight`, scaled under fp16, and the weight as it was applied. None if it is known to add nothing."""
        if self._loss_scaler is not None:
            weight = self._loss_scaler.relative(weight)
        if loss is None or not (isinstance(weight, Tensor) or weight):
            return None, 0
        if loss.dtype != torch.float64:
            loss = loss.float()
        if self._loss_scaler is not None:
            return self._loss_scaler.scaler.scale(loss * weight), weight
        return loss * weight, weight

    def _masked_backward(self, loss: Tensor, weight: Scalar, params: list[Tensor]) -> None:
        """A backward pass that adds nothing if a tensor `weight` is 0. Multiplying by 0 would leave a NaN as it is."""
        inputs = params if self._only_given_params else None
        if not isinstance(weight, Tensor):
            self._backward(loss, inputs)
            return
        mask = functools.partial(_zeroed_if, weight == 0)
        hooks = [param.register_hook(mask) for param in params if param.requires_grad]
        try:
            self._backward(loss, inputs)
        finally:
            for hook in hooks:
                hook.remove()


class LossScaler:
    """fp16's `GradScaler`, with the unit in which batch weights are counted.

    The unit is the first batch's weight. Without it, a loss that is summed over many tokens would overflow.
    """

    def __init__(self, device: torch.device, comm: Communicator) -> None:
        self.scaler = torch.amp.GradScaler(device.type)
        # The scale is created on first use, and a rank that has no batch from the start needs it too.
        self.scaler.scale(torch.zeros((), device=device))
        self._unit: float | None = None
        self._comm = comm

    def relative(self, weight: Scalar) -> Scalar:
        """`weight` in that unit. The first call is a collective, in which the ranks agree on the unit."""
        if self._unit is None:
            self._unit = max(self._comm.all_gather(float(weight))) or 1.0
        return weight / self._unit

    def state_dict(self) -> dict[str, Any]:
        return {"scaler": self.scaler.state_dict(), "unit": self._unit}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scaler.load_state_dict(state["scaler"])
        self._unit = state["unit"]


def _zeroed_if(condition: Tensor, grad: Tensor | None) -> Tensor | None:
    """`grad`, or zeros if `condition` is true, without a host-device synchronization."""
    if grad is None:
        return None
    if grad.is_sparse:
        grad = grad.coalesce()
        grad.values().masked_fill_(condition, 0)
        return grad
    return grad.masked_fill(condition, 0)
