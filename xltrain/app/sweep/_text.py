"""Tables of runs, as text for a terminal."""

from __future__ import annotations

import json
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Trial:
    """A completed run, for the table of means."""

    settings: Mapping[str, Any]
    """All that tells it from other runs, by dotted key."""
    cells: Mapping[str, str]
    """Its settings as the table shows them."""
    figures: Mapping[str, float | None]
    steps: Mapping[str, int | None]
    """The steps of the figures, by column."""


def figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.4g}"


def step(value: int | None) -> str:
    return "" if value is None else str(value)


def short(value: str) -> str:
    """A search draws numbers of 17 digits; the files keep them all."""
    if re.fullmatch(r"-?\d+\.\d{8,}(e[-+]?\d+)?", value):
        return figure(float(value))
    return value


def printable(text: str) -> str:
    """A line break or a terminal's escape code in users' text is shown, not obeyed."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def aligned(table: Sequence[Sequence[str]]) -> list[str]:
    rows = [list(map(printable, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def over_seeds(trials: Sequence[Trial], keys: Sequence[str], metrics: Sequence[str]) -> list[str]:
    """The lines of a table with a row for the runs that differ only in their seed; none if no two runs do."""
    groups: dict[str, dict[str, Trial]] = {}
    for trial in trials:
        seeds = {key: value for key, value in trial.settings.items() if _is_seed(key)}
        others = {key: value for key, value in trial.settings.items() if key not in seeds}
        # A repeat with the same seed is no further sample.
        groups.setdefault(_spelled(others), {}).setdefault(_spelled(seeds), trial)
    keys = [key for key in keys if not _is_seed(key)]
    rows = []
    for group in (list(each.values()) for each in groups.values() if len(each) > 1):
        spreads = [_spread([trial.figures.get(name) for trial in group]) for name in metrics]
        steps = [_range([trial.steps[name] for trial in group]) for name in group[0].steps]
        rows.append([*(group[0].cells.get(key, "") for key in keys), str(len(group)), *spreads, *steps])
    if not rows:
        return []
    header = [*keys, "seeds", *metrics, *trials[0].steps]
    return ["", "Mean +/- standard deviation over seeds:", *aligned([header, *rows])]


def _is_seed(key: str) -> bool:
    return key.rpartition(".")[2] == "seed"


def _spelled(settings: Mapping[str, Any]) -> str:
    return json.dumps(settings, sort_keys=True, default=str)


def _range(steps: list[int | None]) -> str:
    known = sorted(each for each in steps if each is not None)
    return "-".join(map(str, dict.fromkeys([*known[:1], *known[-1:]])))


def _spread(values: list[float | None]) -> str:
    """A mean that left out the run that diverged would flatter the others."""
    finite = [value for value in values if value is not None and math.isfinite(value)]
    if not finite:
        return ""
    if len(finite) < len(values):
        return "nan"
    return f"{figure(statistics.mean(finite))} +/- {statistics.stdev(finite):.2g}"
