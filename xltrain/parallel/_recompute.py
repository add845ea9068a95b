"""`engine.recompute`: blocks keep no activations, and run again in the backward pass. It uses torch's private names."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from xltrain._sharding import Fsdp
from xltrain.errors import ConfigError
from xltrain.parallel._blocks import find_blocks, intercept

Checkpoint = Callable[..., Any]
"""`Accelerator.recomputed`."""

_Buffers = list[tuple[dict[str, Any], str, Tensor]]


@contextlib.contextmanager
def recomputing(task: nn.Module, fsdp: Fsdp | None, checkpoint: Checkpoint) -> Iterator[int]:
    """Recompute the blocks that `fsdp` names, or the automatic ones, for a while. Yields how many they are."""
    blocks = find_blocks(task, (fsdp or Fsdp()).blocks)
    if not blocks:
        raise ConfigError(
            f"recompute=true finds no blocks in {type(task).__name__}. Keep its layers in an nn.ModuleList, or name "
            "them with parallel=fsdp and parallel.blocks."
        )
    with contextlib.ExitStack() as stack:
        for block in blocks.values():
            stack.callback(intercept(block, functools.partial(_call, checkpoint, block)))
        yield len(blocks)


def _call(checkpoint: Checkpoint, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    before, runs = [(table, name, buffer.clone()) for table, name, buffer in _buffers(block)], 0
    caches = {id(each): _as_it_is_now(each) for each in (*args, *kwargs.values()) if _is_cache(each)}

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal runs
        runs += 1
        if runs == 1:
            return forward(*args, **kwargs)
        args = tuple(_as_it_is_now(caches[id(each)]) if id(each) in caches else each for each in args)
        kwargs |= {name: _as_it_is_now(caches[id(each)]) for name, each in kwargs.items() if id(each) in caches}
        with _lent(block, before):
            return forward(*args, **kwargs)

    return checkpoint(run, args, kwargs)


def _is_cache(value: object) -> bool:
    return any(kind.__module__ == "transformers.cache_utils" for kind in type(value).__mro__)


def _as_it_is_now(value: Any) -> Any:
    """A Hugging Face cache with the same tensors. A block would add its keys and values to its own a second time."""
    if type(value) is list:
        return list(map(_as_it_is_now, value))
    if type(value) is dict:
        return {key: _as_it_is_now(each) for key, each in value.items()}
    if not _is_cache(value):
        return value
    twin = copy.copy(value)
    vars(twin).update(_as_it_is_now(vars(value)))
    return twin


def _buffers(block: nn.Module) -> _Buffers:
    tables = [module._buffers for module in block.modules()]
    return [(table, name, buffer) for table in tables for name, buffer in table.items() if buffer is not None]


@contextlib.contextmanager
def _lent(block: nn.Module, buffers: _Buffers) -> Iterator[None]:
    """The second run must find the buffers as the first did, and must not move BatchNorm's statistics again."""
    present = _buffers(block)
    for table, name, buffer in buffers:
        table[name] = buffer.clone()
    try:
        yield
    finally:
        for table, name, buffer in present:
            table[name] = buffer
