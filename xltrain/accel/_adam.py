"""Adam and AdamW by torch's fused kernel, on the optimizer's own state and settings. It uses torch's private names."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer

from xltrain.accel._shortcuts import private
from xltrain.accel._types import Kernel


def params_of(optimizer: Optimizer) -> list[Tensor]:
    """The parameters of all groups."""
    return [param for group in optimizer.param_groups for param in group["params"]]


def is_open_to_choice(optimizer: Optimizer) -> bool:
    """Whether this is a new Adam or AdamW over ordinary parameters, whose owner named no implementation."""
    if type(optimizer) not in (Adam, AdamW) or optimizer.state:
        return False
    for group in optimizer.param_groups:
        is_chosen = group["fused"] is not None or group["foreach"] is not None or group["differentiable"]
        if is_chosen or not is_plain_adam_group(group):
            return False
    return all(type(param) is nn.Parameter and param.is_floating_point() for param in params_of(optimizer))


def is_plain_adam_group(group: dict[str, Any]) -> bool:
    """Whether a group's settings are plain numbers, without AMSGrad."""
    return not (group["amsgrad"] or isinstance(group["lr"], Tensor) or isinstance(group["betas"][0], Tensor))


def fuse(optimizer: Optimizer) -> Kernel | None:
    """Switch an Adam that is open to choice to the fused kernel of the CPU or CUDA; give a direct call of it."""
    if not is_open_to_choice(optimizer):
        return None
    params = params_of(optimizer)
    if any(param.is_cpu and not param.is_contiguous() for param in params):
        return None
    for group in optimizer.param_groups:
        group["fused"] = True
    optimizer._step_supports_amp_scaling = True  # type: ignore[attr-defined]
    if len({(param.device, param.dtype) for param in params}) != 1:
        return None
    return _direct_call(optimizer, params)


def _direct_call(optimizer: Optimizer, params: list[Tensor]) -> Kernel | None:
    """The optimizer sorts its tensors by device and type on every step, at more cost than a small model's kernel."""
    add = private("torch:_foreach_add_")
    kernel_by_decoupling = {False: private("torch:_fused_adam_"), True: private("torch:_fused_adamw_")}
    if add is None or None in kernel_by_decoupling.values():
        return None
    one = torch.ones((), dtype=torch.float32, device=params[0].device)

    def step(hold: Tensor | None) -> bool:
        work = []
        for group in optimizer.param_groups:
            trained = [param for param in group["params"] if param.grad is not None]
            work.append((group, trained, [optimizer.state[param] for param in trained]))
        if sum(len(group["params"]) for group, _, _ in work) != len(params):
            return False
        if not all(group["fused"] and is_plain_adam_group(group) and all(states) for group, _, states in work):
            return False
        held = None if hold is None else hold.float()
        increment = one if held is None else one - held
        for group, trained, states in work:
            if trained:
                counts = [state["step"] for state in states]
                add(counts, [increment] * len(counts))
                kernel_by_decoupling[group["decoupled_weight_decay"]](
                    trained,
                    [param.grad for param in trained],
                    [state["exp_avg"] for state in states],
                    [state["exp_avg_sq"] for state in states],
                    [],
                    counts,
                    lr=group["lr"],
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    weight_decay=group["weight_decay"],
                    eps=group["eps"],
                    amsgrad=False,
                    maximize=group["maximize"],
                    found_inf=held,
                )
        return True

    return step
