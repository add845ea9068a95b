"""Reads, writes, copies and deletes a checkpoint of either format: a `single_file`, or a `sharded` folder.

Both may lie in one folder, if a run has changed `parallel`. Callers name either as `NAME.pt`. A new checkpoint replaces
the one of the same name, in whichever format, and only once it is complete.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from xltrain._utils.shards import ShardedTensor, map_state, to_full_tensors
from xltrain.checkpoint import sharded, single_file
from xltrain.checkpoint.state import SHARDED_FORMAT, UnreadableCheckpoint
from xltrain.storage.files import atomic_write, partial_path
from xltrain.storage.run_folder import stored_path
from xltrain.storage.shard_store import read_index


def write_checkpoint(state: dict[str, Any], path: Path) -> None:
    """Write `state` in the format that its entry `"format"` names."""
    if state.get("format") == SHARDED_FORMAT:
        sharded.write(state, path)
    else:
        single_file.write(state, path)
        sharded.remove(path)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """The whole state, in memory. Raises `UnreadableCheckpoint` if it is damaged."""
    path = stored_path(path)
    if sharded.is_sharded(path):
        return to_full_tensors(sharded.read(path, verify=False))  # Each shard is verified as it is read.
    return single_file.read(path, verify=True, mmap=False)


def read_checkpoint_lazily(path: Path, verify: bool = True, nearby: Sequence[Path] = ()) -> dict[str, Any]:
    """The state, with an unread `ShardedTensor` for each tensor of which a rank may need only its own shard.

    Args:
        verify: Whether to check all checksums now, which reads the whole checkpoint once.
        nearby: As for `sharded.read`.
    """
    path = stored_path(path)
    state = (
        sharded.read(path, verify, nearby) if sharded.is_sharded(path) else single_file.read(path, verify, mmap=True)
    )
    by_id: dict[int, ShardedTensor] = {}  # Tied weights stay one object.

    def defer(value: Tensor | ShardedTensor, keys: tuple[Any, ...]) -> Tensor | ShardedTensor:
        if sharded.is_shardable(value, keys):
            return by_id.setdefault(id(value), ShardedTensor.of(value))
        return to_full_tensors(value).clone()  # Or it would keep the whole file mapped.

    return map_state(defer, state)


def peek_checkpoint(path: Path, key: str) -> Any:
    """One small entry of the state, without reading the weights; None if it is missing or cannot be read."""
    path = stored_path(path)
    try:
        if sharded.is_sharded(path):
            return to_full_tensors(sharded.read(path, verify=False).get(key))
        return single_file.read(path, verify=False, mmap=True).get(key)
    except UnreadableCheckpoint:
        return None


def link_checkpoint(source: Path, target: Path) -> None:
    """Give a checkpoint a second name, by hard links where the file system has them."""
    _duplicate(source, target, _link_file)


def copy_checkpoint(source: Path, target: Path) -> None:
    """Copy a checkpoint's bytes, so that the two share no file."""
    _duplicate(source, target, _copy_file)


def remove_checkpoint(path: Path) -> None:
    """Delete the checkpoint of this name in both formats, if it exists."""
    file = path.with_suffix(".pt")
    file.unlink(missing_ok=True)
    sharded.remove(file)


def _duplicate(source: Path, target: Path, duplicate_file: Callable[[Path, Path], None]) -> None:
    source = stored_path(source)
    if source.is_dir() or read_index(source):
        sharded.duplicate(source, target, duplicate_file)
    else:
        duplicate_file(source, target)
        sharded.remove(target)


def _link_file(source: Path, target: Path) -> None:
    partial = partial_path(target)
    partial.unlink(missing_ok=True)
    try:
        os.link(source, partial)
    except OSError:  # The file system has no hard links.
        _copy_file(source, target)
    else:
        os.replace(partial, target)


def _copy_file(source: Path, target: Path) -> None:
    with atomic_write(target) as file, open(source, "rb") as original:
        shutil.copyfileobj(original, file)
