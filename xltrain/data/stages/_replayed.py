"""A chain from `stream`, or from `source` without `seek`. Its items have no keys, so only a replay resumes it.

Stored runs rest on the order and the random values of these chains, which must stay as they are.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from xltrain._utils.random_state import derive
from xltrain.data.stages._notes import Notes
from xltrain.data.stages._origins import Borrowed, Divided, Reading
from xltrain.data.stages._stage import Entry, Lane, Stage


@dataclass(frozen=True)
class Step:
    """A generator function of the items so far, and of a `seed` if it is `seeded`."""

    run: Callable[..., Iterator[Any]]
    seeded: bool = False


class Replayed(Stage):
    """The whole of such a chain is one stage, so that `pack`, `repeat` and `mix` can follow it."""

    seekable = False

    def __init__(self, origin: Divided | Borrowed, seed: int, steps: tuple[Step, ...] = ()) -> None:
        self.seed = derive(seed, len(steps))
        self.divides_itself = origin.divides_itself
        self._origin = origin
        self._given_seed = seed
        self._steps = steps

    def then(self, step: Step) -> Replayed:
        return Replayed(self._origin, self._given_seed, (*self._steps, step))

    def set_epoch(self, pass_index: int) -> None:
        self._origin.set_epoch(pass_index)

    def items(self, lane: Lane) -> Iterator[Any]:
        reading = self._reading(lane)
        flow = self._origin.read(reading)
        for position, step in enumerate(self._steps):
            if step.seeded:
                flow = step.run(flow, seed=reading.own_seed(position, self._origin.reader(reading)))
            else:
                flow = step.run(flow)
        return flow

    def read(self, lane: Lane, notes: Notes) -> Iterator[Entry]:
        for item in self.items(lane):
            yield None, item

    def _reading(self, lane: Lane) -> Reading:
        seed, pass_index = self._given_seed, lane.pass_index
        if lane.parts:
            seed = derive(seed, lane.parts)
        if lane.rounds and pass_index is not None:
            # The user's own data reshuffles by its epoch, so each round is given one.
            if any(lane.rounds):
                pass_index = derive(pass_index, lane.rounds) // 2
            self._origin.set_epoch(pass_index)
        return Reading(lane.share, seed, pass_index, sum(lane.rounds))
