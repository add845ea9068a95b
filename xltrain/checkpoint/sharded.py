"""Format 2: a folder with a file of pieces for each process, the rest of the state, and a manifest of it all.

docs/sharding.md describes it. No pickled code is ever loaded.
"""

from __future__ import annotations

import functools
import io
import json
import math
import os
import tarfile
import weakref
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from xltrain._utils.batches import is_dense
from xltrain._utils.serialization import rebuilt
from xltrain._utils.shards import ShardedTensor, TensorShard, map_state
from xltrain.checkpoint._store import Unreadable
from xltrain.checkpoint.shard_writer import ShardWriter
from xltrain.distributed.comm import Communicator
from xltrain.errors import ConfigError
from xltrain.storage.run_folder import MANIFEST

FORMAT = 2
_STATE = "state.pt"
_MARK = "__xltrain_pieces__"
_CHUNK_BYTES = 8 << 20


def may_be_split(value: Tensor | ShardedTensor, path: tuple[Any, ...]) -> bool:
    """Whether this entry of a state is as large as a weight, so that a split model reads only its own share of it."""
    if isinstance(value, Tensor) and (not is_dense(value) or value.is_quantized):
        return False
    is_state = path[0] == "optimizers" and path[2:4] == ("optimizer", "state")
    return len(value.shape) > 0 and (
        is_state or path[0] in ("model", "trained_weights", "evaluation_weights", "callbacks")
    )


def _checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({**manifest, "crc32": None}, sort_keys=True).encode())


def _write_file(path: Path, content: bytes) -> None:
    with open(path, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_folder(state: dict[str, Any], folder: Path) -> None:
    """Fill an empty `folder`."""
    tensors: list[ShardedTensor] = []
    names: list[str] = []
    numbers: dict[object, int] = {}

    def take_out(value: Tensor | ShardedTensor, path: tuple[Any, ...]) -> Any:
        if isinstance(value, Tensor) and not may_be_split(value, path):
            return value
        pieces = ShardedTensor.of(value)
        number = numbers.setdefault(pieces.label or id(value), len(tensors))
        if number == len(tensors):
            tensors.append(pieces)
            names.append("/".join(map(str, path)))
        return {_MARK: number, "type": pieces.dtype, "split": isinstance(value, ShardedTensor)}

    rest = io.BytesIO()
    torch.save(map_state(take_out, state), rest)
    shard_writer = next((each.shard_writer for each in tensors if each.shard_writer), None) or ShardWriter(
        Communicator()
    )
    with shard_writer.writing(folder, tensors) as entries:
        listed = [
            {"name": name, "shape": list(tensor.shape), "pieces": pieces}
            for name, tensor, pieces in zip(names, tensors, entries, strict=True)
        ]
        for each in listed:
            if not _is_covered(each):
                raise OSError(f"the processes' pieces do not make up {each['name']}")
        _write_file(folder / _STATE, rest.getvalue())
        manifest = {
            "format": FORMAT,
            "step": state["step"],
            "state_crc32": zlib.crc32(rest.getbuffer()),
            "tensors": listed,
        }
        _write_file(folder / MANIFEST, json.dumps({**manifest, "crc32": _checksum(manifest)}).encode())


def _is_covered(tensor: dict[str, Any]) -> bool:
    return sum(math.prod(piece["shape"]) for piece in tensor["pieces"]) == math.prod(tensor["shape"])


def is_packed(file: Path) -> bool:
    """Whether `file` is a tar of such a folder. torch's files of before 2020 are tars too."""
    try:
        with open(file, "rb") as content:
            return content.read(7) == b"pieces-"
    except OSError:
        return False


class _Files:
    """The files of a folder or of its tar. They stay open, so that they can still be read once they are replaced."""

    def __init__(self, path: Path) -> None:
        self._places: dict[str, tuple[int, int, int]] = {}
        descriptors: list[int] = []
        weakref.finalize(self, _close_all, descriptors)
        if path.is_dir():
            for file in path.resolve().iterdir():
                descriptors.append(os.open(file, os.O_RDONLY))
                self._places[file.name] = descriptors[-1], 0, os.fstat(descriptors[-1]).st_size
            return
        descriptors.append(os.open(path, os.O_RDONLY))
        with tarfile.open(path, "r:") as archive:
            self._places = {each.name: (descriptors[0], each.offset_data, each.size) for each in archive}

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytearray:
        if name not in self._places:
            raise Unreadable(f"it lacks {name}")
        descriptor, origin, length = self._places[name]
        if size is None:
            size = length
        if start + size > length:
            raise Unreadable(f"its {name} is cut short")
        content = bytearray(size)
        for at in range(0, size, _CHUNK_BYTES):
            wanted = min(_CHUNK_BYTES, size - at)
            chunk = os.pread(descriptor, wanted, origin + start + at)
            if len(chunk) < wanted:
                raise Unreadable(f"its {name} is cut short")
            content[at : at + wanted] = chunk
        return content


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _manifest(files: _Files, path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(files.read(MANIFEST))
        is_whole = manifest["crc32"] == _checksum(manifest)
    except (ValueError, LookupError, TypeError, RecursionError):
        is_whole = False
    if not is_whole:
        raise Unreadable("its manifest fails its checksum")
    if manifest["format"] > FORMAT:
        raise ConfigError(
            f"{path} has format {manifest['format']}, and this xltrain reads up to {FORMAT}. Upgrade xltrain."
        )
    return manifest


def _read_piece(files: _Files, entry: dict[str, Any]) -> Tensor:
    dtype = getattr(torch, entry["type"])
    content = files.read(entry["file"], entry["start"], math.prod(entry["shape"]) * dtype.itemsize)
    if zlib.crc32(content) != entry["crc32"]:
        raise Unreadable(f"its {entry['file']} fails its checksum")
    return torch.frombuffer(content, dtype=dtype).view(entry["shape"])


def step_of(folder: Path) -> int:
    return int(_manifest(_Files(folder), folder)["step"])


def read_folder(path: Path, verify: bool) -> dict[str, Any]:
    """The state, with `ShardedTensor` that are read when they are asked for. To `verify` is to try them all first."""
    try:
        files = _Files(path)
        manifest = _manifest(files, path)
        content = files.read(_STATE)
        if zlib.crc32(content) != manifest["state_crc32"]:
            raise Unreadable(f"its {_STATE} fails its checksum")
        for tensor in manifest["tensors"] if verify else ():
            for entry in tensor["pieces"]:
                _read_piece(files, entry)
    except (OSError, tarfile.TarError) as error:
        raise Unreadable(f"it cannot be read: {error}") from error
    try:
        rest = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:
        raise Unreadable(f"its {_STATE} holds pickled code, or is no checkpoint") from error

    @functools.cache
    def pieces(number: int, dtype: torch.dtype, was_sharded: bool | None) -> ShardedTensor:
        tensor = manifest["tensors"][number]
        parts = [
            TensorShard(tuple(entry["offset"]), tuple(entry["shape"]), functools.partial(_read_piece, files, entry))
            for entry in tensor["pieces"]
        ]
        if was_sharded is None:  # Not every checkpoint says.
            was_sharded = len(parts) > 1
        return ShardedTensor(torch.Size(tensor["shape"]), dtype, parts, was_sharded=was_sharded)

    return _put_back(rest, pieces)


def _put_back(value: Any, pieces: Any) -> Any:
    if isinstance(value, dict) and _MARK in value:
        return pieces(value[_MARK], value["type"], value.get("split"))
    if isinstance(value, dict):
        return rebuilt(value, {key: _put_back(each, pieces) for key, each in value.items()})
    if type(value) in (list, tuple):
        return type(value)(_put_back(each, pieces) for each in value)
    return value
