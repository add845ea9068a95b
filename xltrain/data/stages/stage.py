"""The base classes of the stages, and the protocol by which a chain resumes without reading its data again.

A stage holds only settings. Its `read` is a generator that reads its input's generator, and three ideas make it
resumable:

- **Keys.** Each item travels with a key: a few numbers from which the earlier stages can `rebuild` it, such as a
  record's file and byte offset. A stage with a buffer saves the keys of what it buffers, never the items.
- **State.** Before it yields an item, a stage writes what has changed to its `StageState`. The state of
  `records(...).shuffle(2)` after one item is, for instance:

      {"filled": 2, "drawn": 1, 0: (key, 0), 1: (key, -1), "input": {"last": key}}

- **Resharding.** A key means the same to every reader, so `reshard` can split what N readers had left among M.

The names in a state, the layout of keys, the stages' class names and all seeds are stored in checkpoints or decide the
sample order. None of them may change.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from torch.utils.data import get_worker_info

from xltrain._utils.random_state import derive
from xltrain.data.scope import DataRank
from xltrain.data.stages.bad_records import RecordOrigin, SkipCounters
from xltrain.data.stages.seeding import Seeder
from xltrain.errors import DataError

T = TypeVar("T")
Key = Any
"""Numbers and nested tuples of numbers. Each stage's docstring gives its layout."""
Entry = tuple[Key, Any]
"""A key and its item."""
StateDict = dict[Any, Any]
"""A stage's counters and keys by name, and the state of each of its inputs. An empty one is the start of a pass."""
StateDelta = tuple[StateDict, dict[Any, Any]]
"""The entries that a stage has written, and the `StateDelta` of each of its inputs."""


class Stage:
    """One step of a chain. It holds only settings, so one stage can serve many chains and readers at once."""

    inputs: tuple[Stage, ...] = ()
    seed = 0
    self_sharding = True
    """Whether each reader gets only its own shard of the data."""
    endless = False
    """Whether it never ends, as after a `repeat()` without a count."""
    seekable = True
    """Whether its items can be rebuilt from their keys: all its data comes from `records` or `source(seek=True)`."""
    random = False
    """Whether it seeds the global RNGs, for a user's function that may draw from them."""
    tokens_per_item: int | None = None
    """How many tokens each item has room for, if it is packed."""

    def read(self, context: ReadContext, state: StageState) -> Iterator[Entry]:
        """The rest of the pass, from `state.saved` on."""
        raise NotImplementedError

    def rebuild(self, context: ReadContext, keys: Sequence[Key]) -> list[Any]:
        """The items that `read` yielded with these keys, on whichever reader."""
        raise NotImplementedError

    def reshard(self, context: ReadContext, states: Sequence[StateDict | None], readers: int) -> list[StateDict]:
        """States for that many new readers, who read what the old ones had left. None stands for a finished reader."""
        raise NotImplementedError

    def seed_key(self, key: Key) -> object:
        """What seeds the functions that get this item: its key, without what depends on how a file is stored."""
        return key

    def origin(self, key: Key) -> RecordOrigin | None:
        """The record that the item was made from, if it is exactly one record of a file. For error messages."""
        return None

    def count_corpora(self, key: Key, corpus: str, amount: int, counts: Counter[str]) -> None:
        """Add the item to the count of the `mix` part that it came from, whose name begins with `corpus`.

        It counts as `amount`, unless it consists of several samples or of packed tokens, which then count instead.
        """
        counts[corpus] += amount

    def describe(self) -> str:
        """The settings that must stay the same for a saved state to be valid. The text is stored in checkpoints."""
        return type(self).__name__

    def order_settings(self) -> object:
        """The settings that may change on a resume, but alter the order. A hash of their `repr` is stored."""
        return None

    def set_epoch(self, pass_index: int) -> None:
        for stage in self.inputs:
            stage.set_epoch(pass_index)

    def walk(self) -> Iterator[Stage]:
        """All stages of the chain, each after its inputs."""
        for stage in self.inputs:
            yield from stage.walk()
        yield self


class Transform(Stage):
    """A stage with one input. By default it has no state of its own, and its keys are those of its input."""

    def __init__(self, input: Stage) -> None:
        self.input = input
        self.inputs = (input,)
        self.seed = input.seed + 1
        self.self_sharding = input.self_sharding
        self.endless = input.endless
        self.seekable = input.seekable
        self.tokens_per_item = input.tokens_per_item

    def rebuild(self, context: ReadContext, keys: Sequence[Key]) -> list[Any]:
        return self.input.rebuild(context, keys)

    def reshard(self, context: ReadContext, states: Sequence[StateDict | None], readers: int) -> list[StateDict]:
        return self.input.reshard(context, states, readers)

    def seed_key(self, key: Key) -> object:
        return self.input.seed_key(key)

    def origin(self, key: Key) -> RecordOrigin | None:
        return self.input.origin(key)

    def count_corpora(self, key: Key, corpus: str, amount: int, counts: Counter[str]) -> None:
        self.input.count_corpora(key, corpus, amount, counts)


class BufferedTransform(Transform):
    """A stage that has read items which it has not yet yielded, or has yielded only in part.

    On a resume these items are the *backlog*: they are rebuilt from their keys, and read again ahead of the input.
    Each is saved as `(key, consumed)`, where `consumed` counts its outputs or tokens that have been yielded.

    State: the input's under "input"; the buffered items under "held", unless `buffered` is overridden; and, until it
    has been read again, the "backlog" and how much of it is "taken".
    """

    capacity = 16
    """How many items of the backlog are rebuilt at a time. For `shuffle` and `sort`, it is the buffer's size."""

    def buffered(self, saved: StateDict) -> Sequence[tuple[Key, int]]:
        return saved.get("held", ())

    def reshard(self, context: ReadContext, states: Sequence[StateDict | None], readers: int) -> list[StateDict]:
        inputs = self.input.reshard(context, input_states("input", states), readers)
        backlog = [each for saved in states if saved is not None for each in self._backlog(saved)]
        parts = split_evenly(backlog, readers)
        return [{"input": saved, "backlog": part} for saved, part in zip(inputs, parts, strict=True)]

    def _backlog(self, saved: StateDict) -> list[tuple[Key, int]]:
        return [*self.buffered(saved), *saved.get("backlog", ())[saved.get("taken", 0) :]]

    def _read_input(self, context: ReadContext, state: StageState) -> Iterator[Entry]:
        """The backlog and then the input. The caller must save what it buffers before it yields anything."""
        entries = self.input.read(context, state.for_input())
        backlog = self._backlog(state.saved)
        if not backlog:
            return entries
        return self._backlog_first(context, state.updates, backlog, entries)

    def _backlog_first(
        self, context: ReadContext, updates: StateDict, backlog: list[tuple[Key, int]], entries: Iterator[Entry]
    ) -> Iterator[Entry]:
        updates["backlog"] = backlog
        for start in range(0, len(backlog), self.capacity):
            keys = [key for key, _ in backlog[start : start + self.capacity]]
            items = self.input.rebuild(context, keys)[::-1]
            for taken, key in enumerate(keys, start + 1):
                updates["taken"] = taken
                if taken == len(backlog):
                    updates.update(backlog=(), taken=0)
                yield key, items.pop()
        yield from entries

    def _rebuild_inputs(self, context: ReadContext, keys: Iterable[Key]) -> dict[Key, Any]:
        """The input's items by key. A key that comes several times is rebuilt once."""
        distinct = list(dict.fromkeys(keys))
        return dict(zip(distinct, self.input.rebuild(context, distinct), strict=True))


class StageState:
    """One stage's state during a pass: it starts from `saved`, and writes to `updates` before each yield.

    Only the updates travel with a batch from a worker to the main process, so that tracking the position costs the
    same for any size of buffer. Values are replaced, never changed in place, since copies of the state share them.
    """

    def __init__(self, saved: StateDict) -> None:
        self.saved = saved
        self.updates: StateDict = {}
        self._inputs: dict[Any, StageState] = {}

    def for_input(self, name: Any = "input") -> StageState:
        """The state of an input, which continues from what was saved under `name`."""
        self._inputs[name] = StageState(self.saved.get(name, {}))
        return self._inputs[name]

    def restart_input(self, saved: StateDict) -> StageState:
        """The state of an input that drops its progress, and starts again from `saved`."""
        self.updates["input"] = copy_state(saved)
        self._inputs["input"] = StageState(saved)
        return self._inputs["input"]

    def take_delta(self) -> StateDelta:
        """What this stage and its inputs have written since the last call."""
        updates = self.updates.copy()
        self.updates.clear()
        return updates, {name: state.take_delta() for name, state in self._inputs.items()}


@dataclass(frozen=True)
class ReadContext:
    """Who reads a stage, and in which pass. Every seed of a chain is derived from this."""

    reader: int
    readers: int
    data_rank: DataRank
    pass_index: int | None
    """None if nobody calls `set_epoch`."""
    seeder: Seeder
    salt: int = 0
    """Makes passes without an index differ. Readers needn't agree on it, so it never decides who reads what."""
    reshards: int = 0
    """How often this pass has been resharded."""
    balance_by_size: bool = True
    """Whether the files before a `repeat` are sharded by size. A pass that an earlier release began goes by count."""
    parts: tuple[int, ...] = ()
    """For each later `mix`, the part that the stage belongs to."""
    rounds: tuple[int, ...] = ()
    """For each later `repeat`, the round that it is in."""
    skip_counters: SkipCounters = field(default_factory=SkipCounters)

    @property
    def shard(self) -> int:
        """Which shard of the data is this reader's. It rotates each round, so that no reader keeps an empty one."""
        return (self.reader + sum(self.rounds)) % self.readers

    def in_part(self, part: int) -> ReadContext:
        return replace(self, parts=(*self.parts, part))

    def in_round(self, number: int) -> ReadContext:
        return replace(self, rounds=(*self.rounds, number))

    def sharding_seed(self, stage: Stage) -> int:
        """The same for all readers and rounds of a pass, so it may decide who reads what."""
        return derive(self.data_rank.seed, self.pass_index or 0, self.parts, stage.seed)

    def shared_seed(self, stage: Stage) -> int:
        """The same for all readers of a round."""
        return derive(self.sharding_seed(stage), self.salt, self.rounds)

    def reader_seed(self, stage: Stage) -> int:
        """Different for each reader, and after each resharding."""
        return derive(self.shared_seed(stage), self.reader, self.readers, self.reshards)


def current_reader(data_rank: DataRank) -> tuple[int, int]:
    """This reader's index, and the number of readers. Ranks alternate first, so that a few items spread over them."""
    worker = get_worker_info()
    index, workers = (0, 1) if worker is None else (worker.id, worker.num_workers)
    return data_rank.rank + index * data_rank.world_size, workers * data_rank.world_size


def copy_state(state: StateDict) -> StateDict:
    """A copy of the nested dicts, to which deltas can be applied. It shares the keys and lists."""
    return {name: copy_state(value) if type(value) is dict else value for name, value in state.items()}


def input_states(name: Any, states: Sequence[StateDict | None]) -> list[StateDict | None]:
    """Each reader's state of the input that is saved under `name`."""
    return [None if state is None else state.get(name, {}) for state in states]


def split_evenly(items: Sequence[T], count: int) -> list[Sequence[T]]:
    """`count` contiguous slices whose lengths differ by at most one."""
    return [items[len(items) * part // count : len(items) * (part + 1) // count] for part in range(count)]


def group_by_first(pairs: Iterable[tuple[Any, T]]) -> dict[Any, list[T]]:
    """The second members of the pairs, grouped by the first."""
    groups: dict[Any, list[T]] = {}
    for first, second in pairs:
        groups.setdefault(first, []).append(second)
    return groups


def changed_item_error(method: str) -> DataError:
    return DataError(
        f"On resuming, an item in {method}() is shorter than it was when the position was saved. The data or a "
        "function has changed, or a function keeps state (give it stateful=True) or is random in spite of random=False."
    )
