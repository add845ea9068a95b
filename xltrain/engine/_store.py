"""Finds and reads checkpoint files. No pickled code is ever loaded."""

from __future__ import annotations

import os
import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from xltrain import _portable
from xltrain.engine._session import Session
from xltrain.errors import ConfigError

FORMAT = 1
BEST, LAST = "best.pt", "last.pt"


@dataclass(frozen=True)
class Saved:
    """A checkpoint that was read, and the newer files that could not be."""

    path: Path
    state: dict[str, Any]
    damaged: list[str] = field(default_factory=list)

    def is_in(self, run_dir: Path) -> bool:
        return self.path.resolve().parent == (run_dir / "checkpoints").resolve()


class _Unreadable(Exception):
    pass


def step_file(folder: Path, step: int) -> Path:
    return folder / f"step-{step:09}.pt"


def step_files(folder: Path) -> dict[int, Path]:
    """The folder's numbered checkpoints, newest first."""
    matches = [(re.fullmatch(r"step-(\d+)\.pt", path.name), path) for path in folder.glob("step-*.pt")]
    return dict(sorted(((int(match[1]), path) for match, path in matches if match), reverse=True))


def _read(path: Path, verify: bool = True) -> dict[str, Any]:
    try:
        if verify:
            # torch writes checksums, but doesn't check them.
            with zipfile.ZipFile(path) as archive:
                if archive.testzip() is not None:
                    raise _Unreadable("it fails its checksum")
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=not verify)
    except _Unreadable:
        raise
    except Exception as error:
        pickled = "weights_only" in str(error).lower()
        raise _Unreadable("it holds pickled code" if pickled else "it is cut short, or no checkpoint") from error
    if not isinstance(state, dict):
        raise _Unreadable(f"it holds a {type(state).__name__}")
    if "model" not in state and all(isinstance(value, torch.Tensor) for value in state.values()):
        return {"model": state}  # A bare state_dict.
    if not isinstance(state.get("model"), dict):
        raise _Unreadable('it has no "model"')
    if isinstance(state.get("format"), int) and state["format"] > FORMAT:
        raise ConfigError(
            f"{path} has format {state['format']}, and this xltrain reads up to {FORMAT}. Upgrade xltrain."
        )
    return state


def best_record(folder: Path) -> dict[str, Any] | None:
    """What made `best.pt` the best, if that file is there and says."""
    try:
        return _read(folder / BEST, verify=False).get("best")
    except _Unreadable:
        return None


def _candidates(path: Path) -> list[Path]:
    """The files that may serve for `path`, newest first."""
    if path.is_dir():
        folder = path / "checkpoints" if (path / "checkpoints").is_dir() else path
    elif path.name == LAST and path.exists():
        folder = path.parent
    else:
        return [path] if path.exists() else []
    return [file for file in (folder / LAST, *step_files(folder).values(), folder / BEST) if file.exists()]


def _find(setting: str, path: Path, required: bool) -> Saved | None:
    damaged: list[str] = []
    for file in _candidates(path):
        try:
            return Saved(file, _read(file), damaged)
        except _Unreadable as reason:
            damaged.append(f"{file} ({reason})")
    if damaged:
        raise ConfigError(f"{setting} finds no whole checkpoint: {'; '.join(damaged)}. Name another run or file.")
    if required:
        problem = "holds no checkpoint" if path.is_dir() else "does not exist"
        raise ConfigError(f"{setting} needs a run folder or a checkpoint file, but {path} {problem}. Check the path.")
    return None


def fetch(session: Session, name: str, value: str | os.PathLike[str]) -> Saved | None:
    """The checkpoint that the argument `name` asks for. Rank 0 reads it for all, so no shared disk is needed."""
    if not isinstance(value, (str, os.PathLike)):
        raise ConfigError(
            f"{name}={value!r} must be the path of a run folder or a checkpoint. Pass a string or a Path."
        )
    setting, run_dir, path = f"{name}={os.fspath(value)}", session.run.run_dir, Path(value).expanduser()
    keyword = value in {"resume": ("auto",), "checkpoint": ("best", "last")}.get(name, ())
    if keyword:
        if run_dir is None:
            raise ConfigError(
                f"{setting} looks in the run folder, but the engine has none. Give it a run_dir, or name a path."
            )
        path = run_dir if value == "auto" else run_dir / "checkpoints" / f"{value}.pt"
    saved = session.on_rank_zero(lambda: _find(setting, path, required=not (keyword and value == "auto")))
    if saved is None:
        return None
    if saved.damaged:
        session.console.warn(
            "damaged", f"Could not read {'; '.join(saved.damaged)}. The newest whole checkpoint serves: {saved.path}."
        )
    return Saved(saved.path, _portable.unpack(saved.state))
