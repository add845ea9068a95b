"""`FSDPUnit`: a set of parameters that FSDP2 all-gathers and reduce-scatters together.

`SlicedUnit` is the same under tensor parallelism, and `ScalarUnit` is for scalars.

`fully_shard` is applied to the unit, and not to the task's own modules, which keep their classes. FSDP2 sees only one
input and one output of a call: a scalar dummy tensor, the token, on which it registers its backward hooks. So it acts
alike on all ranks, whatever a block takes and returns, and also on a rank that does not run the block at all.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from xltrain._compat.fsdp2 import AllGatherInputs
from xltrain._compat.modules import version_of
from xltrain.distributed.fsdp.checks import changed_parameter_error, replaced_parameter_error
from xltrain.distributed.fsdp.dtensor import chunk_of, from_shard, local_rows, replicated, to_local
from xltrain.distributed.fsdp.groups import FSDPGroups
from xltrain.distributed.fsdp.proxy import OriginalParameter, Slot
from xltrain.distributed.fsdp.tensor_parallel import TensorParallel


class Unit(nn.Module):
    """Takes over some of the task's parameters, and puts their sharded or unsharded form into the task's modules.

    Parameters that are sharded already stay the same objects, so the units of two precisions share them.

    Args:
        slots: By parameter name, where the task's modules hold that parameter: in several slots, if it is tied.
        is_block: Whether the parameters are freed after each call. Otherwise they stay until the backward pass ends.

    Attributes:
        names: The parameters' names in the task.
        sharded: The parameters as `DTensor`s, which the optimizer updates. The slots hold these between calls.
        unsharded: The all-gathered parameters. They have memory only during a call and during its backward pass.
        originals: The task's own parameters, if it is this unit that has sharded them.
        exposes_unsharded: Whether the slots hold the unsharded parameters now.
        need_zero_grads: The indices of the parameters that only other ranks have used in the last forward pass.
    """

    def __init__(self, slots: dict[str, list[Slot]], is_block: bool) -> None:
        super().__init__()
        self.names = list(slots)
        self.unsharded: list[Tensor] = []
        self.originals: list[OriginalParameter] = []
        self.exposes_unsharded = False
        self.need_zero_grads: set[int] = set()
        self._slots = list(slots.values())
        self._is_block = is_block
        self.sharded: list[Any] = [params[key] for (params, key), *_ in self._slots]

    def begin_pass(self) -> None:
        """Take up what has happened to the sharded parameters since the last forward pass."""
        raise NotImplementedError

    def begin_backward(self) -> None:
        """Take up what has happened to them since the last call."""

    def end_backward(self) -> None:
        """Reduce the gradients that FSDP2 has not."""

    def end_step(self) -> None:
        """After a step's last backward pass, leave the gradients in the `sharded` parameters."""

    def grad_holder(self, index: int) -> Tensor:
        """The tensor in whose `grad` the reduced gradients of a parameter add up during a step."""
        return self.sharded[index]  # type: ignore[no-any-return]

    def free_unsharded(self) -> None:
        """After a pass without a backward pass, as they would be stale after the next change of the shards."""
        self.expose_sharded()

    def _gathered(self) -> list[Tensor]:
        """During a call, the unsharded parameters."""
        raise NotImplementedError

    def forward(self, token: Tensor, function: Callable[[], None] | None, compare_values: bool) -> Tensor:
        """Run `function` with the parameters all-gathered. A backward pass from the result reduce-scatters gradients.

        A function that changes a parameter is refused. `compare_values` is slow, but finds a write through `.data` too.
        """
        self.unsharded = self._gathered()
        token = self._add_entry_node(token)
        if function is not None:
            before = self._param_states()
            self.check_slots()
            self.expose_unsharded()
            try:
                function()
                self.check_slots()
            finally:
                if self._is_block:
                    self.expose_sharded()
            self._check_unchanged(before, compare_values)
        token = token.clone()
        if token.requires_grad:  # A block that is recomputed needs its parameters in the backward pass too.
            token.register_hook(lambda grad: self.expose_unsharded())
        return token

    def expose_unsharded(self) -> None:
        """Put the all-gathered parameters into the task's modules."""
        if not self.exposes_unsharded:
            self.fill_slots(self._exposed())
            self.exposes_unsharded = True

    def expose_sharded(self) -> None:
        """Put the sharded parameters back into the task's modules."""
        if self.exposes_unsharded:
            self.fill_slots(self.sharded)
            self.exposes_unsharded = False

    def fill_slots(self, values: Sequence[Tensor | None]) -> None:
        for slots, value in zip(self._slots, values, strict=True):
            for params, key in slots:
                params[key] = value

    def check_slots(self) -> None:
        """Refuse a parameter that the user has put into a slot, as `fill_slots` would overwrite it."""
        expected = self._exposed() if self.exposes_unsharded else self.sharded
        for name, slots, param in zip(self.names, self._slots, expected, strict=True):
            for params, key in slots:
                if params.get(key) is not param:
                    raise replaced_parameter_error(name)

    def _exposed(self) -> list[Tensor]:
        """What the task's modules hold during a call."""
        return self.unsharded

    def _take_over(self, sharded: list[Any]) -> None:
        """Put the `sharded` parameters into the slots, and free the whole ones that were there."""
        before, self.sharded = self.sharded, sharded
        self.fill_slots(sharded)
        for param, (slot, *_) in zip(before, self._slots, strict=True):
            if not isinstance(param, DTensor):
                self.originals.append(OriginalParameter(param, slot))

    def _add_entry_node(self, token: Tensor) -> Tensor:
        """Pass the token through `_EntryNode`, with all parameters as its inputs.

        That includes the frozen ones, as a step may freeze them for one call only. A gradient is accumulated after the
        earliest entry node that leads to its parameter, which must be the same one on all ranks.
        """
        frozen = [param for param in self.unsharded if torch.is_grad_enabled() and not param.requires_grad]
        for param in frozen:
            param.requires_grad_(True)
        token = _EntryNode.apply(token, self, *self.unsharded)
        for param in frozen:
            param.requires_grad_(False)
        return token

    def _param_states(self) -> list[tuple[int, int, bool]]:
        return [(version_of(param), param.data_ptr(), param.requires_grad) for param in self.unsharded]

    def _check_unchanged(self, states_before: list[tuple[int, int, bool]], compare_values: bool) -> None:
        for index, (before, now) in enumerate(zip(states_before, self._param_states(), strict=True)):
            if before != now or (compare_values and not self._equals_shard(index)):
                raise changed_parameter_error(self.names[index])

    @torch.no_grad()
    def _equals_shard(self, index: int) -> bool:
        """Whether this rank's rows of an unsharded parameter still have the values of its shard."""
        sharded, rows = self.sharded[index], self.unsharded[index]
        if rows.dim():
            rows = rows[local_rows(len(rows), sharded.device_mesh)]
        return torch.equal(rows.nan_to_num(), sharded.to_local().to(rows.dtype).nan_to_num())


class FSDPUnit(Unit):
    """A unit that FSDP2 shards.

    Args:
        groups: The process groups to shard over.
        in_bf16: Whether to all-gather fp32 parameters as bf16. Their gradients are reduced in fp32 all the same.
        inner_units: For the root unit, all others.
    """

    def __init__(
        self,
        slots: dict[str, list[Slot]],
        groups: FSDPGroups,
        *,
        is_block: bool,
        in_bf16: bool,
        inner_units: Sequence[FSDPUnit] = (),
    ) -> None:
        super().__init__(slots, is_block)
        originals = self._params_to_shard()
        adopted = {str(index): each for index, each in enumerate(originals) if isinstance(each, DTensor)}
        for index, each in enumerate(originals):
            values = torch.empty(each.shape, dtype=each.dtype, device="meta") if adopted else each.detach().contiguous()
            self.register_parameter(str(index), nn.Parameter(values, each.requires_grad))
        self.inner_units = nn.ModuleList(inner_units)
        policy = MixedPrecisionPolicy()
        if in_bf16 and all(each.dtype in (torch.float32, torch.bfloat16) for each in originals):
            policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)
        fsdp_module: Any = fully_shard(self, mesh=groups.mesh, reshard_after_forward=is_block, mp_policy=policy)
        if originals:  # Gradients are summed, not averaged: the engine divides them by the batches' total weight.
            fsdp_module.set_gradient_divide_factor(1.0)
            fsdp_module.set_force_sum_reduction_for_comms(True)
        if adopted:
            self.load_state_dict(adopted, strict=False, assign=True)
        sharded = list(self.parameters(recurse=False))
        trained = self._params_to_train(sharded)
        self._all_gather_inputs = AllGatherInputs(fsdp_module, sharded, trained)
        self._take_over(trained)

    def begin_pass(self) -> None:
        self._all_gather_inputs.follow_data_assignments()

    def prefetch(self, unit: FSDPUnit | None) -> None:
        """Have the coming call begin the all-gather of `unit`, which all ranks must call next."""
        self.set_modules_to_forward_prefetch([] if unit is None else [unit])  # type: ignore[operator]

    def free_unsharded(self) -> None:
        super().free_unsharded()
        self.reshard()  # type: ignore[operator]

    def _gathered(self) -> list[Tensor]:
        return list(self.parameters(recurse=False))

    def _params_to_shard(self) -> list[Any]:
        """What FSDP2 gets: whole parameters, or `DTensor`s on its mesh if another unit has sharded them."""
        return self.sharded

    def _params_to_train(self, sharded: list[Any]) -> list[Any]:
        """What the task gets for FSDP2's `sharded` parameters."""
        return sharded


class SlicedUnit(FSDPUnit):
    """A unit under tensor parallelism, of whose split parameters FSDP2 gets only this rank's slice.

    The task's parameters are `DTensor`s of the whole shape, in the memory of FSDP2's shards. All are on one mesh,
    whether they are split or not, so that one fused kernel or one `clip_grad_norm_` can take them together.
    """

    def __init__(
        self, tensor: TensorParallel, slots: dict[str, list[Slot]], groups: FSDPGroups, **options: Any
    ) -> None:
        self._tensor, self._groups = tensor, groups
        self._shards: list[Any] = []
        """FSDP2's own sharded parameters."""
        super().__init__(slots, groups, **options)

    def __call__(self, *args: Any) -> Any:
        self._follow_freezing()
        return super().__call__(*args)

    def grad_holder(self, index: int) -> Tensor:
        return self._shards[index]  # type: ignore[no-any-return]

    def begin_backward(self) -> None:
        self._follow_freezing()

    def end_step(self) -> None:
        for param, shard in zip(self.sharded, self._shards, strict=True):
            if shard.grad is not None:
                grad = from_shard(shard.grad.to_local(), param.device_mesh, param.placements, param.shape)
                param.grad, shard.grad = grad if param.grad is None else param.grad + grad, None

    def fill_slots(self, values: Sequence[Tensor | None]) -> None:
        super().fill_slots(values)
        self._give_to_layers(self.sharded)

    def expose_unsharded(self) -> None:
        super().expose_unsharded()
        self._give_to_layers(self.unsharded)

    def _give_to_layers(self, params: list[Tensor]) -> None:
        for name, param in zip(self.names, params, strict=True):
            for slices, key in self._tensor.slots.get(name, ()):
                slices[key] = param

    def _exposed(self) -> list[Tensor]:
        params = zip(self.names, self.sharded, self.unsharded, strict=True)
        return [sharded if name in self._tensor.slots else unsharded for name, sharded, unsharded in params]

    def _follow_freezing(self) -> None:
        for param, shard in zip(self.sharded, self._shards, strict=True):
            if shard.requires_grad != param.requires_grad:
                shard.requires_grad_(param.requires_grad)

    def _params_to_shard(self) -> list[Any]:
        slices, group = [], self._tensor.group
        for name, param in zip(self.names, self.sharded, strict=True):
            index = [slice(0, size) for size in param.shape]
            if isinstance(placement := self._tensor.placement(name), Shard):
                index[placement.dim] = chunk_of(param.shape[placement.dim], group.size, group.rank)
            if isinstance(param, DTensor):
                shape = [each.stop - each.start for each in index]
                values: Tensor = from_shard(to_local(param), self._groups.mesh, param.placements[1:], shape)
            else:
                values = param.detach()[tuple(index)]
            slices.append(nn.Parameter(values, param.requires_grad))
        return slices

    def _params_to_train(self, sharded: list[Any]) -> list[Any]:
        self._shards, params = sharded, list(self.sharded)
        for index, (name, param, shard) in enumerate(zip(self.names, self.sharded, sharded, strict=True)):
            if not isinstance(param, DTensor):
                placements = [self._tensor.placement(name), *shard.placements]
                values = from_shard(to_local(shard), self._groups.parameter_mesh, placements, param.shape)
                params[index] = nn.Parameter(values, param.requires_grad)
        return params


class ScalarUnit(Unit):
    """The parameters without dimensions, which have no rows to shard. Each rank has their values, in their own dtype.

    They are replicated `DTensor`s, as an optimizer's kernels cannot take plain tensors beside the other parameters.
    """

    def __init__(self, slots: dict[str, list[Slot]], groups: FSDPGroups) -> None:
        super().__init__(slots, is_block=False)
        self._groups = groups
        scalars = list(self.sharded)
        for index, each in enumerate(scalars):
            if not isinstance(each, DTensor):
                scalars[index] = nn.Parameter(
                    replicated(each.detach().clone(), groups.parameter_mesh), each.requires_grad
                )
        self._take_over(scalars)

    def begin_pass(self) -> None:
        """Nothing to do: each pass copies the values anew."""

    def end_backward(self) -> None:
        """Sum the gradients over the ranks. Each is there on all ranks or on none."""
        grads = {index: each.grad for index, each in enumerate(self.unsharded) if each.grad is not None}
        if not grads:
            return
        local = torch.stack(list(grads.values()))
        sums = self._groups.sum_over_ranks(local.to(torch.promote_types(local.dtype, torch.float32)))
        for index, total in zip(grads, sums, strict=True):
            param = self.sharded[index]
            grad = replicated(total.to(param.dtype, copy=True), self._groups.parameter_mesh)
            param.grad = grad if param.grad is None else param.grad + grad

    def _gathered(self) -> list[Tensor]:
        return [nn.Parameter(each.detach().to_local().clone(), each.requires_grad) for each in self.sharded]


class _EntryNode(torch.autograd.Function):
    """The first autograd node of a unit's call, and so the last of its backward pass. It adds the zero gradients."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, unit: Unit, *params: Tensor) -> Tensor:
        ctx.unit = unit
        return token.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        unit = ctx.unit
        needed, unit.need_zero_grads = unit.need_zero_grads, set()
        unit.expose_sharded()
        zeros = (torch.zeros_like(param) if index in needed else None for index, param in enumerate(unit.unsharded))
        return grad, None, *zeros
