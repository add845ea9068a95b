"""torchmetrics' metrics, combined here because their own exchange waits for ever on a process without batches.

That takes some of the library's private names, which stand in this file alone.
"""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from xltrain._utils import serialization
from xltrain._utils.batches import map_tensors

LONGEST_VECTOR = 100
"""Up to this length, a vector such as the accuracy of each class is logged as one scalar for each element."""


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
    return serialization.pack([_state(member) for member in _members(metric)], to_host)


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
    return _on_its_device(member, merged)


def _on_its_device(member: Any, state: dict[str, Any]) -> dict[str, Any]:
    return map_tensors(lambda tensor: tensor.to(member.device), state)


def _computes_on_the_host(member: Any) -> bool:
    """A metric that keeps its inputs sorts and selects them, and XLA would compile for each shape that this gives."""
    keeps_inputs = any(isinstance(default, list) for default in member._defaults.values())
    return keeps_inputs and member.device.type == "xla" and not [*member.parameters(), *member.buffers()]


def _flat(name: str, value: Any, longest: int = LONGEST_VECTOR) -> dict[str, float | Tensor]:
    if isinstance(value, Mapping):
        parts = [_flat(f"{name}/{key}", each, longest) for key, each in value.items()]
    elif isinstance(value, list) and value and all(isinstance(each, Tensor) and each.ndim == 1 for each in value):
        return {name: pad_sequence([each.detach().cpu().double() for each in value], True, math.nan)}
    elif isinstance(value, (list, tuple)):
        # The vectors of a tuple are a curve's coordinates, and its n-th point means nothing from one epoch to the next.
        parts = [_flat(f"{name}/{at}", each, longest=1) for at, each in enumerate(value)]
    elif not isinstance(value, Tensor) or value.numel() == 1:
        return {name: float(value)}
    elif value.ndim == 1 and len(value) <= longest:
        return {f"{name}/{at}": float(each) for at, each in enumerate(value.tolist())}
    else:
        return {name: value.detach().to("cpu", copy=True)}
    return {key: each for part in parts for key, each in part.items()}


@contextlib.contextmanager
def computed(name: str, metric: Any, states: list[list[dict[str, Any]]]) -> Iterator[dict[str, float | Tensor]]:
    """The metric's values over the states of all processes, which it holds until the context resets it.

    Matrices, long vectors and curves stay whole, as CPU tensors. A curve for each class is a row, padded with NaN.
    """
    members = _members(metric)
    settings = [(member._to_sync, member.device) for member in members]
    try:
        for at, member in enumerate(members):
            if _computes_on_the_host(member):
                member._device = torch.device("cpu")
            _load(member, _merged(member, [state[at] for state in states]))
            member._to_sync = False
        yield _flat(name, metric.compute())
    finally:
        metric.reset()
        for member, (sync, device) in zip(members, settings, strict=True):
            member._to_sync = sync
            if member.device != device:
                member._device = device
                _load(member, _on_its_device(member, _state(member)))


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
