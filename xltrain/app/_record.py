"""`run.json`: the config that a run is resumed with, and the command, versions and git state of each start."""

from __future__ import annotations

import json
import platform
import shlex
import subprocess
import sys
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

import xltrain
from xltrain._folder import replacing
from xltrain.app._job import Job
from xltrain.errors import ConfigError

NAME = "run.json"
FORMAT = 1
REQUEST_KEYS = ("mode", "resume", "init", "checkpoint")
"""What a command asks of a run, as opposed to what the run is. The next command starts without them."""


@dataclass(frozen=True)
class Record:
    config: str
    """YAML, since JSON would turn a mapping's numeric keys into text."""
    choices: dict[str, Any]
    overrides: list[str]
    starts: list[dict[str, Any]]

    def values(self) -> dict[str, Any]:
        values: Any = OmegaConf.to_container(OmegaConf.create(self.config))
        return {**values, **dict.fromkeys(REQUEST_KEYS), "mode": "fit"}


def read(folder: Path) -> Record | None:
    file = folder / NAME
    if not file.is_file():
        return None
    try:
        saved = json.loads(file.read_text(encoding="utf-8-sig"))
        if saved["format"] <= FORMAT:
            record = Record(saved["config"], saved["choices"], saved["overrides"], saved["starts"])
            record.values()
            return record
    except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError) as error:
        raise ConfigError(
            f"{file} should hold the run's config, but cannot be read ({error!r}). "
            "Remove it, and give the run's experiment and overrides along with resume."
        ) from None
    raise ConfigError(f"{file} has format {saved['format']}, and this xltrain reads up to {FORMAT}. Upgrade xltrain.")


def write(job: Job, continues: bool) -> None:
    """Add this start to the record. Only training changes the config of a run that it `continues`."""
    earlier = read(job.folder) if continues else None
    starts = [*(earlier.starts if earlier else []), _start(job)]
    if earlier and job.config.mode != "fit":
        record = Record(earlier.config, earlier.choices, earlier.overrides, starts)
    else:
        overrides = [line for line in job.overrides if line.partition("=")[0] not in REQUEST_KEYS]
        record = Record(as_yaml(job), job.choices, overrides, starts)
    with replacing(job.folder / NAME) as file:
        file.write(json.dumps({"format": FORMAT, **asdict(record)}, indent=1).encode() + b"\n")


def as_yaml(job: Job) -> str:
    return OmegaConf.to_yaml(job.written)


def _start(job: Job) -> dict[str, Any]:
    loaded = ("torch", "torch_xla", "hydra", "omegaconf", "numpy")
    versions = {name: str(sys.modules[name].__version__) for name in loaded if sys.modules.get(name)}
    return {
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": shlex.join(job.command),
        "folder": str(job.project),
        "host": platform.node(),
        "versions": {"python": platform.python_version(), "xltrain": xltrain.__version__, **versions},
        "git": _git_state(job.project),
    }


def _git_state(project: Path) -> dict[str, Any] | None:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        status = subprocess.run(command, cwd=project, capture_output=True, check=True, timeout=5)
    except (OSError, subprocess.SubprocessError):
        return None
    lines = status.stdout.decode(errors="replace").splitlines()
    headers = dict(line[2:].split(" ", 1) for line in lines if line.startswith("# "))
    return {
        "commit": None if headers["branch.oid"] == "(initial)" else headers["branch.oid"],
        "branch": headers["branch.head"],
        "dirty": len(lines) > len(headers),
    }
