"""Format 1: the whole state in one file of torch's. No pickled code is ever loaded."""

from __future__ import annotations

import os
import shutil
import zipfile
from pathlib import Path
from typing import Any

import torch

from xltrain.checkpoint._store import Unreadable
from xltrain.errors import ConfigError
from xltrain.storage.files import atomic_write

FORMAT = 1


def _load(path: Path, verify: bool, mapped: bool) -> Any:
    try:
        if verify:
            # torch writes checksums, but doesn't check them.
            with zipfile.ZipFile(path) as archive:
                if archive.testzip() is not None:
                    raise Unreadable("it fails its checksum")
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except Unreadable:
        raise
    except Exception as error:
        if "weights_only" in str(error).lower():
            raise Unreadable("it holds pickled code") from error
        raise Unreadable("it is cut short, or no checkpoint") from error


def _checked(state: Any, path: Path) -> dict[str, Any]:
    if not isinstance(state, dict):
        raise Unreadable(f"it holds a {type(state).__name__}")
    if "model" not in state and all(isinstance(value, torch.Tensor) for value in state.values()):
        return {"model": state}  # A bare state_dict.
    if not isinstance(state.get("model"), dict):
        raise Unreadable('it has no "model"')
    if isinstance(state.get("format"), int) and state["format"] > FORMAT:
        raise ConfigError(
            f"{path} has format {state['format']}, and in a single file this xltrain reads up to {FORMAT}. Upgrade "
            "xltrain."
        )
    return state


class SingleFile:
    """The `Store` of runs in which each process has the whole model."""

    def write(self, state: dict[str, Any], path: Path) -> None:
        with atomic_write(path) as file:
            torch.save(state, file)

    def read(self, path: Path) -> dict[str, Any]:
        return _checked(_load(path, verify=True, mapped=False), path)

    def mapped(self, path: Path, verify: bool) -> dict[str, Any]:
        """As `read`, with tensors that map the file."""
        return _checked(_load(path, verify, mapped=True), path)

    def peek(self, path: Path, key: str) -> Any:
        try:
            return self.mapped(path, verify=False).get(key)
        except Unreadable:
            return None

    def link(self, source: Path, target: Path) -> None:
        partial = target.with_name(f".{target.name}.partial")
        partial.unlink(missing_ok=True)
        try:
            os.link(source, partial)
        except OSError:  # The file system has no hard links.
            self.copy(source, target)
        else:
            os.replace(partial, target)

    def copy(self, source: Path, target: Path) -> None:
        with atomic_write(target) as file, open(source, "rb") as original:
            shutil.copyfileobj(original, file)

    def remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)
