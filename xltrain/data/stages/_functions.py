"""The stages that call a user's function on each item: `map`, `filter` and `flat_map`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from xltrain.data.stages._notes import Notes
from xltrain.data.stages._origins import undivided
from xltrain.data.stages._skipping import Origin
from xltrain.data.stages._stage import Entry, Holder, Key, Lane, Link, Stage, changed_item, rebuilt_once
from xltrain.errors import ConfigError, DataError


class Calling(Link):
    """If the function is `random`, the global generators are seeded by item and stage before each call."""

    method = ""
    remedy_for_state = "Give that stage stateful=True."

    def __init__(self, before: Stage, function: Callable[[Any], Any], random: bool, stateful: bool = False) -> None:
        super().__init__(before)
        self.function = function
        # Items without keys have nothing to be seeded by, and are replayed anyway.
        self.random = random and before.seekable
        self.stateful = stateful

    @property
    def label(self) -> str:
        """The stage as the user wrote it, such as `map(tokenize)`."""
        function = getattr(self.function, "func", self.function)
        return f"{self.method}({getattr(function, '__name__', type(function).__name__)})"

    def results(self, lane: Lane, entries: Iterator[Entry], may_skip: bool = True) -> Iterator[Entry]:
        """What the function gives for each item. As this is a generator, a stray `StopIteration` is an error."""
        function, seeded = self.function, self._with_seeding(lane)
        for key, item in entries:
            try:
                result = function(item) if seeded is None else seeded(key, item)
            except Exception as error:
                self._failed(lane, key, error, may_skip)
            else:
                yield key, result

    def _with_seeding(self, lane: Lane) -> Callable[[Key, Any], Any] | None:
        """The function as one of a key and its item, if it is `random`."""
        if not self.random:
            return None

        def remake(key: Key) -> Any:
            return self.input.rebuild(lane, [key])[0]

        # A list would give the very item again, which the function may have changed.
        is_fresh = not any(isinstance(stage, Lookup) for stage in self.input.walk())
        return lane.seeder.seeded(
            self.function, lane.shared_seed(self), self.input.seed_key, remake if is_fresh else None
        )

    def _failed(self, lane: Lane, key: Key, error: Exception, may_skip: bool = True) -> None:
        """Raise the function's error with the place of its record, or return if that record is to be skipped."""
        origin = self.input.origin(key)
        # These say nothing of the record.
        if origin is None or isinstance(error, (ConfigError, MemoryError, ImportError)):
            raise error
        located = DataError(f"{origin.place}: {self.label} raised {type(error).__name__}: {error}")
        located.__cause__ = error
        if origin.skipping is None or not may_skip:
            raise located
        lane.skips.tally(origin.skipping).skip(located)


class Map(Calling):
    method = "map"

    def read(self, lane: Lane, notes: Notes) -> Iterator[Entry]:
        return self.results(lane, self.input.read(lane, notes))

    def rebuild(self, lane: Lane, keys: Sequence[Key]) -> list[Any]:
        items = self.input.rebuild(lane, keys)
        return [result for _, result in self.results(lane, zip(keys, items, strict=True), may_skip=False)]


class Lookup(Map):
    """From an index to the item of a `source`, which a dataset may augment at random."""

    label = "The dataset in source()"
    remedy_for_state = "Remove seek=True."


class Filter(Calling):
    method = "filter"

    def read(self, lane: Lane, notes: Notes) -> Iterator[Entry]:
        keep, seeded = self.function, self._with_seeding(lane)
        for entry in self.input.read(lane, notes):
            try:
                if not (keep(entry[1]) if seeded is None else seeded(*entry)):
                    continue
            except Exception as error:
                self._failed(lane, entry[0], error)
            else:
                yield entry


class FlatMap(Calling, Holder):
    """An output's key is its item's, and its number among that item's outputs."""

    method = "flat_map"
    capacity = 1

    def __init__(self, before: Stage, function: Callable[[Any], Any], random: bool, stateful: bool) -> None:
        super().__init__(before, function, random, stateful)
        self.tokens_per_item = None

    def read(self, lane: Lane, notes: Notes) -> Iterator[Entry]:
        written, begun, seed = notes.written, self._begun(notes), lane.shared_seed(self)
        for key, item in self._take_in(lane, notes):
            given = begun.pop(key, 0)
            outputs = self.outputs(lane, seed, key, item)
            if sum(1 for _ in islice(outputs, given)) < given:
                raise changed_item(self.method)
            for number, output in enumerate(outputs, given):
                written["held"] = ((key, number + 1),)
                yield (key, number), output
            written["held"] = ()

    def rebuild(self, lane: Lane, keys: Sequence[Key]) -> list[Any]:
        wanted: dict[Key, set[int]] = {}
        for key, number in keys:
            wanted.setdefault(key, set()).add(number)
        found, seed = {}, lane.shared_seed(self)
        for key, item in rebuilt_once(self.input, lane, list(wanted)).items():
            outputs = islice(self.outputs(lane, seed, key, item, may_skip=False), max(wanted[key]) + 1)
            found.update({(key, number): output for number, output in enumerate(outputs) if number in wanted[key]})
        if len(found) < len(set(keys)):
            raise changed_item(self.method)
        return [found[key] for key in keys]

    def seed_key(self, key: Key) -> object:
        return self.input.seed_key(key[0]), key[1]

    def count_corpora(self, key: Key, corpus: str, amount: int, counts: Counter[str]) -> None:
        self.input.count_corpora(key[0], corpus, amount, counts)

    def origin(self, key: Key) -> Origin | None:
        return self.input.origin(key[0])

    def outputs(self, lane: Lane, seed: int, key: Key, item: Any, may_skip: bool = True) -> Iterator[Any]:
        """If an error is skipped, the outputs before it stand."""
        try:
            yield from self._seeded(lane, seed, key, item) if self.random else self._called(item)
        except Exception as error:
            self._failed(lane, key, error, may_skip)

    def _seeded(self, lane: Lane, seed: int, key: Key, item: Any) -> Iterator[Any]:
        identity = self.input.seed_key(key)
        lane.seeder.seed(seed, identity)
        outputs = iter(self._called(item))
        # Other stages use the generators between two outputs, so each output is seeded anew.
        for number, output in enumerate(outputs, 1):
            yield output
            lane.seeder.seed(seed, (identity, number))

    def _called(self, item: Any) -> Iterable[Any]:
        outputs = self.function(item)
        return undivided(outputs) if self.divides_itself else outputs
