"""Whether a saved place in the data still means the same, in a run that may be set up differently."""

from __future__ import annotations

from collections.abc import Iterable, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset

from xltrain._utils.console import counted
from xltrain.data._makeup import Makeup, fingerprint
from xltrain.data.readers._base import FOLLOWED, Reader
from xltrain.errors import DataError

PROCESSES = "the number of processes"
_NO_MATTER_TO_POSITIONS = {PROCESSES, "num_workers", "batch_size", "shard", "its class", FOLLOWED}
_ON_CHANGE = 'xt.Data(..., on_change="restart"), which in a config is loader.on_change=restart'
DIFFERS = (
    "it differs from what the run read before it stopped. The data has changed, or its order comes from a generator "
    "that is not seeded, or depends on earlier passes: shuffle a copy with the global generators, or with a seed made "
    "from set_epoch"
)
OTHER_RECORDS = (
    "other records come next than were due, though its files' sizes and its settings are the same. A function keeps "
    "state or has its own generator (give its stage stateful=True, and the run goes on by a replay), or a function or "
    "a file has been edited (to drop more records, add a filter rather than edit one)"
)


def of(reader: Reader) -> dict[str, Any]:
    """All that decides which samples the n-th batch holds. Checkpoints keep these keys, and errors show them."""
    loader = reader.source if isinstance(reader.source, DataLoader) else None
    return {
        PROCESSES: reader.context.comm.world_size,
        "num_workers": None if loader is None else loader.num_workers,
        "batch_size": None if loader is None else loader.batch_size,
        "its length in batches": reader.length(),
        "shard": reader.shard,
        "its kind": "map-style" if reader.map_style else "stream",
        **reader.layout(),
    }


def changes(reader: Reader, saved: dict[str, Any]) -> dict[str, str]:
    """What has changed on any process since the place was saved, in words."""
    now, before = of(reader), saved["layout"]
    own = {
        key: f"{key} was {before[key]} and is now {now[key]}" for key in now if now[key] != before.get(key, now[key])
    }
    own = reader.changes_since(saved["reader"], own)
    return {key: text for view in reversed(reader.context.comm.all_gather(own)) for key, text in view.items()}


def place_for_other_processes(places: list[dict[str, Any]]) -> dict[str, Any]:
    """What each process starts from if their number has changed: rank 0's place, with the positions of all."""
    if "positions" not in (places[0]["reader"] or {}):
        return places[0]
    positions = {each["reader"]: each for place in places for each in place["reader"]["positions"]}
    return {**places[0], "reader": {**places[0]["reader"], "positions": list(positions.values())}}


def usable_mark(reader: Reader, mark: dict[str, Any] | None, changed: dict[str, str]) -> dict[str, Any] | None:
    """What the reader may go by of its saved `mark`. All processes must call this together."""
    if not changed or (reader.map_style and "its kind" not in changed):
        return mark
    if mark is None or "positions" not in mark or not reader.seeks or changed.keys() - _NO_MATTER_TO_POSITIONS:
        return None
    if PROCESSES in changed:
        return mark
    return {**mark, "positions": [each for own in reader.context.comm.all_gather(mark["positions"]) for each in own]}


def split_of(source: Any) -> list[int] | None:
    """The size and a fingerprint of the `Subset` that a loader reads, which an unseeded `random_split` redraws."""
    subset = getattr(source, "dataset", None) if isinstance(source, DataLoader) else None
    return [len(subset.indices), fingerprint(_sorted_indices(subset))] if isinstance(subset, Subset) else None


def _sorted_indices(subset: Subset[Any]) -> np.ndarray:
    indices = subset.indices
    return np.sort(indices.numpy(force=True) if torch.is_tensor(indices) else indices)


def _subsets(source: Any) -> list[Subset[Any]]:
    """Those that a loader reads, or the loaders' iterators inside a generator expression, a `zip` or the like."""
    if isinstance(source, DataLoader):
        found = [source.dataset]
    else:
        found = [each for path, each in Makeup(source).datasets.items() if path.endswith("._dataset")]
    return [each for each in found if isinstance(each, Subset) and isinstance(each.dataset, Sized)]


def _leaks(train: Subset[Any], held_out: Subset[Any]) -> bool:
    """Whether they overlap as two random splits do. Each may have built the dataset for itself."""
    one, other = train.dataset, held_out.dataset
    if type(one) is not type(other) or len(one) != len(other):  # type: ignore[arg-type]
        return False
    trained, held = _sorted_indices(train), _sorted_indices(held_out)
    if held.dtype.kind not in "iu" or (np.diff(held) == 1).all():  # A window may be moved on purpose.
        return False
    return 0 < np.isin(held, trained).sum() < min(len(held), len(trained))


def refuse_redrawn_split(reader: Reader, held_out: Iterable[Reader]) -> None:
    """For training data that has been built again. All processes must call this together."""
    comm, subsets = reader.context.comm, _subsets(reader.source)
    if reader.on_change == "restart" or not any(comm.all_gather(bool(subsets))):
        return
    for other in held_out:
        if any(comm.all_gather(any(_leaks(one, each) for each in _subsets(other.source) for one in subsets))):
            reader.refused = True
            raise DataError(
                f"The {reader.name} data's function has been called again, and its Subset now holds samples of the "
                f"{other.name} data, as an unseeded random_split is drawn anew for each pass. Split once, outside the "
                "function, or give each call generator=torch.Generator().manual_seed(0). If this is meant, pass "
                f"{_ON_CHANGE}."
            )


def refuse_other_split(reader: Reader, before: list[int] | None, now: list[int] | None) -> None:
    """Another split harms even between two passes. All processes must call this together."""
    redrawn = bool(before and now and before[0] == now[0] and before != now)
    if reader.on_change != "restart" and any(reader.context.comm.all_gather(redrawn)):
        raise DataError(
            f"The {reader.name} data is a Subset with other indices than the saved run had, as after an unseeded "
            "random_split, so samples that were held out may be trained on. Give the split the indices or the seed "
            f"that it had. If the change is meant, pass {_ON_CHANGE}."
        )


def obstacles(reader: Reader, saved: dict[str, Any], changed: dict[str, str]) -> list[str]:
    """Why the pass cannot carry on from `saved`, if it can't."""
    harmless = {"shard", "its class"}  # What counts is who divides, and whether the batch that was due comes.
    if reader.seeks and "positions" in saved["reader"]:
        harmless |= _NO_MATTER_TO_POSITIONS
    if reader.by_engine and saved["reader"]["by_engine"]:
        harmless |= {PROCESSES}
    one_worker = bool(saved["reader"].get("one_worker") and getattr(reader.source, "num_workers", 0))
    if all(reader.context.comm.all_gather(reader.map_style or one_worker)):
        harmless.add("num_workers")
    reasons = [text for key, text in changed.items() if key not in harmless]
    if not reasons and reader.seeks:
        reasons = [text for text in reader.context.comm.all_gather(reader.hidden_state()) if text][:1]
    if not reasons and reader.by_engine != saved["reader"]["by_engine"]:
        reasons = ["it is divided among the processes in another way"]
    return reasons


def has_changed(reader: Reader, place: dict[str, Any], expected: int | None) -> bool:
    """Whether, on any process, the pass has carried on from `place` with other samples than were due."""
    changed = any(reader.context.comm.all_gather(reader.has_changed({"labels": [], **place}, expected)))
    if changed and "labels" not in place:  # Earlier releases saved nothing that tells this from an augmentation.
        text = f"The {reader.name} data may repeat or miss samples in this pass: {DIFFERS}."
        reader.context.console.warn(f"{reader.name} differs", text)
        return False
    return changed


def allow_restart(reader: Reader, saved: dict[str, Any], reason: str) -> None:
    """Refuse to start a pass again, unless the user has asked for that."""
    lead = f"The saved place in the {reader.name} data cannot be matched: {reason}."
    used = counted(saved["batches"], "batch")
    if reader.on_change != "restart":
        raise DataError(
            f"{lead} Carrying on would repeat or lose samples. Go back to the earlier data and settings; or, to start "
            f"the pass again and see its first {used} twice, pass {_ON_CHANGE}."
        )
    text = f"{lead} The pass starts again, so its first {used} will be seen twice."
    reader.context.console.warn(f"{reader.name} layout", text)


def is_same_batch_due(reader: Reader, changed: dict[str, str]) -> bool:
    """Whether a pass that carries on must begin with the batch that this process was about to use."""
    if reader.seeks:
        return not changed
    # With another number of processes, only rank 0 still reads the batch that it read before.
    return PROCESSES not in changed or not reader.context.comm.rank
