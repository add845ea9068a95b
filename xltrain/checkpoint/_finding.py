"""From the value of `resume`, `init` or `checkpoint` to the newest whole checkpoint that it can mean."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xltrain import _portable
from xltrain._peers import Peers
from xltrain.checkpoint._single_file import SingleFile
from xltrain.checkpoint._store import Unreadable
from xltrain.errors import ConfigError
from xltrain.run_folder import CheckpointFolder, RunFolder

_KEYWORDS = {"resume": ("auto",), "checkpoint": ("best", "last")}


@dataclass(frozen=True)
class Saved:
    """A checkpoint that was read."""

    path: Path
    state: dict[str, Any]


def _candidates(path: Path) -> list[Path]:
    """The files that may serve for `path`, newest first."""
    if not path.exists():
        return []
    if RunFolder(path).checkpoints.path.is_dir():
        return RunFolder(path).checkpoints.newest_first()
    if path.is_dir():
        return CheckpointFolder(path).newest_first()
    if path == CheckpointFolder(path.parent).last:
        return CheckpointFolder(path.parent).newest_first()
    return [path]


def _find(setting: str, path: Path, required: bool) -> tuple[Saved | None, list[str]]:
    """The checkpoint, and the newer files that could not be read."""
    damaged: list[str] = []
    for file in _candidates(path):
        try:
            return Saved(file, SingleFile().read(file)), damaged
        except Unreadable as reason:
            damaged.append(f"{file} ({reason})")
    if damaged:
        raise ConfigError(f"{setting} finds no whole checkpoint: {'; '.join(damaged)}. Name another run or file.")
    if required:
        problem = "holds no checkpoint" if path.is_dir() else "does not exist"
        raise ConfigError(f"{setting} needs a run folder or a checkpoint file, but {path} {problem}. Check the path.")
    return None, []


def fetch(
    name: str, value: str | os.PathLike[str], run_dir: Path | None, peers: Peers, warn: Callable[[str, str], None]
) -> Saved | None:
    """The checkpoint that the argument `name` asks for. Rank 0 reads it for all, so no shared disk is needed."""
    if not isinstance(value, (str, os.PathLike)):
        raise ConfigError(
            f"{name}={value!r} must be the path of a run folder or a checkpoint. Pass a string or a Path."
        )
    setting, path, required = f"{name}={os.fspath(value)}", Path(value).expanduser(), True
    if value in _KEYWORDS.get(name, ()):
        if run_dir is None:
            raise ConfigError(
                f"{setting} looks in the run folder, but the engine has none. Give it a run_dir, or name a path."
            )
        if value == "auto":
            path, required = run_dir, False
        else:
            path = RunFolder(run_dir).checkpoints.named(str(value))
    saved, damaged = peers.on_rank_zero(lambda: _find(setting, path, required))
    if saved is None:
        return None
    if damaged:
        warn("damaged", f"Could not read {'; '.join(damaged)}. The newest whole checkpoint serves: {saved.path}.")
    return Saved(saved.path, _portable.unpack(saved.state))
