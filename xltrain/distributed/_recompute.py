"""`engine.recompute`: blocks keep no activations, and run again in the backward pass."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from xltrain.distributed._blocks import find_blocks, intercept
from xltrain.distributed._rewinding import Beginning
from xltrain.errors import ConfigError
from xltrain.settings import Fsdp

Checkpoint = Callable[..., Any]
"""`Accelerator.recomputed`."""


@contextlib.contextmanager
def activation_checkpointing(task: nn.Module, fsdp: Fsdp | None, checkpoint: Checkpoint) -> Iterator[int]:
    """Recompute the blocks that `fsdp` names, or the automatic ones, for a while. Yields how many they are."""
    blocks = find_blocks(task, (fsdp or Fsdp()).blocks)
    if not blocks:
        raise ConfigError(
            f"recompute=true finds no blocks in {type(task).__name__}. Keep its layers in an nn.ModuleList, or name "
            "them with parallel=fsdp and parallel.blocks."
        )
    call = torch.compiler.disable(_call)  # It works on Python objects, which a compiled graph would not.
    with contextlib.ExitStack() as stack:
        for name, block in blocks.items():
            stack.callback(intercept(block, functools.partial(call, checkpoint, name, block)))
        yield len(blocks)


def _call(
    checkpoint: Checkpoint, name: str, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    beginning, has_run = Beginning(name, block, (args, kwargs)), False

    def run(tensors: list[Tensor]) -> Any:
        if not has_run:
            return forward(*args, **kwargs)
        with beginning.again(tensors) as (earlier_args, earlier_kwargs):
            return forward(*earlier_args, **earlier_kwargs)

    output = checkpoint(run, (beginning.tensors,), {})
    has_run = True
    beginning.note_changes()
    return output
