"""Refuses a step that does with split weights what `parallel=fsdp` cannot follow. It uses torch's private names."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from xltrain._utils.batches import columns
from xltrain.distributed.fsdp._former import Former
from xltrain.distributed.fsdp._split_tensors import OUTSIDE
from xltrain.errors import ConfigError


def check_no_hooks(names: list[str], params: list[Any]) -> None:
    for name, param in zip(names, params, strict=True):
        if param._backward_hooks or param._post_accumulate_grad_hooks:
            raise ConfigError(
                f"{name} has a gradient hook, which parallel=fsdp would lose. Use a callback's on_before_update, or "
                "parallel=replicate."
            )


def check_whole(values: Any) -> None:
    """Refuse a step's figure that was made from split weights, as reading it would give this process's part alone."""
    if any(isinstance(part, DTensor) for part in columns(values)):
        raise ConfigError(OUTSIDE)


@contextlib.contextmanager
def explaining_mixed_tensors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "mixed torch.Tensor and DTensor" in str(error):
            raise ConfigError(OUTSIDE) from error
        raise


def leaves_of(objective: Tensor) -> set[int]:
    """The ids of the weights that `objective` depends on."""
    leaves, pending = set(), [objective.grad_fn]
    seen = {None, *pending}
    while pending:
        node: Any = pending.pop()
        if type(node).__name__ == "CheckpointFunctionBackward":
            raise ConfigError(
                "The task uses reentrant checkpointing, which hides from parallel=fsdp which weights it used. Pass "
                "use_reentrant=False, or use engine.recompute=true in its place."
            )
        if hasattr(node, "variable"):
            if isinstance(node.variable, DTensor):
                raise ConfigError(OUTSIDE)
            if isinstance(node.variable, Former):
                raise ConfigError(
                    "The step hands an autograd.Function a parameter that it took before parallel=fsdp split the task, "
                    "and which would get no gradient. Ask the module for the parameter inside the step."
                )
            leaves.add(id(node.variable))
        for child, _ in getattr(node, "next_functions", ()):
            if child not in seen:
                seen.add(child)
                pending.append(child)
    return leaves
