"""`jobs.json`: which job has which folder, so that a second run finds its jobs in any order and in a grown grid."""

from __future__ import annotations

import json
import random
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xltrain import _folder
from xltrain.errors import ConfigError

_FORMAT = 1
# A copy of summary.json as the job left it. That file says "completed" before the final test, and changes if the
# job's folder is later resumed or tested with other settings.
RESULT = "result.json"


@dataclass(frozen=True)
class Entry:
    """One job. Its state is read from its folder, where it is up to date even if the sweep was killed."""

    number: int
    folder: Path
    overrides: list[str]
    settings: dict[str, Any]

    @property
    def summary(self) -> dict[str, Any]:
        return _folder.read_summary(self.folder, RESULT) or _folder.read_summary(self.folder) or {}

    @property
    def status(self) -> str:
        if _folder.read_summary(self.folder, RESULT):
            return "completed"
        said = (_folder.read_summary(self.folder) or {}).get("status")
        if said in ("failed", "interrupted"):
            return str(said)
        return "interrupted" if self.folder.exists() else "pending"


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.seed = random.SystemRandom().randrange(2**31)
        self.entries: list[Entry] = []
        self._path = folder / "jobs.json"
        if self._path.exists():
            self._read()

    def _read(self) -> None:
        try:
            saved = json.loads(self._path.read_text(encoding="utf-8-sig"))
            if saved["format"] != _FORMAT:
                raise ValueError(f"it has format {saved['format']}, and this release reads {_FORMAT}")
            self.seed = int(saved["seed"])
            self.entries = [Entry(**{**job, "folder": self.folder / job["folder"]}) for job in saved["jobs"]]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ConfigError(
                f"{self._path} must list this sweep's jobs, but cannot be read: {error!r}. "
                "Restore it, or choose another hydra.sweep.dir."
            ) from None

    def save(self) -> None:
        jobs = [{**vars(entry), "folder": self.subdir(entry)} for entry in self.entries]
        with _folder.replacing(self._path) as file:
            file.write(json.dumps({"format": _FORMAT, "seed": self.seed, "jobs": jobs}, indent=1).encode())

    def subdir(self, entry: Entry) -> str:
        inside = entry.folder.is_relative_to(self.folder)
        return str(entry.folder.relative_to(self.folder) if inside else entry.folder)

    def find(self, settings: dict[str, Any], but: Collection[int]) -> Entry | None:
        """The first job with these settings whose number is not in `but`."""
        return next((each for each in self.entries if each.settings == settings and each.number not in but), None)

    def add(self, subdir: str, overrides: list[str], settings: dict[str, Any]) -> Entry:
        """Enter a new job, in `subdir` or, if another job or run has that folder, beside it."""
        number = len(self.entries)
        taken = {entry.folder for entry in self.entries} | {self.folder}
        folder = self.folder / subdir
        while folder in taken or folder.exists():
            subdir = f"{subdir}_{number}"
            folder = self.folder / subdir
        self.entries.append(Entry(number, folder, overrides, settings))
        return self.entries[-1]
