"""What a stage must do so that a chain can resume by position.

Each item travels with a key: a few numbers from which the stages before can make that item again, such as a
record's file and offset. A stage that holds items back notes their keys, never the items. To resume, it has its
input rebuild just those. A key means the same to every reader, so held items can be dealt to other readers too.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from xltrain._utils.random_state import derive
from xltrain.data.scope import DataRank
from xltrain.data.stages._notes import Notes, State
from xltrain.data.stages._seeding import Seeder
from xltrain.data.stages._skipping import Origin, Skips
from xltrain.errors import DataError

T = TypeVar("T")
Key = Any
Entry = tuple[Key, Any]
"""An item, after its key."""


@dataclass(frozen=True)
class Lane:
    """One reader's pass over a stage. A reader is one worker of one process, or a process without workers."""

    reader: int
    readers: int
    share: DataRank
    pass_index: int | None
    """None where nobody calls `set_epoch`."""
    salt: int
    """Tells such passes apart. Readers needn't agree on it, so it never decides who reads what."""
    deals: int
    """How often this pass has been dealt to other readers."""
    seeder: Seeder
    parts: tuple[int, ...] = ()
    """Which part of each `mix` after it the stage belongs to."""
    rounds: tuple[int, ...] = ()
    """Which round each `repeat` after it is in."""
    evens_rounds: bool = True
    """Whether files are divided by size before a `repeat`. A pass that an earlier release began goes by their count."""
    skips: Skips = field(default_factory=Skips)

    @property
    def turn(self) -> int:
        """Which part of the data is this reader's. It moves on each round, so that none is left with an empty one."""
        return (self.reader + sum(self.rounds)) % self.readers

    def in_part(self, part: int) -> Lane:
        return replace(self, parts=(*self.parts, part))

    def in_round(self, number: int) -> Lane:
        return replace(self, rounds=(*self.rounds, number))

    def division_seed(self, stage: Stage) -> int:
        """The same for all readers and rounds of a pass."""
        return derive(self.share.seed, self.pass_index or 0, self.parts, stage.seed)

    def shared_seed(self, stage: Stage) -> int:
        """The same for all readers of a round."""
        return derive(self.division_seed(stage), self.salt, self.rounds)

    def own_seed(self, stage: Stage) -> int:
        return derive(self.shared_seed(stage), self.reader, self.readers, self.deals)


class Stage:
    """One link of a chain. It holds settings only, so one stage can serve many chains and readers at once."""

    inputs: tuple[Stage, ...] = ()
    seed = 0
    divides_itself = True
    endless = False
    seekable = True
    """Whether all of its data comes from `records` or from `source(seek=True)`."""
    random = False
    """Whether it seeds the global generators, for a function that may draw from them."""
    tokens_per_item: int | None = None
    """How many tokens each item has room for, if it is packed."""

    def read(self, lane: Lane, notes: Notes) -> Iterator[Entry]:
        """The rest of the pass, from the position in `notes.saved`."""
        raise NotImplementedError

    def rebuild(self, lane: Lane, keys: Sequence[Key]) -> list[Any]:
        """The items that `read` gave with these keys, to whichever reader."""
        raise NotImplementedError

    def reshard(self, lane: Lane, states: Sequence[State | None], readers: int) -> list[State]:
        """States for that many new readers, who read what the old ones had left. None is one with nothing left."""
        raise NotImplementedError

    def seed_key(self, key: Key) -> object:
        """The key without what depends on how a file is stored. It seeds the functions that get the item."""
        return key

    def origin(self, key: Key) -> Origin | None:
        """The record of a file that the item was made from, if there is exactly one."""
        return None

    def count_corpora(self, key: Key, corpus: str, amount: int, counts: Counter[str]) -> None:
        """Add the item to the `mix` part that it came from, whose name begins with `corpus`.

        It counts for `amount`, unless it is made of several samples or of packed tokens, which then count instead.
        """
        counts[corpus] += amount

    def describe(self) -> str:
        """All that a saved position depends on."""
        return type(self).__name__

    def order_settings(self) -> object:
        """The settings that a position outlasts, though they change which items come next."""
        return None

    def set_epoch(self, pass_index: int) -> None:
        for stage in self.inputs:
            stage.set_epoch(pass_index)

    def walk(self) -> Iterator[Stage]:
        """This stage, after all those before it."""
        for stage in self.inputs:
            yield from stage.walk()
        yield self


class Link(Stage):
    """A stage with one input. Unless it says otherwise, it has no state and passes keys on as they are."""

    def __init__(self, before: Stage) -> None:
        self.input = before
        self.inputs = (before,)
        self.seed = before.seed + 1
        self.divides_itself = before.divides_itself
        self.endless = before.endless
        self.seekable = before.seekable
        self.tokens_per_item = before.tokens_per_item

    def rebuild(self, lane: Lane, keys: Sequence[Key]) -> list[Any]:
        return self.input.rebuild(lane, keys)

    def reshard(self, lane: Lane, states: Sequence[State | None], readers: int) -> list[State]:
        return self.input.reshard(lane, states, readers)

    def seed_key(self, key: Key) -> object:
        return self.input.seed_key(key)

    def origin(self, key: Key) -> Origin | None:
        return self.input.origin(key)

    def count_corpora(self, key: Key, corpus: str, amount: int, counts: Counter[str]) -> None:
        self.input.count_corpora(key, corpus, amount, counts)


class Holder(Link):
    """A stage that holds items back. On a resume they become a backlog, which it takes in before its input.

    A held item is noted as its key, and how much of it has been given out already.
    """

    capacity = 16
    """How many items of the backlog are rebuilt at a time."""

    def held(self, state: State) -> Sequence[tuple[Key, int]]:
        return state.get("held", ())

    def reshard(self, lane: Lane, states: Sequence[State | None], readers: int) -> list[State]:
        inputs = self.input.reshard(lane, states_of("input", states), readers)
        backlog = [each for state in states if state is not None for each in self._backlog(state)]
        return [{"input": state, "backlog": own} for state, own in zip(inputs, cut(backlog, readers), strict=True)]

    def _backlog(self, state: State) -> list[tuple[Key, int]]:
        return [*self.held(state), *state.get("backlog", ())[state.get("taken", 0) :]]

    def _begun(self, notes: Notes) -> dict[Key, int]:
        """How much has been given out of each item of the backlog."""
        return dict(self._backlog(notes.saved))

    def _take_in(self, lane: Lane, notes: Notes) -> Iterator[Entry]:
        """The backlog and then the input. The caller must note what it holds before it yields anything."""
        entries = self.input.read(lane, notes.of_input())
        backlog = self._backlog(notes.saved)
        if not backlog:
            return entries
        return self._backlog_first(lane, notes.written, backlog, entries)

    def _backlog_first(
        self, lane: Lane, written: State, backlog: list[tuple[Key, int]], entries: Iterator[Entry]
    ) -> Iterator[Entry]:
        written["backlog"] = backlog
        for start in range(0, len(backlog), self.capacity):
            keys = [key for key, _ in backlog[start : start + self.capacity]]
            items = self.input.rebuild(lane, keys)[::-1]
            for taken, key in enumerate(keys, start + 1):
                written["taken"] = taken
                if taken == len(backlog):
                    written.update(backlog=(), taken=0)
                yield key, items.pop()
        yield from entries


def states_of(name: Any, states: Sequence[State | None]) -> list[State | None]:
    """Each reader's state of one input."""
    return [None if state is None else state.get(name, {}) for state in states]


def cut(items: Sequence[T], count: int) -> list[Sequence[T]]:
    """`count` stretches whose lengths differ by at most one."""
    return [items[len(items) * part // count : len(items) * (part + 1) // count] for part in range(count)]


def rebuilt_once(stage: Stage, lane: Lane, keys: Sequence[Key]) -> dict[Key, Any]:
    """The items by key, where a key may come several times."""
    distinct = list(dict.fromkeys(keys))
    return dict(zip(distinct, stage.rebuild(lane, distinct), strict=True))


def changed_item(stage: str) -> DataError:
    return DataError(
        f"On resuming, an item in {stage}() is shorter than it was when the position was saved. The data or a function "
        "has changed, or a function keeps state (give it stateful=True) or is random in spite of random=False."
    )
