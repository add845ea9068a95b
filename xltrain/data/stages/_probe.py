"""Tests whether a chain's functions keep the promises on which a resume by position rests."""

from __future__ import annotations

import copy
import random
from collections.abc import Iterator
from itertools import islice
from time import monotonic
from typing import Any

from xltrain import _randomness
from xltrain._digests import digest
from xltrain.data._share import Share
from xltrain.data.stages._functions import Calling, Filter, FlatMap
from xltrain.data.stages._notes import Notes
from xltrain.data.stages._seeding import Seeder
from xltrain.data.stages._stage import Entry, Lane, Stage

_ITEMS = 2000
_OUTPUTS = 100
_SECONDS = 1.0


def broken_promise(last: Stage) -> str | None:
    """In words, the first stage whose function gives another result when it sees an item again.

    The chain must be one that has not been read: a filter of repeats that has seen everything is steady enough.
    """
    lane = Lane(0, 1, Share(), pass_index=0, salt=0, deals=0, seeder=Seeder(borrows=False))
    for stage in last.walk():
        if not isinstance(stage, Calling):
            continue
        entries = _first_entries(stage.input, lane)
        if not entries or not _can_be_copied(entries[0][1]):
            continue
        # The generators are seeded here as well, so that only what a stage keeps to itself can differ.
        first = [_result(stage, entry, seed=0) for entry in _for_a_while(entries)]
        pairs = list(zip(entries, first, strict=False))
        random.Random(0).shuffle(pairs)  # In any regular order, some counter would give the same results again.
        if any(_result(stage, entry, seed=0) != result for entry, result in pairs):
            return (
                f"{stage.label} gives another result when it sees an item again, so it keeps state or has a generator "
                f"of its own, and a resume by position would go wrong. {stage.remedy_for_state}"
            )
        if not stage.random and any(_result(stage, entry, seed=1) != result for entry, result in pairs):
            return f"{stage.label} draws random numbers, so a resumed run would differ. Remove its random=False."
    return None


def _first_entries(stage: Stage, lane: Lane) -> list[Entry]:
    return list(_for_a_while(islice(stage.read(lane, Notes({})), _ITEMS)))


def _for_a_while(items: Any) -> Iterator[Any]:
    deadline = None
    for item in items:
        yield item
        deadline = deadline or monotonic() + _SECONDS
        if monotonic() > deadline:
            return


def _result(stage: Calling, entry: Entry, seed: int) -> int:
    key, item = entry
    _randomness.seed(_randomness.derive(seed, key))
    result = stage.function(copy.deepcopy(item))  # It may change its argument.
    if isinstance(stage, FlatMap):
        return digest([digest(output) for output in islice(result, _OUTPUTS)])
    if isinstance(stage, Filter):
        return bool(result)
    return digest(result)


def _can_be_copied(item: Any) -> bool:
    """An open file or a generator can't, and would be spent by the first call."""
    try:
        copy.deepcopy(item)
    except (TypeError, RuntimeError):
        return False
    return True
