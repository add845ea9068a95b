"""How fast a run goes, and how much of its time it waits for data."""

from __future__ import annotations

from time import monotonic

from xltrain._console import Console
from xltrain.data._feed import Feed

# Below these, waiting is the ordinary cost of making a batch, or too brief to judge.
_LEAST_STEPS = 8
_LEAST_SECONDS = 0.25
_LEAST_SECONDS_A_STEP = 0.003
_TOLERATED_SHARE = 0.4


class Pace:
    """A clock that runs only while the run trains."""

    def __init__(self, feed: Feed, console: Console) -> None:
        self.seconds = 0.0
        self._feed = feed
        self._console = console
        self._since: float | None = None

    def start(self) -> None:
        self._since = monotonic()

    def stop(self) -> None:
        self.seconds, self._since = self.elapsed(), None

    def elapsed(self) -> float:
        return self.seconds + (0 if self._since is None else monotonic() - self._since)

    def judge(self, steps: int) -> None:
        """Warn if much of the time for these `steps` went on waiting."""
        waited = self._feed.waited
        if steps < _LEAST_STEPS or waited < max(_LEAST_SECONDS, steps * _LEAST_SECONDS_A_STEP):
            return
        if (share := min(waited / self.elapsed(), 1)) > _TOLERATED_SHARE:
            self._console.warn(
                "slow loader",
                f"The run spends {share:.0%} of its training time waiting for the loader ({waited / steps * 1000:.0f} "
                f"ms a step). {self._feed.reader.speed_advice()}",
            )
