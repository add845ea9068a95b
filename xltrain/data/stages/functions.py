"""The stages that call a user's function on each item: `map`, `filter` and `flat_map`.

The calls are made inside generators, so a stray `StopIteration` from a function is an error, not the end of the data.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from xltrain.data.loader_copy import is_self_sharding
from xltrain.data.scope import current_data_rank
from xltrain.data.stages.bad_records import RecordOrigin
from xltrain.data.stages.stage import (
    BufferedTransform,
    Entry,
    Key,
    ReadContext,
    Stage,
    StageState,
    Transform,
    changed_item_error,
    current_reader,
    group_by_first,
)
from xltrain.errors import ConfigError, DataError


class FunctionStage(Transform):
    """A stage that calls a user's function. It seeds the global RNGs for each call, and names a record that fails."""

    method = ""
    """The method of `Stream` that adds this stage."""
    remedy_for_state = "Give that stage stateful=True."

    def __init__(self, input: Stage, function: Callable[[Any], Any], random: bool, stateful: bool = False) -> None:
        super().__init__(input)
        self.function = function
        # Items without keys have nothing to be seeded by, and are replayed anyway.
        self.random = random and input.seekable
        self.stateful = stateful

    @property
    def label(self) -> str:
        """The stage as the user wrote it, such as `map(tokenize)`."""
        function = getattr(self.function, "func", self.function)
        return f"{self.method}({getattr(function, '__name__', type(function).__name__)})"

    def results(self, context: ReadContext, entries: Iterator[Entry], may_skip: bool = True) -> Iterator[Entry]:
        """Each key with what the function returns for its item."""
        function, seeded = self.function, self._seeded_function(context)
        for key, item in entries:
            try:
                result = function(item) if seeded is None else seeded(key, item)
            except Exception as error:
                self._raise_or_skip(context, key, error, may_skip)
            else:
                yield key, result

    def _seeded_function(self, context: ReadContext) -> Callable[[Key, Any], Any] | None:
        """A wrapper that takes a key and its item, and seeds the call; None unless the stage is `random`."""
        if not self.random:
            return None

        def rebuild(key: Key) -> Any:
            return self.input.rebuild(context, [key])[0]

        # A list would return the same object again, which the function may have changed in place.
        rebuilds_anew = not any(isinstance(stage, Lookup) for stage in self.input.walk())
        return context.seeder.seeded(
            self.function, context.shared_seed(self), self.input.seed_key, rebuild if rebuilds_anew else None
        )

    def _raise_or_skip(self, context: ReadContext, key: Key, error: Exception, may_skip: bool = True) -> None:
        """Raise the function's error with its record's file and line, or return if that record is to be skipped."""
        origin = self.input.origin(key)
        # These errors say nothing about the record.
        if origin is None or isinstance(error, (ConfigError, MemoryError, ImportError)):
            raise error
        located = DataError(f"{origin.location}: {self.label} raised {type(error).__name__}: {error}")
        located.__cause__ = error
        if origin.skip_policy is None or not may_skip:
            raise located
        context.skip_counters[origin.skip_policy].skip(located)


class Map(FunctionStage):
    """Replaces each item by the function's result, under the same key. `pad` is a `Map` too."""

    method = "map"

    def read(self, context: ReadContext, state: StageState) -> Iterator[Entry]:
        return self.results(context, self.input.read(context, state))

    def rebuild(self, context: ReadContext, keys: Sequence[Key]) -> list[Any]:
        items = self.input.rebuild(context, keys)
        return [result for _, result in self.results(context, zip(keys, items, strict=True), may_skip=False)]


class Lookup(Map):
    """`dataset[index]` for `source(seek=True)`. It is seeded like a `map`, since a dataset may augment at random."""

    label = "The dataset in source()"
    remedy_for_state = "Remove seek=True."


class Filter(FunctionStage):
    """Drops the items that the function rejects. The others keep their keys."""

    method = "filter"

    def read(self, context: ReadContext, state: StageState) -> Iterator[Entry]:
        keep, seeded = self.function, self._seeded_function(context)
        for entry in self.input.read(context, state):
            try:
                if not (keep(entry[1]) if seeded is None else seeded(*entry)):
                    continue
            except Exception as error:
                self._raise_or_skip(context, entry[0], error)
            else:
                yield entry


class FlatMap(FunctionStage, BufferedTransform):
    """Key: `(the item's key, the output's index)`. The buffered item is the one whose outputs are being yielded."""

    method = "flat_map"
    capacity = 1

    def __init__(self, input: Stage, function: Callable[[Any], Any], random: bool, stateful: bool) -> None:
        super().__init__(input, function, random, stateful)
        self.tokens_per_item = None

    def read(self, context: ReadContext, state: StageState) -> Iterator[Entry]:
        updates, consumed, seed = state.updates, dict(self._backlog(state.saved)), context.shared_seed(self)
        for key, item in self._read_input(context, state):
            start = consumed.pop(key, 0) if consumed else 0
            outputs = self.outputs(context, seed, key, item)
            if start and sum(1 for _ in islice(outputs, start)) < start:
                raise changed_item_error(self.method)
            for index, output in enumerate(outputs, start):
                updates["held"] = ((key, index + 1),)
                yield (key, index), output
            updates["held"] = ()

    def rebuild(self, context: ReadContext, keys: Sequence[Key]) -> list[Any]:
        wanted = {key: set(indices) for key, indices in group_by_first(keys).items()}
        found, seed = {}, context.shared_seed(self)
        for key, item in self._rebuild_inputs(context, wanted).items():
            outputs = islice(self.outputs(context, seed, key, item, may_skip=False), max(wanted[key]) + 1)
            found.update({(key, index): output for index, output in enumerate(outputs) if index in wanted[key]})
        if len(found) < len(set(keys)):
            raise changed_item_error(self.method)
        return [found[key] for key in keys]

    def seed_key(self, key: Key) -> object:
        return self.input.seed_key(key[0]), key[1]

    def origin(self, key: Key) -> RecordOrigin | None:
        return self.input.origin(key[0])

    def count_corpora(self, key: Key, corpus: str, amount: int, counts: Counter[str]) -> None:
        self.input.count_corpora(key[0], corpus, amount, counts)

    def outputs(self, context: ReadContext, seed: int, key: Key, item: Any, may_skip: bool = True) -> Iterator[Any]:
        """What the function yields for one item. If an error is skipped, the outputs before it are kept."""
        try:
            yield from self._seeded_outputs(context, seed, key, item) if self.random else self._call(item)
        except Exception as error:
            self._raise_or_skip(context, key, error, may_skip)

    def _seeded_outputs(self, context: ReadContext, seed: int, key: Key, item: Any) -> Iterator[Any]:
        seed_key = self.input.seed_key(key)
        context.seeder.seed(seed, seed_key)
        # Other stages use the RNGs between two outputs, so each output is seeded anew.
        for index, output in enumerate(self._call(item), 1):
            yield output
            context.seeder.seed(seed, (seed_key, index))

    def _call(self, item: Any) -> Iterable[Any]:
        outputs = self.function(item)
        if self.self_sharding and is_self_sharding(outputs) and current_reader(current_data_rank())[1] > 1:
            raise DataError(
                "flat_map() was given a function that returns a chain from records() or source(). That would divide "
                "each reader's part among the readers again, and lose the rest. Give records() the list of all the "
                "files, or return a list or a generator of your own."
            )
        return outputs


def is_stateful(last: Stage) -> bool:
    """Whether a function of the chain has `stateful=True`, so that only a replay of the pass can resume it."""
    return any(isinstance(stage, FunctionStage) and stage.stateful for stage in last.walk())
