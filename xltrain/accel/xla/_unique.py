"""`torch.unique`, with which torchmetrics checks each batch's labels, without a compile for each call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from xltrain._utils.batches import map_tensors
from xltrain.accel.xla._runtime import Runtime


def with_unique_on_the_host(runtime: Runtime, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """XLA has no such operator, and its own fallback to the CPU compiles a program each time to gather the input."""
    calls_before = _fallbacks(runtime)

    def step_with_unique(batch: Any) -> Any:
        if _fallbacks(runtime) == calls_before:  # The mode slows every call of torch, so it waits until it is needed.
            return step(batch)
        with _UniqueOnTheHost(runtime):
            return step(batch)

    return step_with_unique


def _fallbacks(runtime: Runtime) -> int | None:
    return runtime.metrics.counter_value("aten::_unique2")


class _UniqueOnTheHost(TorchFunctionMode):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self._runtime = runtime

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.unique, Tensor.unique) or not args or args[0].is_cpu or args[0].requires_grad:
            return func(*args, **(kwargs or {}))
        (values,) = self._runtime.fetch([self._runtime.computed(args[0])])
        return map_tensors(self._runtime.send_whole, func(values, *args[1:], **(kwargs or {})))
