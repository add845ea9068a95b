"""`summary.json` for the command line: records what the engine could not, and reads it back for tables. No torch."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from xltrain.storage.files import read_json
from xltrain.storage.records import Result, last_step_with, update_summary
from xltrain.storage.run_folder import RunFolder


def mark_failed(folder: Path, error: str) -> None:
    mark_summary(folder, status="failed", reason="error", error=error)


def mark_summary(folder: Path, **fields: Any) -> None:
    """Set some of `Result`'s fields. A full disk must not hide the error that is being reported."""
    with contextlib.suppress(OSError):
        update_summary(folder, **fields)


def run_result(folder: Path) -> Result | None:
    """The `Result` in a run's folder, or None."""
    return read_result(RunFolder(folder).summary)


def read_result(file: Path) -> Result | None:
    """The part of a summary that tables show, or None if the file is absent or damaged."""
    stored = read_json(file) or {}
    status, metrics = stored.get("status"), stored.get("metrics") or {}
    steps, seconds = stored.get("steps") or 0, stored.get("seconds") or 0.0
    if not isinstance(status, str) or not isinstance(metrics, dict) or not isinstance(steps, int):
        return None
    if not all(map(_is_metric_value, [steps, seconds, *metrics.values()])):
        return None
    reason, error = str(stored.get("reason") or ""), str(stored.get("error") or "")
    best = _checked_best(stored.get("best"))
    metric_steps = stored.get("metric_steps")
    if not isinstance(metric_steps, dict) or not all(isinstance(step, int) for step in metric_steps.values()):
        metric_steps = _logged_steps(RunFolder(file.parent).metrics, metrics)
    return Result(
        status=status,
        reason=reason,
        steps=steps,
        seconds=seconds,
        metrics=metrics,
        metric_steps=metric_steps,
        best=best,
        error=error or None,
    )


def result_metrics(result: Result | None) -> dict[str, float]:
    """Each metric's last value; and under `best/`, its value at the best checkpoint, or else its last again."""
    if result is None:
        return {}
    at_best = result.metrics
    if result.best is not None:
        at_best = at_best | result.best["metrics"] | {"step": result.best["step"]}
    return {f"best/{name}": value for name, value in at_best.items()} | result.metrics


def step_columns(result: Result | None, names: Iterable[str]) -> dict[str, int | None]:
    """For a table of the metrics `names`, the steps that they come from: `best/step`, `val/step` and `test/step`."""
    known: dict[str, int] = {}
    if result is not None:
        known = dict(result.metric_steps)
        if result.best is not None or "val" in known:
            known["best"] = result.best["step"] if result.best else known["val"]
    kinds = {"test" if name.startswith("best/test/") else name.partition("/")[0] for name in names}
    return {f"{kind}/step": known.get(kind) for kind in ("best", "val", "test") if kind in kinds}


def error_line(result: Result | None) -> str:
    """The first line of a failed run's error."""
    if result is None or result.error is None:
        return ""
    return result.error.strip().partition("\n")[0]


def _logged_steps(file: Path, metrics: dict[str, float]) -> dict[str, int]:
    """`metric_steps` from the metrics log, for a summary of an earlier release, which lacks it."""
    step = last_step_with(file, "val/") if any(name.startswith("val/") for name in metrics) else None
    return {} if step is None else {"val": step}


def _checked_best(best: Any) -> dict[str, Any] | None:
    if not isinstance(best, dict) or not isinstance(best.get("metrics"), dict) or "step" not in best:
        return None
    if not all(map(_is_metric_value, [best["step"], *best["metrics"].values()])):
        return None
    return best


def _is_metric_value(value: Any) -> bool:
    """Whether it is a number that a table can show. NaN is stored as null."""
    return value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < sys.maxsize)
