"""Collectives between steps, on the default process group. On one process they do nothing."""

from __future__ import annotations

import os
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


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
        dist.all_gather_object(items, item)
    return items


def broadcast(item: T, source: int = 0) -> T:
    items = [item]
    if world_size() > 1:
        dist.broadcast_object_list(items, source)
    return items[0]


def barrier() -> None:
    all_gather(None)
