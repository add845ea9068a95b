"""`summary.json`: what a run amounts to. `Result` is its one schema."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from xltrain.run_folder._names import RunFolder
from xltrain.run_folder._writing import read_json, write_json


@dataclass(frozen=True, kw_only=True)
class Result:
    """What `Engine.fit` returns, and `summary.json` holds. Counts are over all processes and all resumed parts.

    Attributes:
        format: The number of this layout.
        status: `completed`, `interrupted` or `failed`.
        reason: The budget that ran out, the reason given to `request_stop`, the signal, or the error's class.
        steps: How many steps were made.
        seconds: How long the run took.
        epochs: For each epoch, its `steps`, `batches`, `samples` and `ended_by`.
        metrics: The latest value of each metric.
        accel: The device's `kind`, and how many `processes` and `devices` took part.
        compiles: How many graphs XLA compiled.
        warnings: The text of each warning.
        skipped_steps: The steps that `nonfinite="skip"` left out.
        compile_report: On XLA, why it compiled, and what fell back to the CPU.
        error: The message of the error that ended a failed run.
    """

    format: int = 1
    status: str
    reason: str
    steps: int = 0
    seconds: float = 0.0
    epochs: list[dict[str, Any]] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    accel: dict[str, Any] = field(default_factory=dict)
    compiles: int = 0
    warnings: list[str] = field(default_factory=list)
    skipped_steps: int = 0
    compile_report: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


def read_summary(folder: Path) -> dict[str, Any] | None:
    """The folder's summary as it is stored, or None if it has no readable one."""
    return read_json(RunFolder(folder).summary)


def write_summary(folder: Path, result: Result) -> None:
    write_json(RunFolder(folder).summary, asdict(result))


def update_summary(folder: Path, **fields: Any) -> None:
    """Set some of `Result`'s fields in the folder's summary. If there is none, one is begun."""
    changed = Result(**{"status": "failed", "reason": "error", **fields})
    summary = read_summary(folder) or asdict(changed)
    write_json(RunFolder(folder).summary, summary | fields)
