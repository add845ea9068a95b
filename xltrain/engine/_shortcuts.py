"""torch's `backward` and `step` without their Python wrappers, which cost a small model a fifth of its time.

Wherever a wrapper has work to do, such as a hook or a profiler, the usual way is taken.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from xltrain.accel._adam import Kernel


def backward(loss: Tensor, inputs: list[Tensor] | None) -> None:
    if inputs is None and type(loss) is Tensor and loss.requires_grad and loss.is_floating_point():
        seed = torch.ones_like(loss)
        _engine_run_backward((loss,), (seed,), False, False, (), allow_unreachable=True, accumulate_grad=True)
    else:
        loss.backward(inputs=inputs)


def shortcut(optimizer: Optimizer, kernel: Kernel | None) -> Kernel:
    """The quickest way to the optimizer's step: the accelerator's `kernel`, or the method without its two wrappers."""
    bare = getattr(getattr(type(optimizer).step, "__wrapped__", None), "__wrapped__", None)
    attributes = vars(optimizer)
    patch = attributes.get("step")
    plain = type(optimizer) in (SGD, Adam, AdamW) and not optimizer.defaults["differentiable"]
    patched = hasattr(bare, "__wrapped__") or (patch is not None and not hasattr(patch, "_wrapped_by_lr_sched"))
    if not plain or patched or bare is None:
        return lambda hold: False
    hooks = (
        optimizer._optimizer_step_pre_hooks,
        optimizer._optimizer_step_post_hooks,
        _global_optimizer_pre_hooks,
        _global_optimizer_post_hooks,
    )

    def step(hold: Tensor | None) -> bool:
        if any(hooks) or attributes.get("step") is not patch or torch.autograd._profiler_enabled():
            return False
        before = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)
        try:
            if kernel is not None and kernel(hold):
                return True
            if hold is None:
                bare(optimizer)
            return hold is None
        finally:
            torch._C._set_grad_enabled(before)

    return step
