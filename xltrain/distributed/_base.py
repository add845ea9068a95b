"""All that the engine asks about a model that may be spread over processes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from xltrain._utils import serialization
from xltrain._utils.digests import digest
from xltrain._utils.parameters import refuse_lazy_modules
from xltrain.accel import Accelerator, OptimizerStep, Scalar
from xltrain.distributed._gradients import Batches, Forward, GradientAccumulator, LossScaler
from xltrain.distributed._weights import Weights
from xltrain.distributed.comm import Communicator


class Strategy:
    """One process, with the whole model. Subclasses override what sharing it changes.

    All processes must call each method together. The engine touches the task's weights through `weights` alone.
    """

    is_sharded = False
    """Whether this is `parallel=fsdp`, under which checkpoints are written and read in pieces."""

    def __init__(self, task: nn.Module, accel: Accelerator, comm: Communicator) -> None:
        self.weights = Weights(task, accel)
        self.step_comm = comm
        """The processes whose steps see different batches, so that their metrics must be combined."""
        self.devices = comm.world_size
        self.batches_trained = 0
        """How many batches this process has read and trained on."""
        self._task = task
        self._accel = accel
        self._comm = comm

    def to_device(self) -> None:
        """Put this process's share of the model on its device."""
        self._accel.place(self._task)

    def describe(self) -> str:
        """A line on how the placed model is shared."""
        return "parallel: replicate"

    def broadcast_weights(self) -> None:
        """Start all processes from the same weights, however each seeded its model."""
        if self._comm.world_size == 1:
            return
        refuse_lazy_modules(self._task, "Several processes need")
        weights = self.weights.on_host()
        if len(set(self._comm.all_gather(digest(weights)))) > 1:
            self.weights.load(serialization.unpack(self._comm.broadcast(weights)), "Rank 0's task")

    def prepare_step(self, step: Callable[[Any], Any], precision: str, compile: bool | str) -> Callable[[Any], Any]:
        """The function to call in place of one of the task's steps."""
        return self._accel.prepare(step, precision, compile)

    def batches_to_device(self, batches: list[Any], sizes: list[int | None], same_shapes: bool) -> Batches:
        """What this process computes on in a step, given the batches that it has read, which may be none.

        A process that cannot idle may be given batches of the others.
        """
        return list(zip(self._accel.send(batches), sizes, strict=True))

    def local_outputs(self, outputs: list[Any]) -> list[Any]:
        """Of the outputs for what `send` last gave, those that belong to this process's own batches."""
        return outputs

    def gradient_accumulator(self, forward: Forward, only_own: bool, scaling: LossScaler | None) -> GradientAccumulator:
        """What runs one phase's backward passes. With `only_own`, other parameters than the phase's get nothing."""
        return GradientAccumulator(forward, only_own, scaling)

    def stepper(self, optimizer: Optimizer, must_hold: bool, fuse: bool) -> OptimizerStep:
        """As `Accelerator.stepper`. It refuses an optimizer that would go wrong on this process's share."""
        return self._accel.stepper(optimizer, must_hold=must_hold, fuse=fuse)

    def local_grads(self, grads: list[Tensor]) -> list[Tensor]:
        """Plain tensors through which this process's share of the gradients can be measured and scaled."""
        return grads

    def grad_norm(self, grads: list[Tensor]) -> Scalar:
        """The norm of the whole gradient, of which this process holds `grads`."""
        return self._accel.norm(grads)

    def synced_buffers(self, stand_ins: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """The buffers that this process must take for all to evaluate and save the same model.

        Where `stand_ins` has a buffer's name, that value counts as the buffer.
        """
        return {}

    def local_buffers(self) -> dict[str, Tensor]:
        """The buffers that may differ from the agreed ones, and that a resumed process needs back."""
        return {}

    def close(self, error: BaseException | None) -> None:
        """End the run. After an `error` of this process alone, the others must not be left waiting."""
