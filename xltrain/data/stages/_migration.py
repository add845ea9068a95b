"""Carries saved positions over to a chain whose files, corpora, filters or row length have changed.

The old chain's positions are dealt first, which spells out what is left to read and puts all held items in backlogs.
Then each stage renumbers its state and its keys. For the rest of the pass the stages keep their old seeds, and files
and corpora keep their old numbers as aliases, so that a held item is made again with the same random draws.
"""

from __future__ import annotations

import copy
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from xltrain._utils.random_state import derive
from xltrain.data.scope import DataRank
from xltrain.data.stages import _formats
from xltrain.data.stages._buffers import Batch
from xltrain.data.stages._functions import Filter, FlatMap
from xltrain.data.stages._manifest import (
    NO_MANIFEST,
    Manifest,
    decoded,
    file_names,
    listings_of,
    manifest_of,
    pair_files,
    pair_parts,
)
from xltrain.data.stages._mixing import Mix, Repeat
from xltrain.data.stages._notes import State
from xltrain.data.stages._packing import Pack
from xltrain.data.stages._position import Position, is_stateful, reshard, signature
from xltrain.data.stages._seeding import Seeder
from xltrain.data.stages._seekable import Records
from xltrain.data.stages._shards import own_pieces
from xltrain.data.stages._stage import Holder, Key, Lane, Link, Stage
from xltrain.errors import ConfigError

_MOST_NAMES = 20


class MigrationError(Exception):
    """A change that a position cannot be carried over."""


class Migration:
    """From the chain in a `saved` manifest to the one that ends in `last`. Building it reads no file."""

    def __init__(self, saved: str, last: Stage) -> None:
        self._report, self._signature = _Report(), signature(last)
        self._root = _match(decoded(saved), last, _Context(self._report))
        self._report.check()
        self.last = self._root.stage
        """The chain that reads the rest of the pass."""
        self.changes = self._report.describe()
        """In words. It is empty if the positions hold as they are."""

    def positions(self, saved: Sequence[Position], readers: int, own: Iterable[int], share: DataRank) -> list[Position]:
        """The positions of the `own` ones among that many readers. `saved` has all the old ones, by reader."""
        dealt, seeder, positions = reshard(self._root.before, saved, readers), Seeder(borrows=True), []
        try:
            for position in (dealt[reader] for reader in own):
                stages = self._root.state(position.lane(share, seeder), position.stages)
                positions.append(replace(position, chain=self._signature, stages=stages))
        finally:
            seeder.give_back()
        return positions


def own_position(last: Stage, saved: Any, reader: int, readers: int, share: DataRank) -> tuple[Stage, Position]:
    """The chain for the rest of the pass and a reader's position, from its own saved one or all readers'."""
    given = saved if isinstance(saved, (list, tuple)) and saved else [saved]
    positions = sorted(map(Position.from_dict, given), key=lambda position: position.reader)
    first = positions[0]
    try:
        migration = Migration(given[0]["manifest"], last) if "manifest" in given[0] and not is_stateful(last) else None
        if migration is None and first.chain != signature(last):
            remedy = "" if is_stateful(last) else f". {NO_MANIFEST}"
            raise MigrationError(f"it was taken in {first.chain}, and this stream is {signature(last)}{remedy}")
    except MigrationError as error:
        raise ConfigError(
            f"The saved position is from other files or other stages: {error}. "
            "Build the stream as it was, or start without the position."
        ) from None
    last, changes = (migration.last, migration.changes) if migration else (last, "")
    for position in positions:
        if (position.reader, position.readers) == (reader, readers) and not changes:
            return last, position
    passes = {(position.chain, position.readers, position.pass_index, position.salt) for position in positions}
    if len(passes) > 1 or [position.reader for position in positions] != list(range(first.readers)):
        cause = f"The position is from other files or other stages ({changes}), and" if changes else "The position"
        raise ConfigError(
            f"This is reader {reader} of {readers}. {cause} was saved by reader {first.reader} of "
            f"{first.readers}. Give load_state_dict() the list of all {first.readers} readers' states, from one pass."
        )
    if is_stateful(last):
        raise ConfigError(
            f"A stream with a stateful=True stage resumes only with the {first.readers} readers that it had, "
            f"but now there are {readers}. Go back to that number, or start without the position."
        )
    if migration and changes:
        return last, migration.positions(positions, readers, [reader], share)[0]
    return last, reshard(last, positions, readers)[reader]


@dataclass
class _Report:
    changes: dict[str, list[str]] = field(default_factory=dict)
    """The names that each kind of change applies to."""
    new_files: set[str] = field(default_factory=set)
    lost_files: set[str] = field(default_factory=set)
    keeps_data: bool = False

    def check(self) -> None:
        if moved := self.new_files & self.lost_files:
            raise MigrationError(f"files have gone from one corpus to another: {_listed(sorted(moved))}")
        if not self.keeps_data:
            raise MigrationError(f"none of the data that it had is left ({self.describe()})")

    def describe(self) -> str:
        return "; ".join(f"{change}: {_listed(names)}" for change, names in self.changes.items())


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


@dataclass(frozen=True)
class _Context:
    """What the later stages do with a stage's items."""

    report: _Report
    is_held: bool = False
    is_cut: bool = False
    """Whether `flat_map` or `pack` takes them apart, and counts how much of each it has given out."""
    is_regrouped: bool = False
    """Whether they are grouped before that, so that a change in one shifts the count of the others."""

    def before(self, stage: Stage) -> _Context:
        return _Context(
            self.report,
            self.is_held or isinstance(stage, Holder),
            self.is_cut or isinstance(stage, (FlatMap, Pack)),
            self.is_regrouped or (self.is_cut and isinstance(stage, (Batch, Pack))),
        )

    def note(self, change: str, names: Sequence[str], alters_held: bool = False) -> None:
        if names and alters_held and self.is_regrouped:
            raise MigrationError(
                f"flat_map() or pack() is part of the way through a batch, with {change}: {_listed(names)}"
            )
        if names:
            self.report.changes.setdefault(change, []).extend(names)


class _Kept(NamedTuple):
    """A held item's new key, and whether it comes from a file that has changed."""

    key: Key
    may_differ: bool = False


class _Step:
    """One stage's part of a migration. This one is for a beginning that has not changed."""

    stage: Any
    """Today's stage, with the old seed."""
    before: Stage
    """A stand-in for the old stage, good only for dealing."""

    def __init__(self, saved: Manifest, stage: Stage, context: _Context) -> None:
        if saved["settings"] != stage.describe():
            raise MigrationError(f"{saved['settings']} is now {stage.describe()}")
        self.stage = self.before = stage
        context.report.keeps_data = True

    def state(self, lane: Lane, state: State) -> State:
        """The new state, from one that has just been dealt."""
        return state

    def keys(self, lane: Lane, keys: Sequence[Key]) -> dict[Key, _Kept]:
        """What becomes of held items, by old key. Those that are gone are left out."""
        return {key: _Kept(key) for key in keys}


def _match(saved: Manifest, stage: Stage, context: _Context) -> _Step:
    old_filters, new_filters, old, new = [], [], saved, stage
    while old["kind"] == "Filter":
        old_filters.append(old)
        old = old["inputs"][0]
    while isinstance(new, Filter):
        new_filters.append(new)
        new = new.input
    if isinstance(stage, Mix) and old["kind"] != "Mix":
        return _FirstMixStep(saved, stage, context)
    if saved["kind"] == "Mix" and not isinstance(new, Mix):
        return _MixStep(saved, Mix({"": stage}, [1.0], 0), context)
    if old_filters or new_filters:
        return _match_filters(old_filters[::-1], new_filters[::-1], _match(old, new, context), context)
    if saved["kind"] != type(stage).__name__:
        raise MigrationError(f"its stage {saved['kind']} is now {type(stage).__name__}")
    return next(step for kind, step in _STEPS if isinstance(stage, kind))(saved, stage, context)


def _match_filters(saved: list[Manifest], filters: list[Filter], step: _Step, context: _Context) -> _Step:
    """Filters in a row. They have no state and leave keys alone, so they may come and go."""
    differ, seeds = len(saved) != len(filters), [each["seed"] for each in saved]
    for place, stage in enumerate(filters):
        # A function that is only renamed is no change.
        old = next((each for each in saved if not differ or each["label"] == stage.label), None)
        if old is None:
            context.note("stages added", [stage.label], alters_held=True)
        else:
            saved.remove(old)
        seed = old["seed"] if old else derive(step.stage.seed, seeds, place)
        step = _FilterStep(stage, seed, step, is_in_doubt=differ)
    context.note("stages dropped", [each["label"] for each in saved])
    return step


def _relinked(stage: Any, before: Stage, seed: int) -> Any:
    stage = copy.copy(stage)
    stage.input, stage.inputs, stage.seed = before, (before,), seed
    return stage


class _LinkStep(_Step):
    def __init__(self, saved: Manifest, stage: Stage, context: _Context) -> None:
        self.input = _match(saved["inputs"][0], stage.inputs[0], context.before(stage))
        self.stage = _relinked(stage, self.input.stage, saved["seed"])
        self.before = _relinked(stage, self.input.before, saved["seed"])

    def state(self, lane: Lane, state: State) -> State:
        return self.input.state(lane, state)

    def keys(self, lane: Lane, keys: Sequence[Key]) -> dict[Key, _Kept]:
        return self.input.keys(lane, keys)

    def _rebuilt(self, lane: Lane, kept: Iterable[_Kept]) -> list[tuple[Key, Any]]:
        keys = list(dict.fromkeys(each.key for each in kept))
        return list(zip(keys, self.input.stage.rebuild(lane, keys), strict=True)) if keys else []


class _FilterStep(_LinkStep):
    """Held items that this filter may not have seen as they are now must pass it too."""

    def __init__(self, stage: Filter, seed: int, before: _Step, is_in_doubt: bool) -> None:
        self.input, self._is_in_doubt = before, is_in_doubt
        self.stage, self.before = _relinked(stage, before.stage, seed), before.before

    def keys(self, lane: Lane, keys: Sequence[Key]) -> dict[Key, _Kept]:
        kept = self.input.keys(lane, keys)
        entries = self._rebuilt(lane, (each for each in kept.values() if self._is_in_doubt or each.may_differ))
        refused = {key for key, _ in entries} - {
            key for key, passes in self.stage.results(lane, iter(entries)) if passes
        }
        return {old: each for old, each in kept.items() if each.key not in refused}


class _HolderStep(_LinkStep):
    def state(self, lane: Lane, state: State) -> State:
        kept = self.input.keys(lane, [key for key, _ in state["backlog"]])
        backlog = [(kept[key], given) for key, given in state["backlog"] if key in kept]
        sizes = self._sizes(lane, (each for each, given in backlog if given and each.may_differ))
        return {
            "input": self.input.state(lane, state["input"]),
            "backlog": [(each.key, given) for each, given in backlog if given < sizes.get(each.key, given + 1)],
        }

    def _sizes(self, lane: Lane, kept: Iterable[_Kept]) -> dict[Key, int]:
        """How much there is to give out of each item, if the stage gives out parts."""
        return {}


class _FlatMapStep(_HolderStep):
    def keys(self, lane: Lane, keys: Sequence[Key]) -> dict[Key, _Kept]:
        kept = self.input.keys(lane, [key for key, _ in keys])
        sizes = self._sizes(lane, (each for each in kept.values() if each.may_differ))
        return {
            (key, number): _Kept((kept[key].key, number), kept[key].may_differ)
            for key, number in keys
            if key in kept and number < sizes.get(kept[key].key, number + 1)
        }

    def _sizes(self, lane: Lane, kept: Iterable[_Kept]) -> dict[Key, int]:
        seed, entries = lane.shared_seed(self.stage), self._rebuilt(lane, kept)
        return {key: sum(1 for _ in self.stage.outputs(lane, seed, key, item)) for key, item in entries}


class _PackStep(_HolderStep):
    def __init__(self, saved: Manifest, stage: Pack, context: _Context) -> None:
        if (saved["separator"], saved["batched"]) != (stage.separator, stage.rows is not None):
            raise MigrationError(f"{saved['settings']} is now {stage.describe()}")
        if saved["length"] != stage.length:
            lengths = f"from {saved['length']} to {stage.length}"
            if context.is_cut or (context.is_held and stage.length < saved["length"]):
                raise MigrationError(
                    f"the length of rows has gone {lengths}, and a stage after pack() holds the old ones"
                )
            context.note("length of rows", [lengths])
        super().__init__(saved, stage, context)

    def keys(self, lane: Lane, keys: Sequence[Key]) -> dict[Key, _Kept]:
        kept = self.input.keys(lane, [piece[0] for key in keys for piece in key])
        sizes, rows = self._sizes(lane, (each for each in kept.values() if each.may_differ)), {}
        for key in keys:
            left = [(kept[document].key, start, stop) for document, start, stop in key if document in kept]
            left = [(document, start, min(stop, sizes.get(document, stop))) for document, start, stop in left]
            if pieces := tuple(piece for piece in left if piece[1] < piece[2]):
                rows[key] = _Kept(pieces, any(piece[0] in sizes for piece in pieces))
        return rows

    def _sizes(self, lane: Lane, kept: Iterable[_Kept]) -> dict[Key, int]:
        return {key: len(tokens) + (self.stage.separator is not None) for key, tokens in self._rebuilt(lane, kept)}


class _BatchStep(_HolderStep):
    def keys(self, lane: Lane, keys: Sequence[Key]) -> dict[Key, _Kept]:
        kept, batches = self.input.keys(lane, [member for members, _ in keys for member in members]), {}
        for members, shape in keys:
            if left := [kept[member] for member in members if member in kept]:
                key = tuple(each.key for each in left), shape
                batches[members, shape] = _Kept(key, any(each.may_differ for each in left))
        return batches


class _RepeatStep(_LinkStep):
    def state(self, lane: Lane, state: State) -> State:
        if "input" not in state:  # All rounds are over.
            return state
        rounds = [(state["round"], state["input"]), *state["later"]]
        first, *later = [(number, self.input.state(lane.in_round(number), each)) for number, each in rounds]
        return {"round": first[0], "input": first[1], "later": later}

    def keys(self, lane: Lane, keys: Sequence[Key]) -> dict[Key, _Kept]:
        return {
            (number, key): _Kept((number, each.key), each.may_differ)
            for number, own in _grouped(keys).items()
            for key, each in self.input.keys(lane.in_round(number), own).items()
        }


def _grouped(keys: Sequence[Key]) -> dict[int, list[Key]]:
    groups: dict[int, list[Key]] = {}
    for number, key in keys:
        groups.setdefault(number, []).append(key)
    return groups


class _Dropped(Stage):
    """Stands in for a part that a `mix` no longer has."""

    def reshard(self, lane: Lane, states: Sequence[State | None], readers: int) -> list[State]:
        return [{} for _ in range(readers)]


class _MixStep(_Step):
    def __init__(self, saved: Manifest, stage: Mix, context: _Context) -> None:
        now, count = manifest_of(stage), len(saved["inputs"])
        self._numbers = pair_parts(saved, now)
        self._parts = {
            old: _match(saved["inputs"][old], stage.inputs[new], context) for old, new in self._numbers.items()
        }
        parts = list(stage.inputs)
        for old, new in self._numbers.items():
            parts[new] = self._parts[old].stage
        self.stage, before = copy.copy(stage), copy.copy(stage)
        self.stage.inputs, self.stage.seed = tuple(parts), saved["seed"]
        self.stage.aliases = _aliases(saved["aliases"], self._numbers, len(parts))
        before.inputs = tuple(self._parts[old].before if old in self._parts else _Dropped() for old in range(count))
        before.aliases = saved["aliases"]
        self.before = before

        added = [new for new in range(len(parts)) if new not in self._numbers.values()]
        dropped = [old for old in range(count) if old not in self._numbers]
        context.note("corpora added", [stage.names[new] for new in added])
        context.note("corpora dropped", [saved["names"][old] for old in dropped], alters_held=True)
        if not added and not dropped:
            context.note("corpora reordered", [stage.names[new] for old, new in self._numbers.items() if old != new])
        context.report.new_files.update(*(file_names(now["inputs"][new]) for new in added))
        context.report.lost_files.update(*(file_names(saved["inputs"][old]) for old in dropped))

    def state(self, lane: Lane, state: State) -> State:
        parts: State = {
            new: self._parts[old].state(self.stage.lane_of(new, lane), state[old]) for old, new in self._numbers.items()
        }
        return parts | {key: state[key] for key in state.keys() & {"tokens"}}

    def keys(self, lane: Lane, keys: Sequence[Key]) -> dict[Key, _Kept]:
        groups = _grouped(keys)
        return {
            (old, key): _Kept((new, each.key), each.may_differ)
            for old, new in self._numbers.items()
            for key, each in self._parts[old].keys(self.stage.lane_of(new, lane), groups.get(old, [])).items()
        }


class _FirstMixStep(_MixStep):
    """For a chain that has become one part of a `mix`."""

    def __init__(self, saved: Manifest, stage: Mix, context: _Context) -> None:
        super().__init__({"inputs": [saved], "names": [""], "aliases": [None], "seed": stage.seed}, stage, context)
        self.before = self.before.inputs[0]
        if len(stage.inputs) == 1:
            context.note("stages added", ["mix()"])

    def state(self, lane: Lane, state: State) -> State:
        return super().state(lane, {0: state})

    def keys(self, lane: Lane, keys: Sequence[Key]) -> dict[Key, _Kept]:
        return {key: each for (_, key), each in super().keys(lane, [(0, key) for key in keys]).items()}


def _aliases(saved: Sequence[Any], numbers: dict[int, int], count: int) -> list[Any]:
    """What is paired keeps its alias, and the rest get unused ones."""
    unused = max((alias for alias in saved if alias is not None), default=-1) + 1
    kept = {new: saved[old] for old, new in numbers.items()}
    return [kept.get(new, unused + new) for new in range(count)]


class _RecordsStep(_Step):
    def __init__(self, saved: Manifest, stage: Records, context: _Context) -> None:
        if (saved["shuffle"], saved["seed"]) != (stage.shuffle, stage.seed):
            raise MigrationError("records() has another seed, or another value of shuffle")
        was, now = saved["files"], listings_of(stage)
        self._numbers = numbers = pair_files(was, now)
        if reread := [now[new][0] for old, new in numbers.items() if was[old][2] != now[new][2]]:
            raise MigrationError(f"files are read in another format, which records(format=...) sets: {_listed(reread)}")
        self._changed = {new for old, new in numbers.items() if was[old][1] != now[new][1]}
        self._added = sorted(set(range(len(now))) - set(numbers.values()))
        self.stage, before = copy.copy(stage), copy.copy(stage)
        aliases = _aliases(saved["aliases"] or range(len(was)), numbers, len(now))
        self.stage.aliases = None if aliases == list(range(len(now))) else aliases
        before.sizes = tuple(listing[1] for listing in was)
        self.before = before

        added = [now[new][0] for new in self._added]
        removed = [listing[0] for old, listing in enumerate(was) if old not in numbers]
        context.note("files changed", [now[new][0] for new in sorted(self._changed)], alters_held=True)
        context.note("files added", added)
        context.note("files removed", removed, alters_held=True)
        if not added and not removed:
            context.note("files reordered", [now[new][0] for old, new in numbers.items() if old != new])
        context.report.new_files.update(added)
        context.report.lost_files.update(removed)
        context.report.keeps_data |= bool(numbers)

    def state(self, lane: Lane, state: State) -> State:
        left = [piece for piece in state["pieces"] if piece[0] in self._numbers]
        lasts = self._relocated([piece[3] for piece in left if piece[3]])
        pieces = [(self._numbers[file], phase, stride, lasts.get(last)) for file, phase, stride, last in left]
        draws = random.Random(lane.own_seed(self.stage))
        for piece in own_pieces(self._added, lane.reader, lane.readers):
            pieces.insert(draws.randint(0, len(pieces)) if self.stage.shuffle else len(pieces), piece[:])
        return {"pieces": pieces}

    def keys(self, lane: Lane, keys: Sequence[Key]) -> dict[Key, _Kept]:
        found = self._relocated([key for key in keys if key[0] in self._numbers])
        return {old: _Kept(new, new[0] in self._changed) for old, new in found.items() if old[1] == new[1]}

    def _relocated(self, keys: Sequence[Key]) -> dict[Key, Key]:
        """The key of the record that has the same number now, or else of the last one before it."""
        found: dict[Key, Key] = {}
        sought = []
        for key in keys:
            if self._numbers[key[0]] in self._changed:
                sought.append((self._numbers[key[0]], key))
            else:
                found[key] = (self._numbers[key[0]], *key[1:])
        for file, own in _grouped(sought).items():
            waiting, last = sorted(set(own), reverse=True), None
            for key, _ in _formats.read(self.stage.files[file], file, 0, 1, None, on_bad=lambda error: None):
                while waiting and waiting[-1][1] <= key[1]:
                    old = waiting.pop()
                    found[old] = key if old[1] == key[1] else last
                if not waiting:
                    break
                last = key
            found.update(dict.fromkeys(waiting, last))
        return {old: new for old, new in found.items() if new is not None}


_STEPS: list[tuple[type[Stage], Any]] = [
    (Records, _RecordsStep),
    (Mix, _MixStep),
    (Repeat, _RepeatStep),
    (FlatMap, _FlatMapStep),
    (Pack, _PackStep),
    (Batch, _BatchStep),
    (Holder, _HolderStep),
    (Link, _LinkStep),
    (Stage, _Step),
]
