"""Runs a split task so that all processes gather the same weights in the same order.

FSDP2 takes that for granted, and is silently wrong where it fails. Here each process says which block it needs
next. One that needs another block, or has finished, or has no batch at all, joins in without computing anything.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from xltrain._utils.batches import columns, map_tensors
from xltrain.accel import Accelerator
from xltrain.distributed._blocks import has_forward, intercept
from xltrain.distributed.comm import Communicator
from xltrain.distributed.fsdp import _misuse, _splitting
from xltrain.distributed.fsdp._groups import Groups
from xltrain.distributed.fsdp._split_tensors import FEWER_BLOCKS, mend_dtensor
from xltrain.distributed.fsdp._unit import Unit, changed_in_the_step, not_split
from xltrain.errors import ConfigError
from xltrain.settings import UNITS

_TURNS_COMPARED = 3
"""A change through `.data` leaves no mark, so the weights themselves are compared in a function's first turns."""


class Units:
    """A split task's units: one for each block, and the root, with the other weights. Making it splits the task."""

    def __init__(
        self, task: nn.Module, blocks: list[nn.Module], groups: Groups, accel: Accelerator, comm: Communicator
    ) -> None:
        *of_blocks, rest = slots = _splitting.sort_weights(task, blocks)
        _splitting.check_task(task, slots, comm)
        _splitting.take_rank_zeros_values([*task.parameters(), *task.buffers()], comm)
        mend_dtensor()
        self.groups = groups
        self.blocks = blocks
        self._task = task
        self._units = [Unit(each, groups, None) for each in of_blocks]
        self._root = Unit(rest, groups, self._units)
        self._all = [*self._units, self._root]
        self._shares = {id(share) for unit in self._all for share in unit.shares}
        self._turns_outside: Counter[Unit] = Counter()
        self._earlier_turns: Counter[Unit] | None = None
        self._at_work: set[Unit] = set()
        self._source = torch.zeros((), device=accel.device, requires_grad=True)
        self._tokens: list[Tensor] = []
        self._in_turn = self._in_block = self._in_backward = False
        self._place_the_rest(accel)
        self._undo = [
            intercept(block, functools.partial(self._call_block, number)) for number, block in enumerate(blocks)
        ]
        inside = {id(module) for block in blocks for module in block.modules()}
        for module in task.modules():
            if id(module) not in inside and has_forward(module) and list(module.parameters()):
                self._undo.append(intercept(module, self._call_module))
            if isinstance(module, nn.RNNBase):  # It would move the gathered weights to where no update reaches them.
                vars(module)["flatten_parameters"] = lambda: None
                self._undo.append(functools.partial(vars(module).pop, "flatten_parameters"))
                module._init_flat_weights()  # It has listed the empty slots of `_place_the_rest`.

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise ConfigError(
            "A module that parallel=fsdp has split cannot be copied or pickled. Make the copy in the task's __init__ "
            "and keep it as an attribute, so that it is split too; or call xltrain.Fsdp.gather(task) after the run."
        )

    def begin_run(self) -> None:
        """Refuse a task whose parameters are no longer those that were split."""
        self._turns_outside.clear()
        for unit in self._all:
            unit.check_slots()
        for name, param in self._task.named_parameters():
            if not self.has(param):
                raise not_split(name)

    def has(self, param: Tensor) -> bool:
        return id(param) in self._shares

    def turn(self, work: Callable[[], Any], earlier_turns: Counter[Unit] | None = None) -> Any:
        """Do `work` with the task. All processes take each turn; with gradients on, `backward` must follow.

        `earlier_turns` counts for each unit how often the same function has used it. An idle turn has none.
        """
        results = []

        def work_and_wait() -> None:
            versions = [[share._version for share in unit.shares] for unit in self._units]
            with _misuse.explaining_mixed_tensors():
                results.append(work())
            for unit, before in zip(self._units, versions, strict=True):
                for name, share, version in zip(unit.names, unit.shares, before, strict=True):
                    if share._version != version:
                        raise changed_in_the_step(name)
            self._wait_for(0)

        for unit in self._all:
            unit.follow_assignments()
        self._tokens, self._at_work, self._earlier_turns = [], set(), earlier_turns
        outer, self.groups.in_turn, self._in_turn = self.groups.in_turn, True, True
        try:
            self._call(self._root, work_and_wait)
        except BaseException:
            self._close_root()
            raise
        finally:
            self.groups.in_turn, self._in_turn = outer, False
        if earlier_turns is not None:
            earlier_turns.update(self._at_work)
        if not torch.is_grad_enabled():
            self._close_root()
        return results[0]

    def backward(self, objective: Tensor | None, only: list[Tensor] | None) -> None:
        """Add the last turn's gradients, summed over the processes, to the shares: all of them, or `only` some."""
        tokens, self._tokens = self._tokens, []
        weights = [(unit, at) for unit in self._all for at in range(len(unit.whole))]
        if only is not None:
            chosen = set(map(id, only))
            weights = [(unit, at) for unit, at in weights if id(unit.shares[at]) in chosen]
        outputs, reached = tokens, set()
        if objective is not None and objective.requires_grad:
            outputs, reached = [objective, *tokens], _misuse.leaves_of(objective)
        for unit in self._all:
            _misuse.check_no_hooks(unit.names, unit.shares)
        # A gradient must be on all processes or on none. One that is on none stays None, and makes no update.
        own = [int(id(unit.whole[at]) in reached and unit.shares[at].requires_grad) for unit, at in weights]
        inputs = [self._source]
        for (unit, at), here, anywhere in zip(weights, own, self.groups.highest([*own, 0]), strict=False):
            if anywhere and not unit.shares[at].requires_grad:
                raise ConfigError(f"{unit.names[at]} is frozen on some processes only. Freeze it on all, or on none.")
            if anywhere:
                inputs.append(unit.whole[at].requires_grad_())  # Its latest call may have been a frozen one.
            if anywhere and not here:
                unit.wanted.add(at)
        self._in_backward = True
        try:
            # One thread runs the nodes strictly from the newest to the oldest, which puts each token's in its place.
            with torch.autograd.set_multithreading_enabled(False):
                torch.autograd.backward(outputs, inputs=inputs)
        finally:
            self._in_backward = False
            self._source.grad = None
            for unit in self._all:
                unit.take_back()

    def dissolve(self) -> None:
        """Give the task whole weights on the CPU."""
        whole = {key: param for unit in self._all for key, param in unit.made_whole().items()}
        for module in self._task.modules():
            table = module._parameters
            table.update({name: whole[id(param)] for name, param in table.items() if id(param) in whole})
        for undo in self._undo:
            undo()
        del vars(self._task)[UNITS]
        self._task.cpu()

    def _place_the_rest(self, accel: Accelerator) -> None:
        for unit in self._all:
            unit.fill_slots([None] * len(unit.shares))
        try:
            accel.place(self._task)
        finally:
            for unit in self._all:
                unit.fill_slots(unit.shares)

    def _close_root(self) -> None:
        """Its gathered weights would outlast a change of the shares."""
        self._root.take_back()
        self._root.reshard()  # type: ignore[operator]

    def _call(self, unit: Unit, work: Callable[[], None] | None) -> None:
        with_gradients = torch.is_grad_enabled()
        if work is not None:
            self._at_work.add(unit)
        compare = self._earlier_turns is not None and self._earlier_turns[unit] < _TURNS_COMPARED
        # The gathered weights are made once, and must not be inference tensors for good.
        with torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
            token = unit(self._source, work, compare)
        torch.clear_autocast_cache()  # It would keep a copy of each block's weights.
        if with_gradients:
            self._tokens.append(token)

    def _wait_for(self, need: int) -> None:
        """Join in the others' blocks until it is the turn of this `need`. The need 0 is for all to have finished."""
        while True:
            (served,) = self.groups.highest([need])
            if served == need:
                return
            from_the_end, with_gradients = divmod(served, 2)
            with torch.set_grad_enabled(bool(with_gradients)):
                self._call(self._units[-from_the_end], None)

    def _call_module(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A callback, or the user after the run, may call the task too."""
        if self._in_turn or self._in_backward:
            return forward(*args, **kwargs)
        self.groups.meet("calls the task or one of its modules")
        with torch.no_grad():
            return self.turn(functools.partial(forward, *args, **kwargs), self._turns_outside)

    @torch.compiler.disable
    def _call_block(self, number: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        unit = self._units[number]
        if unit.is_lent:  # It is being recomputed, or calls itself.
            return forward(*args, **kwargs)
        if self._in_backward:
            raise ConfigError(
                "The task recomputes more than one block at a time, which parallel=fsdp cannot follow. Use "
                "engine.recompute=true in place of the task's own checkpointing."
            )
        if not self._in_turn:
            return self._call_module(functools.partial(self._call_block, number, forward), *args, **kwargs)
        if self._in_block:
            raise ConfigError(f"A block calls another block, the one with {unit.names[0]}. {FEWER_BLOCKS}")
        self._wait_for(2 * (len(self._units) - number) + torch.is_grad_enabled())
        outputs = []
        self._in_block = True
        try:
            self._call(unit, lambda: outputs.append(self._secured(forward(*args, **kwargs), unit)))
        finally:
            self._in_block = False
        return outputs[0]

    def _secured(self, output: Any, unit: Unit) -> Any:
        """The block's weights are about to lose their memory, so nothing may lead to them until their backward pass."""
        weights = set(map(id, unit.whole))

        def is_weight(tensor: Tensor) -> bool:
            return id(tensor) in weights or id(tensor._base) in weights

        if any(isinstance(part, Tensor) and is_weight(part) for part in columns(output)):
            output = map_tensors(lambda tensor: tensor.clone() if is_weight(tensor) else tensor, output)
        for part in columns(output):
            if isinstance(part, Tensor) and part.grad_fn is not None:
                part.register_hook(self._check_in_backward)
        return output

    def _check_in_backward(self, grad: Tensor) -> None:
        if not self._in_backward:
            raise ConfigError(
                f"The step differentiates through a block by itself, as a gradient penalty does. {FEWER_BLOCKS}"
            )
