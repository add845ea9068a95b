"""Shards a task, and runs it so that all ranks all-gather the same parameters in the same order.

FSDP2 assumes that every rank calls the same blocks in the same order, and is silently wrong otherwise. Here the ranks
agree before each block on which one is all-gathered next. A rank that needs another block, has finished, or has no
batch at all joins in the collectives without computing anything. Agreeing costs a round trip between
the hosts, which `BlockOrder` saves while the order stays the same.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from xltrain._compat.fsdp2 import rnn_weight_refresher
from xltrain._compat.modules import parameters_of, version_of, view_base_of
from xltrain._utils.batches import columns, map_tensors
from xltrain._utils.digests import digest
from xltrain.accel import Accelerator
from xltrain.distributed.blocks import has_forward, wrap_forward, wrap_innermost
from xltrain.distributed.collectives import UNMATCHED, DistributedCollectives
from xltrain.distributed.comm import Communicator
from xltrain.distributed.fsdp import checks
from xltrain.distributed.fsdp.block_order import BlockOrder
from xltrain.distributed.fsdp.dtensor import patch_dtensor
from xltrain.distributed.fsdp.groups import FSDPGroups
from xltrain.distributed.fsdp.layout import Layout, assign_to_units
from xltrain.distributed.fsdp.tensor_parallel import TensorParallel
from xltrain.distributed.fsdp.unit import FSDPUnit, Unit
from xltrain.distributed.tensor_plan import TensorPlan
from xltrain.errors import ConfigError
from xltrain.settings import SHARDED_MODEL

_CALLS_COMPARED = 3
"""A write through `.data` bumps no version counter, so a step function's first calls compare the values themselves."""

_UNEXPECTED_GATHER, _FINISHED, _GATHER = -1, 0, 1
"""The requests of a rank that wants no block. See `_wait_for` and `_before_gather`."""

BlockRunner = Callable[[tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]], Any]
"""Calls a block's own `forward` with the arguments and keywords that follow it in the tuple."""


class ShardedModel:
    """A sharded task: one unit for each block, and a root unit for all other parameters.

    Creating it shards the task, on all ranks together. The root's parameters are unsharded for a whole forward and
    backward pass, and a block's only while that block runs. Steps under `precision=bf16` have units of their own,
    on the same shards. All other calls see the parameters in their own dtype, as they would without sharding.

    Under a tensor-parallel `plan`, "all ranks" are the data-parallel ones. The ranks of a `tensor` group have the same
    batches, so each makes the same choices among its own.
    """

    def __init__(
        self,
        task: nn.Module,
        blocks: list[nn.Module],
        plan: TensorPlan | None,
        groups: FSDPGroups,
        accel: Accelerator,
        comm: Communicator,
    ) -> None:
        slots = assign_to_units(task, blocks)
        checks.check_task(task, slots, comm)
        rnns = [(each, rnn_weight_refresher(each)) for each in task.modules() if isinstance(each, nn.RNNBase)]
        _broadcast_from_rank_zero([*task.parameters(), *task.buffers()], comm)
        patch_dtensor()
        self.groups = groups
        self.blocks = blocks
        self._task = task
        self.plan = plan
        self.tensor = None if plan is None or groups.tensor is None else TensorParallel(task, plan, groups.tensor)
        self._layout = Layout(task, blocks, groups, self.tensor, in_bf16=False)
        self._layouts = {False: self._layout}
        self._originals = [each for unit in self._layout.units for each in unit.originals]
        self._sharded_ids = {id(each.sharded) for each in self._originals}
        self._unit_calls_outside_steps: Counter[Unit] = Counter()
        self._unit_calls: Counter[Unit] | None = None
        self._used_units: set[Unit] = set()
        self._input_token = torch.zeros((), device=accel.device, requires_grad=True)
        self._output_tokens: list[Tensor] = []
        self._collectives: DistributedCollectives | None = None
        self._runners: Sequence[BlockRunner] = ()
        self._order = BlockOrder()
        self._in_forward = self._in_backward = False
        self._running_block: int | None = None
        self._move_buffers_to_device(accel)
        self._undo = self._wrap_modules()
        for rnn, refresh_weights in rnns:
            # cuDNN's flattening would move the unsharded weights to memory that no all-gather updates.
            vars(rnn)["flatten_parameters"] = lambda: None
            self._undo.append(functools.partial(vars(rnn).pop, "flatten_parameters"))
            refresh_weights()  # The RNN has cached the empty slots of `_move_buffers_to_device`.

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise ConfigError(
            "A module that parallel=fsdp has sharded cannot be copied or pickled. Make the copy in the task's __init__ "
            "and keep it as an attribute, so that it is sharded too; or call xltrain.Fsdp.gather(task) after the run."
        )

    def begin_another_run(self) -> None:
        """Refuse a task whose parameters are no longer those that were sharded."""
        self._unit_calls_outside_steps.clear()
        if self.tensor is not None:
            self.tensor.begin_another_run()
        self._check_parameters()

    def _check_parameters(self) -> None:
        for unit in self._layout.units:
            unit.check_slots()
        for name, param in self._task.named_parameters():
            if id(param) not in self._sharded_ids:
                raise checks.replaced_parameter_error(name)

    def check_owns(self, params: list[Tensor]) -> None:
        """Refuse an optimizer's parameters unless all are this task's sharded ones."""
        if not self._sharded_ids.issuperset(map(id, params)):
            raise ConfigError(
                "The optimizer has a parameter that is not one of those that parallel=fsdp has sharded, so it would "
                "not be trained. Make the optimizer inside optimizers(), and ask the task for its parameters there."
            )

    def run_forward(
        self,
        function: Callable[[], Any],
        unit_calls: Counter[Unit] | None,
        collectives: DistributedCollectives | None = None,
        in_bf16: bool = False,
        runners: Sequence[BlockRunner] = (),
        order: BlockOrder | None = None,
    ) -> Any:
        """Call `function`, which uses the task, as one forward pass. With gradients on, `run_backward` must follow.

        All ranks must run each pass. One that has no batch passes a function that does nothing.

        Args:
            function: What to run. Its result is returned.
            unit_calls: In how many passes the same function has used each unit so far. It is updated.
            collectives: In a step, its gathers, which are ordered among those of the parameters.
            in_bf16: Whether to all-gather the parameters in bf16, for a function that runs under autocast.
            runners: Under `compile`, one for each block. They also serve its recomputation in the backward pass.
            order: That of the same function's earlier passes. All ranks must give one, or none.
        """
        if self.tensor is not None and unit_calls is not None:
            step = None if collectives is None else id(unit_calls)
            runners = () if self.tensor.begin_pass(step, in_bf16) else runners
        self._runners, self._order = runners, order or BlockOrder()
        # A gather between blocks would end the plan, after all-gathers that no rank has used.
        self._order.begin_pass(may_plan=collectives is not None and not collectives.expected)
        self._use_layout(in_bf16)
        results = []

        def run_and_wait_for_others() -> None:
            versions = [list(map(version_of, unit.sharded)) for unit in self._layout.blocks]
            with checks.translate_mixed_tensor_errors(in_bf16):
                results.append(function())
            for unit, before in zip(self._layout.blocks, versions, strict=True):
                for name, param, version in zip(unit.names, unit.sharded, before, strict=True):
                    if version_of(param) != version:
                        raise checks.changed_parameter_error(name)
            if collectives is not None:
                collectives.mark_finished()
            self._wait_for(_FINISHED)
            self._order.end_pass()

        for unit in self._layout.units:
            unit.begin_pass()
        self._output_tokens, self._used_units, self._unit_calls = [], set(), unit_calls
        was_in_forward, self.groups.in_forward, self._in_forward = self.groups.in_forward, True, True
        self._collectives = collectives
        if collectives is not None:
            collectives.before_gather = self._before_gather
        try:
            call: Callable[[], None] = run_and_wait_for_others
            for unit in reversed(self._layout.outer):
                call = functools.partial(self._call_unit, unit, call)
            call()
        except BaseException:
            self._layout.reshard_outer()
            raise
        finally:
            self.groups.in_forward, self._in_forward, self._collectives = was_in_forward, False, None
        if unit_calls is not None:
            unit_calls.update(self._used_units)
        if not torch.is_grad_enabled():
            self._layout.reshard_outer()
        return results[0]

    def run_backward(
        self, objective: Tensor | None, inputs: list[Tensor] | None, collectives: DistributedCollectives
    ) -> None:
        """Add the last forward pass's gradients, summed over the ranks, to the sharded parameters' `.grad`.

        Args:
            objective: This rank's loss, or None if it only joins in the collectives.
            inputs: The sharded parameters that may get gradients, or None for all.
            collectives: Other ranks' losses reach this rank's parameters through its gathers.
        """
        tokens, self._output_tokens = self._output_tokens, []
        losses = [objective] if objective is not None and objective.requires_grad else []
        reached = self._reached_from_any_loss(losses, collectives.tokens)
        if self.tensor is not None and objective is not None:
            named = (each for unit in self._layout.units for each in zip(unit.names, unit.unsharded, strict=False))
            self.tensor.check_loss(objective, named, is_due=collectives.expected)
        for unit in self._layout.units:
            checks.check_no_gradient_hooks(unit.names, unit.sharded)
            unit.begin_backward()
        params, doubtful = self._params_used_on_any_rank(reached, inputs)
        given = _watch_for_gradients(reached) if doubtful else set()
        self._in_backward = True
        try:
            # On one thread, autograd runs nodes strictly from the newest to the oldest. So each block's own nodes run
            # between those of its unit's tokens, which trigger the all-gather and the reduce-scatter.
            with torch.autograd.set_multithreading_enabled(False):
                roots = [*losses, *collectives.tokens, *tokens]
                torch.autograd.backward(roots, inputs=[self._input_token, collectives.anchor, *params])
        finally:
            self._in_backward = False
            self._input_token.grad = None
            for unit in self._layout.units:
                unit.expose_sharded()
        for unit in self._layout.outer:
            unit.end_backward()
        if doubtful:
            flags = self.groups.max_over_ranks([id(unit.unsharded[index]) in given for unit, index in doubtful])
            for (unit, index), is_given in zip(doubtful, flags, strict=True):
                if not is_given:
                    unit.grad_holder(index).grad = None

    def end_step(self) -> None:
        """After a step's last `run_backward`, complete the parameters' gradients."""
        if self.tensor is not None:
            for unit in self._layout.units:
                unit.end_step()
            self.tensor.reduce_gradients()

    def gather(self) -> None:
        """Undo the sharding: all-gather the parameters onto the CPU, and restore the task's modules."""
        full = {id(each.sharded): each.gather() for each in self._originals}
        for params in map(parameters_of, self._task.modules()):
            params.update({name: full[id(param)] for name, param in params.items() if id(param) in full})
        for undo in reversed(self._undo):
            undo()
        del vars(self._task)[SHARDED_MODEL]
        self._task.cpu()

    def _use_layout(self, in_bf16: bool) -> None:
        if in_bf16 not in self._layouts:
            self._check_parameters()
            with torch.inference_mode(False):
                self._layouts[in_bf16] = Layout(self._task, self.blocks, self.groups, self.tensor, in_bf16)
        self._layout = self._layouts[in_bf16]

    def _move_buffers_to_device(self, accel: Accelerator) -> None:
        """Move all but the parameters, whose shards FSDP2 has put on the device."""
        for unit in self._layout.units:
            unit.fill_slots([None] * len(unit.sharded))
        try:
            accel.place(self._task)
        finally:
            for unit in self._layout.units:
                unit.fill_slots(unit.sharded)

    def _wrap_modules(self) -> list[Callable[[], Any]]:
        """Route the calls of blocks, and of other modules with parameters, through here. Returns what undoes that."""
        undo = [] if self.tensor is None else self.tensor.wrap_modules()
        for index, block in enumerate(self.blocks):
            undo.append(wrap_innermost(block, functools.partial(self._compute_block, index)))
            undo.append(wrap_forward(block, functools.partial(self._call_block, index)))
        in_blocks = {id(module) for block in self.blocks for module in block.modules()}
        for module in self._task.modules():
            if id(module) not in in_blocks and has_forward(module) and list(module.parameters()):
                undo.append(wrap_forward(module, self._call_module))
        return undo

    def _reached_from_any_loss(self, losses: list[Tensor], gathers: list[Tensor]) -> dict[int, Any]:
        """The graph of this rank's loss, and of those of its `gathers` that any rank's loss depends on."""
        reached = checks.checked_graph(losses)
        unused = gathers
        while unused and any(flags := self.groups.max_over_ranks([id(each.grad_fn) in reached for each in unused])):
            used = [each for each, flag in zip(unused, flags, strict=True) if flag]
            unused = [each for each, flag in zip(unused, flags, strict=True) if not flag]
            reached |= checks.checked_graph(used)
        return reached

    def _params_used_on_any_rank(
        self, reached: dict[int, Any], inputs: list[Tensor] | None
    ) -> tuple[list[Tensor], list[tuple[Unit, int]]]:
        """The unsharded parameters to differentiate, given what this rank's loss has `reached`; and the doubtful ones.

        A reduce-scatter needs a gradient on all ranks or on none, so a rank that has not used a parameter adds zeros.
        A parameter that no rank has used keeps a gradient of None, and so gets no update.

        A compiled block's graph leads to every parameter that it reads, even if it gives that one no gradient. So if
        any rank adds zeros, all do, and it is in doubt until after the backward pass whether there is more than those.
        """
        candidates = [(unit, index) for unit in self._layout.units for index in range(len(unit.unsharded))]
        if inputs is not None:
            input_ids = set(map(id, inputs))
            candidates = [(unit, index) for unit, index in candidates if id(unit.sharded[index]) in input_ids]
        used_here = [
            int(id(unit.unsharded[index]) in reached and unit.sharded[index].requires_grad)
            for unit, index in candidates
        ]
        unused_here = [1 - each for each in used_here]
        is_compiled, *flags = self.groups.max_over_ranks([bool(self._runners), *used_here, *unused_here])
        used_anywhere, unused_anywhere = flags[: len(candidates)], flags[len(candidates) :]
        params, doubtful = [], []
        for (unit, index), here, anywhere, unused in zip(
            candidates, used_here, used_anywhere, unused_anywhere, strict=True
        ):
            if not anywhere:
                continue
            if not unit.sharded[index].requires_grad:
                raise ConfigError(
                    f"{unit.names[index]} is frozen on some processes only. Freeze it on all, or on none."
                )
            params.append(unit.unsharded[index].requires_grad_())  # It may have been frozen for its latest call.
            if not here or (unused and is_compiled):
                unit.need_zero_grads.add(index)
            if unused and is_compiled and unit.grad_holder(index).grad is None:
                doubtful.append((unit, index))
        return params, doubtful

    def _call_unit(self, unit: Unit, function: Callable[[], None] | None) -> None:
        """All-gather the unit's parameters and run `function` on them. With None, only join in the collective."""
        grad_enabled = torch.is_grad_enabled()
        if function is not None:
            self._used_units.add(unit)
        if unit not in self._layout.outer and self._collectives is not None and self._collectives.expected:
            function = functools.partial(self._run_block, function)
        if isinstance(unit, FSDPUnit) and unit not in self._layout.outer:
            unit.prefetch(self._unit_for(self._order.plan[0]) if self._order.plan else None)
        compare_values = self._unit_calls is not None and self._unit_calls[unit] < _CALLS_COMPARED
        # FSDP2 creates the unsharded parameters only once, so they must not be inference tensors.
        with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
            token = unit(self._input_token, function, compare_values)
        torch.clear_autocast_cache()  # It would keep a copy of each block's weights.
        if grad_enabled:
            self._output_tokens.append(token)

    def _wait_for(self, request: int) -> None:
        """Join in other ranks' all-gathers until this rank's `request` is next in the plan, or else the highest.

        A request is `2 * (the block's position from the end) + grad_enabled`, so earlier blocks go first.
        """
        if self._follow_plan(request):
            return
        while True:
            highest, _ = self._agree(request)
            if highest > _GATHER:
                self._order.gathered.append(highest)
            if highest == request:
                return
            if highest == _GATHER:
                assert self._collectives is not None
                self._collectives.serve_one()
            else:
                self._join(highest)

    def _follow_plan(self, request: int) -> bool:
        """Join in the planned all-gathers before `request`. If it is not among them, that is all, and returns False."""
        order = self._order
        while order.plan:
            planned = order.plan.popleft()
            order.gathered.append(planned)
            if planned == request:
                return True
            order.has_skipped = True
            self._join(planned)
        return False

    def _agree(self, request: int) -> tuple[int, bool]:
        """A round trip. Returns the highest request, and whether all ranks are in the same block, or in none."""
        block = -1 if self._running_block is None else self._running_block
        highest, skipped, last, minus_first = self.groups.max_over_ranks(
            [request, self._order.has_skipped, block, -block]
        )
        self._order.has_skipped = bool(skipped)
        return highest, last == -minus_first

    def _join(self, request: int) -> None:
        with torch.set_grad_enabled(bool(request % 2)):
            self._call_unit(self._unit_for(request), None)

    def _unit_for(self, request: int) -> FSDPUnit:
        return self._layout.blocks[-(request // 2)]

    def _before_gather(self) -> None:
        """Between blocks, a gather waits for the ranks that still have blocks to run, so that it gets their rows."""
        assert self._collectives is not None
        if self._running_block is None:
            self._wait_for(_GATHER)
        # In a block that does not end by serving gathers, every rank must make this call itself.
        elif not self._collectives.expected:
            self._follow_plan(_UNEXPECTED_GATHER)
            if self._agree(_UNEXPECTED_GATHER) != (_UNEXPECTED_GATHER, True):
                raise ConfigError(UNMATCHED)

    def _run_block(self, function: Callable[[], None] | None) -> None:
        """All ranks serve a block's gathers within its unit's call, so that their backward passes have one order."""
        if function is not None:
            function()
        assert self._collectives is not None
        self._collectives.serve()

    def _call_module(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Wraps a module's `forward`. A call outside a step, by a callback or after the run, is a pass of its own."""
        if self._in_forward or self._in_backward:
            return forward(*args, **kwargs)
        self.groups.barrier("calls the task or one of its modules")
        with torch.no_grad():
            return self.run_forward(functools.partial(forward, *args, **kwargs), self._unit_calls_outside_steps)

    @torch.compiler.disable
    def _call_block(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Wraps a block's `forward`, to run it with its parameters all-gathered."""
        unit = self._layout.blocks[index]
        if unit.exposes_unsharded:  # The block is being recomputed, or calls itself.
            return forward(*args, **kwargs)
        if self._in_backward:
            raise ConfigError(
                "The task recomputes more than one block at a time, which parallel=fsdp does not support. Use "
                "engine.recompute=true in place of the task's own activation checkpointing."
            )
        if not self._in_forward:
            return self._call_module(functools.partial(self._call_block, index, forward), *args, **kwargs)
        if self._running_block is not None:
            name = next(name for name, module in self._task.named_modules() if module is self.blocks[index])
            raise ConfigError(f"A block calls another block, {name}. {checks.USE_OTHER_BLOCKS}")
        self._wait_for(2 * (len(self._layout.blocks) - index) + torch.is_grad_enabled())
        outputs = []
        self._running_block = index
        try:
            self._call_unit(unit, lambda: outputs.append(self._guard_output(forward(*args, **kwargs), unit)))
        finally:
            self._running_block = None
        return outputs[0]

    def _compute_block(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Wraps a block's `forward` inside all collectives and activation checkpointing, which are not compiled."""
        if not self._runners or torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        if isinstance(forward, MethodType):  # torch 2.9 guards on a bound method's identity, and would share no graph.
            args, forward = (forward.__self__, *args), forward.__func__
        return self._runners[index]((forward, args, kwargs))

    def _guard_output(self, output: Any, unit: Unit) -> Any:
        """The block's unsharded parameters are about to be freed, so its output must not give access to them.

        Views of them are cloned, and any backward pass through the output but `run_backward` is refused.
        """
        param_ids = set(map(id, unit.unsharded))

        def is_param(tensor: Tensor) -> bool:
            return id(tensor) in param_ids or id(view_base_of(tensor)) in param_ids

        if any(isinstance(leaf, Tensor) and is_param(leaf) for leaf in columns(output)):
            output = map_tensors(lambda tensor: tensor.clone() if is_param(tensor) else tensor, output)
        for leaf in columns(output):
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.register_hook(self._check_in_backward)
        return output

    def _check_in_backward(self, grad: Tensor) -> None:
        if not self._in_backward:
            raise ConfigError(
                "The step differentiates through a block by itself, as a gradient penalty does. "
                + checks.USE_OTHER_BLOCKS
            )


def _watch_for_gradients(graph: dict[int, Any]) -> set[int]:
    """A set that the backward pass will fill with the ids of the leaves to which a node of `graph` gives a gradient."""
    given: set[int] = set()

    def note(leaves: dict[int, int], grads: Sequence[Tensor | None], _: object) -> None:
        given.update(leaf for position, leaf in leaves.items() if grads[position] is not None)

    for node in graph.values():
        children = enumerate(getattr(node, "next_functions", ()))
        if leaves := {position: id(child.variable) for position, (child, _) in children if hasattr(child, "variable")}:
            node.register_hook(functools.partial(note, leaves))
    return given


@torch.no_grad()
def _broadcast_from_rank_zero(tensors: list[Tensor], comm: Communicator) -> None:
    """FSDP2 would take each rank's shard from that rank's own model, however it was seeded."""
    digests_by_rank = comm.all_gather([digest(tensor) for tensor in tensors])
    for tensor, digests in zip(tensors, zip(*digests_by_rank, strict=True), strict=True):
        if len(set(digests)) > 1:
            values = comm.broadcast(None if comm.rank else tensor.detach().cpu())
            if comm.rank:
                tensor.copy_(values)  # type: ignore[arg-type]
