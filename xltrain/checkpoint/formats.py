"""The `Store` of both formats, which may lie side by side in a run that has changed `parallel`."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from xltrain._utils.shards import ShardedTensor, map_state, to_full_tensors
from xltrain.checkpoint._store import Unreadable
from xltrain.checkpoint.sharded import FORMAT, is_packed, may_be_split, read_folder, step_of, write_folder
from xltrain.checkpoint.single_file import SingleFile
from xltrain.errors import ConfigError
from xltrain.storage.files import sync_folder
from xltrain.storage.run_folder import MANIFEST, CheckpointFolder, stored_path

_UNFINISHED = ".unfinished-"


def _is_in_pieces(path: Path) -> bool:
    return path.is_dir() or is_packed(path)


def open_lazily(path: Path, verify: bool = False) -> dict[str, Any]:
    """A state with `ShardedTensor`, not yet read, for all that a split model may want only a share of."""
    read = read_folder if _is_in_pieces(path) else SingleFile().mapped
    state = read(path, verify)
    stand_ins: dict[int, ShardedTensor] = {}

    def lazily(value: Tensor | ShardedTensor, keys: tuple[Any, ...]) -> Tensor | ShardedTensor:
        if may_be_split(value, keys):
            return stand_ins.setdefault(id(value), ShardedTensor.of(value))
        return to_full_tensors(value).clone()  # Or it would keep the whole file mapped.

    return map_state(lazily, state)


def read_checkpoint(path: Path) -> dict[str, Any]:
    return AnyFormat().read(path)


def peek_checkpoint(path: Path, key: str) -> Any:
    return AnyFormat().peek(path, key)


class AnyFormat:
    """It takes the names that format 1 has, such as `last.pt`, for either. It reads whole tensors, unless `lazily`."""

    def __init__(self, lazily: bool = False) -> None:
        self._lazily = lazily
        self._files = SingleFile()

    def write(self, state: dict[str, Any], path: Path) -> None:
        if state.get("format") == FORMAT:
            _publish(path, state["step"], lambda folder: write_folder(state, folder))
        else:
            self._files.write(state, path)
            _remove_folder(path)

    def read(self, path: Path) -> dict[str, Any]:
        path = stored_path(path)
        if self._lazily:
            return open_lazily(path, verify=True)
        if _is_in_pieces(path):
            return to_full_tensors(read_folder(path, verify=False))  # Each piece is checked as it is read.
        return self._files.read(path)

    def peek(self, path: Path, key: str) -> Any:
        path = stored_path(path)
        if not _is_in_pieces(path):
            return self._files.peek(path, key)
        with contextlib.suppress(Unreadable):
            return to_full_tensors(read_folder(path, verify=False).get(key))
        return None

    def link(self, source: Path, target: Path) -> None:
        self._duplicate(stored_path(source), target, self._files.link)

    def copy(self, source: Path, target: Path) -> None:
        self._duplicate(stored_path(source), target, self._files.copy)

    def remove(self, path: Path) -> None:
        name = path.with_suffix(".pt")
        self._files.remove(name)
        _remove_folder(name)

    def _duplicate(self, source: Path, target: Path, duplicate: Callable[[Path, Path], None]) -> None:
        if not source.is_dir():
            duplicate(source, target)
            _remove_folder(target)
            return
        source = source.resolve()

        def fill(folder: Path) -> None:
            for file in sorted(source.iterdir(), key=lambda file: file.name == MANIFEST):
                duplicate(file, folder / file.name)

        with contextlib.suppress(Unreadable):  # Without its manifest, it is no checkpoint.
            _publish(target, step_of(source), fill, source)


def _publish(name: Path, step: int, fill: Callable[[Path], None], source: Path | None = None) -> None:
    """Have `fill` make a checkpoint's folder, unless that is `source` already, and give it `name` once it is whole."""
    checkpoints = CheckpointFolder(name.parent)
    folder, link = checkpoints.folder_behind(name, step), name.with_suffix("")
    earlier = None
    if link.is_symlink() and name != checkpoints.last:  # The last's folder stays, as it is a numbered one.
        earlier = link.resolve()
    try:
        if folder.resolve() != source:
            unfinished = _unfinished(name)
            unfinished.mkdir()
            fill(unfinished)
            sync_folder(unfinished)
            if folder.exists():  # A folder cannot take another's place in one move.
                if link != folder:
                    _point(link, unfinished)
                folder.rename(_unfinished(name))
            unfinished.rename(folder)
        if link != folder:
            _point(link, folder)
        name.unlink(missing_ok=True)
        if earlier and earlier.parent == folder.resolve().parent and earlier != folder.resolve():
            sync_folder(name.parent)
            _delete(earlier)
    finally:
        in_use = {each.resolve() for each in name.parent.iterdir() if each.is_symlink()}
        for leftover in name.parent.glob(f"{_UNFINISHED}*"):
            if leftover.resolve() not in in_use:
                shutil.rmtree(leftover, ignore_errors=True)


def check_links(folder: Path) -> None:
    """Find out now, rather than at each save, whether `folder` can hold checkpoints of format 2."""
    link = folder / f".{uuid.uuid4().hex}.partial"
    try:
        link.symlink_to("checkpoints")
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # That may pass, and each save warns of it.
            return
        raise ConfigError(
            f"{folder} cannot hold symbolic links ({error.strerror}), and under parallel=fsdp the checkpoints last and "
            "best are links. Put the run's folder on another disk, with engine.remote for a copy on this one."
        ) from None
    link.unlink()


def _unfinished(beside: Path) -> Path:
    return beside.with_name(f"{_UNFINISHED}{uuid.uuid4().hex}")


def _point(link: Path, folder: Path) -> None:
    partial = link.with_name(f".{link.name}.partial")
    partial.unlink(missing_ok=True)
    partial.symlink_to(folder.name)
    if link.is_dir() and not link.is_symlink():  # Copying a run, as `cp -L` does, turns its links into folders.
        link.rename(_unfinished(link))
    os.replace(partial, link)


def _delete(folder: Path) -> None:
    if folder.is_dir():
        shutil.rmtree(folder.rename(_unfinished(folder)), ignore_errors=True)


def _remove_folder(name: Path) -> None:
    """Remove the checkpoint of format 2 that has this name. The last's folder stays, as it is a numbered one."""
    spelling = name.with_suffix("")
    if name.suffix != ".pt":
        return
    folder = spelling.resolve()
    if spelling.is_symlink():
        spelling.unlink()
        if name == CheckpointFolder(name.parent).last or folder.parent != name.parent.resolve():
            return
    _delete(folder)
