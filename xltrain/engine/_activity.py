"""What a run is doing, for an error to say."""

from __future__ import annotations

from xltrain.hooks import Run


class Activity:
    def __init__(self, run: Run) -> None:
        self.doing = "starting"
        self._run = run

    def describe(self) -> str:
        if not self._run.step:
            return self.doing
        return f"{self.doing}, after step {self._run.step:,}"
