"""Each process has batches of its own, and a share of the weights, their gradients and the optimizer's state."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer

from xltrain.accel import Accelerator, OptimizerStep, Scalar
from xltrain.accel._adam import is_plain_adam_group, params_of
from xltrain.distributed._blocks import find_blocks
from xltrain.distributed._gradients import Batches, Forward, GradientAccumulator, LossScaler
from xltrain.distributed._replicated import Replicated
from xltrain.distributed._split_weights import describe_split
from xltrain.distributed.comm import Communicator
from xltrain.distributed.fsdp._groups import groups_for
from xltrain.distributed.fsdp._lockstep import Units
from xltrain.distributed.fsdp._misuse import check_whole
from xltrain.distributed.fsdp._splitting import check_optimizer
from xltrain.distributed.fsdp._unit import Unit
from xltrain.distributed.fsdp._weights import RowWeights, local
from xltrain.errors import ConfigError, Interrupted, NonFiniteError
from xltrain.settings import UNITS, Fsdp


class Sharded(Replicated):
    """Buffers are not split, and are treated as under `Replicated`."""

    is_sharded = True

    def __init__(self, task: nn.Module, accel: Accelerator, comm: Communicator, fsdp: Fsdp, timeout: float) -> None:
        super().__init__(task, accel, comm)
        self.weights = RowWeights(task, accel)
        self._blocks = list(find_blocks(task, fsdp.blocks).values())
        with comm.translate_errors():
            self._groups = groups_for(accel, fsdp.shards_among(comm.world_size), timeout)
        self._may_be_waited_for = False

    @property
    def _units(self) -> Units:
        return vars(self._task)[UNITS]

    def to_device(self) -> None:
        if UNITS not in vars(self._task):
            vars(self._task)[UNITS] = Units(self._task, self._blocks, self._groups, self._accel, self._comm)
        elif self._units.groups.is_broken:
            raise ConfigError(
                "The task was split by a run that failed, and its processes no longer reach each other. Build the "
                "task anew, and resume from a checkpoint."
            )
        elif self._units.groups is not self._groups or self._units.blocks != self._blocks:
            raise ConfigError(
                "An earlier run has split the task with other shards or blocks. Call xltrain.Fsdp.gather(task) first."
            )
        else:
            self._units.begin_run()

    def describe(self) -> str:
        params = list(self._task.parameters())
        held, whole = (sum(each.numel() * each.element_size() for each in of) for of in (map(local, params), params))
        return describe_split(self._groups.shards, self.devices, len(self._blocks), held, whole)

    def broadcast_weights(self) -> None:
        """`place` has, before it split them."""

    def prepare_step(self, step: Callable[[Any], Any], precision: str, compile: bool | str) -> Callable[[Any], Any]:
        prepared = super().prepare_step(step, precision, compile)
        turns: Counter[Unit] = Counter()

        def in_a_turn(batch: Any) -> Any:
            out = self._turn(functools.partial(prepared, batch), turns)
            check_whole(out)
            return out

        return in_a_turn

    def batches_to_device(self, batches: list[Any], sizes: list[int | None], same_shapes: bool) -> Batches:
        if not torch.is_grad_enabled():  # In training, a turn has a backward pass too, so `compute` takes it.
            for _ in range(self.turns_without_a_batch(len(batches))):
                self._turn(lambda: None)
        return super().batches_to_device(batches, sizes, same_shapes)

    def turns_without_a_batch(self, batches: int) -> int:
        self._may_be_waited_for = True
        with self._comm.translate_errors():
            return self._groups.highest([batches])[0] - batches

    def gradient_accumulator(self, forward: Forward, only_own: bool, scaling: LossScaler | None) -> GradientAccumulator:
        return _SharedGradients(forward, only_own, self._units, self.turns_without_a_batch, self._accel, self._comm)

    def stepper(self, optimizer: Optimizer, must_hold: bool, fuse: bool) -> OptimizerStep:
        check_optimizer(optimizer)
        _check_split(params_of(optimizer), self._units)
        groups = optimizer.param_groups
        if type(optimizer) in (Adam, AdamW) and self._accel.device.type in ("cpu", "cuda"):
            is_open = all(
                group["fused"] is group["foreach"] is None and not group["differentiable"] for group in groups
            )
            if is_open and all(map(is_plain_adam_group, groups)):
                for group in groups:
                    group["fused"] = True
        return super().stepper(optimizer, must_hold, fuse=False)

    def local_grads(self, grads: list[Tensor]) -> list[Tensor]:
        return list(map(local, grads))

    def grad_norm(self, grads: list[Tensor]) -> Scalar:
        square = torch.zeros((), dtype=torch.float64, device=self._accel.device)
        held = [grad for grad in grads if grad.numel()]
        if held:
            square += self._accel.norm(held)
        with self._comm.translate_errors():
            norm = self._groups.sum_over_shards(square.square()).sqrt()
        if norm.is_cpu:
            return norm.item()
        return norm.float()

    def close(self, error: BaseException | None) -> None:
        ends_all = error is None or isinstance(error, (Interrupted, NonFiniteError, GeneratorExit))
        if self._may_be_waited_for and not ends_all:
            self._groups.hang_up()

    def _turn(self, work: Callable[[], Any], earlier_turns: Counter[Unit] | None = None) -> Any:
        with self._comm.translate_errors():
            return self._units.turn(work, earlier_turns)


def _check_split(params: list[Tensor], units: Units) -> None:
    if not all(map(units.has, params)):
        raise ConfigError(
            "The optimizer has a parameter that is not one of the task's as parallel=fsdp has split them, so it "
            "would not be trained. Make the optimizer inside optimizers(), and ask the task for its parameters there."
        )


class _SharedGradients(GradientAccumulator):
    """This process's share of the gradients of all processes' batches."""

    def __init__(
        self,
        forward: Forward,
        only_own: bool,
        units: Units,
        turns_without_a_batch: Callable[[int], int],
        accel: Accelerator,
        comm: Communicator,
    ) -> None:
        super().__init__(forward, only_own, None)
        self._units = units
        self._turns_without_a_batch = turns_without_a_batch
        self._accel = accel
        self._comm = comm

    def compute(self, batches: Batches, params: list[Tensor]) -> tuple[Scalar, Scalar]:
        _check_split(params, self._units)  # A callback may have added a group.
        only = params if self._only_own else None
        idle_turns = self._turns_without_a_batch(len(batches))
        total = torch.zeros((), dtype=torch.promote_types(params[0].dtype, torch.float32), device=self._accel.device)
        with self._comm.translate_errors():
            for batch, size in batches:
                loss, value, weight = self._forward(batch, size)
                # The host waits in each backward pass anyway, and can then leave out a batch of weight 0.
                objective, weight = self._weighted(loss, float(weight))
                if objective is not None:
                    # A loss that is not finite spoils the total weight, which is how every process learns of it.
                    total += weight + 0 * value
                self._units.backward(objective, only)
            for _ in range(idle_turns):
                self._units.turn(lambda: None)
                self._units.backward(None, only)
            summed = self._accel.keep(self._units.groups.sum_over_all(total))
        return summed, summed
