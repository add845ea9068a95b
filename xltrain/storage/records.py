"""`summary.json`: what a run amounts to. `Result` is its one schema."""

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
        format: The number of this layout.
        status: `completed`, `interrupted` or `failed`.
        reason: The budget that ran out, the reason given to `request_stop`, the signal, or the error's class.
        steps: How many steps were made.
        seconds: How long the run took.
        epochs: For each epoch, its `steps`, `batches`, `samples` and `ended_by`.
        metrics: The latest value of each metric.
        metric_steps: For `val` and `test`, the step of the weights that those of the `metrics` are from.
        best: The `step` and the `metrics` of the best checkpoint, or None if no metric has chosen one.
        accel: The device's `kind`, and how many `processes` and `devices` took part.
        compiles: How many graphs XLA compiled.
        warnings: The text of each warning.
        skipped_steps: The steps that `nonfinite="skip"` left out.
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


def _fits(value: Any, kind: Any) -> bool:
    """Whether a value from JSON is of the annotated `kind`."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is list:
        return isinstance(value, list) and all(_fits(each, arguments[0]) for each in value)
    if origin is dict:
        return isinstance(value, dict) and all(_fits(each, arguments[1]) for each in value.values())
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, each) for each in arguments)
    if kind is float:
        return value is None or isinstance(value, (int, float))  # A number that is not finite is stored as null.
    return kind is Any or isinstance(value, kind)


def read_summary(folder: Path) -> dict[str, Any] | None:
    """The folder's summary, less any field that damage has given another type; None if it has no readable one."""
    summary = read_json(RunFolder(folder).summary)
    if summary is None:
        return None
    kinds = typing.get_type_hints(Result)
    return {name: value for name, value in summary.items() if _fits(value, kinds.get(name, Any))}


def _write(folder: Path, summary: dict[str, Any]) -> None:
    messages = {name: summary[name] for name in ("reason", "warnings", "error") if summary.get(name)}
    write_json(RunFolder(folder).summary, summary | map_leaves(redacted, messages))


def write_summary(folder: Path, result: Result) -> None:
    _write(folder, asdict(result))


def update_summary(folder: Path, **fields: Any) -> None:
    """Set some of `Result`'s fields in the folder's summary. If there is none, one is begun."""
    changed = Result(**{"status": "failed", "reason": "error", **fields})
    summary = read_summary(folder) or asdict(changed)
    _write(folder, summary | fields)


def _is_up_to(step: int, line: bytes) -> bool:
    try:
        return bool(json.loads(line)["step"] <= step)
    except (ValueError, KeyError, TypeError):  # It is blank, or a kill cut it short.
        return False


def last_step_with(path: Path, prefix: str) -> int | None:
    """The last step at which a metric under `prefix` was logged, if any was."""
    with contextlib.suppress(OSError):
        for line in reversed(path.read_bytes().splitlines()):
            with contextlib.suppress(ValueError, KeyError, TypeError):
                logged = json.loads(line)
                if any(str(name).startswith(prefix) for name in logged):
                    return int(logged["step"])
    return None


class MetricsFile:
    """Its methods raise `OSError` on a full disk, and work again once there is room."""

    OWN_KEYS = ("step", "epoch")

    def __init__(self, path: Path) -> None:
        self._file = AppendOnlyFile(path)

    def write(self, step: int, epoch: int, metrics: dict[str, float]) -> None:
        self._file.write((to_json({"step": step, "epoch": epoch, **metrics}) + "\n").encode())

    def rewind(self, step: int) -> None:
        """Forget what was logged after `step`, which is about to be trained again."""
        if not self._file.path.exists():
            return
        with open(self._file.path, "r+b") as file:
            content = file.read()
            kept = len(content)
            # From the end, so that a long run resumes as quickly as a short one.
            while kept:
                start = content.rfind(b"\n", 0, kept - 1) + 1
                if _is_up_to(step, content[start:kept]):
                    break
                kept = start
            file.truncate(kept)
            if kept and content[kept - 1 : kept] != b"\n":
                file.seek(kept)
                file.write(b"\n")

    def close(self) -> None:
        self._file.close()
