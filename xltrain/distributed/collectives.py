"""Collectives inside a step: `run.gather`, on which synchronized BatchNorm is built too, and the user's own.

A rank may have no batch, or leave its step early. It then serves the others' gathers with zero rows. Each gather
begins with an all-gather of headers, which it needs for its sizes anyway, and a rank that has finished answers with
an end marker until all do. Every rank adds a node to its autograd graph for each gather, and runs the backward pass
through all of them, whether or not it has a loss.

Passes with end markers are said to run in lockstep. A run without collectives has them only where it must find out
whether there are any: in its first steps, ever more rarely later, and where a rank has no batch.

The user's own collectives cannot be served, so a rank that leaves one out is an error. Outside lockstep, the
`StepExchange` finds that: no rank gets past it before the others have ended their step and said what they started.
"""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from xltrain._compat.process_groups import collective_counts, threads_in_collectives
from xltrain.accel import Accelerator
from xltrain.distributed.comm import Communicator
from xltrain.distributed.deadlock import DeadlockDetector, user_groups
from xltrain.distributed.process_group import GlooCommunicator, abort_group
from xltrain.distributed.step_exchange import StepExchange
from xltrain.errors import ConfigError, StallError

T = TypeVar("T")

_FIRST_STEPS = 8
"""These steps of training and of evaluation run in lockstep, and then those whose number is a power of two."""
_MAX_DIMS = 12
_DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)
_END, _RUN_GATHER = -1, 0
_FORWARD, _BACKWARD = 0, 1
_CONFIRMATIONS = 3
"""In how many checks in a row a deadlock must look the same. What another rank has published may be out of date."""

UNMATCHED = (
    "A training or evaluation step starts a collective that another process does not join, because that one has no "
    "batch (at the end of a pass, or if a step's batches don't divide among the processes), has one of weight 0, or "
    "takes another branch. Use self.run.gather(tensor) in place of torch.distributed's collectives, as in "
    "run.gather(x[None]).sum(0) for an all-reduce, and engine.sync_batchnorm=true for BatchNorm: a process without a "
    "batch takes part in those. Call run.gather from the first step on, and in the same order on every process. The "
    "collective's process group may be unusable now, so start the processes again."
)


class StepCollectives:
    """For a step that sees all rows of its micro-batch already: on one process, and under SPMD.

    Attributes:
        refusal: Why the present step cannot have all ranks' rows, if it cannot.
        recorded: While this is a list, each gather's result is added to it, for activation checkpointing.
        replayed: While this is set, gathers take their results from it, and do not communicate.
    """

    refusal = ""
    recorded: list[tuple[Tensor, int]] | None = None
    replayed: Iterator[tuple[Tensor, int]] | None = None

    def gather(self, tensor: Tensor, key: int = _RUN_GATHER) -> tuple[Tensor, int]:
        """All ranks' rows, and the index of this rank's first. `key` is from `register`, or else means `run.gather`."""
        if self.refusal:
            raise ConfigError(self.refusal)
        return tensor, 0

    def register(self, on_served: Callable[[Tensor], None]) -> int:
        """A key for `gather`. On a rank that only serves such a gather, `on_served` is called with the result."""
        return _RUN_GATHER

    def spans_ranks(self) -> bool:
        """Whether a step is running here of whose micro-batch other ranks may hold rows."""
        return bool(self.refusal)

    def mark_finished(self, skips: bool = False) -> None:
        """The user's code has nothing more to run in this forward or backward pass. It `skips` one without a loss."""

    def explain(self, error: Exception) -> None:
        """Raise the real cause, if `error` comes from a collective that was aborted to end a deadlock."""


class _Header(NamedTuple):
    """What each rank says before a gather. In an end marker, `key` is `_END`."""

    step: int
    micro_batch: int
    key: int
    rows: int = 0
    requires_grad: int = 0
    dtype: int = 0
    own_collectives: int = 0
    """How many the user's code has started in this step, on groups of all ranks."""
    has_own_collectives: int = 0
    """Whether it has started one on any group."""
    has_skipped: int = 0
    """Whether this rank has lacked a batch or a loss in this step."""
    row_shape: tuple[int, ...] = ()

    def encode(self) -> list[int]:
        return [*self[:-1], *self.row_shape, *[-1] * (_MAX_DIMS - len(self.row_shape))]

    @classmethod
    def decode(cls, numbers: list[Any]) -> _Header:
        return cls._make([*numbers[:-_MAX_DIMS], tuple(size for size in numbers[-_MAX_DIMS:] if size >= 0)])


class _Report(NamedTuple):
    """What a rank says of a step that has not been checked in lockstep. The first three are as in `_Header`."""

    own_collectives: int = 0
    has_own_collectives: int = 0
    has_skipped: int = 0
    placement: int = 0
    """A hash of how many of `own_collectives` had been started after each micro-batch."""


class _Progress(NamedTuple):
    """How far a rank has come, and what it has started on one group. The greatest is the best proof of a deadlock."""

    finished: list[int]
    """The step, micro-batch and stage up to which it starts nothing more."""
    has_skipped: bool
    started_in_step: int
    started: int
    rank: int

    def order(self) -> tuple[object, ...]:
        return self.finished, self.has_skipped, -self.started_in_step, -self.started


class DistributedCollectives(StepCollectives):
    """For several processes, each with batches of its own.

    Call `begin_step`, and for each item of `passes`: run the step, if there is a batch; `end_forward`; and in training
    run the backward pass from the loss and `tokens`, and then call `end_backward`. Last comes `exchange`.

    Attributes:
        in_use: Whether all ranks know that the run's steps hold collectives. All passes are then in lockstep.
        expected: Whether this pass may have collectives even if all ranks have a batch: `in_use`, or to find out.
        tokens: A scalar output of each gather of this pass that needs a backward pass.
        anchor: An input of all those gathers. A backward pass that is given `inputs` must include it.
        before_gather: Called before this rank begins a gather, so that FSDP can order it among its own collectives.
        groups: The process groups on which a rank may wait for the others to come to the same point of a step.
    """

    def __init__(self, accel: Accelerator, comm: Communicator, world: Communicator) -> None:
        assert isinstance(comm, GlooCommunicator) and isinstance(world, GlooCommunicator)
        self.in_use = self.expected = self._lockstep = False
        self.tokens: list[Tensor] = []
        self.anchor = torch.zeros((), device=accel.device, requires_grad=True)
        self.before_gather: Callable[[], None] | None = None
        self._accel, self._comm, self._world = accel, comm, world
        self._header_group = comm.new_group("gloo")
        self._data_group = self._header_group if accel.gradient_backend == "gloo" else None
        self._on_served: list[Callable[[Tensor], None]] = [lambda rows: None]
        self._steps_by_grad_mode: Counter[bool] = Counter()
        self._counts: Sequence[int] = ()
        self._probing = False
        self._step = self._index = 0
        self._stage: int | None = None
        self._finished = self._has_skipped = self._has_uneven_counts = self._aborted = False
        self._counts_before: dict[str, int] = {}
        self._training_thread = threading.get_ident()
        self._last_checked: object = None
        self._suspicions: Counter[str] = Counter()
        self._placement = 0
        self.exchange = StepExchange(comm, self._report, self._check_reports)
        comm.defer_to_step = self.exchange.defer
        self.groups = [self._header_group, self.exchange.group]
        self.gather = torch.compiler.disable(self.gather)  # type: ignore[method-assign]
        self.detector = DeadlockDetector(world.group.get_group_store())
        self.detector.checks.append(self._check_for_deadlock)

    def register(self, on_served: Callable[[Tensor], None]) -> int:
        self.in_use = True
        self._on_served.append(on_served)
        return len(self._on_served) - 1

    def spans_ranks(self) -> bool:
        return self._stage is not None

    def all_have_batches(self) -> bool:
        """Whether a pass is running in which every rank calls the task's step."""
        return self._stage is not None and self._index < min(self._counts)

    def begin_step(self, counts: Sequence[int]) -> None:
        """`counts` has each rank's number of micro-batches."""
        self._counts, training = counts, torch.is_grad_enabled()
        self._steps_by_grad_mode[training] = number = self._steps_by_grad_mode[training] + 1
        self._probing = number <= _FIRST_STEPS or not number & (number - 1)

    def passes(self, batches: Sequence[T]) -> Iterator[T | None]:
        """This rank's micro-batches, and then None for each further one that another rank has."""
        fewest = min(self._counts)
        self._counts_before = collective_counts(self._own_groups())
        # In this order, the detector's thread never sees a position that this rank has yet to reach.
        self._finished, self._has_skipped, self._index, self._stage = False, False, 0, _FORWARD
        self._step += 1
        self._placement = 0
        try:
            for index in range(max(self._counts)):
                if index and not self.expected:
                    self._placement = hash((self._placement, self._started_in_step()[0]))
                self._finished, self._stage, self._index = False, _FORWARD, index
                self.expected = self.in_use or self._probing
                self._lockstep = self.expected or index >= fewest
                self._has_skipped |= index >= len(batches)
                self.tokens.clear()
                yield batches[index] if index < len(batches) else None
                if self._aborted:  # NCCL raises nothing, and has left the collective's result undefined.
                    raise ConfigError(UNMATCHED)
            self._finished = True
        except BaseException:
            self._finished = False  # The others are to report this rank's failure, and not a deadlock.
            raise
        finally:
            self._stage = None
            self.tokens.clear()

    def gather(self, tensor: Tensor, key: int = _RUN_GATHER) -> tuple[Tensor, int]:
        if self.replayed is not None:
            rows, offset = next(self.replayed)
            return rows.clone(), offset
        self._check_can_gather(tensor)
        if self.before_gather is not None:
            self.before_gather()
        tensor = tensor if torch.is_grad_enabled() else tensor.detach()
        header = _Header(self._step, self._index, key, len(tensor), tensor.requires_grad, _DTYPES.index(tensor.dtype))
        headers = self._exchange(header._replace(row_shape=tuple(tensor.shape[1:])))
        rows = self._all_gather(tensor.to(self._accel.device), headers).to(tensor.device)
        rows = rows if torch.is_grad_enabled() else rows.detach()
        offset = sum(each.rows for each in headers[: self._comm.rank])
        if self.recorded is not None:
            self.recorded.append((rows.detach().clone().requires_grad_(rows.requires_grad), offset))
        return rows, offset

    def serve_one(self, marker: _Header | None = None) -> list[_Header] | None:
        """Join the next gather with zero rows. If all ranks have finished instead, returns their end markers."""
        headers = self._exchange(marker or _Header(self._step, self._index, _END))
        wanted = max(headers, key=lambda header: header.key)
        if wanted.key == _END:
            return headers
        empty = torch.empty((0, *wanted.row_shape), dtype=_DTYPES[wanted.dtype], device=self._accel.device)
        self._on_served[wanted.key](self._all_gather(empty, headers).detach())
        return None

    def serve(self, marker: _Header | None = None) -> list[_Header]:
        """Serve gathers until all ranks have called this. Returns their end markers."""
        while (markers := self.serve_one(marker)) is None:
            pass
        return markers

    def mark_finished(self, skips: bool = False) -> None:
        self._finished = True
        self._has_skipped |= skips

    def has_communicated(self) -> bool:
        """Whether the run's steps are known to hold collectives, or this rank has started one in the present step."""
        return self.in_use or self._started_in_step()[1]

    def end_forward(self) -> None:
        if self._lockstep:
            self._end_stage()
        self._finished, self._stage = False, _BACKWARD

    def end_backward(self) -> None:
        # Where a rank only lacks a batch, waiting here would keep it from overlapping the gradients' all-reduce.
        if self.in_use or self._probing:
            self._end_stage()

    def sum_gradients(self, flat: Tensor) -> None:
        """The all-reduce in a gather's backward pass."""
        if self._stage != _BACKWARD:
            raise ConfigError(
                "The step differentiates through run.gather or a synchronized BatchNorm by itself, as a gradient "
                "penalty does, and the other processes cannot follow that. Keep them out of that part of the model."
            )
        with self._comm.translate_errors():
            dist.all_reduce(flat, group=self._data_group)

    def explain(self, error: Exception) -> None:
        if isinstance(error, (ConfigError, StallError)):  # After a stall, the store may not answer either.
            return
        with contextlib.suppress(RuntimeError):
            self._aborted = self._aborted or bool(self.detector.read("unmatched"))
        if self._aborted:
            raise ConfigError(UNMATCHED) from error

    def close(self) -> None:
        self.detector.close()

    def _check_can_gather(self, tensor: Tensor) -> None:
        if self._stage is None:
            raise ConfigError(
                "run.gather joins the rows of a micro-batch, so it works only inside step, eval_step and predict_step. "
                "To collect an evaluation's rows for finalize, return xt.Cat(tensor) among the metrics."
            )
        if self._stage == _BACKWARD:
            raise ConfigError(
                "run.gather or a synchronized BatchNorm is called in the backward pass, where the other processes "
                "cannot follow. Use engine.recompute=true in place of the task's own activation checkpointing."
            )
        if tensor.dim() > _MAX_DIMS or tensor.layout != torch.strided:
            raise ConfigError(f"run.gather takes dense tensors of at most {_MAX_DIMS} dimensions. Reshape this one.")

    def _exchange(self, header: _Header) -> list[_Header]:
        """Every rank's header. All ranks refuse those that do not belong together."""
        headers = list(map(_Header.decode, self._comm.all_gather_async(header.encode(), self._header_group)()))
        gathers = {rank: each for rank, each in enumerate(headers) if each.key != _END}
        positions = {(each.step, each.micro_batch) for each in headers}
        if len(positions) > 1 or len({each.key for each in gathers.values()}) > 1:
            raise ConfigError(UNMATCHED)
        if len({(each.dtype, each.row_shape) for each in gathers.values()}) > 1:
            found = (f"{_DTYPES[h.dtype]} {[h.rows, *h.row_shape]} on rank {rank}" for rank, h in gathers.items())
            raise ConfigError(
                f"run.gather was given {', '.join(found)}, but only the first dimension may differ. Pad the others to "
                "a fixed size, and make the same calls in the same order on every process."
            )
        return headers

    def _all_gather(self, tensor: Tensor, headers: list[_Header]) -> Tensor:
        self.in_use = self._lockstep = True
        if self._data_group is None:
            self._data_group = self._comm.new_group(self._accel.gradient_backend)
        sizes = [each.rows for each in headers]
        with self._comm.translate_errors():
            if not any(each.requires_grad for each in headers):
                return _concatenated(tensor, sizes, self._data_group)
            with torch.enable_grad():
                rows, token = _Gather.apply(tensor, self.anchor, sizes, self._data_group, self)
        self.tokens.append(token)
        return rows

    def _own_groups(self) -> list[dist.ProcessGroup]:
        """The groups on which the user's code may communicate. The last is that of `run.broadcast`."""
        return [*user_groups(), self._world.group]

    def _end_stage(self) -> None:
        """Serve gathers until all ranks are here. Then refuse a collective that not all have started.

        Only one that does not block its rank, as NCCL's do not, can be found here. The detector finds the others.
        """
        self._finished = True
        # After the first forward pass, the loss scaler may have used the group of `run.broadcast`.
        among_all, on_any = self._started_in_step(with_broadcasts=(self._index, self._stage) == (0, _FORWARD))
        marker = _Header(self._step, self._index, _END, has_skipped=self._has_skipped)
        self._refuse_unmatched(self.serve(marker._replace(own_collectives=among_all, has_own_collectives=on_any)))

    def _report(self) -> list[int]:
        if self.expected:
            return list(_Report())
        return list(_Report(*self._started_in_step(), self._has_skipped, self._placement))

    def _check_reports(self, rows: list[list[int]]) -> None:
        """As the end of `_end_stage`, for the first step with collectives of a run that began without."""
        reports = list(map(_Report._make, rows))
        if not any(each.has_own_collectives for each in reports):
            return
        self._refuse_unmatched(reports)
        # With equal counts, two ranks that have skipped different micro-batches have paired the wrong collectives.
        totals, placements = ({each.own_collectives for each in reports}, {each.placement for each in reports})
        if len(totals) == 1 and len(placements) > 1 and any(each.has_skipped for each in reports):
            raise ConfigError(UNMATCHED)

    def _started_in_step(self, with_broadcasts: bool = True) -> tuple[int, bool]:
        """How many collectives the user's code has started on groups of all ranks, and whether any on any group."""
        groups = self._own_groups() if with_broadcasts else user_groups()
        counts = collective_counts(groups)
        started = {name: count - self._counts_before.get(name, 0) for name, count in counts.items()}
        if not any(started.values()):
            return 0, False
        return sum(started.get(each.group_name, 0) for each in _of_all_ranks(groups)), True

    def _refuse_unmatched(self, said: Sequence[_Header | _Report]) -> None:
        self.in_use = self.in_use or any(each.has_own_collectives for each in said)
        if self._world is not self._comm and self._started_in_step(with_broadcasts=False)[0]:
            raise ConfigError(
                "A step starts a collective of its own among all processes, but under parallel.tensor several have the "
                "same batch, which would count more than once. Use self.run.gather(tensor), which has each row once."
            )
        if len({each.own_collectives for each in said}) == 1:
            return
        must_match = self._accel.gradient_backend != "gloo" or any(each.has_skipped for each in said)
        if (must_match or not self._has_uneven_counts) and self._counts_stay_uneven(_of_all_ranks(self._own_groups())):
            if must_match:
                raise ConfigError(UNMATCHED)
            self._has_uneven_counts = True  # The step uses `send` and `recv`, which gloo counts too.

    def _counts_stay_uneven(self, groups: list[dist.ProcessGroup]) -> bool:
        """False if a background thread, such as that of the user's own checkpoints, explains the difference."""

        def exchange() -> list[list[int]]:
            own = [sum(collective_counts(groups).values()), len(threads_in_collectives())]
            return self._comm.all_gather_async(own, self._header_group)()

        first, second = exchange(), exchange()
        counts, threads = zip(*first, strict=True)
        return first == second and len(set(counts)) > 1 and not any(threads)

    def _check_for_deadlock(self) -> None:
        """On the detector's thread. A rank gives up where another has gone past it with fewer collectives started."""
        state = step, index, stage, finished = self._step, self._index, self._stage, self._finished
        previous, self._last_checked = self._last_checked, state
        suspicions, self._suspicions = self._suspicions, Counter()
        if state != previous or (stage is None and not finished):
            return
        groups = [*self._own_groups(), self._header_group]
        counts, before, has_skipped = collective_counts(groups), self._counts_before, self._has_skipped
        if state != (self._step, self._index, self._stage, self._finished):
            return
        for group in groups:
            if (name := group.group_name) not in counts:
                continue
            is_own = group is not self._header_group
            # A rank that has finished a stage still serves its gathers.
            position = [step, index, _BACKWARD if stage is None else stage if finished and is_own else stage - 1]
            in_step = counts[name] - before.get(name, 0) if is_own else 0
            ours = _Progress(position, has_skipped, in_step, counts[name], self._world.rank)
            key = f"{name} {dist.get_global_rank(group, 0)}"  # The parts of a split group may share a name.
            theirs = _Progress(*self.detector.read(key) or ([], False, 0, 0, ours.rank))
            if ours != theirs and (ours.rank == theirs.rank or ours.order() > theirs.order()):
                self.detector.publish(key, ours)
            elif stage is None or theirs.finished < [step, index, stage] or ours.started <= theirs.started:
                continue
            elif not is_own or (not finished and self._has_left_out(theirs, ours, group)):
                suspicion = str((key, ours, theirs))
                self._suspicions[suspicion] = suspicions[suspicion] + 1
                if self._suspicions[suspicion] == _CONFIRMATIONS:
                    self._aborted = True
                    self.detector.publish("unmatched", True)
                    abort_group(group)

    def _has_left_out(self, theirs: _Progress, ours: _Progress, group: dist.ProcessGroup) -> bool:
        """Whether their lower count means a collective of this step, and not a `send` or one of another thread."""
        if theirs.finished[0] != ours.finished[0] or theirs.started_in_step >= ours.started_in_step:
            return False
        waiting = threads_in_collectives()
        if waiting - {self._training_thread}:
            return False
        if theirs.has_skipped or "nccl" in dist.get_backend(group):
            return True
        # A rank that waits for the result of `async_op=True` is not in `waiting`, and looks like one that has sent.
        return not self._has_uneven_counts and (bool(waiting) or not theirs.started_in_step)


class _Gather(torch.autograd.Function):
    """A rank's rows get the sum of their gradients on all ranks, or None if no rank's loss depends on the result."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, anchor: Tensor, sizes: list[int], group: dist.ProcessGroup, owner: Any
    ) -> tuple[Tensor, Tensor]:
        rows = _concatenated(tensor, sizes, group)
        ctx.set_materialize_grads(False)
        ctx.owner, ctx.shape, ctx.dtype, ctx.device = owner, rows.shape, rows.dtype, rows.device
        ctx.offset, ctx.count = sum(sizes[: group.rank()]), len(tensor)
        return rows, torch.zeros_like(anchor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: Tensor | None) -> Any:
        # The last element counts the ranks that have a gradient.
        dtype = torch.promote_types(ctx.dtype, torch.float32)  # A sum over many ranks is too coarse in 16 bits.
        if grad is None:
            flat = torch.zeros(ctx.shape.numel() + 1, dtype=dtype, device=ctx.device)
        else:
            flat = F.pad(grad.flatten().to(dtype), (0, 1), value=1)
        ctx.owner.sum_gradients(flat)
        own = None
        if ctx.needs_input_grad[0] and (grad is not None or flat[-1]):
            own = flat[:-1].view(ctx.shape).narrow(0, ctx.offset, ctx.count).to(ctx.dtype)
        return own, None, None, None, None


def _of_all_ranks(groups: list[dist.ProcessGroup]) -> list[dist.ProcessGroup]:
    return [each for each in groups if each.size() == dist.get_world_size()]


def _concatenated(tensor: Tensor, sizes: list[int], group: dist.ProcessGroup) -> Tensor:
    """The ranks' tensors, which have `sizes` rows. They travel as bytes, as the back ends lack some types."""
    padded = tensor.new_zeros((max(sizes), *tensor.shape[1:]))
    padded[: len(tensor)] = tensor
    parts = [torch.empty_like(padded) for _ in sizes]
    if padded.numel():
        sent, *received = (each.view(-1).view(torch.uint8) for each in (padded, *parts))
        dist.all_gather(received, sent, group=group)
    return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])


@contextlib.contextmanager
def recording(collectives: StepCollectives, results: list[tuple[Tensor, int]], replay: bool) -> Iterator[None]:
    """Keep the block's gathers in `results`, or `replay` them: only the ranks that have run a block recompute it."""
    before = collectives.recorded, collectives.replayed
    collectives.recorded, collectives.replayed = (None, iter(results)) if replay else (results, None)
    try:
        yield
    finally:
        collectives.recorded, collectives.replayed = before
