"""Strategies for XLA's SPMD mode, in which all hosts run one compiled program over all devices.

The compiler inserts the collectives: it shards each batch over the devices and sums the gradients, and under
`parallel=fsdp` it also all-gathers the weights. All hosts must run the same shapes, so none can idle.

The hosts' batches are joined into a global one where that is known to be right (`MicroBatches.same_shapes`). Otherwise
all hosts run each of them in turn, as in gradient accumulation.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from xltrain._utils.batches import map_tensors, shapes_of
from xltrain._utils.shards import ShardedTensor, TensorShard
from xltrain._utils.tree import map_leaves
from xltrain.accel import Accelerator, Splitter, Stepper
from xltrain.distributed.blocks import find_blocks, wrap_forward
from xltrain.distributed.comm import Communicator
from xltrain.distributed.model_state import ShardedWeights, describe_sharding
from xltrain.distributed.strategy import Batches, Forward, GradientAccumulator, LossScaler, Strategy
from xltrain.distributed.tensor_plan import SUMMED, plan_for
from xltrain.settings import Fsdp

T = TypeVar("T")

_NOT_JOINED = (
    "run.gather and synchronized BatchNorm need all hosts' rows in one batch, but XLA runs these hosts' batches one by "
    "one. To be joined, they must be as many on each host, of one shape, and divisible by a host's devices: use "
    "drop_last=True, fixed shapes, and a global_batch_size that gives each host as many. They must hold only tensors "
    "with a row for each sample; if you batch them yourself, say so with xt.Data(..., joinable=True), which in a "
    "config is loader.joinable=true. Predictions are never joined. In evaluation, collect rows with xt.Cat."
)


class SPMDStrategy(Strategy):
    """`parallel=replicate` on XLA. Each host's step sees the batches of all, so its metrics need no reduction."""

    def __init__(self, task: nn.Module, accel: Accelerator, comm: Communicator) -> None:
        super().__init__(task, accel, comm)
        self.step_comm = Communicator()
        self.devices = accel.hosts * accel.local_devices
        self._source_ranks: list[int] = []
        self._has_traced = False

    def batches_to_device(
        self, batches: list[Any], sizes: list[int | None], same_shapes: bool, counts: Sequence[int]
    ) -> Batches:
        self._has_traced = False
        if self._comm.world_size == 1:
            # Pairs of shapes are few enough to compile, which lets their steps be captured.
            self.splits_step = len(batches) > 2 and _differ_in_shape(batches)
            return super().batches_to_device(batches, sizes, same_shapes, counts)
        local_devices = None
        if self._accel.hosts > 1:
            local_devices = self._accel.local_devices
        combined = combine_host_batches(self._comm, batches, sizes, same_shapes, local_devices)
        self._source_ranks = combined.source_ranks
        in_turn = len(set(combined.source_ranks)) > 1
        self.collectives.refusal = _NOT_JOINED if in_turn else ""
        # One graph for batches that run in turn would grow with the hosts.
        self.splits_step = in_turn or _differ_in_shape(combined.batches)
        return list(zip(self._accel.send(combined.batches, combined.joined), combined.sizes, strict=True))

    def run_forward_passes(self, forward: Callable[[Any, int | None], T], batches: Batches) -> list[T]:
        return super().run_forward_passes(self._splitting(forward), batches)

    def gradient_accumulator(
        self, forward: Forward, only_given_params: bool, loss_scaler: LossScaler | None
    ) -> GradientAccumulator:
        return super().gradient_accumulator(self._splitting(forward), only_given_params, loss_scaler)

    def _splitting(self, forward: Callable[[Any, int | None], T]) -> Callable[[Any, int | None], T]:
        """`forward`, which in a step that is split first launches the micro-batch before it."""

        def launch_and_forward(batch: Any, size: int | None) -> T:
            if self.splits_step and self._has_traced:
                self._accel.flush()
            self._has_traced = True
            return forward(batch, size)

        return launch_and_forward

    def local_outputs(self, outputs: list[Any]) -> list[Any]:
        if self._comm.world_size == 1:
            return outputs
        return [output for output, rank in zip(outputs, self._source_ranks, strict=True) if rank == self._comm.rank]


def _differ_in_shape(batches: list[Any]) -> bool:
    """One graph for such micro-batches would be compiled anew for each sequence of their shapes."""
    return len(set(map(shapes_of, batches))) > 1


@dataclass(frozen=True)
class HostBatches:
    """The micro-batches that this host runs in one step, in order.

    Attributes:
        batches: The batches, in host memory.
        sizes: The number of samples in each, on all hosts together.
        source_ranks: The rank that has read each.
        joined: Whether each is this host's part of a global batch that spans the hosts.
    """

    batches: list[Any]
    sizes: list[int | None]
    source_ranks: list[int]
    joined: bool


def combine_host_batches(
    comm: Communicator, batches: list[Any], sizes: list[int | None], same_shapes: bool, local_devices: int | None
) -> HostBatches:
    """Join the hosts' batches into global ones if that is possible. Otherwise all-gather them, for all to run each.

    `local_devices` is None if the hosts have no common device mesh to join batches on. All hosts make the same choice,
    as it depends only on shapes that they have found to be the same.
    """
    if same_shapes and local_devices is not None and all(_can_join(batch, local_devices) for batch in batches):
        # A size that was only guessed has a subclass of int, which it must keep.
        global_sizes = [size and type(size)(size * comm.world_size) for size in sizes]
        # The only numbers in a joinable batch are counts, such as `Packed.num_tokens`, and all hosts have the same.
        batches = map_leaves(lambda leaf: leaf * comm.world_size if isinstance(leaf, Integral) else leaf, batches)
        return HostBatches(batches, global_sizes, [comm.rank] * len(batches), joined=True)
    by_rank = comm.all_gather(list(zip(batches, sizes, strict=True)))
    combined = HostBatches([], [], [], joined=False)
    for index in range(max(map(len, by_rank))):
        for rank, pairs in enumerate(by_rank):
            if index < len(pairs):
                batch, size = pairs[index]
                combined.batches.append(batch)
                combined.sizes.append(size)
                combined.source_ranks.append(rank)
    return combined


def _can_join(batch: Any, local_devices: int) -> bool:
    """Whether `send` would shard all of the batch's tensors, which needs rows that divide among the devices."""
    reached: list[Tensor] = []
    map_tensors(reached.append, batch)
    if len(reached) != len(shapes_of(batch)) or not all(
        each.is_cpu and each.dim() and each.numel() for each in reached
    ):
        return False
    rows = set(map(len, reached))
    return len(rows) == 1 and rows.pop() % local_devices == 0


class ShardedSPMDStrategy(SPMDStrategy):
    """`parallel=fsdp` on XLA: parameters and optimizer state are annotated as sharded, for the compiler to follow.

    Under tensor parallelism, so are the outputs of the split layers. Without that, the compiler would be free to
    all-gather their weights instead. An annotation changes no result, so a plan cannot make one wrong.
    """

    is_sharded = True

    def __init__(self, task: nn.Module, accel: Accelerator, comm: Communicator, fsdp: Fsdp) -> None:
        super().__init__(task, accel, comm)
        find_blocks(task, fsdp.blocks)  # The compiler needs no blocks, but a config must be valid on every device.
        self._shards = fsdp.shards_among(self.devices)
        self._splitter = accel.splitter(self._shards, fsdp.tensor)
        self._plan = plan_for(task, fsdp)
        self._undo: list[Callable[[], None]] = []
        # On XLA's CPU devices, each process has a mesh of its own, and so all the shards.
        self.weights = _SPMDWeights(task, accel, self._splitter, is_replica=accel.hosts == 1 and comm.rank > 0)

    def to_device(self) -> None:
        super().to_device()
        split_dims, styles = ({}, {}) if self._plan is None else (self._plan.split_dims, self._plan.styles)
        for name, param in self._task.named_parameters():
            self._splitter.split(param, split_dims.get(name))
        for name, style in styles.items():
            if style != SUMMED:
                constrain = functools.partial(_constrained, self._splitter, style)
                self._undo.append(wrap_forward(self._task.get_submodule(name), constrain))

    def close(self, error: BaseException | None) -> None:
        for undo in self._undo:
            undo()

    def describe(self) -> str:
        params = list(self._task.parameters())
        local_bytes = sum(map(self._splitter.bytes_on_a_device, params))
        total_bytes = sum(param.numel() * param.element_size() for param in params)
        return describe_sharding(self._shards, self.devices, None, local_bytes, total_bytes, self._plan)

    def stepper(self, optimizer: Optimizer, must_hold: bool, fuse: bool) -> Stepper:
        step, splitter = super().stepper(optimizer, must_hold, fuse), self._splitter
        seen: set[tuple[Tensor, str]] = set()

        def shard_new_state() -> None:
            """The state that an optimizer creates with `zeros_like` is replicated on every device."""
            for param, state in optimizer.state.items():
                for key, value in state.items() if isinstance(param, Tensor) else ():
                    if (param, key) not in seen and isinstance(value, Tensor):
                        seen.add((param, key))
                        if value.shape == param.shape and splitter.is_split(param):
                            splitter.split(value, splitter.tensor_dim(param))

        def step_and_shard(hold: Tensor | None) -> None:
            step(hold)
            shard_new_state()

        shard_new_state()
        return step_and_shard


def _constrained(
    splitter: Splitter, style: str, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any
) -> Tensor:
    if style == "embedding_rowwise" and args:  # A batch arrives sharded over all devices, and a plain copy keeps that.
        args = splitter.constrain(args[0] + 0, splits_features=False), *args[1:]
    return splitter.constrain(forward(*args, **kwargs), splits_features=style == "colwise")


class _SPMDWeights(ShardedWeights):
    """Sharded weights on XLA, where each is one ordinary tensor to the program, whichever devices hold it."""

    def __init__(self, task: nn.Module, accel: Accelerator, splitter: Splitter, is_replica: bool) -> None:
        super().__init__(task, accel)
        self._is_replica = is_replica
        self._splitter = splitter

    def is_sharded(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor) and self._splitter.is_split(tensor)

    def shard_like(self, saved: ShardedTensor, like: Tensor) -> Tensor:
        return self._splitter.send(saved.read_full(), self._splitter.tensor_dim(like))

    def local_items(self) -> Iterator[tuple[str, Any]]:
        self._accel.flush()
        for name, value in super().local_items():
            if self.is_sharded(value):
                yield from ((name, shard) for _, shard in self._splitter.own_parts(value))
            else:
                yield name, value

    def snapshot(self, tensors: Sequence[Tensor]) -> list[Any]:
        self._accel.flush()  # A lazy tensor has no shards until it has been computed.
        tagged = [(tensor, self.is_sharded(tensor)) for tensor in tensors]
        replicated = iter(super().snapshot([tensor for tensor, is_sharded in tagged if not is_sharded]))
        return [self._local_shards(tensor) if is_sharded else next(replicated) for tensor, is_sharded in tagged]

    def _local_shards(self, tensor: Tensor) -> ShardedTensor:
        shards = [TensorShard.of(offset, values) for offset, values in self._splitter.own_parts(tensor)]
        return ShardedTensor(tensor.shape, tensor.dtype, shards, self._is_replica)

    def _copy_into(self, weight: Tensor, value: Any) -> None:
        was_sharded = self.is_sharded(weight)
        tensor_dim = self._splitter.tensor_dim(weight) if was_sharded else None
        super()._copy_into(weight, value)
        if was_sharded:  # The copy may drop the annotation.
            self._splitter.split(weight, tensor_dim)
