"""A sweep's results, best first, on the screen and in `sweep.csv`; and the text tables that `compare` prints too."""

from __future__ import annotations

import csv
import io
import json
import math
import re
import shlex
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xltrain._utils.console import logger
from xltrain.app.config.overrides import parse_override
from xltrain.app.run.summary import error_line, step_columns
from xltrain.app.sweep.job_index import JobIndex, SweepJob
from xltrain.app.sweep.objective import Objective
from xltrain.storage.files import atomic_write
from xltrain.storage.records import Result
from xltrain.storage.run_folder import SWEEP_TABLE

_MAX_METRICS_SHOWN = 5
# Spreadsheets skip blanks and control characters, and some take the full-width signs too.
_FORMULA = re.compile(r"[\t\r\n]|[\s\0-\x1f\ufeff]*[-=+@\uff0d\uff1d\uff0b\uff20]")
_OWN_COLUMNS = ("job", "status", "steps", "seconds", "error", "folder", "overrides")


def print_table(index: JobIndex, objective: Objective) -> None:
    """Write `sweep.csv`, and print a table of the settings that differ, the status and the main metrics."""
    objective = objective.resolved_for(index.jobs)
    rows = _rows(index, objective)
    if not rows:
        return
    write_csv(index, objective)
    keys, metrics = _columns(rows, objective)
    keys = [key for key in keys if len({row.overrides.get(key) for row in rows}) > 1]
    metrics = _shown_metrics(metrics, objective)
    table, completed = [["job", *keys, "status", *metrics, *step_columns(None, metrics), "steps"]], []
    for row in rows:
        cells = {key: format_setting(row.overrides.get(key, "")) for key in keys}
        values = [format_metric(row.metrics.get(name)) for name in metrics]
        steps = step_columns(row.result, metrics) | {"steps": row.outcome[0]}
        table.append([str(row.job.number), *cells.values(), row.status, *values, *map(format_step, steps.values())])
        if row.status == "completed":
            completed.append(CompletedRun(json.loads(row.job.fingerprint), cells, row.metrics, steps))
    lines = [
        "",
        objective.missing_metric_message(index.jobs) or _title(objective),
        *align_columns(table),
        *seed_table(completed, keys, metrics),
        *(f"#{row.job.number} failed: {error_line(row.result)}" for row in rows if row.status == "failed"),
        f"Table: {relative_to_cwd(index.folder / SWEEP_TABLE)}",
        f"Curves: tensorboard --logdir {shlex.quote(relative_to_cwd(index.folder))}",
    ]
    logger.info("\n".join(lines))


def write_csv(index: JobIndex, objective: Objective) -> None:
    """Write `sweep.csv`, with every override and metric."""
    objective = objective.resolved_for(index.jobs)
    rows = _rows(index, objective)
    keys, metrics = _columns(rows, objective)
    steps = [name for name in step_columns(None, metrics) if name not in metrics]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_escape_formula, ["job", *keys, "status", *metrics, *steps, *_OWN_COLUMNS[2:]]))
    for row in rows:
        cells = [
            row.job.number,
            *map(row.overrides.get, keys),
            row.status,
            *map(row.metrics.get, metrics),
            *map(step_columns(row.result, metrics).get, steps),
            *row.outcome,
            index.subdir(row.job),
            shlex.join(row.job.overrides),
        ]
        writer.writerow(map(_escape_formula, cells))
    with atomic_write(index.folder / SWEEP_TABLE) as file:
        file.write(text.getvalue().encode(errors="backslashreplace"))


def relative_to_cwd(path: Path) -> str:
    """`path` as the user would type it."""
    if path.is_relative_to(Path.cwd()):
        return str(path.relative_to(Path.cwd()))
    return str(path)


@dataclass(frozen=True)
class _Row:
    job: SweepJob
    status: str
    value: float | None
    overrides: dict[str, str]
    result: Result | None
    metrics: dict[str, float]

    @property
    def outcome(self) -> list[Any]:
        """Its steps, seconds and error."""
        if self.result is None:
            return [None, None, None]
        if self.status == "failed":
            return [self.result.steps, self.result.seconds, error_line(self.result)]
        return [self.result.steps, self.result.seconds, None]


def _rows(index: JobIndex, objective: Objective) -> list[_Row]:
    """Completed jobs first, by the objective."""
    rows = [
        _Row(job, job.status, objective.value(job), dict(map(_override_cell, job.overrides)), job.result, job.metrics)
        for job in index.jobs
    ]
    rows.sort(key=lambda row: row.value or 0, reverse=objective.maximize)
    return sorted(rows, key=lambda row: (row.status != "completed", row.value is None))


def _override_cell(override: str) -> tuple[str, str]:
    """The override's column and value. A key that is named like one of the table's own columns gets a `=`."""
    key, _, value = override.partition("=")
    if key.startswith("~"):
        value = "(removed)"
    elif value.startswith(("'", '"')):
        value = str(parse_override(f"key={value}").value())
    column = key.lstrip("+~")
    if column in _OWN_COLUMNS:
        column += "="
    return column, value


def _columns(rows: list[_Row], objective: Objective) -> tuple[list[str], list[str]]:
    """The keys that were overridden, in the order typed, and the metrics, the objective first."""
    keys = dict.fromkeys(key for row in sorted(rows, key=lambda row: row.job.number) for key in row.overrides)
    metrics = {name for row in rows for name in row.metrics}
    own = {name for row in rows if row.result for name in row.result.metrics}
    kept = [name for name in metrics if name in (*own, objective.name, "best/step") or name.startswith("best/val/")]
    first = ("best/val/", "val/")
    return list(keys), sorted(kept, key=lambda name: (name != objective.name, not name.startswith(first), name))


def _shown_metrics(metrics: list[str], objective: Objective) -> list[str]:
    """The objective, validation at the same point as it, and the test."""
    prefixes = ("val/", "test/")
    if objective.name.startswith("best/"):
        prefixes = ("best/val/", "test/")
    always = (objective.name, objective.name.removeprefix("best/"))
    chosen = [name for name in metrics if name in always or name.startswith(prefixes)]
    return (chosen or [name for name in metrics if name != "best/step"])[:_MAX_METRICS_SHOWN]


def _escape_formula(cell: Any) -> Any:
    """Spreadsheets run text that starts like a formula, as `+model.width=3` does, unless a quote mark leads it."""
    if isinstance(cell, str) and _FORMULA.match(cell) and not re.fullmatch(r"[-+][\d.]+(e[-+]?\d+)?", cell):
        return f"'{cell}"
    return cell


def _title(objective: Objective) -> str:
    if not objective.name:
        return "Jobs:"
    if objective.maximize:
        return f"Jobs by {objective.name}, highest first:"
    return f"Jobs by {objective.name}, lowest first:"


def seed_table(completed: Sequence[CompletedRun], keys: Sequence[str], metrics: Sequence[str]) -> list[str]:
    """A table of means, with a row for each set of runs that differ only in their seed. Empty if there is none."""
    groups: dict[str, dict[str, CompletedRun]] = {}
    for run in completed:
        seeds = {key: value for key, value in run.settings.items() if _is_seed(key)}
        others = {key: value for key, value in run.settings.items() if key not in seeds}
        # A repeat with the same seed is no further sample.
        groups.setdefault(_as_key(others), {}).setdefault(_as_key(seeds), run)
    keys = [key for key in keys if not _is_seed(key)]
    rows = []
    for group in (list(each.values()) for each in groups.values() if len(each) > 1):
        spreads = [_mean_and_std([run.metrics.get(name) for run in group]) for name in metrics]
        steps = [_step_range([run.steps[name] for run in group]) for name in group[0].steps]
        rows.append([*(group[0].cells.get(key, "") for key in keys), str(len(group)), *spreads, *steps])
    if not rows:
        return []
    header = [*keys, "seeds", *metrics, *completed[0].steps]
    return ["", "Mean +/- standard deviation over seeds:", *align_columns([header, *rows])]


@dataclass(frozen=True)
class CompletedRun:
    """A completed run, for the table of means."""

    settings: Mapping[str, Any]
    """All that distinguishes it from other runs, by dotted key."""
    cells: Mapping[str, str]
    """Its settings as the table shows them."""
    metrics: Mapping[str, float | None]
    steps: Mapping[str, int | None]
    """The steps of the metrics, by column."""


def format_metric(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.4g}"


def format_step(value: int | None) -> str:
    return "" if value is None else str(value)


def format_setting(value: str) -> str:
    """Shorten a long float, as a search draws numbers of 17 digits. The files keep them all."""
    if re.fullmatch(r"-?\d+\.\d{8,}(e[-+]?\d+)?", value):
        return format_metric(float(value))
    return value


def printable(text: str) -> str:
    """Escape line breaks and terminal control codes in users' text."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def align_columns(table: Sequence[Sequence[str]]) -> list[str]:
    rows = [list(map(printable, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _is_seed(key: str) -> bool:
    return key.rpartition(".")[2] == "seed"


def _as_key(settings: Mapping[str, Any]) -> str:
    return json.dumps(settings, sort_keys=True, default=str)


def _step_range(steps: list[int | None]) -> str:
    known = sorted(each for each in steps if each is not None)
    return "-".join(map(str, dict.fromkeys([*known[:1], *known[-1:]])))


def _mean_and_std(values: list[float | None]) -> str:
    """Gives nan if any run diverged, since a mean that left it out would flatter the setting."""
    finite = [value for value in values if value is not None and math.isfinite(value)]
    if not finite:
        return ""
    if len(finite) < len(values):
        return "nan"
    return f"{format_metric(statistics.mean(finite))} +/- {statistics.stdev(finite):.2g}"
