"""Collectives between steps, on the default process group. On one process they do nothing."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from xltrain import ConfigError

T = TypeVar("T")

_some_are_absent = False


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", rank())) if world_size() > 1 else 0


def all_gather(item: T) -> list[T]:
    """Each process's `item`, by rank."""
    items: list[Any] = [item] * world_size()
    if len(items) > 1:
        _require_all()
        dist.all_gather_object(items, item)
    return items


def broadcast(item: T, source: int = 0) -> T:
    items = [item]
    if world_size() > 1:
        _require_all()
        dist.broadcast_object_list(items, source)
    return items[0]


def barrier() -> None:
    all_gather(None)


def on_all(condition: bool) -> bool:
    """Whether `condition` is true on every process."""
    count = torch.tensor(int(condition), device="cpu")
    dist.all_reduce(count)
    return int(count) == world_size()


@contextlib.contextmanager
def some_absent() -> Iterator[None]:
    """For a block that only the processes with a batch run. A collective in it is an error, where it would hang."""
    global _some_are_absent
    _some_are_absent = True
    try:
        yield
    finally:
        _some_are_absent = False


def _require_all() -> None:
    if _some_are_absent:
        raise ConfigError(
            "on_train_batch_end starts a collective, such as all_gather or a metric's compute, but another process has "
            "had no batch in this step, and so doesn't run that hook. Do it in on_before_optimizer_step or an epoch's "
            "hook, which all processes run, or gather in training_step."
        )
