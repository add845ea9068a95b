"""Finds an optimizer's moving settings among a graph's constants, so that a replay can pass their present values.

XLA makes each Python number of a step an input of the graph. So a recorded step can follow any schedule, and computes
just what the traced one does.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xltrain.accel._recorder import GroupSettings

Numbers = dict[tuple[int, str], float]
"""By parameter group and formula, each number that an optimizer may make of its settings."""


def numbers_in(settings: GroupSettings) -> tuple[Numbers, list[Any]]:
    """The numbers, and the settings that are no numbers."""
    numbers: Numbers = {}
    others = []
    for at, group in enumerate(settings):
        for name, setting in group.items():
            for place, value in enumerate(setting if isinstance(setting, (tuple, list)) else (setting,)):
                if isinstance(value, bool) or not isinstance(value, (int, float)):
                    others.append(value)
                    continue
                term = f"{name}{place}"
                numbers[at, term], numbers[at, "-" + term], numbers[at, "1-" + term] = value, -value, 1 - value
        if (at, "lr0") in numbers and (at, "weight_decay0") in numbers:
            numbers[at, "decay"] = 1 - numbers[at, "lr0"] * numbers[at, "weight_decay0"]
    return numbers, others


def _is(constant: Tensor, number: float) -> bool:
    return constant.is_floating_point() and constant.item() == _rounded(number, constant.dtype)


def _rounded(number: float, dtype: torch.dtype) -> float:
    return torch.tensor(number, dtype=dtype).item()


@dataclass(frozen=True)
class Rates:
    """Which constants follow which numbers. XLA gives equal constants one input, which makes another graph."""

    followed: dict[int, list[tuple[int, str]]]
    """For a constant's place, the numbers that it has followed. They must stay equal to each other."""
    fixed: Numbers
    """The numbers that have not been seen to move, so that their place is unknown."""
    others: list[Any]
    dtypes: dict[int, torch.dtype]
    steady: set[tuple[torch.dtype, float]]
    """The constants that follow nothing."""
    pinned: dict[int, float]
    """Followed constants that rounded alike in both steps, so that each may also stand for a steady one."""

    @classmethod
    def between(
        cls, settings: tuple[GroupSettings, GroupSettings], scalars: tuple[dict[int, Tensor], dict[int, Tensor]]
    ) -> Rates | None:
        """From two steps' settings and scalar constants, which are on the host. None if those differ in more."""
        (before, others_before), (now, others) = map(numbers_in, settings)
        if others_before != others or before.keys() != now.keys():
            return None
        moved = [name for name in now if now[name] != before[name]]
        followed, steady, pinned = {}, set(), {}
        for place, constant in scalars[1].items():
            names = [name for name in moved if _is(constant, now[name]) and _is(scalars[0][place], before[name])]
            if names:
                followed[place] = names
                # The factor of weight decay lies so near to 1 that it seldom moves, and is no number that users write.
                if constant.equal(scalars[0][place]) and any(formula != "decay" for _, formula in names):
                    pinned[place] = constant.item()
            elif constant.equal(scalars[0][place]):
                steady.add((constant.dtype, constant.item()))
            else:
                return None
        fixed = {name: now[name] for name in now if name not in moved}
        return cls(followed, fixed, others, {place: scalars[1][place].dtype for place in followed}, steady, pinned)

    def values(self, settings: GroupSettings) -> dict[int, float] | None:
        """The moving constants under these settings, or None if a recording cannot follow those."""
        numbers, others = numbers_in(settings)
        if others != self.others or not self.fixed.items() <= numbers.items():
            return None
        values, taken = {}, set()
        for place, names in self.followed.items():
            value = numbers[names[0]]
            # XLA writes 0 and 1 into the graph itself, and optimizers skip a term that is 0.
            if abs(value) in (0, 1) or any(numbers[name] != value for name in names[1:]):
                return None
            constant = self.dtypes[place], _rounded(value, self.dtypes[place])
            if constant in taken or constant in self.steady or self.pinned.get(place, constant[1]) != constant[1]:
                return None
            taken.add(constant)
            values[place] = value
        return values

    def explain(self, settings: GroupSettings, recorded: dict[int, Tensor], scalars: dict[int, Tensor]) -> bool:
        """Whether a step with these settings and scalars is the recorded one."""
        values = self.values(settings)
        if values is None:
            return False
        return all(
            _is(scalar, values[place]) if place in values else scalar.equal(recorded[place])
            for place, scalar in scalars.items()
        )
