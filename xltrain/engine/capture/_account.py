"""How many of a run's steps were replayed, and why the others were not."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from xltrain._utils.console import counted


@dataclass
class Account:
    """The steps of one stage, since this process started the run."""

    replayed: int = 0
    traced: Counter[str] = field(default_factory=Counter)
    """The other steps, by reason."""

    @property
    def steps(self) -> int:
        return self.replayed + self.traced.total()

    def summary(self) -> dict[str, Any]:
        share = self.replayed / max(self.steps, 1)
        return {"steps": self.steps, "replayed": self.replayed, "share": share, "traced": dict(self.traced)}

    def line(self, stage: str) -> str:
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in self.traced.most_common())
        steps = counted(self.steps, f"{stage} step")
        return f"replayed {self.replayed / self.steps:.0%} of {steps} (traced: {reasons})"
