"""Optimizers' steps as part of an XLA graph."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from xltrain.accel import _placement, _shortcuts
from xltrain.accel._adam import is_open_to_choice, is_plain_adam_group, params_of
from xltrain.accel._recorder import settings_of
from xltrain.accel._types import Kernel, OptimizerStep
from xltrain.accel.xla._runtime import Runtime
from xltrain.errors import ConfigError


def stepper(runtime: Runtime, optimizer: Optimizer, must_hold: bool, fuse: bool) -> OptimizerStep:
    """See `Accelerator.stepper`."""
    _check_on_device(optimizer)
    _placement.move_state(optimizer)
    for group in optimizer.param_groups:
        # A step can be undone on the device only if the optimizer counts its steps there.
        is_torchs = type(optimizer).__module__.startswith("torch.optim") and not (
            group.get("foreach") or group.get("fused")
        )
        if (must_hold or is_torchs) and "capturable" in group and not optimizer.state:
            group["capturable"] = True
    kernel = None
    if fuse and is_open_to_choice(optimizer):
        kernel = _fuse_adam(runtime, optimizer)

    return _shortcuts.stepper(optimizer, kernel, _Holding(runtime, optimizer).step_unless)


def _check_on_device(optimizer: Optimizer) -> None:
    for param in params_of(optimizer):
        if param.requires_grad and param.device.type != "xla":
            raise ConfigError(
                f"{type(optimizer).__name__} has a parameter of shape {list(param.shape)} that is not one of the "
                f"task's on the XLA device, but on {param.device}, so it would not be trained. Make it an attribute of "
                "the task, and make the optimizer inside optimizers(), from the task's parameters."
            )


class _Holding:
    """Cancels an optimizer's steps: on the device if all that they change is there, and else by reading the flag."""

    def __init__(self, runtime: Runtime, optimizer: Optimizer) -> None:
        self._runtime = runtime
        self._optimizer = optimizer
        self._stepped: set[Tensor] = set()
        """The parameters that have whatever state the optimizer makes in their first step."""
        self._counts_in_groups = False

    @torch.no_grad()
    def step_unless(self, hold: Tensor) -> None:
        optimizer = self._optimizer
        params = [param for param in params_of(optimizer) if param.grad is not None]
        state = [value for param in params for value in optimizer.state.get(param, {}).values() if value is not None]
        on_device = [value for value in state if isinstance(value, Tensor) and not value.is_cpu]
        # Without dampening, SGD's first momentum is what it would make of zeros.
        starts_from_zeros = type(optimizer) is SGD and not any(group["dampening"] for group in optimizer.param_groups)
        has_state = starts_from_zeros or self._stepped.issuperset(params)
        can_undo = has_state and len(on_device) == len(state) and not self._counts_in_groups
        # Reading a copy leaves the flag in the step's graph, which is thus the same as in later steps.
        if not can_undo and self._runtime.fetch([hold.clone()])[0]:
            return
        earlier = {param: dict(optimizer.state.get(param, {})) for param in params}
        copies, settings = {tensor: tensor.clone() for tensor in (*params, *on_device)}, settings_of([optimizer])
        optimizer.step()
        self._stepped.update(params)
        self._counts_in_groups |= settings_of([optimizer]) != settings
        for param in params:
            param.copy_(torch.where(hold, copies[param], param))
            for name, new in optimizer.state.get(param, {}).items():
                if isinstance(new, Tensor) and not new.is_cpu:
                    old = earlier[param].get(name)
                    new.copy_(
                        torch.where(
                            hold,
                            copies[old] if isinstance(old, Tensor) and old in copies else torch.zeros_like(new),
                            new,
                        )
                    )


def _fuse_adam(runtime: Runtime, optimizer: Optimizer) -> Kernel | None:
    """Use torch_xla's single operator for a parameter's update. Tracing Adam's separate ones is half of a step."""
    operator = runtime.adam_operator
    if operator is None or any(param.dtype != torch.float32 for param in params_of(optimizer)):
        return None
    for group in optimizer.param_groups:
        group["capturable"] = True  # The count of steps lives on the device.

    def zeros(shape: tuple[int, ...]) -> Tensor:
        return runtime.settle(runtime.send_whole(torch.zeros(shape)))

    def zeros_like(param: Tensor) -> Tensor:
        return runtime.split_like(runtime.send_whole(torch.zeros(param.shape)), param)

    def state_of(param: Tensor) -> dict[str, Tensor]:
        state = optimizer.state[param]
        if not state:
            state.update(step=zeros(()), exp_avg=zeros_like(param), exp_avg_sq=zeros_like(param))
        return state

    never = zeros(())
    # A graph's outputs are ordered by age, so state that is made in the first step would cost a second compile.
    for param in params_of(optimizer):
        if param.requires_grad:
            state_of(param)

    def step(hold: Tensor | None) -> bool:
        if not all(map(is_plain_adam_group, optimizer.param_groups)):
            return False
        held = never if hold is None else hold.float()
        for group in optimizer.param_groups:
            numbers = *group["betas"], group["lr"], group["weight_decay"], group["eps"]
            flags = False, group["maximize"], group["decoupled_weight_decay"]
            for param in group["params"]:
                if param.grad is not None:
                    state = state_of(param)
                    # The last stands for AMSGrad's maximum, which is neither read nor written.
                    moments = state["exp_avg"], state["exp_avg_sq"], never
                    operator(held, state["step"], param, param.grad, *moments, *numbers, *flags)
        return True

    return step
