"""torchmetrics' metrics, combined here because their own exchange waits for ever on a process without batches.

That takes some of the library's private names, which stand in this file alone.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from xltrain import _portable
from xltrain._batches import map_tensors


def is_metric(value: object) -> bool:
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(value, (library.Metric, library.MetricCollection))


def _members(holder: nn.Module) -> list[Any]:
    """The metrics that keep state in `holder`, which may be a wrapper, a collection or a task."""
    library = sys.modules.get("torchmetrics")
    if library is None:
        return []
    return [module for module in holder.modules() if isinstance(module, library.Metric)]


def _state(member: Any) -> dict[str, Any]:
    return {name: getattr(member, name) for name in (*member._defaults, "_update_count")}


def _load(member: Any, state: Mapping[str, Any]) -> None:
    for name, value in state.items():
        setattr(member, name, value)
    member._computed = None


def state_of(metric: nn.Module, to_host: Callable[[Sequence[Tensor]], list[Tensor]]) -> list[dict[str, Any]]:
    return _portable.pack([_state(member) for member in _members(metric)], to_host)


def _merged(member: Any, states: list[dict[str, Any]]) -> dict[str, Any]:
    merged = {"_update_count": max(sum(state["_update_count"] for state in states), 1)}
    for name, reduce in member._reductions.items():
        parts = [state[name] for state in states]
        if len(parts) == 1:
            merged[name] = parts[0]
        elif isinstance(parts[0], list):
            merged[name] = [item for part in parts for item in part]
        elif reduce is None:
            merged[name] = torch.stack(parts)
        else:
            merged[name] = reduce(torch.stack(parts))
    return map_tensors(lambda tensor: tensor.to(member.device), merged)


def _flat(name: str, value: Any) -> dict[str, float]:
    if isinstance(value, Tensor) and value.numel() != 1:
        value = value.tolist()
    if isinstance(value, (list, tuple)):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        return {key: number for part, each in value.items() for key, number in _flat(f"{name}/{part}", each).items()}
    return {name: float(value)}


def compute(name: str, metric: Any, states: list[list[dict[str, Any]]]) -> dict[str, float]:
    """The metric's figures over the states of all processes. The metric is reset."""
    members = _members(metric)
    syncing = [member._to_sync for member in members]
    try:
        for at, member in enumerate(members):
            _load(member, _merged(member, [state[at] for state in states]))
            member._to_sync = False
        return _flat(name, metric.compute())
    finally:
        metric.reset()
        for member, sync in zip(members, syncing, strict=True):
            member._to_sync = sync


@contextlib.contextmanager
def set_aside(holders: Iterable[nn.Module]) -> Iterator[None]:
    """Start the metrics in `holders` afresh, and give them their state back afterwards."""
    members = {id(member): member for holder in holders for member in _members(holder)}.values()
    saved = [map_tensors(torch.clone, _state(member)) for member in members]
    for member in members:
        member.reset()
    try:
        yield
    finally:
        for member, state in zip(members, saved, strict=True):
            _load(member, state)
