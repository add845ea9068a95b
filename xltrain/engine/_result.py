"""What a run amounts to."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Result:
    """The fields of `summary.json`. Counts are over all processes."""

    format: int = 1
    status: str
    """`completed`, `interrupted` or `failed`."""
    reason: str
    """The budget that ran out, the reason given to `request_stop`, the signal, or the error's class."""
    steps: int
    seconds: float
    epochs: list[dict[str, Any]]
    metrics: dict[str, float]
    """The latest value of each metric."""
    accel: dict[str, Any]
    compiles: int
    warnings: list[str]
    skipped_steps: int = 0
    """Steps that `nonfinite="skip"` left out."""
    compile_report: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
