"""Shared by the W&B and MLflow trackers: a run's name, sweep, final status and best metrics."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from xltrain.errors import ConfigError
from xltrain.hooks import Run
from xltrain.storage.records import read_summary
from xltrain.storage.run_folder import SWEEP_JOBS


def require_installed(module: str) -> None:
    """Refuse before training: once the run has begun, a tracker's failure is only a warning."""
    if importlib.util.find_spec(module) is None:
        raise ConfigError(
            f"This tracker needs {module}, which is not installed. In xltrain's clone, run: pip install '.[{module}]'"
        )


def run_name(run: Run) -> str | None:
    """The end of the run folder's path, such as `mnist/2030-01-01_12-00-00`."""
    if run.run_dir is None:
        return None
    return _last_two_parts(run.run_dir)


def sweep_name(run: Run) -> str | None:
    """The name of the sweep that the run is a job of, if it is one."""
    if run.run_dir is None:
        return None
    return next((_last_two_parts(folder) for folder in run.run_dir.parents if (folder / SWEEP_JOBS).is_file()), None)


def final_status(run: Run, status: str) -> str:
    """The run's status, after a fit or test that ended with `status`. A later test leaves it as training did."""
    # On the command line, a fit is complete only once its final test is.
    is_part_of_fit = run.stage == "train" or (isinstance(run.config, dict) and run.config.get("mode") == "fit")
    if is_part_of_fit or run.run_dir is None:
        return status
    summary = read_summary(run.run_dir) or {}
    if summary.get("steps") and summary.get("status") in ("completed", "interrupted", "failed"):
        return summary["status"]
    return status


def best_metrics(run: Run) -> dict[str, float]:
    """The best checkpoint's step and validation metrics, as `best/...`."""
    if run.best is None:
        return {}
    best = {f"best/{name}": value for name, value in run.best["metrics"].items() if name.startswith("val/")}
    best["best/step"] = run.best["step"]
    return {name: value for name, value in best.items() if name not in run.metrics}


def _last_two_parts(folder: Path) -> str:
    return f"{folder.parent.name}/{folder.name}"
