"""Reads, loads and swaps the weights of a task of which each device holds a share."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from xltrain._utils.console import counted
from xltrain._utils.shards import ShardedTensor, map_state, to_full_tensors
from xltrain.distributed._weights import Weights


class SplitWeights(Weights):
    """Loads from `ShardedTensor`s, or from tensors that map a file. No more than one of them is whole at a time."""

    def is_split(self, tensor: object) -> bool:
        return False

    def share(self, saved: ShardedTensor, like: Tensor) -> Tensor:
        """The `saved` tensor on the device, split as `like` is."""
        raise NotImplementedError

    def as_it_was(self, saved: Tensor | ShardedTensor) -> Tensor:
        """A tensor of a callback's state, for which the present state has no counterpart to go by."""
        return to_full_tensors(saved)

    def fitted(self, saved: Any, own: Callable[[], Any]) -> Any:
        present = None
        with contextlib.suppress(AttributeError):  # Some of a callback's state may not exist before the first step.
            present = own()

        def fit(value: Tensor | ShardedTensor, path: tuple[Any, ...]) -> Tensor:
            like: Any = None
            with contextlib.suppress(LookupError, TypeError):
                like = functools.reduce(operator.getitem, path, present)  # type: ignore[arg-type]
            if not isinstance(like, Tensor) or like.shape != value.shape:
                return self.as_it_was(value)
            if self.is_split(like):
                return self.share(ShardedTensor.of(value), like)
            return to_full_tensors(value)

        return map_state(fit, saved)

    def read_state(self, optimizer: Optimizer) -> None:
        for param, state in optimizer.state.items():
            if isinstance(param, Tensor):
                optimizer.state[param] = map_state(functools.partial(self._state_like, param), state)
            else:
                optimizer.state[param] = to_full_tensors(state)

    def _state_like(self, param: Tensor, value: Tensor | ShardedTensor, path: object) -> Tensor:
        if isinstance(value, Tensor):
            return value
        if value.dtype.is_floating_point and param.is_floating_point():
            value = value.to(param.dtype)  # As torch loads it.
        if self.is_split(param) and value.shape == param.shape:
            return self.share(value, param)
        return value.read_full().to(param.device)

    def _load_state_dict(self, weights: Mapping[str, Any]) -> None:
        own, rest = self.state_dict(), dict(weights)
        with torch.no_grad():
            for name in weights:
                if isinstance(own[name], nn.Parameter):
                    self._put(own[name], rest.pop(name))
        others: Any = copy.copy(weights)  # It keeps the modules' versions.
        others.clear()
        others.update(to_full_tensors(rest))
        self._task.load_state_dict(others, strict=False)

    def _put(self, weight: Tensor, value: Any) -> None:
        if self.is_split(weight) and not self.is_split(value):
            value = self.share(ShardedTensor.of(value), weight)
        weight.copy_(to_full_tensors(value))


def describe_split(shards: int, devices: int, blocks: int | None, held: int, whole: int) -> str:
    """The line with which a run begins. `held` is how many of the weights' `whole` bytes are on a device."""
    layout = f"weights split over {counted(shards, 'device')}"
    if devices > shards:
        layout += f", in {devices // shards} copies"
    if blocks is not None:
        layout += f"; {counted(blocks, 'block')}"
    return (
        f"parallel: fsdp, {layout}; a device holds {held:,} of their {whole:,} bytes, and the same share of the "
        "gradients and the optimizer's state"
    )
