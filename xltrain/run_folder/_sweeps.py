"""Which run to suggest to someone who has named a folder of runs."""

from __future__ import annotations

import csv
from pathlib import Path

from xltrain.run_folder._names import SWEEP_TABLE, RunFolder


def likeliest_run(folder: Path) -> Path | None:
    """A sweep's winner; in any other folder, the last run by name, which is often its time."""
    inner = [*_ranked_jobs(folder), *sorted(folder.glob("*"), reverse=True)]
    return next((path for path in inner if RunFolder(path).has_checkpoint() or RunFolder(path).record.is_file()), None)


def _ranked_jobs(sweep: Path) -> list[Path]:
    try:
        with open(sweep / SWEEP_TABLE, newline="", encoding="utf-8") as file:
            # A quote mark leads a name that a spreadsheet would take for a formula.
            return [sweep / row["folder"].removeprefix("'") for row in csv.DictReader(file) if row.get("folder")]
    except (OSError, ValueError, csv.Error):
        return []
