"""Runs contenders in short rounds, each right before or after the baseline, so that a slow spell meets both."""

from __future__ import annotations

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import monotonic

from benchmarks.contenders import Contender, Figures
from benchmarks.processes import started


@dataclass(frozen=True)
class Runs:
    """All that one contender measured, and for each of its turns the time of the baseline's turn beside it."""

    name: str
    warm_up: Figures
    turns: list[Figures] = field(default_factory=list)
    baseline_seconds: list[float] = field(default_factory=list)

    def values(self, figure: str = "seconds") -> list[float]:
        return [turn[figure] for turn in self.turns]


def one_round(others: int, chance: random.Random) -> list[list[int]]:
    """The order of a round, as groups: the baseline, which is 0, with a contender on one side of it or on both."""
    order = chance.sample(range(1, others + 1), others)
    groups = [[order[at], 0, *order[at + 1 : at + 2]] for at in range(0, others, 2)]
    return [chance.choice([group, group[::-1]]) for group in groups]


def race(contenders: Sequence[Contender], rounds: int, seconds: float = 0) -> list[Runs]:
    """Compare all with the first, for at least `rounds` and at least `seconds`, after an untimed turn for each."""
    chance = random.Random(0)
    with started(contenders) as players:
        runs = [Runs(player.contender.name, player.report()) for player in players]
        deadline = monotonic() + seconds
        for done in itertools.count():
            if done >= rounds and monotonic() >= deadline:
                break
            playing = [number for number, each in enumerate(contenders) if done < each.most_rounds]
            for group in one_round(len(playing) - 1, chance):
                turns = {playing[place]: players[playing[place]].turn() for place in group}
                for number, turn in turns.items():
                    runs[number].turns.append(turn)
                    runs[number].baseline_seconds.append(turns[0]["seconds"])
    return runs
