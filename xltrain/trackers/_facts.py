"""What a tracker tells its service about a run, besides the curves."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from xltrain.errors import ConfigError
from xltrain.hooks import Run
from xltrain.storage.records import read_summary
from xltrain.storage.run_folder import SWEEP_JOBS


def require(module: str) -> None:
    """Refuse before training: once the run has begun, a tracker's failure is only a warning."""
    if importlib.util.find_spec(module) is None:
        raise ConfigError(
            f"This tracker needs {module}, which is not installed. In xltrain's clone, run: pip install '.[{module}]'"
        )


def _short(folder: Path) -> str:
    return f"{folder.parent.name}/{folder.name}"


def name_of(run: Run) -> str | None:
    """The end of its folder's path, such as `mnist/2030-01-01_12-00-00`."""
    if run.run_dir is None:
        return None
    return _short(run.run_dir)


def sweep_of(run: Run) -> str | None:
    """The name of the sweep that the run is a job of, if it is one."""
    if run.run_dir is None:
        return None
    return next((_short(folder) for folder in run.run_dir.parents if (folder / SWEEP_JOBS).is_file()), None)


def status_of(run: Run, status: str) -> str:
    """The run's status, after a fit or test that ended with `status`. A later test leaves it as training did."""
    # On the command line, a fit is complete only once its final test is.
    is_part_of_fit = run.stage == "train" or (isinstance(run.config, dict) and run.config.get("mode") == "fit")
    if is_part_of_fit or run.run_dir is None:
        return status
    summary = read_summary(run.run_dir) or {}
    if summary.get("steps") and summary.get("status") in ("completed", "interrupted", "failed"):
        return summary["status"]
    return status


def best_of(run: Run) -> dict[str, float]:
    """The best checkpoint's step and validation metrics, as `best/...`."""
    if run.best is None:
        return {}
    figures = {f"best/{name}": value for name, value in run.best["metrics"].items() if name.startswith("val/")}
    figures["best/step"] = run.best["step"]
    return {name: value for name, value in figures.items() if name not in run.metrics}
