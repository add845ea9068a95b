"""`parallel=fsdp` on every device but XLA's, built on torch's FSDP2.

Each rank has its own batches, and a shard of the parameters, their gradients and the optimizer's state. This file has
the `Strategy`. `sharded_model` shards the task and keeps the ranks' collectives in the same order, and `unit` is what
FSDP2 itself wraps; `layout` divides the parameters among units. `groups` has the process groups, `dtensor` and `proxy`
what users' code sees of sharded parameters, `muon` how that optimizer gathers its matrices, and `checks` the refusals.
`tensor_parallel` splits layers over a `tensor_group`, and `region_checks` has its refusals.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from xltrain._compat.dynamo import with_hook_guards
from xltrain._compat.fsdp2 import FusedKernelsOnShards, require_fsdp_internals
from xltrain._utils.muon import is_torch_muon, torch_muon_step
from xltrain._utils.parameters import params_of
from xltrain.accel import Accelerator, Scalar, Stepper
from xltrain.accel.optimizer_step import is_plain_adam_group
from xltrain.distributed.blocks import find_blocks
from xltrain.distributed.collectives import DistributedCollectives
from xltrain.distributed.comm import Communicator
from xltrain.distributed.ddp import DDPStrategy
from xltrain.distributed.fsdp.block_order import BlockOrder
from xltrain.distributed.fsdp.checks import check_no_dtensors, check_optimizer
from xltrain.distributed.fsdp.dtensor import DTensorWeights, to_local
from xltrain.distributed.fsdp.groups import get_groups
from xltrain.distributed.fsdp.muon import RowShards
from xltrain.distributed.fsdp.sharded_model import BlockRunner, ShardedModel
from xltrain.distributed.fsdp.unit import Unit
from xltrain.distributed.mesh import Mesh
from xltrain.distributed.model_state import describe_sharding
from xltrain.distributed.process_group import GlooCommunicator
from xltrain.distributed.strategy import Batches, Forward, GradientAccumulator, LossScaler
from xltrain.distributed.tensor_plan import plan_for
from xltrain.errors import ConfigError, Interrupted, NonFiniteError
from xltrain.optim import Muon
from xltrain.settings import SHARDED_MODEL, Fsdp


class FSDPStrategy(DDPStrategy):
    """Shards the parameters. Buffers are not sharded, and are treated as under `DDPStrategy`.

    The task stays sharded after the run, and keeps its `ShardedModel` for later runs, until `Fsdp.gather`.
    """

    is_sharded = True

    def __init__(self, task: nn.Module, accel: Accelerator, mesh: Mesh, fsdp: Fsdp, timeout: float) -> None:
        require_fsdp_internals()
        comm, world = mesh.data_parallel, mesh.world
        self._blocks = list(find_blocks(task, fsdp.blocks).values())
        self._plan = plan_for(task, fsdp)
        with comm.translate_errors():
            self._groups = get_groups(accel, fsdp.shards_among(world.world_size), fsdp.tensor, timeout)
        if not isinstance(comm, GlooCommunicator):  # The default process group has a single rank.
            comm = world = GlooCommunicator([[0]], 0, timeout, lambda: "running a step")
        assert isinstance(world, GlooCommunicator)
        super().__init__(task, accel, comm, world)
        self.step_comm, self.devices = mesh.metrics, world.world_size
        self.weights = DTensorWeights(task, accel)
        self._has_begun_steps = self._in_bf16 = False
        detector = self.collectives.detector
        detector.checks.append(
            self._groups.barrier_check(detector, [world.group, comm.group, *self.collectives.groups])
        )

    @property
    def _model(self) -> ShardedModel:
        return vars(self._task)[SHARDED_MODEL]

    def to_device(self) -> None:
        if SHARDED_MODEL not in vars(self._task):
            vars(self._task)[SHARDED_MODEL] = ShardedModel(
                self._task, self._blocks, self._plan, self._groups, self._accel, self._world
            )
        elif self._model.groups.is_aborted:
            raise ConfigError(
                "The task was sharded by a run that failed, and its process groups are closed. Build the task anew, "
                "and resume from a checkpoint."
            )
        elif (self._model.groups, self._model.blocks, self._model.plan) != (self._groups, self._blocks, self._plan):
            raise ConfigError(
                "An earlier run has sharded the task with other shards or blocks, or another tensor-parallel plan. "
                "Call xltrain.Fsdp.gather(task) first."
            )
        else:
            self._model.begin_another_run()

    def describe(self) -> str:
        params = list(self._task.parameters())
        local_bytes = sum(shard.numel() * shard.element_size() for shard in map(to_local, params))
        total_bytes = sum(param.numel() * param.element_size() for param in params)
        return describe_sharding(
            self._groups.shards, self.devices, len(self._blocks), local_bytes, total_bytes, self._plan
        )

    def broadcast_weights(self) -> None:
        """Nothing to do: `to_device` has broadcast the weights before it sharded them."""

    def prepare_step(self, step: Callable[[Any], Any], precision: str, compile: bool | str) -> Callable[[Any], Any]:
        if compile and self._plan is not None and not self._blocks:
            raise ConfigError("Under parallel.tensor, compile needs blocks. Name some in parallel.blocks.")
        # The blocks are compiled, and the collectives between them are not. Without blocks, the step has none.
        prepared = super().prepare_step(step, precision, False if self._blocks else compile)
        runners: list[BlockRunner] = []
        if compile:
            by_class = {kind: self._accel.prepare(_run_block, "fp32", compile) for kind in set(map(type, self._blocks))}
            runners = [with_hook_guards(by_class[type(block)]) for block in self._blocks]
        unit_calls: Counter[Unit] = Counter()
        order = BlockOrder()
        self._in_bf16 = precision == "bf16"

        def sharded_step(batch: Any) -> Any:
            known = order if self.collectives.all_have_batches() else None  # An idle rank does not know the function.
            output = self._run_forward(functools.partial(prepared, batch), unit_calls, runners, known)
            check_no_dtensors(output)
            return output

        return sharded_step

    def batches_to_device(
        self, batches: list[Any], sizes: list[int | None], same_shapes: bool, counts: Sequence[int]
    ) -> Batches:
        self._has_begun_steps = True
        return super().batches_to_device(batches, sizes, same_shapes, counts)

    def gradient_accumulator(
        self, forward: Forward, only_given_params: bool, loss_scaler: LossScaler | None
    ) -> GradientAccumulator:
        return _FSDPAccumulator(
            forward, self._idle_forward, only_given_params, self._model, self.collectives, self._accel, self._comm
        )

    def stepper(self, optimizer: Optimizer, must_hold: bool, fuse: bool) -> Stepper:
        self._model.check_owns(params_of(optimizer))
        if isinstance(optimizer, Muon):
            optimizer.layout = RowShards(self._groups)
            return self._collective_stepper(optimizer.step)
        if is_torch_muon(optimizer):
            return self._collective_stepper(torch_muon_step(optimizer, RowShards(self._groups)))
        check_optimizer(optimizer)
        if self._accel.device.type in ("cpu", "cuda"):
            _prefer_fused_adam(optimizer)
        step = super().stepper(optimizer, must_hold, fuse=False)
        if not isinstance(optimizer, (SGD, Adagrad)):
            return step

        def step_on_shards(skip: Tensor | None) -> None:
            is_fused = any(group.get("fused") for group in optimizer.param_groups)  # A checkpoint may set it.
            with FusedKernelsOnShards() if is_fused else contextlib.nullcontext():
                step(skip)

        return step_on_shards

    def _collective_stepper(self, step: Callable[[], object]) -> Stepper:
        def step_unless(skip: Tensor | None) -> None:
            if skip is None or not skip:
                with self._comm.translate_errors():
                    step()

        return step_unless

    def local_grads(self, grads: list[Tensor]) -> list[Tensor]:
        return list(map(to_local, grads))

    def grad_norm(self, grads: list[Tensor]) -> Scalar:
        # A TPU only emulates float64, and many of Intel's GPUs lack it.
        dtype = torch.float64 if self._accel.device.type in ("cpu", "cuda") else torch.float32
        local_norm = torch.zeros((), dtype=dtype, device=self._accel.device)
        # What is replicated counts on one rank: scalars, and under tensor parallelism all that is not split.
        counts_scalars = self._comm.rank % self._groups.shards == 0
        if self._groups.tensor is not None and self._groups.tensor.rank:
            grads = [grad for grad in grads if cast(DTensor, grad).placements[0].is_shard()]
        nonempty = [grad for grad in self.local_grads(grads) if grad.numel() and (grad.dim() or counts_scalars)]
        if nonempty:
            local_norm += self._accel.norm(nonempty)
        with self._comm.translate_errors():
            norm = self._groups.sum_over_shards(local_norm.square()).sqrt()
        if norm.is_cpu:
            return norm.item()
        return norm.float()

    def close(self, error: BaseException | None) -> None:
        super().close(error)
        if self._world.world_size == 1:
            self._comm.close(abruptly=False)
        all_ranks_end = error is None or isinstance(error, (Interrupted, NonFiniteError, GeneratorExit))
        if self._has_begun_steps and not all_ranks_end:
            self._groups.abort()

    def _idle_forward(self) -> None:
        self._run_forward(lambda: None)

    def _run_forward(
        self,
        function: Callable[[], Any],
        unit_calls: Counter[Unit] | None = None,
        runners: Sequence[BlockRunner] = (),
        order: BlockOrder | None = None,
    ) -> Any:
        with self._comm.translate_errors():
            return self._model.run_forward(function, unit_calls, self.collectives, self._in_bf16, runners, order)


class _FSDPAccumulator(GradientAccumulator):
    """Accumulates this rank's shard of the gradients of all ranks' micro-batches, with a reduce-scatter for each."""

    def __init__(
        self,
        forward: Forward,
        idle_forward: Callable[[], None],
        only_given_params: bool,
        model: ShardedModel,
        collectives: DistributedCollectives,
        accel: Accelerator,
        comm: Communicator,
    ) -> None:
        super().__init__(forward, only_given_params, None)
        self._idle_forward = idle_forward
        self._model = model
        self._collectives = collectives
        self._accel = accel
        self._comm = comm

    def compute(self, batches: Batches, params: list[Tensor]) -> tuple[Scalar, Scalar]:
        self._model.check_owns(params)  # A callback may have added a parameter group.
        inputs = params if self._only_given_params else None
        collectives = self._collectives
        dtype = torch.promote_types(params[0].dtype, torch.float32)
        local_weight = torch.zeros((), dtype=dtype, device=self._accel.device)
        with self._comm.translate_errors():
            for batch in collectives.passes(batches):
                if batch is None:
                    self._idle_forward()
                loss, value, weight = (None, 0.0, 0) if batch is None else self._forward(*batch)
                collectives.end_forward()
                # The host waits in each backward pass anyway, so it can read the weight and skip a batch that has none.
                objective, weight = self._weighted_loss(loss, float(weight))
                if objective is None:
                    collectives.mark_finished(skips=True)
                else:
                    # A loss that is not finite makes the total weight NaN, which is how every rank learns of it.
                    local_weight += weight + 0 * value
                self._model.run_backward(objective, inputs, collectives)
                collectives.end_backward()
            collectives.exchange.start()()
            self._model.end_step()
            total_weight = self._accel.keep(self._model.groups.sum_over_ranks(local_weight))
        return total_weight, total_weight


def _run_block(call: tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]) -> Any:
    forward, args, kwargs = call
    return forward(*args, **kwargs)


def _prefer_fused_adam(optimizer: Optimizer) -> None:
    """Switch Adam or AdamW to torch's fused kernel, unless the user has chosen an implementation."""
    groups = optimizer.param_groups
    if type(optimizer) not in (Adam, AdamW):
        return
    is_default = all(group["fused"] is group["foreach"] is None and not group["differentiable"] for group in groups)
    if is_default and all(map(is_plain_adam_group, groups)):
        for group in groups:
            group["fused"] = True
