"""This process's place among those that a launcher started, and their agreement on one run folder."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from xltrain.app._startup import importing


def is_launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def rank() -> int:
    return int(os.environ["RANK"]) if is_launched() else 0


def world_size() -> int:
    return int(os.environ["WORLD_SIZE"]) if is_launched() else 1


@contextlib.contextmanager
def leaders_folder(own: Path, timestamped: bool) -> Iterator[Path]:
    """Rank 0's folder. Rank 0 may be the one that hosts the store, so the store lives as long as the run."""
    with importing():
        import torch.distributed as dist

    store, _, _ = next(dist.rendezvous("env://"))
    # An agent's store outlives a restart. Agents may count restarts differently, so count only where names change.
    key = f"xltrain/folder/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '') if timestamped else ''}"
    if rank() == 0:
        store.set(key, str(own))
    yield Path(store.get(key).decode())
