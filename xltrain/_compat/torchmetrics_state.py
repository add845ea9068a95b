"""Reads and writes the private state of torchmetrics' metrics, which the engine reduces over processes by itself."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from xltrain._compat.private import unsupported

if TYPE_CHECKING:
    from torchmetrics import Metric

UPDATE_COUNT = "_update_count"
"""The key of the number of updates in a metric's state. Checkpoints store it."""

_ATTRIBUTES = ("_computed", "_defaults", "_device", "_reductions", "_to_sync", UPDATE_COUNT)


def metrics_in(holder: nn.Module) -> list[Metric]:
    """The metrics in `holder`, which may be one, a wrapper, a collection or a task. The functions below take these."""
    library = sys.modules.get("torchmetrics")
    if library is None:
        return []
    metrics = [module for module in holder.modules() if isinstance(module, library.Metric)]
    # Assigning to an attribute that has been renamed would go unnoticed, and leave a stale value in use.
    for metric in metrics:
        for name in _ATTRIBUTES:
            if not hasattr(metric, name):
                raise unsupported(f"torchmetrics.Metric.{name}", "Logging a torchmetrics metric")
    return metrics


def get_state(metric: Metric) -> dict[str, Any]:
    return {name: getattr(metric, name) for name in (*metric._defaults, UPDATE_COUNT)}


def set_state(metric: Metric, state: Mapping[str, Any]) -> None:
    """Replace the state, and drop the cached result of `compute`."""
    for name, value in state.items():
        setattr(metric, name, value)
    metric._computed = None


def reductions(metric: Metric) -> Mapping[str, Callable[[Tensor], Tensor] | None]:
    """The `dist_reduce_fx` of each entry of the state, as a function."""
    return metric._reductions  # type: ignore[return-value]


def has_list_state(metric: Metric) -> bool:
    """Whether the metric collects its inputs, rather than sums of them."""
    return any(isinstance(default, list) for default in metric._defaults.values())


def set_device(metric: Metric, device: torch.device) -> None:
    """Change `metric.device`, without moving any tensor."""
    metric._device = device


@contextlib.contextmanager
def sync_disabled(metric: Metric) -> Iterator[None]:
    """Keep `compute` from starting a collective."""
    before, metric._to_sync = metric._to_sync, False
    try:
        yield
    finally:
        metric._to_sync = before
