"""torch's `backward` and `step` without their Python wrappers, which cost a small model a fifth of its time.

The same kernels run. Wherever a wrapper has work to do, such as a hook or a profiler, the usual way is taken.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def backward(loss: Tensor, inputs: list[Tensor] | None) -> None:
    if inputs is None and type(loss) is Tensor and loss.requires_grad and loss.is_floating_point():
        _engine_run_backward(
            (loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True
        )
    else:
        loss.backward(inputs=inputs)


def stepper(optimizer: Optimizer) -> Callable[[], object]:
    """A function that does what `optimizer.step()` does."""
    bare = getattr(getattr(type(optimizer).step, "__wrapped__", None), "__wrapped__", None)
    patched = vars(optimizer).get("step")
    plain = type(optimizer) in (SGD, Adam, AdamW) and not optimizer.defaults["differentiable"]
    if (
        not plain
        or bare is None
        or hasattr(bare, "__wrapped__")
        or (patched and not hasattr(patched, "_wrapped_by_lr_sched"))
    ):
        return lambda: optimizer.step()
    hooks = (
        optimizer._optimizer_step_pre_hooks,
        optimizer._optimizer_step_post_hooks,
        _global_optimizer_pre_hooks,
        _global_optimizer_post_hooks,
    )
    attributes = vars(optimizer)

    def step() -> None:
        if any(hooks) or attributes.get("step") is not patched or torch.autograd._profiler_enabled():
            optimizer.step()
            return
        before = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)
        try:
            bare(optimizer)
        finally:
            torch._C._set_grad_enabled(before)

    return step
