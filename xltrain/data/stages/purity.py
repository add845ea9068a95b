"""Tests whether a chain's functions are pure: a resume by position calls them again, and needs the same results.

`find_impure_function` is the thorough test of `mode=check`, and gives a warning. `find_hidden_state` is the quick one
before each resume by position, and refuses it. Both try a function on the chain's first items: at least `_MIN_ITEMS`,
and more while a time limit allows. So the clock can decide whether state that shows only later is found. It decides
nothing about which items a chain yields.
"""

from __future__ import annotations

import copy
import os
import random
from collections.abc import Iterable, Iterator
from itertools import islice
from time import monotonic
from typing import Any, TypeVar

from xltrain._utils import random_state
from xltrain._utils.digests import digest
from xltrain.data.scope import DataRank
from xltrain.data.stages.buffers import Shuffle, Sort
from xltrain.data.stages.functions import Filter, FlatMap, FunctionStage, is_stateful
from xltrain.data.stages.seeding import Seeder
from xltrain.data.stages.stage import Entry, ReadContext, Stage, StageState
from xltrain.data.subprocesses import run_in_fork

T = TypeVar("T")

_CHECK_ITEMS, _CHECK_SECONDS = 2000, 1.0
_RESUME_ITEMS, _RESUME_SECONDS = 200, 0.05
_MAX_OUTPUTS = 100
"""How many of a `flat_map`'s outputs are compared for each item."""
_MIN_CHANGED = 10
"""A random function changes that many results on a second call, and none on a third, once in 3**10 tries at most."""
_MIN_ITEMS = 2 * _MIN_CHANGED


def find_impure_function(last: Stage) -> str | None:
    """A message about the first stage whose function gives another result when it sees an item again, if any.

    The chain must not have been read yet: a filter of duplicates that has seen everything looks pure.
    """
    for stage in last.walk():
        if not isinstance(stage, FunctionStage):
            continue
        entries = _first_inputs(stage, _CHECK_ITEMS, _CHECK_SECONDS)
        # The global RNGs are seeded for each call, so only what the function itself keeps can differ.
        first = [_output_digests(stage, entry, seed=0) for entry in _time_limited(entries, _CHECK_SECONDS)]
        pairs = list(zip(entries, first, strict=False))
        random.Random(0).shuffle(pairs)  # In any regular order, some counter would give the same results again.
        if any(_output_digests(stage, entry, seed=0) != result for entry, result in pairs):
            return (
                f"{stage.label} gives another result when it sees an item again, so it keeps state or has a generator "
                f"of its own, and a resume by position would go wrong. {stage.remedy_for_state}"
            )
        if not stage.random and any(_output_digests(stage, entry, seed=1) != result for entry, result in pairs):
            return f"{stage.label} draws random numbers, so a resumed run would differ. Remove its random=False."
    return None


def find_hidden_state(last: Stage) -> str | None:
    """A message about the first stage whose state a resume by position would lose, so that other records would come.

    The functions are called in a fork, and stay untouched here. State that shows in no result passes, such as a
    cache, and so does a private RNG that only alters values.
    """
    if is_stateful(last) or not any(isinstance(stage, FunctionStage) for stage in last.walk()):
        return None
    return run_in_fork(lambda: _find_hidden_state_in_fork(last))


def _find_hidden_state_in_fork(last: Stage) -> str | None:
    """This changes the chain and its functions, and silences the process."""
    for output in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), output)
    for stage in last.walk():
        if isinstance(stage, (Shuffle, Sort)):
            stage.capacity = 1  # Filling the buffer would take as long as the resume.
        elif isinstance(stage, FunctionStage) and _depends_on_earlier_items(stage):
            return (
                f"{stage.label} gives another result when it sees an item again, so it keeps state that no checkpoint "
                f"holds. {stage.remedy_for_state} It then resumes by a replay of the pass. If its only state is a "
                "random generator, it can draw from the global ones instead"
            )
    return None


def _depends_on_earlier_items(stage: FunctionStage) -> bool:
    """Calls the function three times on each item, and compares the results."""
    entries = _first_inputs(stage, _RESUME_ITEMS, _RESUME_SECONDS)
    if not entries:
        return False
    # Twice in a row, for a function that compares each item with the one before.
    calls = ((_try_digests(stage, entry), _try_digests(stage, entry)) for entry in entries)
    first, second = zip(*_time_limited(calls, _RESUME_SECONDS), strict=True)
    third = [_try_digests(stage, entry) for entry in entries[: len(first)]]
    # A first call may fail only because the fork has lost its connections, and the next one open a new one.
    tries = [each for each in zip(first, second, third, strict=True) if each[0] is not None]
    if any(len({len(outputs or ()) for outputs in each}) > 1 for each in tries):
        return True
    # A function that blanks what it has seen is stable after one call, which an augmentation isn't.
    return list(second) == third and sum(a != b for a, b, _ in tries) >= _MIN_CHANGED


def _first_inputs(stage: FunctionStage, max_items: int, seconds: float) -> list[Entry]:
    """The first entries that the stage gets; none if they can't be copied, such as open files or generators."""
    context = ReadContext(0, 1, DataRank(), pass_index=0, seeder=Seeder(restore_rng=False))
    entries = list(_time_limited(islice(stage.input.read(context, StageState({})), max_items), seconds))
    return entries if entries and _can_be_copied(entries[0][1]) else []


def _time_limited(items: Iterable[T], seconds: float) -> Iterator[T]:
    """At least `_MIN_ITEMS` items, however slow they are, and more until `seconds` after the first."""
    deadline = None
    for count, item in enumerate(items, 1):
        yield item
        deadline = deadline or monotonic() + seconds
        if count >= _MIN_ITEMS and monotonic() > deadline:
            return


def _output_digests(stage: FunctionStage, entry: Entry, seed: int) -> list[int]:
    """A digest of each item that the stage makes of this one."""
    key, item = entry
    random_state.seed(random_state.derive(seed, key))
    result = stage.function(copy.deepcopy(item))  # It may change its argument.
    if isinstance(stage, FlatMap):
        return [digest(output) for output in islice(result, _MAX_OUTPUTS)]
    if isinstance(stage, Filter):
        return [0] if result else []
    return [digest(result)]


def _try_digests(stage: FunctionStage, entry: Entry) -> list[int] | None:
    try:
        return _output_digests(stage, entry, seed=0)
    except Exception:  # The run may skip this item, and the others are enough to judge by.
        return None


def _can_be_copied(item: Any) -> bool:
    try:
        copy.deepcopy(item)
    except (TypeError, RuntimeError):
        return False
    return True
