"""Computes the torchmetrics metrics that steps return, over all processes.

The engine gathers and merges their states itself, because torchmetrics' own sync hangs if a process has had no batch.
torchmetrics is optional, and is used here only once the user has imported it.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from xltrain._compat.torchmetrics_state import (
    UPDATE_COUNT,
    get_state,
    has_list_state,
    metrics_in,
    reductions,
    set_device,
    set_state,
    sync_disabled,
)
from xltrain._utils import serialization
from xltrain._utils.batches import map_tensors

if TYPE_CHECKING:
    from torchmetrics import Metric, MetricCollection

_MAX_VECTOR_LENGTH = 100
"""Up to this length, a vector such as the accuracy of each class is logged as one scalar for each element."""

TorchmetricState = list[dict[str, Any]]
"""One process's state of a metric: an entry for each metric in it, since it may be a collection or a wrapper."""


def is_torchmetric(value: object) -> bool:
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(value, (library.Metric, library.MetricCollection))


def torchmetric_state(metric: nn.Module, to_host: Callable[[Sequence[Tensor]], list[Tensor]]) -> TorchmetricState:
    return serialization.pack([get_state(member) for member in metrics_in(metric)], to_host)


@contextlib.contextmanager
def computed_torchmetric(
    name: str, metric: Metric | MetricCollection, states: list[TorchmetricState]
) -> Iterator[dict[str, float | Tensor]]:
    """Yield the metric's values over the `states` of all processes. It holds the merged state until the block ends.

    Matrices, long vectors and curves stay whole, as CPU tensors. A curve for each class is a row, padded with NaN.
    """
    members = metrics_in(metric)
    with contextlib.ExitStack() as stack:
        for member in members:
            stack.enter_context(sync_disabled(member))
            stack.callback(_move, member, member.device)
        stack.callback(metric.reset)
        for index, member in enumerate(members):
            if _computes_on_the_host(member):
                set_device(member, torch.device("cpu"))
            set_state(member, _merged(member, [state[index] for state in states]))
        yield _flatten(name, metric.compute())


@contextlib.contextmanager
def fresh_torchmetrics(holders: Iterable[nn.Module]) -> Iterator[None]:
    """Reset the metrics in `holders` for the block, and restore their state afterwards."""
    members = {id(member): member for holder in holders for member in metrics_in(holder)}.values()
    saved = [map_tensors(torch.clone, get_state(member)) for member in members]
    for member in members:
        member.reset()
    try:
        yield
    finally:
        for member, state in zip(members, saved, strict=True):
            set_state(member, state)


@contextlib.contextmanager
def syncing_each_batch_once(holders: Iterable[nn.Module], tensor: int) -> Iterator[None]:
    """For a `compute` that the user calls: of a group's `tensor` ranks, which have one state, the first counts."""
    members = [member for holder in holders for member in metrics_in(holder)]
    members = [member for member in members if member.dist_sync_fn is None and member.process_group is None]
    for member in members:
        member.dist_sync_fn = functools.partial(_first_of_each_group, tensor)
    try:
        yield
    finally:
        for member in members:
            member.dist_sync_fn = None


def _first_of_each_group(tensor: int, state: Tensor, group: Any = None) -> list[Tensor]:
    from torchmetrics.utilities.distributed import gather_all_tensors

    return gather_all_tensors(state, group)[::tensor]


def _merged(member: Metric, states: list[dict[str, Any]]) -> dict[str, Any]:
    """The states reduced as torchmetrics' own sync would, on the metric's device."""
    merged: dict[str, Any] = {UPDATE_COUNT: max(sum(state[UPDATE_COUNT] for state in states), 1)}
    for name, reduce in reductions(member).items():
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


def _move(member: Metric, device: torch.device) -> None:
    if member.device != device:
        set_device(member, device)
        set_state(member, map_tensors(lambda tensor: tensor.to(device), get_state(member)))


def _computes_on_the_host(member: Metric) -> bool:
    """A metric that collects its inputs sorts and selects them, and XLA would compile for each resulting shape."""
    return has_list_state(member) and member.device.type == "xla" and not [*member.parameters(), *member.buffers()]


def _flatten(name: str, value: Any, max_length: int = _MAX_VECTOR_LENGTH) -> dict[str, float | Tensor]:
    """The result of `compute` as named numbers and tensors."""
    if isinstance(value, Mapping):
        parts = [_flatten(f"{name}/{key}", each, max_length) for key, each in value.items()]
    elif isinstance(value, list) and value and all(isinstance(each, Tensor) and each.ndim == 1 for each in value):
        return {name: pad_sequence([each.detach().cpu().double() for each in value], True, math.nan)}
    elif isinstance(value, (list, tuple)):
        # The vectors of a tuple are a curve's coordinates, and its n-th point means nothing from one epoch to the next.
        parts = [_flatten(f"{name}/{index}", each, max_length=1) for index, each in enumerate(value)]
    elif not isinstance(value, Tensor) or value.numel() == 1:
        return {name: float(value)}
    elif value.ndim == 1 and len(value) <= max_length:
        return {f"{name}/{index}": float(each) for index, each in enumerate(value.tolist())}
    else:
        return {name: value.detach().to("cpu", copy=True)}
    return {key: each for part in parts for key, each in part.items()}
