"""Optimizers' steps as part of an XLA graph."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.optim import Optimizer

from xltrain.accel import _placement, _shortcuts
from xltrain.accel._adam import is_open_to_choice, is_simple, params_of
from xltrain.accel._types import Kernel, Stepper
from xltrain.accel.xla._runtime import Runtime
from xltrain.errors import ConfigError


def stepper(runtime: Runtime, optimizer: Optimizer, must_hold: bool, fuse: bool) -> Stepper:
    """See `Accelerator.stepper`."""
    _check_on_device(optimizer)
    _placement.move_state(optimizer)
    for group in optimizer.param_groups:
        # A step can be undone on the device only if the optimizer counts its steps there.
        if must_hold and "capturable" in group and not optimizer.state:
            group["capturable"] = True
    kernel = None
    if fuse and is_open_to_choice(optimizer):
        kernel = _fuse_adam(runtime, optimizer)

    def step_unless(hold: Tensor) -> None:
        if must_hold:
            _step_and_undo_if(optimizer, hold)
        else:
            optimizer.step()

    return _shortcuts.stepper(optimizer, kernel, step_unless)


def _check_on_device(optimizer: Optimizer) -> None:
    for param in params_of(optimizer):
        if param.requires_grad and param.device.type != "xla":
            raise ConfigError(
                f"{type(optimizer).__name__} has a parameter of shape {list(param.shape)} that is not one of the "
                f"task's on the XLA device, but on {param.device}, so it would not be trained. Make it an attribute of "
                "the task, and make the optimizer inside optimizers(), from the task's parameters."
            )


def _changing(optimizer: Optimizer) -> list[Tensor]:
    """The device tensors that a step writes."""
    state = [value for each in optimizer.state.values() for value in each.values()]
    params = [param for param in params_of(optimizer) if param.grad is not None]
    return params + [value for value in state if isinstance(value, Tensor) and not value.is_cpu]


@torch.no_grad()
def _step_and_undo_if(optimizer: Optimizer, hold: Tensor) -> None:
    before = {tensor: tensor.clone() for tensor in _changing(optimizer)}
    optimizer.step()
    for tensor in _changing(optimizer):
        if tensor not in before:
            before[tensor] = torch.zeros_like(tensor)
        tensor.copy_(torch.where(hold, before[tensor], tensor))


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
        if not all(map(is_simple, optimizer.param_groups)):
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
