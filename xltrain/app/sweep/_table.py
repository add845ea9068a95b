"""A sweep's results, best first: the table on the screen and `sweep.csv`."""

from __future__ import annotations

import csv
import io
import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xltrain._utils.console import logger
from xltrain.app.config._overrides import parse
from xltrain.app.run._summary import headline, steps_of
from xltrain.app.sweep import _text
from xltrain.app.sweep._ledger import Entry, Ledger
from xltrain.app.sweep._objective import Objective
from xltrain.storage.files import atomic_write
from xltrain.storage.records import Result
from xltrain.storage.run_folder import SWEEP_TABLE

_MOST_METRICS_SHOWN = 5
# Spreadsheets skip blanks and control characters, and some take the full-width signs too.
_FORMULA = re.compile(r"[\t\r\n]|[\s\0-\x1f\ufeff]*[-=+@\uff0d\uff1d\uff0b\uff20]")
_OWN_COLUMNS = ("job", "status", "steps", "seconds", "error", "folder", "overrides")


@dataclass(frozen=True)
class _Row:
    entry: Entry
    status: str
    value: float | None
    overrides: dict[str, str]
    result: Result | None
    metrics: dict[str, float]

    @property
    def ending(self) -> list[Any]:
        """Its steps, seconds and error."""
        if self.result is None:
            return [None, None, None]
        if self.status == "failed":
            return [self.result.steps, self.result.seconds, headline(self.result)]
        return [self.result.steps, self.result.seconds, None]


def _rows(ledger: Ledger, objective: Objective) -> list[_Row]:
    rows = [
        _Row(
            entry, entry.status, objective.value(entry), dict(map(_cell, entry.overrides)), entry.result, entry.metrics
        )
        for entry in ledger.entries
    ]
    rows.sort(key=lambda row: row.value or 0, reverse=objective.maximize)
    return sorted(rows, key=lambda row: (row.status != "completed", row.value is None))


def _cell(override: str) -> tuple[str, str]:
    key, _, value = override.partition("=")
    if key.startswith("~"):
        value = "(removed)"
    elif value.startswith(("'", '"')):
        value = str(parse(f"key={value}").value())
    column = key.lstrip("+~")
    if column in _OWN_COLUMNS:
        column += "="
    return column, value


def _columns(rows: list[_Row], objective: Objective) -> tuple[list[str], list[str]]:
    """The keys that were overridden, in the order typed, and the metrics, the objective first."""
    keys = dict.fromkeys(key for row in sorted(rows, key=lambda row: row.entry.number) for key in row.overrides)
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
    return (chosen or [name for name in metrics if name != "best/step"])[:_MOST_METRICS_SHOWN]


def write_csv(ledger: Ledger, objective: Objective) -> None:
    objective = objective.among(ledger.entries)
    rows = _rows(ledger, objective)
    keys, metrics = _columns(rows, objective)
    steps = [name for name in steps_of(None, metrics) if name not in metrics]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_inert, ["job", *keys, "status", *metrics, *steps, *_OWN_COLUMNS[2:]]))
    for row in rows:
        cells = [
            row.entry.number,
            *map(row.overrides.get, keys),
            row.status,
            *map(row.metrics.get, metrics),
            *map(steps_of(row.result, metrics).get, steps),
            *row.ending,
            ledger.subdir(row.entry),
            shlex.join(row.entry.overrides),
        ]
        writer.writerow(map(_inert, cells))
    with atomic_write(ledger.folder / SWEEP_TABLE) as file:
        file.write(text.getvalue().encode(errors="backslashreplace"))


def _inert(cell: Any) -> Any:
    """Spreadsheets run text that starts like a formula, as `+model.width=3` does, unless a quote mark leads it."""
    if isinstance(cell, str) and _FORMULA.match(cell) and not re.fullmatch(r"[-+][\d.]+(e[-+]?\d+)?", cell):
        return f"'{cell}"
    return cell


def report(ledger: Ledger, objective: Objective) -> None:
    """Write the file, and print what tells the jobs apart."""
    objective = objective.among(ledger.entries)
    rows = _rows(ledger, objective)
    if not rows:
        return
    write_csv(ledger, objective)
    keys, metrics = _columns(rows, objective)
    keys = [key for key in keys if len({row.overrides.get(key) for row in rows}) > 1]
    metrics = _shown_metrics(metrics, objective)
    table, trials = [["job", *keys, "status", *metrics, *steps_of(None, metrics), "steps"]], []
    for row in rows:
        cells = {key: _text.short(row.overrides.get(key, "")) for key in keys}
        figures = [_text.figure(row.metrics.get(name)) for name in metrics]
        steps = steps_of(row.result, metrics) | {"steps": row.ending[0]}
        table.append([str(row.entry.number), *cells.values(), row.status, *figures, *map(_text.step, steps.values())])
        if row.status == "completed":
            trials.append(_text.Trial(json.loads(row.entry.fingerprint), cells, row.metrics, steps))
    lines = [
        "",
        objective.complaint(ledger.entries) or _title(objective),
        *_text.aligned(table),
        *_text.over_seeds(trials, keys, metrics),
        *(f"#{row.entry.number} failed: {headline(row.result)}" for row in rows if row.status == "failed"),
        f"Table: {shown(ledger.folder / SWEEP_TABLE)}",
        f"Curves: tensorboard --logdir {shlex.quote(shown(ledger.folder))}",
    ]
    logger.info("\n".join(lines))


def _title(objective: Objective) -> str:
    if not objective.name:
        return "Jobs:"
    if objective.maximize:
        return f"Jobs by {objective.name}, highest first:"
    return f"Jobs by {objective.name}, lowest first:"


def shown(path: Path) -> str:
    """`path` as the user would type it."""
    if path.is_relative_to(Path.cwd()):
        return str(path.relative_to(Path.cwd()))
    return str(path)
