"""Tests whether a chain's functions keep the promises on which a resume by position rests."""

from __future__ import annotations

import copy
import os
import random
from collections.abc import Iterator
from itertools import islice
from time import monotonic
from typing import Any

from xltrain._utils import random_state
from xltrain._utils.digests import digest
from xltrain.data.fork import run_in_fork
from xltrain.data.scope import DataRank
from xltrain.data.stages._buffers import Shuffle, Sort
from xltrain.data.stages._functions import Calling, Filter, FlatMap
from xltrain.data.stages._notes import Notes
from xltrain.data.stages._position import is_stateful
from xltrain.data.stages._seeding import Seeder
from xltrain.data.stages._stage import Entry, Lane, Stage

_ITEMS = 2000
_OUTPUTS = 100
_SECONDS = 1.0
_ITEMS_ON_RESUMING = 200
_SECONDS_ON_RESUMING = 0.05
_REMEMBERED = 10
"""A random function changes that many results on a second call, and none on a third, once in 3**10 tries at most."""


def find_impure_function(last: Stage) -> str | None:
    """In words, the first stage whose function gives another result when it sees an item again.

    The chain must be one that has not been read: a filter of repeats that has seen everything is steady enough.
    """
    for stage in last.walk():
        if not isinstance(stage, Calling):
            continue
        entries = _first_entries(stage.input, _ITEMS, _SECONDS)
        if not entries or not _can_be_copied(entries[0][1]):
            continue
        # The generators are seeded here as well, so that only what a stage keeps to itself can differ.
        first = [_outputs(stage, entry, seed=0) for entry in _for_a_while(entries, _SECONDS)]
        pairs = list(zip(entries, first, strict=False))
        random.Random(0).shuffle(pairs)  # In any regular order, some counter would give the same results again.
        if any(_outputs(stage, entry, seed=0) != result for entry, result in pairs):
            return (
                f"{stage.label} gives another result when it sees an item again, so it keeps state or has a generator "
                f"of its own, and a resume by position would go wrong. {stage.remedy_for_state}"
            )
        if not stage.random and any(_outputs(stage, entry, seed=1) != result for entry, result in pairs):
            return f"{stage.label} draws random numbers, so a resumed run would differ. Remove its random=False."
    return None


def find_hidden_state(last: Stage) -> str | None:
    """In words, the first stage whose state a resume by position would lose, so that other records would come.

    The functions are called in a fork, and stay as they are here. State that shows in no result passes, as a cache
    does, and so does a generator that only alters values.
    """
    if is_stateful(last) or not any(isinstance(stage, Calling) for stage in last.walk()):
        return None
    return run_in_fork(lambda: _hidden_state(last))


def _hidden_state(last: Stage) -> str | None:
    """This changes the chain, its functions and the process."""
    for output in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), output)
    for stage in last.walk():
        if isinstance(stage, (Shuffle, Sort)):
            stage.capacity = 1  # Filling it would take as long as the resume.
        elif isinstance(stage, Calling) and _depends_on_earlier_items(stage):
            return (
                f"{stage.label} gives another result when it sees an item again, so it keeps state that no checkpoint "
                f"holds. {stage.remedy_for_state} It then resumes by a replay of the pass. If its only state is a "
                "random generator, it can draw from the global ones instead"
            )
    return None


def _depends_on_earlier_items(stage: Calling) -> bool:
    entries = _first_entries(stage.input, _ITEMS_ON_RESUMING, _SECONDS_ON_RESUMING)
    if not entries or not _can_be_copied(entries[0][1]):
        return False
    # Twice in a row, for a function that compares each item with the one before.
    calls = ((_tried(stage, entry), _tried(stage, entry)) for entry in entries)
    first, second = zip(*_for_a_while(calls, _SECONDS_ON_RESUMING), strict=True)
    third = [_tried(stage, entry) for entry in entries[: len(first)]]
    # A first call may fail only because the fork has lost its connections, and the next one make a new one.
    tries = [each for each in zip(first, second, third, strict=True) if each[0] is not None]
    if any(len({len(outputs or ()) for outputs in each}) > 1 for each in tries):
        return True
    # A function that blanks what it has seen settles after one call, which an augmentation doesn't.
    return list(second) == third and sum(a != b for a, b, _ in tries) >= _REMEMBERED


def _tried(stage: Calling, entry: Entry) -> list[int] | None:
    try:
        return _outputs(stage, entry, seed=0)
    except Exception:  # The run may pass over this item, and the others still tell.
        return None


def _first_entries(stage: Stage, most: int, seconds: float) -> list[Entry]:
    lane = Lane(0, 1, DataRank(), pass_index=0, salt=0, deals=0, seeder=Seeder(borrows=False))
    return list(_for_a_while(islice(stage.read(lane, Notes({})), most), seconds))


def _for_a_while(items: Any, seconds: float) -> Iterator[Any]:
    """Enough items to judge by, however slow they are, and more until the time is up."""
    deadline = None
    for count, item in enumerate(items, 1):
        yield item
        deadline = deadline or monotonic() + seconds
        if count >= 2 * _REMEMBERED and monotonic() > deadline:
            return


def _outputs(stage: Calling, entry: Entry, seed: int) -> list[int]:
    """A fingerprint of each item that the stage makes of this one."""
    key, item = entry
    random_state.seed(random_state.derive(seed, key))
    result = stage.function(copy.deepcopy(item))  # It may change its argument.
    if isinstance(stage, FlatMap):
        return [digest(output) for output in islice(result, _OUTPUTS)]
    if isinstance(stage, Filter):
        return [0] if result else []
    return [digest(result)]


def _can_be_copied(item: Any) -> bool:
    """An open file or a generator can't, and would be spent by the first call."""
    try:
        copy.deepcopy(item)
    except (TypeError, RuntimeError):
        return False
    return True
