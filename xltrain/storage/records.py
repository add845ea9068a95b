"""A run's results on disk: `summary.json`, whose schema is `Result`, and `metrics.jsonl`, with a line for each log."""

from __future__ import annotations

import contextlib
import json
import types
import typing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from xltrain._utils.redaction import redacted
from xltrain._utils.tree import map_leaves
from xltrain.storage.files import AppendOnlyFile, read_json, to_json, write_json
from xltrain.storage.run_folder import RunFolder


@dataclass(frozen=True, kw_only=True)
class Result:
    """What `Engine.fit` returns, and `summary.json` holds. Counts are over all processes and all resumed parts.

    Attributes:
        format: The version of this schema.
        status: `completed`, `interrupted` or `failed`.
        reason: The budget that ran out, the reason given to `request_stop`, the signal, or the error's class.
        steps: How many training steps were made.
        seconds: How long the run took.
        epochs: For each epoch, its `steps`, `batches`, `samples` and `ended_by`.
        metrics: The latest value of each metric.
        metric_steps: For `val` and `test`, the step of the weights on which their `metrics` were computed.
        best: The `step` and the `metrics` of the best checkpoint, or None if no metric has chosen one.
        accel: The device's `kind`, and how many `processes` and `devices` took part.
        compiles: How many graphs XLA compiled.
        warnings: The text of each warning.
        skipped_steps: How many updates `nonfinite="skip"` left out.
        compile_report: On XLA, why it compiled, and what fell back to the CPU.
        capture: For `training` and `evaluation` in the latest start of the run: its `steps`, how many were `replayed`,
            their `share`, and how many were `traced` for each reason.
        error: The message of the error that ended a failed run.
    """

    format: int = 1
    status: str
    reason: str
    steps: int = 0
    seconds: float = 0.0
    epochs: list[dict[str, Any]] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    metric_steps: dict[str, int] = field(default_factory=dict)
    best: dict[str, Any] | None = None
    accel: dict[str, Any] = field(default_factory=dict)
    compiles: int = 0
    warnings: list[str] = field(default_factory=list)
    skipped_steps: int = 0
    compile_report: dict[str, Any] = field(default_factory=dict)
    capture: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


def read_summary(folder: Path) -> dict[str, Any] | None:
    """The run's summary, without any field that has the wrong type; None if it has no readable one."""
    summary = read_json(RunFolder(folder).summary)
    if summary is None:
        return None
    annotations = typing.get_type_hints(Result)
    return {name: value for name, value in summary.items() if _has_type(value, annotations.get(name, Any))}


def write_summary(folder: Path, result: Result) -> None:
    _write_redacted(folder, asdict(result))


def update_summary(folder: Path, **fields: Any) -> None:
    """Set some of `Result`'s fields in the run's summary. If there is none, it is created, by default as failed."""
    default = Result(**{"status": "failed", "reason": "error", **fields})
    summary = read_summary(folder) or asdict(default)
    _write_redacted(folder, summary | fields)


class MetricsFile:
    """Appends to `metrics.jsonl`. Its methods raise `OSError` on a full disk, and work again once there is room."""

    OWN_KEYS = ("step", "epoch")
    """Each line has these keys, so no metric may take their names."""

    def __init__(self, path: Path) -> None:
        self._file = AppendOnlyFile(path)

    def write(self, step: int, epoch: int, metrics: dict[str, float]) -> None:
        self._file.write((to_json({"step": step, "epoch": epoch, **metrics}) + "\n").encode())

    def rewind(self, step: int) -> None:
        """Drop the lines after `step`, as a run that resumes from there will log them again."""
        if not self._file.path.exists():
            return
        with open(self._file.path, "r+b") as file:
            content = file.read()
            kept = len(content)
            # From the end, so that a long run resumes as quickly as a short one.
            while kept:
                start = content.rfind(b"\n", 0, kept - 1) + 1
                if _was_logged_by(step, content[start:kept]):
                    break
                kept = start
            file.truncate(kept)
            if kept and content[kept - 1 : kept] != b"\n":
                file.seek(kept)
                file.write(b"\n")

    def close(self) -> None:
        self._file.close()


def last_step_with(path: Path, prefix: str) -> int | None:
    """The last step in the metrics file `path` that has a metric whose name begins with `prefix`, if any."""
    with contextlib.suppress(OSError):
        for line in reversed(path.read_bytes().splitlines()):
            with contextlib.suppress(ValueError, KeyError, TypeError):
                logged = json.loads(line)
                if any(str(name).startswith(prefix) for name in logged):
                    return int(logged["step"])
    return None


def _was_logged_by(step: int, line: bytes) -> bool:
    try:
        return bool(json.loads(line)["step"] <= step)
    except (ValueError, KeyError, TypeError):  # The line is blank, or a kill has truncated it.
        return False


def _write_redacted(folder: Path, summary: dict[str, Any]) -> None:
    messages = {name: summary[name] for name in ("reason", "warnings", "error") if summary.get(name)}
    write_json(RunFolder(folder).summary, summary | map_leaves(redacted, messages))


def _has_type(value: Any, annotation: Any) -> bool:
    """`isinstance` for a value from JSON and a type annotation."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is list:
        return isinstance(value, list) and all(_has_type(each, arguments[0]) for each in value)
    if origin is dict:
        return isinstance(value, dict) and all(_has_type(each, arguments[1]) for each in value.values())
    if origin in (typing.Union, types.UnionType):
        return any(_has_type(value, each) for each in arguments)
    if annotation is float:
        return value is None or isinstance(value, (int, float))  # A number that is not finite is stored as null.
    return annotation is Any or isinstance(value, annotation)
