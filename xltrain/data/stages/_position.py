"""A reader's position in a pass: how it is followed, saved, and dealt to other readers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from xltrain.data.scope import DataRank
from xltrain.data.stages import _notes
from xltrain.data.stages._functions import Calling
from xltrain.data.stages._seeding import Seeder
from xltrain.data.stages._stage import Entry, Lane, Stage
from xltrain.errors import ConfigError

_FORMAT = 1

PositionDelta = tuple[int, _notes.Changes]
"""How many items a reader has given by now, and what its stages have noted meanwhile."""


@dataclass
class Position:
    """Where one reader stands. The fields that `Lane` has too mean the same there."""

    chain: str
    """The chain's `signature`."""
    reader: int
    readers: int
    seed: int
    pass_index: int | None
    salt: int = 0
    deals: int = 0
    evens_rounds: bool = True
    given: int = 0
    """How many items the reader has given out since the pass began or was dealt."""
    stages: _notes.State = field(default_factory=dict)

    def advance(self, move: PositionDelta) -> None:
        """Take in what `Cursor.take_delta` gave, in the order in which it did."""
        self.given, changes = move
        _notes.apply(self.stages, changes)

    def to_dict(self) -> dict[str, Any]:
        """Numbers and strings only."""
        return {**vars(self), "format": _FORMAT, "stages": _notes.to_text(self.stages)}

    @classmethod
    def from_dict(cls, saved: Any) -> Position:
        if not isinstance(saved, Mapping) or saved.get("format") != _FORMAT or "stages" not in saved:
            raise ConfigError(f"{saved!r:.80} is not a stream's position. Pass what its state_dict() gave.")
        fields = {name: value for name, value in saved.items() if name not in ("format", "manifest")}
        return cls(**{"evens_rounds": False, **fields, "stages": _notes.from_text(saved["stages"])})

    def lane(self, share: DataRank, seeder: Seeder) -> Lane:
        share = replace(share, seed=self.seed)
        lane = Lane(self.reader, self.readers, share, self.pass_index, self.salt, self.deals, seeder)
        return replace(lane, evens_rounds=self.evens_rounds)


class Cursor:
    """One reader on its way through a pass, from `start`, which it leaves as it is."""

    def __init__(self, last: Stage, start: Position, share: DataRank, restore_rng: bool) -> None:
        self.context = start.lane(share, Seeder(restore_rng, last.seekable and not is_stateful(last)))
        self.given = start.given
        self.is_between_items = True
        """False while an item is being made, and after that has failed: the notes then leave out what it has taken."""
        self._last = last
        if is_stateful(last):
            self._replayed, self._notes = start.given, _notes.Notes({})
        else:
            # A copy, as the caller advances `start` while stages that have not begun still need it.
            self._replayed, self._notes = 0, _notes.Notes(_notes.copy_state(start.stages))
        self.context.skips.keep_in(self._notes)

    def entries(self) -> Iterator[Entry]:
        seeder, skip = self.context.seeder, self._replayed
        try:
            self.is_between_items = False
            for entry in self._last.read(self.context, self._notes):
                if skip:
                    skip -= 1
                    continue
                if seeder.borrowed is not None:
                    seeder.give_back()
                self.given += 1
                self.is_between_items = True
                yield entry
                self.is_between_items = False
            self.is_between_items = True
        finally:
            seeder.give_back()

    def take_delta(self) -> PositionDelta:
        """How the position has moved since the last call."""
        return self.given, self._notes.take_changes()


def signature(last: Stage) -> str:
    """Equal for chains in which a position means the same. Weights, buffers and batch sizes may differ."""
    return " ".join(stage.describe() for stage in last.walk())


def is_stateful(last: Stage) -> bool:
    return any(isinstance(stage, Calling) and stage.stateful for stage in last.walk())


def reshard(last: Stage, positions: Sequence[Position], readers: int) -> list[Position]:
    """Positions for that many readers, who between them read all that these had left. `positions` is by reader."""
    first = positions[0]
    states = last.reshard(first.lane(DataRank(), Seeder(False)), [position.stages for position in positions], readers)
    return [
        replace(first, reader=reader, readers=readers, deals=first.deals + 1, given=0, stages=stages)
        for reader, stages in enumerate(states)
    ]
