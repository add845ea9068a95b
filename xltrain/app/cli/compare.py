"""`xltrain compare PATH...`: finds the runs and sweeps under some folders, and prints them as one table."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xltrain.app.config.identity import differing_keys, job_fingerprint, job_settings
from xltrain.app.config.keys import flatten
from xltrain.app.config.run_record import read_run_record
from xltrain.app.config.secrets import without_secrets
from xltrain.app.process import print_error
from xltrain.app.run.summary import result_metrics, run_result, step_columns
from xltrain.app.sweep.job_index import JobIndex, SweepJob
from xltrain.app.sweep.table import (
    CompletedRun,
    align_columns,
    format_metric,
    format_setting,
    format_step,
    printable,
    seed_table,
)
from xltrain.errors import ConfigError
from xltrain.storage.records import Result
from xltrain.storage.run_folder import SWEEP_JOBS, RunFolder

_USAGE = "Usage: xltrain compare PATH... Each is a run folder, a sweep's, or a folder that holds such."


def compare(args: list[str]) -> int:
    if args in (["-h"], ["--help"]):
        print(_USAGE)
        return 0
    if not args:
        raise ConfigError(f"compare needs a folder. {_USAGE}")
    runs: dict[str, _ComparedRun] = {}
    for argument in args:
        for run in _runs_at(argument):
            runs.setdefault(os.path.realpath(run.folder), run)
    print("\n".join(_table_lines(list(runs.values()))))
    return 0


@dataclass(frozen=True)
class _ComparedRun:
    """One row of the table."""

    folder: Path
    status: str
    result: Result | None
    settings: dict[str, Any] | None
    """None for a run from Python, which has no saved config, and for one whose config is damaged."""
    choices: dict[str, Any]
    """The option of each config group."""

    @property
    def metrics(self) -> dict[str, float]:
        return result_metrics(self.result)

    def cell(self, key: str) -> str:
        if self.settings is None:
            return "?"
        values = self.choices | self.settings
        if key not in values:
            return ""
        if isinstance(values[key], str):
            return values[key]
        return json.dumps(values[key], ensure_ascii=False, separators=(",", ":"))


def _runs_at(argument: str) -> list[_ComparedRun]:
    path = Path(os.path.expanduser(argument))
    if not os.path.exists(path):
        raise ConfigError(f"{argument} does not exist. {_USAGE}")
    runs = list(_find_runs(path, seen=set()))
    if not runs:
        raise ConfigError(f"{argument} is no run and holds none: a run has a summary.json or a run.json. {_USAGE}")
    return runs


def _find_runs(folder: Path, seen: set[str]) -> Iterator[_ComparedRun]:
    """The runs in or under `folder`. Symbolic links may form a cycle, so each folder is `seen` once."""
    if os.path.realpath(folder) in seen:
        return
    seen.add(os.path.realpath(folder))
    files, jobs = RunFolder(folder), _sweep_jobs(folder)
    if jobs:
        yield from map(_read_sweep_job, jobs)
    elif os.path.isfile(files.summary) or os.path.isfile(files.record):
        yield _read_single_run(folder)
    else:
        for inner in sorted(folder.glob("[!.]*/")):
            yield from _find_runs(inner, seen)


def _sweep_jobs(folder: Path) -> list[SweepJob]:
    if not os.path.isfile(folder / SWEEP_JOBS):
        return []
    try:
        return JobIndex(folder).jobs
    except ConfigError as error:
        print_error(f"Warning: {_first_line(error)} Its jobs are shown as single runs.")
        return []


def _first_line(error: ConfigError) -> str:
    return printable(str(error).partition("\n")[0])


def _read_sweep_job(job: SweepJob) -> _ComparedRun:
    """A job that was trained further since its sweep is shown as it is now, as `xt.load` and an export give it."""
    at_sweep, now = job.result, run_result(job.folder)
    if at_sweep is None or not at_sweep.steps or (now is not None and _same_training(now, at_sweep)):
        return _read_run(job.folder, job.status, at_sweep, job.settings)
    print_error(
        f"Note: {printable(str(job.folder))} has changed since its sweep. It is shown as it is now; "
        "the sweep's own table has it as it was."
    )
    return _read_single_run(job.folder)


def _same_training(one: Result, other: Result) -> bool:
    """Compares only what more training changes, and a later test does not."""
    losses = [result.metrics.get("train/loss") for result in (one, other)]
    return (one.steps, one.best, losses[0]) == (other.steps, other.best, losses[1])


def _read_single_run(folder: Path) -> _ComparedRun:
    result = run_result(folder)
    return _read_run(folder, result.status if result else "unfinished", result, None)


def _read_run(folder: Path, status: str, result: Result | None, planned: dict[str, Any] | None) -> _ComparedRun:
    """`planned` has the settings of a sweep's job, which may not have started."""
    try:
        record = read_run_record(folder)
    except ConfigError as error:
        print_error(f"Warning: {_first_line(error)}")
        record = None
    choices, settings = {}, planned
    if record is not None:
        choices = record.choices
    if record is not None and planned is None:
        settings = flatten(without_secrets(record.unresolved()))
    if planned is not None:
        settings = flatten(without_secrets(_nested(planned)))
    if settings is not None:
        settings = {key: value for key, value in job_settings(settings).items() if key not in ("mode", "resume")}
    return _ComparedRun(folder, status, result, settings, choices)


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    """Turn dotted keys back into nested dicts."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, name = key.split(".")
        node = tree
        for parent in parents:
            if not isinstance(node.setdefault(parent, {}), dict):
                return flat  # A key of the user's has a dot in it.
            node = node[parent]
        node[name] = value
    return tree


def _differing_keys(runs: list[_ComparedRun]) -> list[str]:
    """The settings that differ between the runs. A group's option stands for the keys that follow from it."""
    known = [run.settings for run in runs if run.settings is not None]
    keys = sorted({key for other in known[1:] for key in differing_keys(known[0], other)})
    chosen = [run.choices for run in runs if run.choices]
    groups = [group for group in next(iter(chosen), {}) if len({str(each.get(group)) for each in chosen}) > 1]

    def goes_with_option(key: str) -> bool:
        group = key.partition(".")[0]
        if group not in groups or (all(key in each for each in known) and not key.endswith(("._target_", ".name"))):
            return False
        pairs = {(str(run.choices.get(group)), run.cell(key)) for run in runs if run.settings is not None}
        return len(pairs) == len({option for option, _ in pairs})

    return [*groups, *(key for key in keys if not goes_with_option(key))]


def _shown_metrics(runs: list[_ComparedRun]) -> list[str]:
    names = sorted({name for run in runs for name in run.metrics})
    shown = [name for prefix in ("best/val/", "val/", "test/") for name in names if name.startswith(prefix)]
    return shown or [name for name in names if not name.startswith("best/")]


def _table_lines(runs: list[_ComparedRun]) -> list[str]:
    keys, metrics = _differing_keys(runs), _shown_metrics(runs)
    table, completed = [["run", *keys, "status", "steps", *metrics, *step_columns(None, metrics)]], []
    for run in runs:
        cells, values = {key: format_setting(run.cell(key)) for key in keys}, run.metrics
        steps, last = step_columns(run.result, metrics), run.result.steps if run.result else None
        shown = [format_metric(values.get(name)) for name in metrics]
        table.append(
            [str(run.folder), *cells.values(), run.status, format_step(last), *shown, *map(format_step, steps.values())]
        )
        if run.status == "completed" and run.settings is not None:
            settings = json.loads(job_fingerprint(run.settings))
            completed.append(CompletedRun(settings, cells, values, steps | {"steps": last}))
    return [*align_columns(table), *seed_table(completed, keys, metrics)]
