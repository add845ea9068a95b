"""How fast a run goes, and how much of its time it waits for data."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from time import monotonic

from xltrain.accel import Accelerator
from xltrain.data.feed import Feed
from xltrain.data.readers._base import Reader
from xltrain.distributed.comm import Communicator

# Below these, waiting is the ordinary cost of making a batch, or too brief to judge.
_LEAST_STEPS = 8
_LEAST_SECONDS = 0.25
_LEAST_SECONDS_A_STEP = 0.003
_TOLERATED_SHARE = 0.4

# Timings over less than this are noise, and writing them would slow a fast run.
_TIMING_SECONDS = 1.0


class Throughput:
    """A clock that runs only while the run works on one feed's batches."""

    def __init__(self, feed: Feed, warn: Callable[[str, str], None]) -> None:
        self._feed = feed
        self._warn = warn
        self._seconds = 0.0
        self._since: float | None = None
        self._timed_at = -math.inf
        self._timed_step = -1
        self._totals_then = 0.0, 0.0, 0, 0

    def start(self) -> None:
        self._since = monotonic()

    def stop(self) -> None:
        self._seconds, self._since = self._elapsed(), None

    def warn_if_starved(self, steps: int) -> None:
        """Warn if much of the time so far, which made `steps` steps, went on waiting."""
        waited = self._feed.waited
        if steps < _LEAST_STEPS or waited < max(_LEAST_SECONDS, steps * _LEAST_SECONDS_A_STEP):
            return
        share = min(waited / self._elapsed(), 1)
        if share <= _TOLERATED_SHARE:
            return
        cause, time = "slow loader", "training time"
        if self._feed.name != "train":
            cause, time = f"slow {self._feed.name} loader", f"time on the {self._feed.name} data"
        self._warn(
            cause,
            f"The run spends {share:.0%} of its {time} waiting for the loader ({waited / steps * 1000:.0f} ms a step). "
            f"{self._feed.reader.speed_advice()}",
        )

    def timings_are_due(self) -> bool:
        return monotonic() - self._timed_at >= _TIMING_SECONDS

    def timings(self, step: int, accel: Accelerator) -> dict[str, float]:
        """The `perf/` figures since they were last asked for."""
        totals = self._elapsed(), self._feed.waited, self._feed.total_samples, self._feed.total_tokens
        seconds, waited, samples, tokens = (new - old for new, old in zip(totals, self._totals_then, strict=True))
        if step == self._timed_step or seconds <= 0:
            return {}
        self._totals_then, self._timed_at, self._timed_step = totals, monotonic(), step
        report = accel.report()
        figures = {
            "perf/samples_per_second": samples / seconds,
            "perf/data_wait_share": min(waited / seconds, 1.0),
            "perf/peak_memory_mb": report.peak_memory / 2**20,
        }
        if tokens:
            figures["perf/tokens_per_second"] = tokens / seconds
        if report.compiles is not None:
            figures["perf/compiles"] = report.compiles
        return figures

    def _elapsed(self) -> float:
        if self._since is None:
            return self._seconds
        return self._seconds + monotonic() - self._since


_COUNT = "train/tokens"


class TokenCount:
    """Adds `train/tokens` to the training metrics, unless the task has ever logged that itself."""

    def __init__(self) -> None:
        self._is_the_users = False

    def added_to(self, metrics: dict[str, float], tokens: int) -> dict[str, float]:
        self._is_the_users |= _COUNT in metrics
        if self._is_the_users or not metrics or not tokens:
            return metrics
        return {**metrics, _COUNT: float(tokens)}


def take_shares(reader: Reader, comm: Communicator) -> dict[str, float]:
    """Each corpus's share of what has been trained on since the last call. All processes must call this."""
    if not reader.is_mixed:
        return {}
    totals: Counter[str] = Counter()
    for own in comm.all_gather(dict(reader.corpora)):
        totals.update(own)
    # A corpus that has ended stays, at 0, so that its curve shows that.
    reader.corpora.subtract(dict(reader.corpora))
    return {f"data/share/{name}": amount / totals.total() for name, amount in totals.items() if totals.total()}
