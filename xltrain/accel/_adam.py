"""Adam and AdamW by their fused kernels, on the optimizer's own state and settings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer

Kernel = Callable[[Tensor | None], bool]
"""Makes an optimizer's step, unless the given tensor is true; or returns False, and leaves it to the optimizer."""


def _params(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def is_open_to_choice(optimizer: Optimizer) -> bool:
    """Whether this is a new Adam or AdamW over ordinary parameters, whose owner named no implementation."""
    if type(optimizer) not in (Adam, AdamW) or optimizer.state:
        return False
    for group in optimizer.param_groups:
        if (
            group["fused"] is not None
            or group["foreach"] is not None
            or group["differentiable"]
            or not _is_simple(group)
        ):
            return False
    return all(type(param) is nn.Parameter and param.is_floating_point() for param in _params(optimizer))


def _is_simple(group: dict[str, Any]) -> bool:
    return not (group["amsgrad"] or isinstance(group["lr"], Tensor) or isinstance(group["betas"][0], Tensor))


def fuse(optimizer: Optimizer) -> Kernel | None:
    """Switch to torch's fused kernel, for the CPU and CUDA."""
    params = _params(optimizer)
    if not all(param.is_contiguous() or not param.is_cpu for param in params):
        return None
    for group in optimizer.param_groups:
        group["fused"] = True
    optimizer._step_supports_amp_scaling = True  # type: ignore[attr-defined]
    if len({(param.device, param.dtype) for param in params}) > 1:
        return None
    one = torch.ones((), dtype=torch.float32, device=params[0].device)

    def step(hold: Tensor | None) -> bool:
        # The optimizer sorts its tensors by device and type on every step, at more cost than a small model's kernel.
        work = []
        for group in optimizer.param_groups:
            trained = [param for param in group["params"] if param.grad is not None]
            work.append((group, trained, [optimizer.state[param] for param in trained]))
        if hold is not None or sum(len(group["params"]) for group, _, _ in work) != len(params):
            return False
        if not all(group["fused"] and _is_simple(group) and all(states) for group, _, states in work):
            return False
        for group, trained, states in work:
            if trained:
                counts = [state["step"] for state in states]
                torch._foreach_add_(counts, [one] * len(counts))
                (torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_)(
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
                )
        return True

    return step


def fuse_on_xla(
    optimizer: Optimizer, operator: Callable[..., None], settle: Callable[[Tensor], Tensor]
) -> Kernel | None:
    """Use torch_xla's single `operator` for a parameter's update. Tracing Adam's separate ones is half of a step.

    `settle` puts a tensor on the device as a step would leave it there.
    """
    if any(param.dtype != torch.float32 for param in _params(optimizer)):
        return None
    for group in optimizer.param_groups:
        group["capturable"] = True  # The count of steps lives on the device.
    never = settle(torch.zeros(()))

    def state_of(param: Tensor) -> dict[str, Tensor]:
        if not (state := optimizer.state[param]):
            shapes = {"step": (), "exp_avg": param.shape, "exp_avg_sq": param.shape}
            state.update({name: settle(torch.zeros(shape)) for name, shape in shapes.items()})
        return state

    # A graph's outputs are ordered by age, so state that is made in the first step would cost a second compile.
    for param in _params(optimizer):
        if param.requires_grad:
            state_of(param)

    def step(hold: Tensor | None) -> bool:
        if not all(map(_is_simple, optimizer.param_groups)):
            return False
        held = never if hold is None else hold.float()
        for group in optimizer.param_groups:
            numbers = *group["betas"], group["lr"], group["weight_decay"], group["eps"]
            flags = False, group["maximize"], group["decoupled_weight_decay"]
            for param in group["params"]:
                if param.grad is not None:
                    state = state_of(param)
                    # The second `never` stands for AMSGrad's maximum, which is neither read nor written.
                    operator(
                        held,
                        state["step"],
                        param,
                        param.grad,
                        state["exp_avg"],
                        state["exp_avg_sq"],
                        never,
                        *numbers,
                        *flags,
                    )
        return True

    return step
