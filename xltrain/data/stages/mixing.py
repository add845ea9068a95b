"""The stages that run whole chains: `mix` draws from several, and `repeat` reads one again and again."""

from __future__ import annotations

import math
import warnings
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from xltrain._utils.random_state import derive
from xltrain.data.stages.bad_records import RecordOrigin
from xltrain.data.stages.seeding import uniforms
from xltrain.data.stages.stage import (
    Entry,
    Key,
    ReadContext,
    Stage,
    StageState,
    StateDict,
    Transform,
    copy_state,
    group_by_first,
    input_states,
)
from xltrain.errors import DataError, XltrainWarning

_SPARE_ROUNDS = 32
"""Empty rounds that a random filter may cause by chance, beyond one for each shard of the data."""


@dataclass(frozen=True)
class TokenCounting:
    """The settings of a mixture whose weights are shares of tokens, or change with the tokens that it has yielded."""

    length: Callable[[Any], int]
    weighs_tokens: bool
    schedule: Sequence[tuple[float, Sequence[float]]]
    """The `stages` argument of `mix`, in order: a number of tokens over all readers, and the weights from then on."""

    def count(self, item: Any) -> int:
        if self.length is len and (isinstance(item, (str, Mapping, tuple)) or not isinstance(item, Sized)):
            raise DataError(
                f"mix() counts tokens, but an item is {item!r:.60}. Tokenize each stream before it, or give mix() a "
                "function that counts an item's tokens, as length=..."
            )
        return max(int(self.length(item)), 1)


class Mix(Stage):
    """Draws each item from one of its inputs, the *parts*, by weight.

    Key: `(the part's index, the item's key in that part)`.
    State: each part's under its index; how many items have been "drawn"; and the parts that have "ended". With
    `counting`, also the "tokens" that all readers have yielded if they keep this one's pace, and how many tokens
    each part is "owed" by its weight.
    """

    def __init__(
        self, parts: dict[str, Stage], weights: Sequence[float], seed: int, counting: TokenCounting | None = None
    ) -> None:
        self.inputs = tuple(parts.values())
        self.names = list(parts)
        self.aliases: list[int | None] = list(range(len(parts)))
        """The indices that the parts had when the pass began. None is for a part that was read without a mix then."""
        self.seed = derive(seed, [part.seed for part in self.inputs])
        self.self_sharding = all(part.self_sharding for part in self.inputs)
        self.seekable = all(part.seekable for part in self.inputs)
        if len({part.tokens_per_item for part in self.inputs}) == 1:
            self.tokens_per_item = self.inputs[0].tokens_per_item
        self._weights = weights
        self._counting = counting
        self._schedule = [(0.0, weights), *(counting.schedule if counting else ())]
        self._used_parts = [part for part in range(len(weights)) if any(each[part] for _, each in self._schedule)]
        final = [part for part, weight in enumerate(self._schedule[-1][1]) if weight]
        finite = {part for part in final if not self.inputs[part].endless}
        self._must_end = finite or set(final)
        """The mixture ends once these parts have ended and its last weights apply."""
        self.endless = not finite

    @property
    def unsharded_parts(self) -> list[str]:
        """The parts that each reader reads in full, if others are sharded: the readers differ, and yet repeat these."""
        used = {self.names[part]: self.inputs[part] for part in self._used_parts}
        if not any(stage.self_sharding for stage in used.values()):
            return []
        return [name for name, stage in used.items() if not stage.self_sharding]

    def describe(self) -> str:
        return f"Mix({self.names}, seed {self.seed:08x})"

    def order_settings(self) -> object:
        return self._schedule, self._counting and self._counting.weighs_tokens

    def part_context(self, part: int, context: ReadContext) -> ReadContext:
        alias = self.aliases[part]
        return context if alias is None else context.in_part(alias)

    def read(self, context: ReadContext, state: StageState) -> Iterator[Entry]:
        iterators = [
            stage.read(self.part_context(part, context), state.for_input(part))
            for part, stage in enumerate(self.inputs)
        ]
        if self._counting is None:
            return self._read_by_items(context, state, iterators)
        return self._read_counting_tokens(context, state, iterators, self._counting)

    def _read_by_items(
        self, context: ReadContext, state: StageState, iterators: list[Iterator[Entry]]
    ) -> Iterator[Entry]:
        updates, drawn, ended = state.updates, state.saved.get("drawn", 0), set(state.saved.get("ended", ()))
        draws = uniforms(context.reader_seed(self), drawn)
        if "tokens" in state.saved:
            updates["tokens"] = None  # The run counted tokens before it was resumed, and that count goes stale now.
        while not ended >= self._must_end:
            active = [part for part in self._used_parts if part not in ended]
            *bounds, total = accumulate(self._weights[part] for part in active)
            for draw in draws:
                part = active[bisect_right(bounds, draw * total)]
                drawn += 1
                updates["drawn"] = drawn
                entry = next(iterators[part], None)
                if entry is None:
                    ended.add(part)
                    updates["ended"] = sorted(ended)
                    break
                yield (part, entry[0]), entry[1]

    def _read_counting_tokens(
        self, context: ReadContext, state: StageState, iterators: list[Iterator[Entry]], counting: TokenCounting
    ) -> Iterator[Entry]:
        """Follows the schedule. With `weighs_tokens`, the next item comes from the part that is owed the most."""
        saved, updates = state.saved, state.updates
        drawn, ended, tokens = saved.get("drawn", 0), set(saved.get("ended", ())), _saved_tokens(saved)
        if tokens is None and counting.schedule:
            raise DataError(
                "mix() has stages, but the saved position has no count of the tokens so far, so it can't tell which "
                "stage is due. Leave the stages out, and change the weights when you resume."
            )
        updates["tokens"] = tokens
        draws, owed = uniforms(context.reader_seed(self), drawn), list(saved.get("owed", [0.0] * len(iterators)))
        for (_, weights), (end, _) in zip(self._schedule, [*counting.schedule, (math.inf, ())], strict=True):
            while (tokens or 0) < end and not (end == math.inf and ended >= self._must_end):
                active = [index for index, weight in enumerate(weights) if weight and index not in ended]
                if not active:
                    break
                *bounds, total = accumulate(weights[index] for index in active)
                part = active[bisect_right(bounds, next(draws) * total)]
                if counting.weighs_tokens:
                    part = max(part, *active, key=owed.__getitem__)  # The draw only breaks a tie.
                updates["drawn"] = drawn = drawn + 1
                entry = next(iterators[part], None)
                if entry is None:
                    ended.add(part)
                    updates["ended"] = sorted(ended)
                    continue
                size = counting.count(entry[1])
                if tokens is not None:
                    updates["tokens"] = tokens = tokens + size * context.readers
                if counting.weighs_tokens:
                    for index in active:
                        owed[index] += size * (weights[index] / total - (index == part))
                    updates["owed"] = tuple(owed)
                yield (part, entry[0]), entry[1]

    def rebuild(self, context: ReadContext, keys: Sequence[Key]) -> list[Any]:
        return _rebuild_by_group(
            keys, lambda part, own: self.inputs[part].rebuild(self.part_context(part, context), own)
        )

    def reshard(self, context: ReadContext, states: Sequence[StateDict | None], readers: int) -> list[StateDict]:
        by_part = [
            stage.reshard(self.part_context(part, context), input_states(part, states), readers)
            for part, stage in enumerate(self.inputs)
        ]
        new_states: list[StateDict] = [dict(enumerate(own)) for own in zip(*by_part, strict=True)]
        counts = [_saved_tokens(saved) for saved in states if saved is not None]
        known = [count for count in counts if count is not None]
        if self._counting is None or len(known) < len(counts):
            return new_states
        # Each reader's count is its estimate of the total.
        return [{**saved, "tokens": sum(known) // max(len(known), 1)} for saved in new_states]

    def seed_key(self, key: Key) -> object:
        alias, inner = self.aliases[key[0]], self.inputs[key[0]].seed_key(key[1])
        return inner if alias is None else (alias, inner)

    def origin(self, key: Key) -> RecordOrigin | None:
        return self.inputs[key[0]].origin(key[1])

    def count_corpora(self, key: Key, corpus: str, amount: int, counts: Counter[str]) -> None:
        part, inner = key
        name = f"{corpus}/{self.names[part]}" if corpus else self.names[part]
        self.inputs[part].count_corpora(inner, name, amount, counts)


def _saved_tokens(saved: StateDict) -> int | None:
    """The token count in a mixture's state; None if the mixture was read without counting."""
    return 0 if _is_unread(saved) else saved.get("tokens")


def _is_unread(saved: StateDict) -> bool:
    """A mixture that an outer one has never drawn from has saved only the empty states of its parts."""
    return all(type(value) is dict and _is_unread(value) for value in saved.values())


class Repeat(Transform):
    """Reads its input `times` times, or for ever. Each reading is a *round*, with seeds of its own.

    Key: `(the round, the item's key in that round)`.
    State: the "round", and the state of the "input" in it. Readers go through the rounds at their own pace, so a
    resharding must split every round that any of them has begun. Each new reader starts in the earliest of those,
    and keeps its states for the others under "later", as pairs of round and state.
    """

    def __init__(self, input: Stage, times: int | None) -> None:
        super().__init__(input)
        self.endless = input.endless or times is None
        self._times = times

    def order_settings(self) -> object:
        return self._times

    def read(self, context: ReadContext, state: StageState) -> Iterator[Entry]:
        number, later = state.saved.get("round", 0), _later_rounds(state.saved)
        input_state, empty_rounds = state.for_input(), 0
        while self._times is None or number < self._times:
            # A resumed round may have nothing left, which does not mean that the data is empty.
            empty_rounds += not input_state.saved
            for key, item in self.input.read(context.in_round(number), input_state):
                empty_rounds = 0
                yield (number, key), item
            if self._times is None and empty_rounds > context.readers + _SPARE_ROUNDS:
                text = "The data before repeat() gives nothing, so it ends. Check its files and filters."
                warnings.warn(text, XltrainWarning, stacklevel=2)
                return
            number += 1
            input_state = state.restart_input(later.pop(number, {}))
            state.updates["round"] = number
            if not later:  # Until then the saved list stays as it is, since a copy for each round takes quadratic time.
                state.updates["later"] = ()

    def rebuild(self, context: ReadContext, keys: Sequence[Key]) -> list[Any]:
        return _rebuild_by_group(keys, lambda number, own: self.input.rebuild(context.in_round(number), own))

    def reshard(self, context: ReadContext, states: Sequence[StateDict | None], readers: int) -> list[StateDict]:
        begun = [_begun_rounds(saved) for saved in states]
        first = min(min(rounds) for rounds in begun if rounds)
        last = max(max(rounds) for rounds in begun if rounds)
        if self._times is not None and (last >= self._times or None in states):
            last = self._times - 1
        by_round = []
        distinct: dict[str, list[StateDict]] = {}
        for number in range(first, last + 1):
            old_states = [_state_in_round(number, rounds) for rounds in begun]
            new_states = self.input.reshard(context.in_round(number), old_states, readers)
            # A small corpus may have thousands of rounds to reshard, most of them alike.
            by_round.append(distinct.setdefault(repr(new_states), new_states))
        if not by_round:
            return [{"round": first} for _ in range(readers)]
        return [
            {"round": first, "input": copy_state(own[0]), "later": list(enumerate(own[1:], first + 1))}
            for own in zip(*by_round, strict=True)
        ]

    def seed_key(self, key: Key) -> object:
        return key[0], self.input.seed_key(key[1])

    def origin(self, key: Key) -> RecordOrigin | None:
        return self.input.origin(key[1])

    def count_corpora(self, key: Key, corpus: str, amount: int, counts: Counter[str]) -> None:
        self.input.count_corpora(key[1], corpus, amount, counts)


def _begun_rounds(saved: StateDict | None) -> dict[int, StateDict]:
    """The input's state in a reader's current round and in its later ones, in that order."""
    if saved is None:
        return {}
    return {saved.get("round", 0): saved.get("input", {}), **_later_rounds(saved)}


def _later_rounds(saved: StateDict) -> dict[int, StateDict]:
    return {number: each for number, each in saved.get("later", ()) if number > saved["round"]}


def _state_in_round(number: int, begun: dict[int, StateDict]) -> StateDict | None:
    """None if the reader has finished that round, and empty if it has not begun it."""
    if not begun or number < next(iter(begun)):
        return None
    return begun.get(number, {})


def _rebuild_by_group(keys: Sequence[Key], rebuild: Callable[[int, list[Key]], list[Any]]) -> list[Any]:
    """Rebuild the keys of each part or round in one call, and return the items in the order of `keys`."""
    items = {number: iter(rebuild(number, own)) for number, own in group_by_first(keys).items()}
    return [next(items[number]) for number, _ in keys]
