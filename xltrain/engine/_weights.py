"""Loading, swapping and agreeing on a task's weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from xltrain import _lazy, _portable
from xltrain._batches import digest
from xltrain.engine._session import Session
from xltrain.errors import ConfigError


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def load(session: Session, weights: Mapping[str, Any], origin: object) -> None:
    """Put `weights` into the task, all of them or none."""
    own = session.task.state_dict(keep_vars=True)
    reshaped = [
        f"{name} is {list(weights[name].shape)} there and {list(value.shape)} here"
        for name, value in own.items()
        if isinstance(value, nn.Parameter) and not nn.parameter.is_lazy(value)
        if name in weights and weights[name].shape != value.shape
    ]
    differences = {
        "it lacks ": [name for name in own if name not in weights],
        "the task lacks ": [name for name in weights if name not in own],
        "": reshaped,
    }
    found = "; ".join(lead + _some(names) for lead, names in differences.items() if names)
    if not found:
        try:
            session.task.load_state_dict(weights)
        except RuntimeError as error:
            found = " ".join(str(error).split())
    if found:
        raise ConfigError(
            f"{origin} is from another model than this {type(session.task).__name__}: {found}. "
            "Build the model as that run did, or leave the checkpoint out."
        )
    session.accel._flush()


def on_host(session: Session) -> dict[str, Any]:
    return _portable.pack(session.task.state_dict(keep_vars=True), session.accel._to_host)


def take_rank_zeros(session: Session) -> None:
    """Start all processes from the same weights, however each seeded its model."""
    if session.run.world_size > 1:
        _lazy.refuse(session.task, "Several processes need")
        weights = on_host(session)
        if len(set(session.peers.gather(digest(weights)))) > 1:
            load(session, _portable.unpack(session.peers.broadcast(weights)), "Rank 0's task")


def buffers(task: nn.Module) -> dict[str, Tensor]:
    """The buffers that belong to the task's `state_dict`."""
    return {
        f"{prefix}.{name}" if prefix else name: buffer
        for prefix, module in task.named_modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    }


def agreed_buffers(session: Session, batches_trained: int) -> dict[str, Tensor]:
    """The buffers of the process that has trained on the most batches; empty on that process itself."""
    peers, own = session.metric_peers, buffers(session.task)
    if peers.world_size == 1 or not own:
        return {}
    counts = peers.gather(batches_trained)
    busiest = counts.index(max(counts))
    agreed: dict[str, Tensor] = peers.broadcast(
        _portable.pack(own, session.accel._to_host) if peers.rank == busiest else {}, busiest
    )
    return {} if peers.rank == busiest else agreed


@torch.no_grad()
def assign(session: Session, weights: Mapping[str, Tensor]) -> None:
    """Overwrite some of the task's parameters and buffers."""
    if weights:
        own = session.task.state_dict(keep_vars=True)
        for name, value in weights.items():
            own[name].copy_(value)
        session.accel._flush()


@contextlib.contextmanager
def swapped(session: Session, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Lend the task some other parameters and buffers for a while."""
    own = session.task.state_dict(keep_vars=True) if weights else {}
    before = {name: own[name].detach().clone() for name in weights}
    assign(session, weights)
    try:
        yield
    finally:
        assign(session, before)


class Toggles:
    """The parameters and modules that have been frozen or thawed since the run began."""

    def __init__(self, task: nn.Module) -> None:
        self._task = task
        self._at_start = self._flags()

    def _flags(self) -> dict[str, dict[str, bool]]:
        return {
            "requires_grad": {name: param.requires_grad for name, param in self._task.named_parameters()},
            "training": {name: module.training for name, module in self._task.named_modules()},
        }

    def state_dict(self) -> dict[str, dict[str, bool]]:
        return {
            flag: {name: value for name, value in values.items() if value != self._at_start[flag].get(name, value)}
            for flag, values in self._flags().items()
        }

    def load_state_dict(self, state: dict[str, dict[str, bool]]) -> None:
        for flag, owners in (
            ("requires_grad", self._task.named_parameters()),
            ("training", self._task.named_modules()),
        ):
            for name, owner in owners:
                if name in state[flag]:
                    setattr(owner, flag, state[flag][name])
