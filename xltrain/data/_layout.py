"""Whether a saved place in the data still means the same, in a run that may be set up differently."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader

from xltrain._console import counted
from xltrain.data.readers._base import Reader

PROCESSES = "the number of processes"


def of(reader: Reader) -> dict[str, Any]:
    """All that decides which samples the n-th batch holds. Checkpoints keep these keys, and warnings show them."""
    loader = reader.source if isinstance(reader.source, DataLoader) else None
    return {
        PROCESSES: reader.context.peers.world_size,
        "num_workers": None if loader is None else loader.num_workers,
        "batch_size": None if loader is None else loader.batch_size,
        "its length in batches": reader.length(),
        "shard": reader.shard,
        "its kind": "map-style" if reader.map_style else "stream",
    }


def changes(reader: Reader, before: dict[str, Any]) -> dict[str, str]:
    """What has changed on any process, in words."""
    own = {key: f"{key} was {before[key]} and is now {now}" for key, now in of(reader).items() if now != before[key]}
    return {key: text for view in reversed(reader.context.peers.gather(own)) for key, text in view.items()}


def can_continue(reader: Reader, saved: dict[str, Any], changed: dict[str, str]) -> bool:
    """Whether the pass can carry on from `saved`. If not, it begins anew: repeats, but no loss."""
    harmless = set()
    if reader.by_engine and saved["reader"]["by_engine"]:
        harmless |= {PROCESSES, "shard"}
    one_worker = bool(saved["reader"].get("one_worker") and getattr(reader.source, "num_workers", 0))
    if all(reader.context.peers.gather(reader.map_style or one_worker)):
        harmless.add("num_workers")
    reasons = [text for key, text in changed.items() if key not in harmless]
    if not reasons and reader.by_engine != saved["reader"]["by_engine"]:
        reasons = ["it is divided among the processes in another way"]
    if reasons:
        reader.context.console.warn(
            f"{reader.name} layout",
            f"The saved place in the {reader.name} data cannot be matched: {'; '.join(reasons)}. The pass starts "
            f"again, so its first {counted(saved['batches'], 'batch')} will be seen twice. For an exact resume, go "
            "back to the earlier values.",
        )
    return not reasons
