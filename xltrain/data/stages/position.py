"""A reader's position in a pass: what a checkpoint stores of a chain, and how it is kept up to date.

A `Cursor` runs the chain, often in a DataLoader worker, and reports a small `PositionDelta` with each batch. Whoever
consumes the batch applies the delta to the `Position`. So the position follows what was used, not what was prefetched.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from xltrain.data.scope import DataRank
from xltrain.data.stages.functions import is_stateful
from xltrain.data.stages.seeding import Seeder
from xltrain.data.stages.stage import Entry, ReadContext, Stage, StageState, StateDelta, StateDict, copy_state
from xltrain.errors import ConfigError

_FORMAT = 1
_STORED_NAMES = {"reshards": "deals", "balance_by_size": "evens_rounds", "yielded": "given"}
"""The fields of `Position` that a checkpoint stores under another name."""

PositionDelta = tuple[int, StateDelta]
"""How many items a reader has yielded by now, and what its stages have written since the last delta."""


@dataclass
class Position:
    """Where one reader stands. Fields that `ReadContext` has too are explained there."""

    chain: str
    """The chain's `signature`."""
    reader: int
    readers: int
    seed: int
    """The engine's seed when the pass began."""
    pass_index: int | None
    salt: int = 0
    reshards: int = 0
    balance_by_size: bool = True
    yielded: int = 0
    """How many items the reader has yielded since the pass began or was resharded."""
    stages: StateDict = field(default_factory=dict)
    """The last stage's state, with those of the earlier stages nested in it."""

    def advance(self, delta: PositionDelta) -> None:
        """Apply a result of `Cursor.take_delta`. Deltas must be applied in order."""
        self.yielded, changes = delta
        _apply_delta(self.stages, changes)

    def context(self, data_rank: DataRank, seeder: Seeder) -> ReadContext:
        """The context in which the stages continue from this position."""
        return ReadContext(
            self.reader,
            self.readers,
            replace(data_rank, seed=self.seed),
            self.pass_index,
            seeder,
            salt=self.salt,
            reshards=self.reshards,
            balance_by_size=self.balance_by_size,
        )

    def to_dict(self) -> dict[str, Any]:
        """Only numbers and strings. `stages` becomes JSON, which is far quicker to gather and save than its tuples."""
        fields = {_STORED_NAMES.get(name, name): value for name, value in vars(self).items()}
        return {**fields, "format": _FORMAT, "stages": json.dumps(self.stages, separators=(",", ":"))}

    @classmethod
    def from_dict(cls, saved: Any) -> Position:
        if not isinstance(saved, Mapping) or saved.get("format") != _FORMAT or "stages" not in saved:
            raise ConfigError(f"{saved!r:.80} is not a stream's position. Pass what its state_dict() gave.")
        fields = {name: value for name, value in saved.items() if name not in ("format", "manifest")}
        fields.update({name: fields.pop(stored) for name, stored in _STORED_NAMES.items() if stored in fields})
        fields.setdefault("balance_by_size", False)  # Releases that didn't store it sharded files by count.
        fields["stages"] = json.loads(saved["stages"], object_pairs_hook=_state_from_json)
        return cls(**fields)


class Cursor:
    """Runs a chain for one reader from `start`, which it does not change, and tracks how far it has come.

    With `restore_rng`, the global RNGs are put back before each item is yielded, for a caller that draws from them.
    """

    def __init__(self, last: Stage, start: Position, data_rank: DataRank, restore_rng: bool) -> None:
        stateful = is_stateful(last)
        self.context = start.context(data_rank, Seeder(restore_rng, may_call_twice=last.seekable and not stateful))
        self.is_between_items = True
        """False while an item is being made, and after that has failed: the state then lacks what was read for it."""
        self._last = last
        self._yielded = start.yielded
        # A stateful function must see all items again, so such a chain starts over and drops what it had yielded.
        self._to_skip = start.yielded if stateful else 0
        # A copy, since the caller advances `start` while stages that have not begun still need it.
        self._state = StageState({} if stateful else copy_state(start.stages))
        self.context.skip_counters.attach(self._state.saved, self._state.updates)

    def entries(self) -> Iterator[Entry]:
        seeder, skip = self.context.seeder, self._to_skip
        try:
            self.is_between_items = False
            for entry in self._last.read(self.context, self._state):
                if skip:
                    skip -= 1
                    continue
                if seeder.callers_state is not None:
                    seeder.restore()
                self._yielded += 1
                self.is_between_items = True
                yield entry
                self.is_between_items = False
            self.is_between_items = True
        finally:
            seeder.restore()

    def take_delta(self) -> PositionDelta:
        """How the position has changed since the last call."""
        return self._yielded, self._state.take_delta()


def signature(last: Stage) -> str:
    """Equal for chains in which a position means the same. Weights, buffer sizes and batch sizes may differ."""
    return " ".join(stage.describe() for stage in last.walk())


def reshard(last: Stage, positions: Sequence[Position], readers: int) -> list[Position]:
    """Positions for that many readers, who together read all that the old ones had left. Both lists are by reader."""
    first = positions[0]
    context = first.context(DataRank(), Seeder(restore_rng=False))
    states = last.reshard(context, [position.stages for position in positions], readers)
    return [
        replace(first, reader=reader, readers=readers, reshards=first.reshards + 1, yielded=0, stages=stages)
        for reader, stages in enumerate(states)
    ]


def _apply_delta(state: StateDict, delta: StateDelta) -> None:
    updates, inputs = delta
    state.update(updates)
    for name, inner in inputs.items():
        _apply_delta(state.setdefault(name, {}), inner)


def _state_from_json(pairs: list[tuple[str, Any]]) -> StateDict:
    """Undo what JSON does to a state: it turns int names into strings, and tuples into lists."""
    state: StateDict = {}
    for name, value in pairs:
        state[int(name) if name.isdigit() else name] = _as_tuples(value)
    return state


def _as_tuples(value: Any) -> Any:
    if type(value) is list:
        return tuple([_as_tuples(each) for each in value])
    return value
