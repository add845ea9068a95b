"""Format 1: the whole state in one `torch.save` file. Rank 0 writes it, in runs where each rank has the whole model.

It is loaded with `weights_only=True`, so no pickled code ever runs. Of a Lightning `.ckpt`, the weights are read.
"""

from __future__ import annotations

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from xltrain.checkpoint import lightning_file
from xltrain.checkpoint.state import SINGLE_FILE_FORMAT, UnreadableCheckpoint
from xltrain.errors import ConfigError
from xltrain.storage.files import atomic_write


def write(state: dict[str, Any], path: Path) -> None:
    with atomic_write(path) as file:
        torch.save(state, file)


def read(path: Path, verify: bool, mmap: bool) -> dict[str, Any]:
    """The state in a checkpoint file. A bare `state_dict`, or Lightning's, is returned as `{"model": state_dict}`.

    Args:
        verify: Whether to check the file's checksums first, which reads all of it.
        mmap: Whether tensors map the file, and so are read only when they are used.
    """
    state = _load(path, verify, mmap)
    if not isinstance(state, dict):
        raise UnreadableCheckpoint(f"it holds a {type(state).__name__}")
    if lightning_file.is_lightning_state(state):
        return lightning_file.as_weights(state)
    if "model" not in state and all(isinstance(value, torch.Tensor) for value in state.values()):
        return {"model": state}
    if not isinstance(state.get("model"), dict):
        raise UnreadableCheckpoint('it has no "model"')
    if isinstance(state.get("format"), int) and state["format"] > SINGLE_FILE_FORMAT:
        raise ConfigError(
            f"{path} has format {state['format']}, and in a single file this xltrain reads up to "
            f"{SINGLE_FILE_FORMAT}. Upgrade xltrain."
        )
    return state


def _load(path: Path, verify: bool, mmap: bool) -> object:
    try:
        if verify:
            # torch.save writes a zip file with checksums, but torch.load doesn't check them.
            with zipfile.ZipFile(path) as archive:
                if archive.testzip() is not None:
                    raise UnreadableCheckpoint("it fails its checksum")
        try:
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap and not _is_compressed(path))
        except pickle.UnpicklingError:
            if _is_compressed(path):
                raise UnreadableCheckpoint("its tensors have been compressed since torch.save wrote it") from None
            weights = lightning_file.read_past_objects(path, mmap)
            if weights is None:
                raise
            return weights
    except (UnreadableCheckpoint, ConfigError):
        raise
    except Exception as error:
        if "weights_only" in str(error).lower():
            raise UnreadableCheckpoint("it holds pickled code") from error
        raise UnreadableCheckpoint("it is cut short, or no checkpoint") from error


def _is_compressed(path: Path) -> bool:
    """When it maps a file, `torch.load` takes compressed bytes for a tensor's values."""
    with zipfile.ZipFile(path) as archive:
        return any(
            "/data/" in each.filename and each.compress_type != zipfile.ZIP_STORED for each in archive.infolist()
        )
