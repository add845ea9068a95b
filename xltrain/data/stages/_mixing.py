"""The stages that run other chains: `mix` draws from several, and `repeat` reads one again and again."""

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
from xltrain.data.stages._notes import Notes, State, copy_state
from xltrain.data.stages._seeding import uniforms
from xltrain.data.stages._skipping import Origin
from xltrain.data.stages._stage import Entry, Key, Lane, Link, Stage, states_of
from xltrain.errors import DataError, XltrainWarning

_SPARE_ROUNDS = 32
"""Empty rounds that a random filter may cause by chance, beyond one for each reader's part of the data."""


@dataclass(frozen=True)
class TokenCounting:
    """For a mixture whose weights count tokens, or change with the tokens that it has given."""

    length: Callable[[Any], int]
    weighs_tokens: bool
    stages: Sequence[tuple[float, Sequence[float]]]
    """Each later stage's first token, over all readers, and its weights. They are in order."""


class Mix(Stage):
    """An item's key is its part's number, and its key there. The notes count draws, and list the ended parts.

    With `counting`, they also have the `tokens` that all readers have given if they keep this one's pace.
    """

    def __init__(
        self, parts: dict[str, Stage], weights: Sequence[float], seed: int, counting: TokenCounting | None = None
    ) -> None:
        self.inputs = tuple(parts.values())
        self.names = list(parts)
        self.aliases: list[int | None] = list(range(len(parts)))
        """The numbers that the parts had when the pass began. None is for one that was read without a mix then."""
        self.seed = derive(seed, [part.seed for part in self.inputs])
        self.divides_itself = all(part.divides_itself for part in self.inputs)
        self.seekable = all(part.seekable for part in self.inputs)
        if len({part.tokens_per_item for part in self.inputs}) == 1:
            self.tokens_per_item = self.inputs[0].tokens_per_item
        self._weights = weights
        self._counting = counting
        self._stages = [(0.0, weights), *(counting.stages if counting else ())]
        self._drawn_parts = [number for number in range(len(weights)) if any(each[number] for _, each in self._stages)]
        last = [number for number, weight in enumerate(self._stages[-1][1]) if weight]
        finite = {number for number in last if not self.inputs[number].endless}
        self._awaited = finite or set(last)
        """The mixture ends when these parts have, in its last stage."""
        self.endless = not finite

    @property
    def undivided_parts(self) -> list[str]:
        """The parts that each reader reads in full, if others are divided: readers differ, and yet repeat these."""
        drawn = {self.names[number]: self.inputs[number] for number in self._drawn_parts}
        if not any(part.divides_itself for part in drawn.values()):
            return []
        return [name for name, part in drawn.items() if not part.divides_itself]

    def describe(self) -> str:
        return f"Mix({self.names}, seed {self.seed:08x})"

    def order_settings(self) -> object:
        return self._stages, self._counting and self._counting.weighs_tokens

    def read(self, lane: Lane, notes: Notes) -> Iterator[Entry]:
        flows = [
            part.read(self.lane_of(number, lane), notes.of_input(number)) for number, part in enumerate(self.inputs)
        ]
        if self._counting is None:
            return self._drawn(lane, notes, flows)
        return self._counted(lane, notes, flows, self._counting)

    def _drawn(self, lane: Lane, notes: Notes, flows: list[Iterator[Entry]]) -> Iterator[Entry]:
        written, drawn, ended = notes.written, notes.saved.get("drawn", 0), set(notes.saved.get("ended", ()))
        draws = uniforms(lane.own_seed(self), drawn)
        if "tokens" in notes.saved:
            written["tokens"] = None  # The count of an earlier start no longer holds.
        while not ended >= self._awaited:
            going = [number for number in self._drawn_parts if number not in ended]
            *bounds, total = accumulate(self._weights[number] for number in going)
            for draw in draws:
                part = going[bisect_right(bounds, draw * total)]
                drawn += 1
                written["drawn"] = drawn
                entry = next(flows[part], None)
                if entry is None:
                    ended.add(part)
                    written["ended"] = sorted(ended)
                    break
                yield (part, entry[0]), entry[1]

    def _counted(
        self, lane: Lane, notes: Notes, flows: list[Iterator[Entry]], counting: TokenCounting
    ) -> Iterator[Entry]:
        """By tokens, the next item is of the part that is furthest behind its share, so nothing is left to chance."""
        saved, written = notes.saved, notes.written
        drawn, ended, tokens = saved.get("drawn", 0), set(saved.get("ended", ())), _tokens_in(saved)
        if tokens is None and counting.stages:
            raise DataError(
                "mix() has stages, but the saved position has no count of the tokens so far, so it can't tell which "
                "stage is due. Leave the stages out, and change the weights when you resume."
            )
        written["tokens"] = tokens
        draws, owed = uniforms(lane.own_seed(self), drawn), list(saved.get("owed", [0.0] * len(flows)))
        for (_, weights), (end, _) in zip(self._stages, [*counting.stages, (math.inf, ())], strict=True):
            while (tokens or 0) < end and not (end == math.inf and ended >= self._awaited):
                going = [number for number, weight in enumerate(weights) if weight and number not in ended]
                if not going:
                    break
                *bounds, total = accumulate(weights[number] for number in going)
                part = going[bisect_right(bounds, next(draws) * total)]
                if counting.weighs_tokens:
                    part = max(part, *going, key=owed.__getitem__)  # The draw only breaks a tie.
                written["drawn"] = drawn = drawn + 1
                entry = next(flows[part], None)
                if entry is None:
                    ended.add(part)
                    written["ended"] = sorted(ended)
                    continue
                size = _length(counting, entry[1])
                if tokens is not None:
                    written["tokens"] = tokens = tokens + size * lane.readers
                if counting.weighs_tokens:
                    for number in going:
                        owed[number] += size * (weights[number] / total - (number == part))
                    written["owed"] = tuple(owed)
                yield (part, entry[0]), entry[1]

    def rebuild(self, lane: Lane, keys: Sequence[Key]) -> list[Any]:
        return _by_group(keys, lambda part, own: self.inputs[part].rebuild(self.lane_of(part, lane), own))

    def reshard(self, lane: Lane, states: Sequence[State | None], readers: int) -> list[State]:
        parts = [
            part.reshard(self.lane_of(number, lane), states_of(number, states), readers)
            for number, part in enumerate(self.inputs)
        ]
        dealt: list[State] = [dict(enumerate(own)) for own in zip(*parts, strict=True)]
        counts = [_tokens_in(state) for state in states if state is not None]
        known = [count for count in counts if count is not None]
        if self._counting is None or len(known) < len(counts):
            return dealt
        return [{**state, "tokens": sum(known) // max(len(known), 1)} for state in dealt]

    def seed_key(self, key: Key) -> object:
        alias, identity = self.aliases[key[0]], self.inputs[key[0]].seed_key(key[1])
        return identity if alias is None else (alias, identity)

    def lane_of(self, part: int, lane: Lane) -> Lane:
        alias = self.aliases[part]
        return lane if alias is None else lane.in_part(alias)

    def origin(self, key: Key) -> Origin | None:
        return self.inputs[key[0]].origin(key[1])

    def count_corpora(self, key: Key, corpus: str, amount: int, counts: Counter[str]) -> None:
        part, inner = key
        name = f"{corpus}/{self.names[part]}" if corpus else self.names[part]
        self.inputs[part].count_corpora(inner, name, amount, counts)


def _tokens_in(state: State) -> int | None:
    """None if a mixture was read without counting."""
    return state.get("tokens") if state else 0


def _length(counting: TokenCounting, item: Any) -> int:
    if counting.length is len and (isinstance(item, (str, Mapping, tuple)) or not isinstance(item, Sized)):
        raise DataError(
            f"mix() counts tokens, but an item is {item!r:.60}. Tokenize each stream before it, or give mix() a "
            "function that counts an item's tokens, as length=..."
        )
    return max(int(counting.length(item)), 1)


class Repeat(Link):
    """An item's key is its round, and its key in that round.

    Readers move through the rounds at their own pace. So when they are dealt anew, all rounds that one of them has
    begun are dealt, and each new reader keeps its states for those under "later".
    """

    def __init__(self, before: Stage, times: int | None) -> None:
        super().__init__(before)
        self.endless = before.endless or times is None
        self._times = times

    def order_settings(self) -> object:
        return self._times

    def read(self, lane: Lane, notes: Notes) -> Iterator[Entry]:
        number, later = notes.saved.get("round", 0), _later_rounds(notes.saved)
        inner, empty_rounds = notes.of_input(), 0
        while self._times is None or number < self._times:
            # A round that was begun before may have nothing left, which says nothing of the data.
            empty_rounds += not inner.saved
            for key, item in self.input.read(lane.in_round(number), inner):
                empty_rounds = 0
                yield (number, key), item
            if self._times is None and empty_rounds > lane.readers + _SPARE_ROUNDS:
                text = "The data before repeat() gives nothing, so it ends. Check its files and filters."
                warnings.warn(text, XltrainWarning, stacklevel=2)
                return
            number += 1
            inner = notes.of_restarted_input(later.pop(number, {}))
            notes.written["round"] = number
            if not later:  # Until then the saved list stays as it is, since a copy for each round takes quadratic time.
                notes.written["later"] = ()

    def rebuild(self, lane: Lane, keys: Sequence[Key]) -> list[Any]:
        return _by_group(keys, lambda number, own: self.input.rebuild(lane.in_round(number), own))

    def reshard(self, lane: Lane, states: Sequence[State | None], readers: int) -> list[State]:
        begun = [_begun_rounds(state) for state in states]
        first = min(min(rounds) for rounds in begun if rounds)
        last = max(max(rounds) for rounds in begun if rounds)
        if self._times is not None and (last >= self._times or None in states):
            last = self._times - 1
        dealt = []
        distinct: dict[str, list[State]] = {}
        for number in range(first, last + 1):
            own = self.input.reshard(lane.in_round(number), [_state_in(number, rounds) for rounds in begun], readers)
            # A small corpus may have thousands of rounds to deal, most of them alike.
            dealt.append(distinct.setdefault(repr(own), own))
        if not dealt:
            return [{"round": first} for _ in range(readers)]
        return [
            {"round": first, "input": copy_state(own[0]), "later": list(enumerate(own[1:], first + 1))}
            for own in zip(*dealt, strict=True)
        ]

    def seed_key(self, key: Key) -> object:
        return key[0], self.input.seed_key(key[1])

    def origin(self, key: Key) -> Origin | None:
        return self.input.origin(key[1])

    def count_corpora(self, key: Key, corpus: str, amount: int, counts: Counter[str]) -> None:
        self.input.count_corpora(key[1], corpus, amount, counts)


def _begun_rounds(state: State | None) -> dict[int, State]:
    if state is None:
        return {}
    return {state.get("round", 0): state.get("input", {}), **_later_rounds(state)}


def _later_rounds(state: State) -> dict[int, State]:
    return {number: each for number, each in state.get("later", ()) if number > state["round"]}


def _state_in(number: int, begun: dict[int, State]) -> State | None:
    if not begun or number < next(iter(begun)):
        return None
    return begun.get(number, {})


def _by_group(keys: Sequence[Key], rebuild: Callable[[int, list[Key]], list[Any]]) -> list[Any]:
    """Rebuild the keys that begin with the same number together, and keep their order."""
    groups: dict[int, list[Key]] = {}
    for number, key in keys:
        groups.setdefault(number, []).append(key)
    items = {number: iter(rebuild(number, own)) for number, own in groups.items()}
    return [next(items[number]) for number, _ in keys]
