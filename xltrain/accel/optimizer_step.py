"""Builds the function that `Accelerator.stepper` returns: `optimizer.step()` with as little Python as possible.

On a small model, the Python around the kernels dominates an optimizer step. So Adam is switched to torch's fused
kernel, which is then called directly, and `step` is called without its profiling and hook wrappers. Both work on the
optimizer's own state and hyperparameters, and fall back to `optimizer.step()` whenever that would do anything more.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from xltrain._compat import shortcuts
from xltrain._utils.parameters import params_of
from xltrain.accel.types import Stepper

FusedStep = Callable[[Tensor | None], bool]
"""A `Stepper` that calls a fused kernel directly. It returns False, having done nothing, if it can't."""


def build_optimizer_step(
    optimizer: Optimizer, fused_step: FusedStep | None, step_unless: Callable[[Tensor], None]
) -> Stepper:
    """The optimizer's `Stepper`. `step_unless` is the device's way to step with a skip flag."""
    step = _fastest_step(optimizer, fused_step, step_unless)
    return _unfused_for_new_momentum(optimizer, step) if isinstance(optimizer, SGD) else step


def _fastest_step(optimizer: Optimizer, fused_step: FusedStep | None, step_unless: Callable[[Tensor], None]) -> Stepper:
    """The fastest route to the optimizer's step: `fused_step`, or else `step` without its two wrappers.

    The wrappers cost a small model a tenth of its time. Whenever one has work to do, as with a step hook or under the
    profiler, the normal route is taken: `optimizer.step`, or the device's `step_unless` if there is a skip flag.
    """

    def normal_step(skip: Tensor | None) -> None:
        if skip is None:
            optimizer.step()
        else:
            step_unless(skip)

    internals = shortcuts.step_internals(optimizer)
    if internals is None:
        return normal_step
    unwrapped_step, hooks, is_profiling, set_grad_enabled = internals
    attributes, is_scheduler_wrapper = vars(optimizer), shortcuts.is_scheduler_wrapper

    def fast_step(skip: Tensor | None) -> None:
        override = attributes.get("step")
        if any(hooks) or is_profiling() or (override is not None and not is_scheduler_wrapper(override, optimizer)):
            normal_step(skip)
            return
        grad_was_enabled = torch.is_grad_enabled()
        set_grad_enabled(False)
        try:
            if fused_step is not None and fused_step(skip):
                return
            if skip is None:
                unwrapped_step(optimizer)
            else:
                step_unless(skip)
        finally:
            set_grad_enabled(grad_was_enabled)

    return fast_step


def _unfused_for_new_momentum(sgd: Optimizer, step: Stepper) -> Stepper:
    """`step`, without SGD's fused kernel in the steps that create a momentum buffer.

    That kernel fails if only some of a group's parameters have one, and leaves them uninitialized if it skips the step.
    """

    def lacks_momentum(param: Tensor) -> bool:
        return param.grad is not None and sgd.state.get(param, {}).get("momentum_buffer") is None

    def step_sgd(skip: Tensor | None) -> None:
        fused = [group for group in sgd.param_groups if group.get("fused") and group["momentum"]]
        starting = fused and [group for group in fused if any(map(lacks_momentum, group["params"]))]
        for group in starting:
            group["fused"] = False
        try:
            step(skip)
        finally:
            for group in starting:
                group["fused"] = True

    return step_sgd


def fuse_adam(optimizer: Optimizer) -> FusedStep | None:
    """Switch Adam or AdamW to the fused CPU or CUDA kernel if `can_fuse_adam`, and return a direct call if possible."""
    if not can_fuse_adam(optimizer):
        return None
    params = params_of(optimizer)
    if any(param.is_cpu and not param.is_contiguous() for param in params):
        return None
    for group in optimizer.param_groups:
        group["fused"] = True
    if len({(param.device, param.dtype) for param in params}) != 1:
        return None
    return _direct_adam_step(optimizer, params)


def can_fuse_adam(optimizer: Optimizer) -> bool:
    """Whether this is a fresh Adam or AdamW over ordinary parameters, for which the user chose no implementation."""
    if type(optimizer) not in (Adam, AdamW) or optimizer.state:
        return False
    for group in optimizer.param_groups:
        user_chose = group["fused"] is not None or group["foreach"] is not None or group["differentiable"]
        if user_chose or not is_plain_adam_group(group):
            return False
    return all(type(param) is nn.Parameter and param.is_floating_point() for param in params_of(optimizer))


def is_plain_adam_group(group: dict[str, Any]) -> bool:
    """Whether a parameter group's hyperparameters are Python numbers, and AMSGrad is off."""
    return not (group["amsgrad"] or isinstance(group["lr"], Tensor) or isinstance(group["betas"][0], Tensor))


def _direct_adam_step(optimizer: Optimizer, params: list[Tensor]) -> FusedStep | None:
    """Calls the fused kernel on `params`, which have one device and dtype.

    `Adam.step` would group them by device and dtype in every step, which takes longer than a small model's kernel.
    """
    kernels = shortcuts.fused_adam_kernels()
    if kernels is None:
        return None
    foreach_add, adam, adamw = kernels
    one, count = torch.ones((), dtype=torch.float32, device=params[0].device), len(params)

    def step(skip: Tensor | None) -> bool:
        groups = []
        for group in optimizer.param_groups:
            trained = [param for param in group["params"] if param.grad is not None]
            groups.append((group, trained, [optimizer.state[param] for param in trained]))
        # Parameters may have been added since. And `Adam.step` must create the state of a parameter that has none yet.
        if sum(len(group["params"]) for group, _, _ in groups) != count:
            return False
        if not all(group["fused"] and is_plain_adam_group(group) and all(states) for group, _, states in groups):
            return False
        found_inf = None if skip is None else skip.float()
        increment = one if found_inf is None else one - found_inf
        for group, trained, states in groups:
            if trained:
                step_counts = [state["step"] for state in states]
                foreach_add(step_counts, [increment] * len(step_counts))
                (adamw if group["decoupled_weight_decay"] else adam)(
                    trained,
                    [param.grad for param in trained],
                    [state["exp_avg"] for state in states],
                    [state["exp_avg_sq"] for state in states],
                    [],
                    step_counts,
                    lr=group["lr"],
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    weight_decay=group["weight_decay"],
                    eps=group["eps"],
                    amsgrad=False,
                    maximize=group["maximize"],
                    found_inf=found_inf,
                )
        return True

    return step
