"""Shortcuts through torch's private names, which buy only speed.

They are taken only on the releases that have been tested. A name that has gone costs its shortcut, and nothing else.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from xltrain.accel._types import Kernel, OptimizerStep

TESTED_RELEASES = ("2.9", "2.13", "2.14")


def private(name: str) -> Any:
    """What a name such as `torch.autograd:_profiler_enabled` holds; None if it is gone, or the release is untested."""
    if ".".join(torch.__version__.split(".")[:2]) not in TESTED_RELEASES:
        return None
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def _each_norm(tensors: list[Tensor]) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor) for tensor in tensors]


norms_at_once: Callable[[list[Tensor]], list[Tensor]] | None = private("torch:_foreach_norm")
norms = norms_at_once or _each_norm
"""The 2-norm of each tensor."""


def stepper(optimizer: Optimizer, kernel: Kernel | None, step_unless: Callable[[Tensor], None]) -> OptimizerStep:
    """The quickest way to the optimizer's step: the device's `kernel`, or the method without its two wrappers.

    Those cost a small model a tenth of its time. Wherever one has work to do, such as a hook or a profiler, the usual
    way is taken: `optimizer.step`, or `step_unless` if there is a flag to hold the step back.
    """

    def usual_step(hold: Tensor | None) -> None:
        if hold is None:
            optimizer.step()
        else:
            step_unless(hold)

    bare_step = _bare_step(optimizer)
    is_profiling = private("torch.autograd:_profiler_enabled")
    set_grad_enabled = private("torch._C:_set_grad_enabled")
    hooks = (
        getattr(optimizer, "_optimizer_step_pre_hooks", None),
        getattr(optimizer, "_optimizer_step_post_hooks", None),
        private("torch.optim.optimizer:_global_optimizer_pre_hooks"),
        private("torch.optim.optimizer:_global_optimizer_post_hooks"),
    )
    if bare_step is None or None in (is_profiling, set_grad_enabled, *hooks):
        return usual_step
    attributes = vars(optimizer)

    def quick_step(hold: Tensor | None) -> None:
        patch = attributes.get("step")
        if any(hooks) or is_profiling() or (patch is not None and not _is_from_scheduler(patch, optimizer)):
            usual_step(hold)
            return
        grad_was_enabled = torch.is_grad_enabled()
        set_grad_enabled(False)
        try:
            if kernel is not None and kernel(hold):
                return
            if hold is None:
                bare_step(optimizer)
            else:
                step_unless(hold)
        finally:
            set_grad_enabled(grad_was_enabled)

    return quick_step


def _bare_step(optimizer: Optimizer) -> Callable[[Optimizer], object] | None:
    """`step` without its wrappers, if this is one of torch's plain optimizers and nobody has added a third."""
    if type(optimizer) not in (SGD, Adam, AdamW) or optimizer.defaults["differentiable"]:
        return None
    once_unwrapped = getattr(type(optimizer).step, "__wrapped__", None)
    bare_step = getattr(once_unwrapped, "__wrapped__", None)
    if hasattr(bare_step, "__wrapped__"):
        return None
    return bare_step


def _is_from_scheduler(patch: Any, optimizer: Optimizer) -> bool:
    """Whether an instance's own `step` is a scheduler's, which only notes the call, with no other patch around it."""
    return hasattr(patch, "_wrapped_by_lr_sched") and getattr(patch, "__wrapped__", None) is type(optimizer).step
