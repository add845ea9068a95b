"""The median of paired ratios, and an interval for it that assumes nothing of their distribution."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import comb
from statistics import median

FEWEST_ROUNDS = 6
"""With fewer, even the least and the greatest ratio enclose the true median less than 95 times in 100."""


@dataclass(frozen=True)
class Ratio:
    median: float
    interval: tuple[float, float] | None
    overall: float
    """The ratio of the sums, which also shows a cost that falls in few of the rounds."""


def paired(times: Sequence[float], baseline_times: Sequence[float]) -> Ratio:
    ratios = sorted(time / baseline for time, baseline in zip(times, baseline_times, strict=True))
    return Ratio(median(ratios), _interval(ratios), sum(times) / sum(baseline_times))


def _interval(ordered: Sequence[float]) -> tuple[float, float] | None:
    """The sign test's 95% interval: each value lies below the true median as often as a coin shows heads."""
    count, interval, ways = len(ordered), None, 0
    for below in range(count):
        ways += comb(count, below)
        if 40 * ways > 2**count:
            break
        interval = (ordered[below], ordered[-1 - below])
    return interval
