"""Whether a saved place in the data still means the same, in a run that may be set up differently."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader

from xltrain._console import counted
from xltrain.data.readers._base import Reader

PROCESSES = "the number of processes"
_NO_MATTER_TO_POSITIONS = {PROCESSES, "num_workers", "batch_size", "shard"}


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
        **reader.layout(),
    }


def changes(reader: Reader, before: dict[str, Any]) -> dict[str, str]:
    """What has changed on any process, in words."""
    now = of(reader)
    own = {key: f"{key} was {before.get(key)} and is now {now[key]}" for key in now if now[key] != before.get(key)}
    return {key: text for view in reversed(reader.context.peers.gather(own)) for key, text in view.items()}


def place_for_other_processes(places: list[dict[str, Any]]) -> dict[str, Any]:
    """What each process starts from if their number has changed: rank 0's place, with the positions of all."""
    if "positions" not in (places[0]["reader"] or {}):
        return places[0]
    positions = {each["reader"]: each for place in places for each in place["reader"]["positions"]}
    return {**places[0], "reader": {**places[0]["reader"], "positions": list(positions.values())}}


def usable_mark(reader: Reader, mark: dict[str, Any] | None, changed: dict[str, str]) -> dict[str, Any] | None:
    """What the reader may go by of its saved `mark`. All processes must call this together."""
    if not changed:
        return mark
    if mark is None or "positions" not in mark or not reader.seeks or changed.keys() - _NO_MATTER_TO_POSITIONS:
        return None
    if PROCESSES in changed:
        return mark
    return {**mark, "positions": [each for own in reader.context.peers.gather(mark["positions"]) for each in own]}


def can_continue(reader: Reader, saved: dict[str, Any], changed: dict[str, str]) -> bool:
    """Whether the pass can carry on from `saved`. If not, it begins anew: repeats, but no loss."""
    harmless = set()
    if reader.seeks and "positions" in saved["reader"]:
        harmless |= _NO_MATTER_TO_POSITIONS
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


def is_same_batch_due(reader: Reader, changed: dict[str, str]) -> bool:
    """Whether a pass that carries on must begin with the batch that this process was about to use."""
    if reader.seeks:
        return not changed
    # With another number of processes, only rank 0 still reads the batch that it read before.
    return PROCESSES not in changed or not reader.context.peers.rank
