"""Data parallelism: each rank has the whole model and its own batches, and gradients are all-reduced once a step.

The all-reduce is bucketed and overlaps the backward pass, as in torch's `DistributedDataParallel`. That class is not
used because here a rank may have fewer batches than the others, or none, and because the batches' total weight and
the list of used parameters travel in the last bucket. torch needs a second all-reduce for that list, and a search of
the autograd graph to make it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from xltrain._utils import serialization
from xltrain.accel import Accelerator, Scalar
from xltrain.distributed.collectives import DistributedCollectives
from xltrain.distributed.comm import Communicator
from xltrain.distributed.process_group import GlooCommunicator
from xltrain.distributed.step_exchange import StepExchange
from xltrain.distributed.strategy import Batches, Forward, GradientAccumulator, LossScaler, Strategy
from xltrain.errors import ConfigError

T = TypeVar("T")

_BUCKET_BYTES = 25 << 20


class DDPStrategy(Strategy):
    """`parallel=replicate` on several processes. Buffers are not synchronized during training.

    `world` has all processes, if they are more than the data-parallel ones.
    """

    collectives: DistributedCollectives

    def __init__(
        self, task: nn.Module, accel: Accelerator, comm: Communicator, world: Communicator | None = None
    ) -> None:
        super().__init__(task, accel, comm)
        self._world = world or comm
        self._gradient_group: dist.ProcessGroup | None = None
        identities = [each for each in self._world.all_gather(accel.identity) if each is not None]
        if len(set(identities)) < len(identities):
            raise ConfigError(
                "Several processes were given the same GPU, but each needs its own. Start fewer, or check "
                "CUDA_VISIBLE_DEVICES."
            )
        self.collectives = DistributedCollectives(accel, comm, self._world)

    def batches_to_device(
        self, batches: list[Any], sizes: list[int | None], same_shapes: bool, counts: Sequence[int]
    ) -> Batches:
        self.collectives.begin_step(counts)
        return super().batches_to_device(batches, sizes, same_shapes, counts)

    def run_forward_passes(self, forward: Callable[[Any, int | None], T], batches: Batches) -> list[T]:
        outputs = []
        for batch in self.collectives.passes(batches):
            if batch is None:
                self._idle_forward()
            else:
                outputs.append(forward(*batch))
            self.collectives.end_forward()
        self.collectives.exchange.start()()
        return outputs

    def close(self, error: BaseException | None) -> None:
        self.collectives.close()

    def gradient_accumulator(
        self, forward: Forward, only_given_params: bool, loss_scaler: LossScaler | None
    ) -> GradientAccumulator:
        if has_sparse_embedding(self._task):
            raise ConfigError(
                "The task has an embedding with sparse=True, which works on one process only. Use sparse=False."
            )
        return _DDPAccumulator(
            forward, only_given_params, loss_scaler, self._accel, self._comm, self._device_group(), self.collectives
        )

    def sum_over_ranks(self, values: Tensor) -> Tensor:
        if self._comm.world_size > 1:
            with self._comm.translate_errors():
                self._device_group().allreduce([values]).wait()
        return values

    def synced_buffers(self, overrides: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """The buffers of the rank that has trained on the most batches. That rank itself has nothing to load."""
        buffers = {name: (overrides or {}).get(name, buffer) for name, buffer in self.weights.buffers().items()}
        if not buffers:
            return {}
        counts = self._comm.all_gather(self.batches_trained)
        source = counts.index(max(counts))
        if self._comm.rank != source:
            return self._comm.broadcast({}, source)
        self._comm.broadcast(serialization.pack(buffers, self._accel.to_host), source)
        return {}

    def local_buffers(self) -> dict[str, Tensor]:
        return self.weights.buffers()

    def _device_group(self) -> dist.ProcessGroup:
        assert isinstance(self._comm, GlooCommunicator)
        if self._gradient_group is None:
            self._gradient_group = self._comm.new_group(self._accel.gradient_backend)
        return self._gradient_group

    def _idle_forward(self) -> None:
        """The forward pass of a rank that has no batch."""


def has_sparse_embedding(task: nn.Module) -> bool:
    """Whether a module has `sparse=True`, as torch's embeddings may, and so gets gradients that cannot be bucketed."""
    return any(getattr(module, "sparse", None) is True for module in task.modules())


class _DDPAccumulator(GradientAccumulator):
    """Accumulates this rank's micro-batches, and then sums the gradients and the weights over all ranks."""

    def __init__(
        self,
        forward: Forward,
        only_given_params: bool,
        loss_scaler: LossScaler | None,
        accel: Accelerator,
        comm: Communicator,
        group: dist.ProcessGroup,
        collectives: DistributedCollectives,
    ) -> None:
        super().__init__(forward, only_given_params, loss_scaler)
        self._collectives = collectives
        self._accel = accel
        self._comm = comm
        self._group = group
        self._all_reduce: _GradientAllReduce | None = None

    def compute(self, batches: Batches, params: list[Tensor]) -> tuple[Scalar, Scalar]:
        params = [param for param in params if param.requires_grad]
        if not params:
            return 0, 0.0
        with self._comm.translate_errors():
            all_reduce = self._all_reduce_for(params)
            total_weight: Scalar = 0.0
            collectives = self._collectives
            for number, batch in enumerate(collectives.passes(batches), start=1):
                loss, value, weight = (None, 0.0, 0) if batch is None else self._forward(*batch)
                collectives.end_forward()
                # Masking this rank's gradients would drop what other ranks' losses add to them.
                if isinstance(weight, Tensor) and collectives.has_communicated():
                    weight = float(weight)
                objective, weight = self._weighted_loss(loss, weight)
                if objective is None:
                    collectives.mark_finished(skips=True)
                else:
                    # A loss that is not finite makes the total weight NaN, which is how every rank learns of it.
                    total_weight = total_weight + weight + 0 * value
                if collectives.tokens:
                    self._backward_through_gathers(objective, params)
                elif objective is not None and objective.requires_grad:
                    if number == len(batches):
                        all_reduce.begin()
                    self._masked_backward(objective, weight, params)
                collectives.end_backward()
            total_weight = self._accel.keep(all_reduce.finish(total_weight))
        return total_weight, total_weight  # Finite only if all ranks' losses were, so it serves as both results.

    def close(self) -> None:
        all_reduce, self._all_reduce = self._all_reduce, None
        if all_reduce is not None:
            all_reduce.close()

    def _backward_through_gathers(self, objective: Tensor | None, params: list[Tensor]) -> None:
        """The buckets wait for its end: two NCCL groups deadlock if the ranks order their collectives differently."""
        outputs = self._collectives.tokens
        if objective is not None and objective.requires_grad:
            outputs = [objective, *outputs]
        # On one thread, autograd runs nodes strictly from the newest to the oldest, and so alike on all ranks.
        with torch.autograd.set_multithreading_enabled(False):
            inputs = [self._collectives.anchor, *params] if self._only_given_params else None
            torch.autograd.backward(outputs, inputs=inputs)

    def _all_reduce_for(self, params: list[Tensor]) -> _GradientAllReduce:
        """The buckets are rebuilt whenever a callback has frozen or unfrozen parameters."""
        if self._all_reduce is None or not self._all_reduce.is_for(params):
            self.close()
            self._all_reduce = _GradientAllReduce(params, self._comm, self._group, self._collectives.exchange)
        return self._all_reduce


class _GradientAllReduce:
    """Sums the gradients of a fixed list of parameters over the ranks, a bucket at a time.

    Call `begin` before a step's last backward pass, if it has one, and `finish` after it. After its gradients, the last
    bucket holds the batches' total weight and, for each parameter, the number of ranks that have used it. On the CPU
    it then holds the `exchange`, which the host could not read from a device without waiting for it.
    """

    def __init__(
        self, params: list[Tensor], comm: Communicator, group: dist.ProcessGroup, exchange: StepExchange
    ) -> None:
        _check_same_on_all_ranks(params, comm)
        self._params = params
        self._group = group
        self._buckets = _make_buckets(params)
        *early, last = self._buckets
        for bucket in early:
            bucket.allocate(0)
        self._exchange, self._carries_exchange = exchange, last.device.type == "cpu"
        extras = [1, len(params), exchange.bucket_elements if self._carries_exchange else 0]
        last.allocate(sum(extras))
        total_weight, self._use_counts, self._exchanged = last.buffer[last.numel :].split(extras)
        self._total_weight = total_weight[0]
        self._index_by_id = {id(param): index for index, param in enumerate(params)}
        self._broadcast_params()
        self._launched: list[dist.Work] = []
        self._unused: list[Tensor] = []
        self._in_last_backward = False
        self._hooks = [
            param.register_post_accumulate_grad_hook(functools.partial(self._on_gradient, index))
            for index, bucket in enumerate(early)
            for param in bucket.params
        ]

    def is_for(self, params: list[Tensor]) -> bool:
        return len(params) == len(self._params) and all(map(operator.is_, params, self._params))

    def begin(self) -> None:
        """From now on, all-reduce each bucket as soon as it is full, while the backward pass goes on."""
        self._in_last_backward = True
        for bucket in self._buckets[:-1]:
            bucket.pending = set(map(id, bucket.params))

    def finish(self, weight: Scalar) -> Tensor:
        """Set each `.grad` to the sum over the ranks, or None if no rank has one. Returns the sum of `weight`."""
        self._in_last_backward = False
        if self._carries_exchange:
            self._exchange.write(self._exchanged)
        else:
            finish_exchange = self._exchange.start()
        for bucket in self._buckets[len(self._launched) : -1]:
            self._fill(bucket)
            self._launch(bucket)
        last = self._buckets[-1]
        self._fill(last)
        self._total_weight.fill_(weight)
        self._use_counts.fill_(1)
        unused, self._unused = self._unused, []
        for param in unused:
            self._use_counts[self._index_by_id[id(param)]].zero_()
        self._launch(last)
        launched, self._launched = self._launched, []
        if not self._carries_exchange:
            finish_exchange()
        for work in launched:
            work.wait()
        if self._carries_exchange:
            self._exchange.read(self._exchanged)
        # Reading the counts makes the host wait for the GPU, so only a rank with unused parameters does.
        if unused:
            use_counts = self._use_counts.tolist()
            for param in unused:
                if not use_counts[self._index_by_id[id(param)]]:
                    param.grad = None
        return self._total_weight

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @torch.no_grad()
    def _broadcast_params(self) -> None:
        """Take rank 0's values, as a callback may have initialized these parameters differently on each rank."""
        for bucket in self._buckets:
            for param, view in zip(bucket.params, bucket.views, strict=True):
                view.copy_(param)
            dist.broadcast(bucket.buffer, group=self._group, group_src=0)
            for param, view in zip(bucket.params, bucket.views, strict=True):
                param.copy_(view)

    def _on_gradient(self, bucket_index: int, param: Tensor) -> None:
        if not self._in_last_backward:
            return
        if bucket_index < len(self._launched):
            raise ConfigError(
                "A parameter got a second gradient in one backward pass, after the all-reduce of its first had begun. "
                "Reentrant checkpointing of shared weights does that: pass use_reentrant=False."
            )
        self._buckets[bucket_index].pending.discard(id(param))
        # All ranks must launch their buckets in the same order.
        for bucket in self._buckets[len(self._launched) : -1]:
            if bucket.pending:
                break
            self._fill(bucket)
            self._launch(bucket)

    def _fill(self, bucket: _Bucket) -> None:
        """Copy the gradients into the bucket, and make each `.grad` a view of it."""
        for param, view in zip(bucket.params, bucket.views, strict=True):
            grad = param.grad
            if grad is None:
                view.zero_()
                self._unused.append(param)
            else:
                view.copy_(grad)
            param.grad = view

    def _launch(self, bucket: _Bucket) -> None:
        buffer = bucket.buffer
        if buffer.is_complex():
            buffer = torch.view_as_real(buffer)
        self._launched.append(self._group.allreduce([buffer]))


@dataclass
class _Bucket:
    """Parameters of one dtype and device, whose gradients are all-reduced together as views of one flat buffer."""

    dtype: torch.dtype
    device: torch.device
    params: list[Tensor] = field(default_factory=list)
    views: list[Tensor] = field(default_factory=list)
    numel: int = 0
    pending: set[int] = field(default_factory=set)
    """The ids of the parameters that the step's last backward pass has not reached yet."""
    buffer: Tensor = field(init=False)

    def has_room_for(self, param: Tensor) -> bool:
        same_kind = (param.dtype, param.device) == (self.dtype, self.device)
        return same_kind and self.numel * param.element_size() < _BUCKET_BYTES

    def allocate(self, extra_elements: int) -> None:
        self.buffer = torch.zeros(self.numel + extra_elements, dtype=self.dtype, device=self.device)
        offset = 0
        for param in self.params:
            # Optimizers' fused kernels need a gradient to have its parameter's strides.
            strides = torch.empty_like(param, device="meta").stride()
            self.views.append(self.buffer.as_strided(param.shape, strides, offset))
            offset += param.numel()


def _make_buckets(params: list[Tensor]) -> list[_Bucket]:
    """Buckets in the order in which a backward pass is likely to fill them. The last is precise enough for counts."""
    buckets: list[_Bucket] = []
    for param in reversed(params):
        bucket = next((each for each in buckets if each.has_room_for(param)), None)
        if bucket is None:
            bucket = _Bucket(param.dtype, param.device)
            buckets.append(bucket)
        bucket.params.append(param)
        bucket.numel += param.numel()
    if buckets[-1].dtype not in (torch.float32, torch.float64):
        buckets.append(_Bucket(torch.float32, params[0].device))
    return buckets


def _check_same_on_all_ranks(params: list[Tensor], comm: Communicator) -> None:
    layouts = comm.all_gather([(tuple(param.shape), param.dtype) for param in params])
    for rank, layout in enumerate(layouts):
        if layout != layouts[0]:
            raise ConfigError(
                f"Rank 0 trains {len(layouts[0])} parameters and rank {rank} trains {len(layout)}, and their shapes or "
                "types differ. Build, freeze and unfreeze the model in the same way on every process."
            )
