"""Tells xltrain's own stream stages which part of the data is theirs."""

from __future__ import annotations

from dataclasses import dataclass

import torch.distributed as dist


@dataclass(frozen=True)
class Share:
    """This process's place among those that read the data, and the engine's seed."""

    rank: int = 0
    world_size: int = 1
    seed: int = 0


_current: Share | None = None


def current_share() -> Share:
    """What the engine has set while it reads; without an engine, what `torch.distributed` says."""
    if _current is not None:
        return _current
    if dist.is_available() and dist.is_initialized():
        return Share(dist.get_rank(), dist.get_world_size())
    return Share()


def is_reading() -> bool:
    """Whether the engine is running users' data code."""
    return _current is not None


def set_share(share: Share | None) -> Share | None:
    """Set the share, and return the one that it replaces."""
    global _current
    previous, _current = _current, share
    return previous
