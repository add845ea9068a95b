"""Divides a task's parameters among FSDP's units, for fp32 or for mixed precision."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import nn

from xltrain._compat.modules import parameters_of
from xltrain._compat.spectral_norm import spectral_norms
from xltrain.distributed.fsdp.groups import FSDPGroups
from xltrain.distributed.fsdp.proxy import Slot
from xltrain.distributed.fsdp.tensor_parallel import TensorParallel
from xltrain.distributed.fsdp.unit import FSDPUnit, ScalarUnit, SlicedUnit, Unit

_NORMS = (
    nn.BatchNorm1d,
    nn.BatchNorm2d,
    nn.BatchNorm3d,
    nn.SyncBatchNorm,
    nn.InstanceNorm1d,
    nn.InstanceNorm2d,
    nn.InstanceNorm3d,
    nn.GroupNorm,
    nn.LayerNorm,
)
"""Their kernels take no bf16 weights beside fp32 statistics, nor on the CPU beside an fp32 input."""


class Layout:
    """The units of one precision, which shard the parameters unless another layout has. All ranks create it together.

    Attributes:
        blocks: A unit for each block.
        outer: The units that are unsharded for a whole pass, from the outermost. They are FSDP2's root; under mixed
            precision, one for all the parameters that stay in fp32; and one for all scalars.
        units: All of them.
    """

    def __init__(
        self, task: nn.Module, blocks: list[nn.Module], groups: FSDPGroups, tensor: TensorParallel | None, in_bf16: bool
    ) -> None:
        new_unit: Callable[..., FSDPUnit] = FSDPUnit if tensor is None else functools.partial(SlicedUnit, tensor)
        *block_slots, root_slots = slots = assign_to_units(task, blocks)
        scalar_slots = _take(slots, {name for name, param in task.named_parameters() if not param.dim()})
        fp32_slots = _take(slots, _kept_in_fp32(task) if in_bf16 else set())
        self.blocks = [new_unit(each, groups, is_block=True, in_bf16=in_bf16) for each in block_slots]
        in_fp32 = [new_unit(fp32_slots, groups, is_block=False, in_bf16=False)] if fp32_slots else []
        root = new_unit(root_slots, groups, is_block=False, in_bf16=in_bf16, inner_units=[*self.blocks, *in_fp32])
        self.outer: list[Unit] = [root, *in_fp32]
        if scalar_slots:
            self.outer.append(ScalarUnit(scalar_slots, groups))
        self.units: list[Unit] = [*self.blocks, *self.outer]
        if in_bf16:
            self._fix_gradient_dtypes()

    def reshard_outer(self) -> None:
        for unit in self.outer:
            unit.free_unsharded()

    def _fix_gradient_dtypes(self) -> None:
        """FSDP2 takes them from the parameters that are trained in its first call, and others may be thawed later."""
        frozen = []
        for unit in self.units:
            if all(param.dtype == torch.float32 for param in unit.sharded if param.requires_grad):
                frozen += [param for param in unit.sharded if param.dtype == torch.float32 and not param.requires_grad]
        for param in frozen:
            param.requires_grad_(True)
        with torch.no_grad():
            self.outer[0](torch.zeros(()), None, False)
        for param in frozen:
            param.requires_grad_(False)
        self.reshard_outer()


def assign_to_units(task: nn.Module, blocks: list[nn.Module]) -> list[dict[str, list[Slot]]]:
    """For each block and then for the root, the slots of its parameters, by parameter name.

    The root gets the parameters outside the blocks, and those that are tied across blocks.
    """
    root = len(blocks)
    block_indices = {id(block): index for index, block in enumerate(blocks)}
    names = {id(param): name for name, param in task.named_parameters()}
    slots: dict[str, list[Slot]] = defaultdict(list)
    used_in: dict[str, set[int]] = defaultdict(set)

    def visit(module: nn.Module, unit: int) -> None:
        unit, params = block_indices.get(id(module), unit), parameters_of(module)
        for key, param in params.items():
            if param is not None:
                slots[names[id(param)]].append((params, key))
                used_in[names[id(param)]].add(unit)
        for child in module.children():
            visit(child, unit)

    visit(task, root)
    units: list[dict[str, list[Slot]]] = [{} for _ in range(root + 1)]
    for name in slots:
        unit = min(used_in[name]) if len(used_in[name]) == 1 else root
        units[unit][name] = slots[name]
    return units


def _take(units: list[dict[str, list[Slot]]], names: set[str]) -> dict[str, list[Slot]]:
    """Remove the parameters of these `names` from their units, and return their slots."""
    return {name: unit.pop(name) for unit in units for name in list(unit) if name in names}


def _kept_in_fp32(task: nn.Module) -> set[str]:
    """The names of the fp32 parameters that autocast could not use in bf16, and of vectors other than biases.

    Those add few bytes, and may be constants whose rounding changes the model, such as rotary frequencies.
    """
    kept = {id(param) for each in task.modules() if isinstance(each, _NORMS) for param in each.parameters(False)}
    kept |= {id(param) for name, param in task.named_parameters() if param.dim() == 1 and not _is_bias(name)}
    spectral = {norm.weight for norm in spectral_norms(task)}
    return {
        name
        for name, param in task.named_parameters()
        if (id(param) in kept or name in spectral) and param.dtype == torch.float32
    }


def _is_bias(name: str) -> bool:
    return "bias" in name.rpartition(".")[2].split("_")
