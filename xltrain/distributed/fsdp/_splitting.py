"""Sorts a task's weights into units, and refuses what FSDP2 would get wrong. It uses torch's private names."""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import nn, optim

from xltrain._utils.digests import digest
from xltrain._utils.parameters import refuse_lazy_modules
from xltrain.accel._placement import overlapping_pairs
from xltrain.distributed.comm import Communicator
from xltrain.distributed.fsdp._former import Slot
from xltrain.distributed.fsdp._misuse import check_no_hooks
from xltrain.errors import ConfigError

_ELEMENTWISE = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adamax,
    optim.ASGD,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
)


def sort_weights(task: nn.Module, blocks: list[nn.Module]) -> list[dict[str, list[Slot]]]:
    """The slots of each block's own weights, by name. Last come all others, with those that are tied across blocks."""
    numbers = {id(block): number for number, block in enumerate(blocks)}
    names = {id(param): name for name, param in task.named_parameters()}
    slots: dict[str, list[Slot]] = defaultdict(list)
    users: dict[str, set[int]] = defaultdict(set)

    def visit(module: nn.Module, unit: int) -> None:
        unit = numbers.get(id(module), unit)
        for key, param in module._parameters.items():
            if param is not None:
                slots[names[id(param)]].append((module._parameters, key))
                users[names[id(param)]].add(unit)
        for child in module.children():
            visit(child, unit)

    visit(task, len(blocks))
    units: list[dict[str, list[Slot]]] = [{} for _ in range(len(blocks) + 1)]
    for name in slots:
        unit = min(users[name]) if len(users[name]) == 1 else len(blocks)
        units[unit][name] = slots[name]
    return units


def check_task(task: nn.Module, units: list[dict[str, list[Slot]]], comm: Communicator) -> None:
    refuse_lazy_modules(task, "parallel=fsdp needs")
    params = dict(task.named_parameters())
    layout = [[(name, params[name].shape, params[name].dtype) for name in unit] for unit in units]
    if any(other != layout for other in comm.all_gather(layout)):
        raise ConfigError("The processes have built different models. Build it in the same way on every process.")
    if any(getattr(module, "sparse", None) is True for module in task.modules()):
        raise ConfigError("The task has an embedding with sparse=True, which cannot be split. Use sparse=False.")
    for name, param in params.items():
        _check_parameter(name, param)
    check_no_hooks(list(params), list(params.values()))
    for first, second in overlapping_pairs(dict(params)):
        raise ConfigError(
            f"{first} and {second} are two parameters in the same memory, and parallel=fsdp would untie them. Use one "
            "parameter in both places: b.weight = a.weight."
        )
    for unit in units:
        types = {params[name].dtype: name for name in unit if params[name].requires_grad}
        if len(types) > 1:
            found = " and ".join(f"{name} is {dtype}" for dtype, name in types.items())
            raise ConfigError(
                f"{found}, but parallel=fsdp sums their gradients together. Give the trained weights one type, and "
                "use precision=bf16 to compute in another."
            )


def _check_parameter(name: str, param: nn.Parameter) -> None:
    obstacles = {
        "has no dimensions. Give it the shape (1,)": param.dim() == 0,
        f"is {param.dtype}. Keep to real floating-point parameters": not param.is_floating_point(),
        "is on the meta device. Build the model as usual": param.is_meta,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise ConfigError(f"parallel=fsdp cannot split {name}, which {obstacle}, or use parallel=replicate.")


@torch.no_grad()
def take_rank_zeros_values(tensors: list[torch.Tensor], comm: Communicator) -> None:
    """FSDP2 would take each process's share from that process's own model, however it was seeded."""
    views = comm.all_gather([digest(tensor) for tensor in tensors])
    for tensor, digests in zip(tensors, zip(*views, strict=True), strict=True):
        if len(set(digests)) > 1:
            values = comm.broadcast(None if comm.rank else tensor.detach().cpu())
            if comm.rank:
                tensor.copy_(values)  # type: ignore[arg-type]


def check_optimizer(optimizer: optim.Optimizer) -> None:
    kind = type(optimizer)
    if kind.step is optim.Rprop.step:
        raise ConfigError(
            f"{kind.__name__} assigns through masks, which torch cannot do on the tensors that parallel=fsdp has "
            "split. Use another optimizer, or parallel=replicate."
        )
    is_known = any(kind.step is known.step for known in _ELEMENTWISE) or kind in _ELEMENTWISE
    if not (is_known or getattr(optimizer, "elementwise", False)):
        raise ConfigError(
            f"{kind.__name__} may need a whole weight for its update, and under parallel=fsdp a process has only a "
            "share. Use AdamW or SGD; or, if it updates each element by itself, set elementwise = True on its class."
        )
