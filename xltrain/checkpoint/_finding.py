"""From a path to the newest whole checkpoint that it can mean."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xltrain.checkpoint._averaging import averaged
from xltrain.checkpoint._store import Store, Unreadable
from xltrain.checkpoint.formats import AnyFormat
from xltrain.errors import ConfigError
from xltrain.storage.run_folder import CheckpointFolder, RunFolder, is_checkpoint_folder, stored_path


@dataclass(frozen=True)
class LoadedCheckpoint:
    """A checkpoint that was read."""

    path: Path
    state: dict[str, Any]
    origin: str
    """What messages call it: its path, or the URL that it was downloaded from."""


@dataclass(frozen=True)
class SearchResult:
    """The outcome of a search."""

    saved: LoadedCheckpoint | None
    damaged: list[str]
    """The newer files that could not be read, each with the reason."""

    def or_refuse(self, setting: str, absence: str | None) -> SearchResult:
        """`absence` says what is wrong if there is no checkpoint at all, or is None if that is fine."""
        if self.saved is None and self.damaged:
            files = "; ".join(self.damaged)
            raise ConfigError(f"{setting} finds no whole checkpoint: {files}. Name another run or file.")
        if self.saved is None and absence is not None:
            raise ConfigError(f"{setting} needs a run folder or a checkpoint file, but {absence}. Check the path.")
        return self


def _candidates(path: Path) -> list[Path]:
    """The files that may serve for `path`, newest first."""
    path = stored_path(path)
    if path.name == "last" and (path.is_symlink() or is_checkpoint_folder(path)) and RunFolder.around(path):
        return CheckpointFolder(path.parent).newest_first()
    if not path.exists():
        return []
    if is_checkpoint_folder(path):
        return [path]
    if RunFolder(path).checkpoints.path.is_dir():
        return RunFolder(path).checkpoints.newest_first()
    if path.is_dir():
        return CheckpointFolder(path).newest_first()
    if path == CheckpointFolder(path.parent).last:
        return CheckpointFolder(path.parent).newest_first()
    return [path]


def _average(folder: CheckpointFolder, path: Path) -> SearchResult:
    def read_top() -> Iterator[dict[str, Any]]:
        for file in folder.top():
            saved = find(file, AnyFormat()).or_refuse("checkpoint=average", f"{file} is gone").saved
            assert saved is not None
            yield saved.state

    best = find(folder.best, AnyFormat())
    if best.saved is None:
        return best
    state = averaged(best.saved.state, read_top())
    return SearchResult(LoadedCheckpoint(path, state, f"the average of {len(state['averaged'])} in {folder.path}"), [])


def find(path: Path, store: Store) -> SearchResult:
    """A folder's `average` is no file: it is worked out from its best checkpoints."""
    if path == CheckpointFolder(path.parent).named("average") and not path.exists():
        return _average(CheckpointFolder(path.parent), path)
    damaged: list[str] = []
    for file in _candidates(path):
        try:
            return SearchResult(LoadedCheckpoint(file, store.read(file), str(file)), damaged)
        except Unreadable as reason:
            damaged.append(f"{file} ({reason})")
    return SearchResult(None, damaged)
