"""The stages that hold whole items back, in a chain with keys: `shuffle`, `sort` and `batch`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from xltrain.data.stages._batching import Bucketed, Grouping, Shape
from xltrain.data.stages._notes import Notes, State
from xltrain.data.stages._packing import Packed, stack
from xltrain.data.stages._seeding import uniforms
from xltrain.data.stages._skipping import Origin
from xltrain.data.stages._stage import Entry, Holder, Key, Lane, Stage

_LONGEST_WAIT = 3
"""In buffers. Left to chance, the oldest item would be 7 to 12 back, and a resume would decompress all of that."""


class Shuffle(Holder):
    """Under each slot's number, its notes have the key in that slot, and the draw at which it came in."""

    def __init__(self, before: Stage, buffer: int) -> None:
        super().__init__(before)
        self.capacity = buffer

    def order_settings(self) -> object:
        return self.capacity

    def held(self, state: State) -> Sequence[tuple[Key, int]]:
        return [(state[slot][0], 0) for slot in range(state.get("filled", 0))]

    def read(self, lane: Lane, notes: Notes) -> Iterator[Entry]:
        written, size, drawn = notes.written, self.capacity, notes.saved.get("drawn", 0)
        draws = uniforms(lane.own_seed(self), drawn)
        entries = self._take_in(lane, notes)
        slots = list(islice(entries, size))
        arrivals = list(range(drawn - len(slots), drawn))
        if notes.saved.get("filled") == len(slots):
            arrivals = [notes.saved[slot][1] for slot in range(len(slots))]
        written.update({slot: (slots[slot][0], arrival) for slot, arrival in enumerate(arrivals)})
        written["filled"] = len(slots)
        slot_by_arrival = {arrival: slot for slot, arrival in enumerate(arrivals)}
        for entry in entries:
            slot = slot_by_arrival.get(drawn - _LONGEST_WAIT * size, int(next(draws) * size))
            chosen, slots[slot] = slots[slot], entry
            del slot_by_arrival[arrivals[slot]]
            slot_by_arrival[drawn], arrivals[slot] = slot, drawn
            written[slot] = entry[0], drawn
            written["drawn"] = drawn = drawn + 1
            yield chosen
        while slots:
            slot = int(next(draws) * len(slots))
            chosen, slots[slot], arrivals[slot] = slots[slot], slots[-1], arrivals[-1]
            written[slot] = slots.pop()[0], arrivals.pop()
            written["filled"] = len(slots)
            written["drawn"] = drawn = drawn + 1
            yield chosen


class Sort(Holder):
    """Its notes have the keys of the sorted window, and how many of them have been given out."""

    def __init__(self, before: Stage, window: int, length: Callable[[Any], Any], random: bool) -> None:
        super().__init__(before)
        self.capacity = window
        self._length = length
        self.random = random and before.seekable

    def order_settings(self) -> object:
        return self.capacity

    def held(self, state: State) -> Sequence[tuple[Key, int]]:
        return [(key, 0) for key in state.get("window", ())[state.get("given", 0) :]]

    def read(self, lane: Lane, notes: Notes) -> Iterator[Entry]:
        written, entries = notes.written, self._take_in(lane, notes)
        window = list(islice(entries, len(self.held(notes.saved)))) or self._next_window(lane, entries)
        while window:
            written["window"] = [key for key, _ in window]
            window.reverse()
            for given in range(1, len(window) + 1):
                written["given"] = given
                yield window.pop()
            window = self._next_window(lane, entries)

    def _next_window(self, lane: Lane, entries: Iterator[Entry]) -> list[Entry]:
        window = list(islice(entries, self.capacity))
        if window and self.random:
            lane.seeder.seed(lane.shared_seed(self), self.input.seed_key(window[0][0]))
        return sorted(window, key=lambda entry: self._length(entry[1]))


class Batch(Holder):
    """A batch's key is its samples' keys, and its bucket's rows and width if it has one."""

    capacity = 256

    def __init__(self, before: Stage, grouping: Grouping) -> None:
        super().__init__(before)
        self._grouping = grouping
        self.uses_lengths = not grouping.only_counts
        if before.tokens_per_item is not None:
            self.tokens_per_item = before.tokens_per_item * grouping.rows_of(before.tokens_per_item)

    def read(self, lane: Lane, notes: Notes) -> Iterator[Entry]:
        waiting: dict[int, tuple[Key, int]] = {}

        def numbered() -> Iterator[tuple[int, Any]]:
            for number, (key, sample) in enumerate(self._take_in(lane, notes)):
                waiting[number] = (key, 0)
                yield number, sample

        for group in self._grouping.group(numbered(), lambda pair: self._grouping.length(pair[1])):
            keys = tuple([waiting.pop(number)[0] for number, _ in group])
            notes.written["held"] = list(waiting.values())
            shape = (group.shape.rows, group.shape.width) if isinstance(group, Bucketed) and group.shape else None
            yield (keys, shape), self._batch([sample for _, sample in group], shape)

    def rebuild(self, lane: Lane, keys: Sequence[Key]) -> list[Any]:
        samples = iter(self.input.rebuild(lane, [key for members, _ in keys for key in members]))
        return [self._batch(list(islice(samples, len(members))), shape) for members, shape in keys]

    def seed_key(self, key: Key) -> object:
        return self.input.seed_key(key[0][0])

    def origin(self, key: Key) -> Origin | None:
        return None

    def count_corpora(self, key: Key, corpus: str, amount: int, counts: Counter[str]) -> None:
        for member in key[0]:
            self.input.count_corpora(member, corpus, amount, counts)

    def order_settings(self) -> object:
        return [value for value in vars(self._grouping).values() if not callable(value)]

    def _batch(self, samples: list[Any], shape: tuple[int, int] | None) -> Any:
        if type(samples[0]) is Packed:
            return stack(samples, self._grouping.rows_of(len(samples[0].tokens)))
        if shape is None:
            return samples
        return Bucketed(samples, Shape(*shape))
