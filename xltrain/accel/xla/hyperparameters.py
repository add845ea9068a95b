"""Lets a recorded XLA step follow a learning-rate or momentum schedule. Used by `replay.py`.

XLA turns each Python number of a step into a scalar input of the graph, but doesn't say which input is which number.
Comparing two traces shows which inputs changed together with which hyperparameters. A replay then feeds those inputs
the current values, and so computes exactly what a traced step would.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xltrain.accel.recording import Hyperparameters

_Term = tuple[int, str]
"""A parameter group's index, and an expression of its hyperparameters: `lr0`, `-lr0`, `1-betas1` or `decay`."""

Scalars = dict[int, Tensor]
"""A graph's scalar constants, on the host, by their position among its inputs."""


@dataclass(frozen=True)
class ScheduledInputs:
    """Which of a graph's scalar inputs follow which hyperparameters.

    XLA merges equal scalars into one input. So a step in which two of them become equal, or cease to be, is another
    graph, and the recording can't serve it.
    """

    followed: dict[int, list[_Term]]
    """For an input's position, the terms that it has changed together with. They must stay equal to each other."""
    dtypes: dict[int, torch.dtype]
    """The dtypes of those inputs."""
    ambiguous: dict[int, float]
    """Followed inputs that rounded to the same value in both traces, so that each may also be an unrelated constant."""
    unrelated: set[tuple[torch.dtype, float]]
    """The scalar inputs that follow no term."""
    fixed_terms: dict[_Term, float]
    """The terms that were equal in both traces, so that their position is unknown. They must not change."""
    non_numeric: list[Any]
    """The hyperparameters that are not numbers. They must not change either."""

    @classmethod
    def infer(
        cls, hyperparameters: tuple[Hyperparameters, Hyperparameters], scalars: tuple[Scalars, Scalars]
    ) -> ScheduledInputs | None:
        """Compare an earlier and a later trace. None if the hyperparameters don't explain all of their differences."""
        (before, non_numeric_before), (now, non_numeric) = map(_terms_of, hyperparameters)
        if non_numeric_before != non_numeric or before.keys() != now.keys():
            return None
        changed = [term for term in now if now[term] != before[term]]
        followed, unrelated, ambiguous = {}, set(), {}
        for position, scalar in scalars[1].items():
            earlier = scalars[0][position]
            terms = [term for term in changed if _holds(scalar, now[term]) and _holds(earlier, before[term])]
            if terms:
                followed[position] = terms
                # The weight decay factor is so near to 1 that it seldom changes, and is no number that users write.
                if scalar.equal(earlier) and any(expression != "decay" for _, expression in terms):
                    ambiguous[position] = scalar.item()
            elif scalar.equal(earlier):
                unrelated.add((scalar.dtype, scalar.item()))
            else:
                return None
        dtypes = {position: scalars[1][position].dtype for position in followed}
        fixed_terms = {term: now[term] for term in now if term not in changed}
        return cls(followed, dtypes, ambiguous, unrelated, fixed_terms, non_numeric)

    def values(self, hyperparameters: Hyperparameters) -> dict[int, float] | None:
        """What to feed each followed input, or None if these hyperparameters would make another graph."""
        current, non_numeric = _terms_of(hyperparameters)
        if non_numeric != self.non_numeric or not self.fixed_terms.items() <= current.items():
            return None
        values, taken = {}, set()
        for position, terms in self.followed.items():
            value = current[terms[0]]
            # XLA writes 0 and 1 into the graph itself, and optimizers leave out a term that is 0.
            if abs(value) in (0, 1) or any(current[term] != value for term in terms[1:]):
                return None
            rounded = _rounded(value, self.dtypes[position])
            scalar = self.dtypes[position], rounded
            if scalar in taken or scalar in self.unrelated or self.ambiguous.get(position, rounded) != rounded:
                return None
            taken.add(scalar)
            values[position] = value
        return values

    def predicts(self, hyperparameters: Hyperparameters, recorded: Scalars, traced: Scalars) -> bool:
        """Whether a replay under these hyperparameters would have fed the graph the `traced` scalars."""
        values = self.values(hyperparameters)
        if values is None:
            return False
        return all(
            _holds(scalar, values[position]) if position in values else scalar.equal(recorded[position])
            for position, scalar in traced.items()
        )


def _terms_of(hyperparameters: Hyperparameters) -> tuple[dict[_Term, float], list[Any]]:
    """Each number that an optimizer may derive from its hyperparameters, and those of them that are not numbers."""
    terms: dict[_Term, float] = {}
    non_numeric = []
    for group, values in enumerate(hyperparameters):
        for key, setting in values.items():
            for index, value in enumerate(setting if isinstance(setting, (tuple, list)) else (setting,)):
                if isinstance(value, bool) or not isinstance(value, (int, float)):
                    non_numeric.append(value)
                    continue
                name = f"{key}{index}"
                terms[group, name], terms[group, "-" + name], terms[group, "1-" + name] = value, -value, 1 - value
        if (group, "lr0") in terms and (group, "weight_decay0") in terms:
            terms[group, "decay"] = 1 - terms[group, "lr0"] * terms[group, "weight_decay0"]
    return terms, non_numeric


def _holds(scalar: Tensor, number: float) -> bool:
    return scalar.is_floating_point() and scalar.item() == _rounded(number, scalar.dtype)


def _rounded(number: float, dtype: torch.dtype) -> float:
    return torch.tensor(number, dtype=dtype).item()
