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

from omegaconf import OmegaConf

import xltrain
from xltrain.app.config import _code, _overrides, _secrets, _stored, _yaml
from xltrain.app.config._job import Job
from xltrain.errors import ConfigError
from xltrain.storage.files import atomic_write
from xltrain.storage.run_folder import RunFolder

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

    def written(self) -> dict[str, Any]:
        """The config, with its interpolations kept."""
        values = OmegaConf.to_container(_yaml.parse(self.config, "its config"))
        if not isinstance(values, dict) or not values or "hydra" in values:
            raise ConfigError("its config is not that of a run.")
        return {str(key): value for key, value in values.items()}

    def values(self) -> dict[str, Any]:
        """The config for the next command to build on."""
        return self.written() | dict.fromkeys(REQUEST_KEYS) | {"mode": "fit"}


def read(folder: Path) -> Record | None:
    """The folder's record, or None if it has none. A damaged one is refused."""
    file = RunFolder(folder).record
    if not file.is_file():
        return None
    try:
        record = _stored.read(file, Record, FORMAT)
        record.values()
        for line in record.overrides:
            _overrides.parse(line)
    except _stored.LaterFormatError:
        raise
    except ConfigError as error:
        raise ConfigError(
            f"{file} should hold the run's config, but cannot be read: {error}\n"
            "Remove it, and give the run's experiment and overrides along with resume."
        ) from None
    return record


def write(job: Job, continues: bool) -> None:
    """Add this start to the record. Only training changes the config of a run that it `continues`."""
    overrides = [line for line in job.overrides if line.partition("=")[0] not in REQUEST_KEYS]
    record = Record(as_yaml(job), job.choices, _secrets.left_out(overrides), starts=[])
    earlier = None
    if continues:
        earlier = read(job.folder)
    if earlier and job.config.mode != "fit":
        record = earlier
    elif earlier:
        record.starts.extend(_secrets.left_out(earlier.starts))
    record.starts.append(_this_start(job))
    with atomic_write(RunFolder(job.folder).record) as file:
        file.write(json.dumps({"format": FORMAT, **asdict(record)}, indent=1).encode() + b"\n")


def as_yaml(job: Job) -> str:
    return OmegaConf.to_yaml(job.written)


def _this_start(job: Job) -> dict[str, Any]:
    loaded = ("torch", "torch_xla", "hydra", "omegaconf", "numpy")
    versions = {name: str(sys.modules[name].__version__) for name in loaded if sys.modules.get(name)}
    return {
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": shlex.join(job.command),
        "mode": job.config.mode,
        "folder": str(job.project),
        "run_dir": str(job.folder),
        "host": platform.node(),
        "versions": {"python": platform.python_version(), "xltrain": xltrain.__version__, **versions},
        "code": _code.digest(job.project, _code.modules_of_model(job.written)),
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
    state = {"commit": headers["branch.oid"], "branch": headers["branch.head"], "dirty": len(lines) > len(headers)}
    if state["commit"] == "(initial)":
        state["commit"] = None
    return state
