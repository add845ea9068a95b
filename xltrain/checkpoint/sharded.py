"""Format 2, which runs under `parallel=fsdp` write: a folder to which each rank adds its own shards.

    pieces-RANK.bin   that rank's shards, as raw bytes, one after another
    state.pt          the rest of the state, by `torch.save`, with a placeholder for each tensor in those files
    manifest.json     each tensor's shape; each shard's offset in its tensor, place in its file and CRC-32
    files.json        the index of these files, by which a remote copy stores them (see `storage.shard_store`)

Shards carry their offsets, so any number of ranks can load the folder. It is filled under a hidden name and renamed
once complete; `last` and `best` are symlinks. `read` also opens a remote copy's index, and the tar of a folder that
release 477ae4a uploaded. No pickled code is ever loaded. The stored keys say "pieces" for shards, and "split" for
sharded.
"""

from __future__ import annotations

import contextlib
import functools
import io
import json
import math
import os
import shutil
import tarfile
import uuid
import weakref
import zlib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from xltrain._utils.batches import is_dense
from xltrain._utils.serialization import mapping_like
from xltrain._utils.shards import ShardedTensor, TensorShard, map_state
from xltrain._utils.urls import checked_url
from xltrain.checkpoint.shard_writer import SAVE_ID, ShardEntry, ShardWriter, SnapshotTensor
from xltrain.checkpoint.state import SHARDED_FORMAT, UnreadableCheckpoint
from xltrain.distributed.comm import Communicator
from xltrain.errors import ConfigError
from xltrain.storage import shard_store
from xltrain.storage.files import partial_path, sync_folder
from xltrain.storage.remote import Remote, open_remote
from xltrain.storage.run_folder import MANIFEST, SHARD_FILE_PREFIX, CheckpointFolder

_STATE_FILE = "state.pt"
_PLACEHOLDER = "__xltrain_pieces__"
"""The key that marks a placeholder in `state.pt`. Its value is the tensor's index in the manifest."""
_TEMPORARY_PREFIX = ".unfinished-"
_READ_CHUNK_BYTES = 8 << 20
_FETCH_CHUNK_BYTES = 64 << 20


def write(state: dict[str, Any], name: Path) -> None:
    """Save `state` as the checkpoint `NAME.pt`. Only rank 0 calls this: its `ShardWriter` has the others write."""
    _publish(name, state["step"], functools.partial(_write_folder, state))


def read(path: Path, verify: bool, nearby: Sequence[Path] = ()) -> dict[str, Any]:
    """The state in a folder, an index or a tar, with `ShardedTensor`s whose shards are read and verified on demand.

    Args:
        verify: Whether to verify all shards now as well.
        nearby: For a partial checkpoint that has passed `verify_files`, the same folders as there.
    """
    try:
        files = _OpenFiles(path, nearby)
        manifest = _read_manifest(files, path)
        content = files.read(_STATE_FILE)
        if zlib.crc32(content) != manifest["state_crc32"]:
            raise UnreadableCheckpoint(f"its {_STATE_FILE} fails its checksum")
        for tensor in manifest["tensors"] if verify else ():
            for entry in tensor["pieces"]:
                _read_shard(files, entry)
    except (OSError, tarfile.TarError) as error:
        raise UnreadableCheckpoint(f"it cannot be read: {error}") from error
    try:
        state = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:
        raise UnreadableCheckpoint(f"its {_STATE_FILE} holds pickled code, or is no checkpoint") from error

    @functools.cache  # Tied weights stay one object.
    def tensor_at(index: int, dtype: torch.dtype, was_sharded: bool | None) -> ShardedTensor:
        tensor = manifest["tensors"][index]
        shards = [
            TensorShard(tuple(entry["offset"]), tuple(entry["shape"]), functools.partial(_read_shard, files, entry))
            for entry in tensor["pieces"]
        ]
        if was_sharded is None:  # The earliest checkpoints of this format don't record it.
            was_sharded = len(shards) > 1
        return ShardedTensor(torch.Size(tensor["shape"]), dtype, shards, was_sharded=was_sharded)

    return _fill_placeholders(state, tensor_at)


def verify_files(path: Path, names: Collection[str], with_optimizers: bool, nearby: Sequence[Path]) -> None:
    """Verify the shards in some of a partial checkpoint's files.

    The folders `nearby` may have the files that it lacks, by their keys. What has to be fetched is kept in the first.
    """
    files = _OpenFiles(path, nearby, is_verifying=True)
    for tensor in _read_manifest(files, path)["tensors"]:
        if with_optimizers or not tensor["name"].startswith("optimizers/"):
            for entry in tensor["pieces"]:
                if entry["file"] in names:
                    _read_shard(files, entry)


def complete(folder: Path) -> None:
    """If this is a partial checkpoint, download the rest."""
    if (url := shard_store.store_url(folder)) is not None:
        with open_remote("resume", url) as store:
            for name, (key, size) in shard_store.read_index(folder).items():
                if not (folder / name).exists():
                    store.download(Path(key), partial_path(folder / name), size)
                    partial_path(folder / name).replace(folder / name)


def duplicate(source: Path, name: Path, duplicate_file: Callable[[Path, Path], None]) -> None:
    """Make the folder or index `source` the checkpoint `NAME.pt` too. `duplicate_file` copies or links one file."""
    source = source.resolve()

    def fill(folder: Path) -> None:
        for name, file in sorted(shard_store.local_files(source).items(), key=lambda item: item[0] == MANIFEST):
            duplicate_file(file, folder / name)

    with contextlib.suppress(UnreadableCheckpoint):  # Without its manifest, it is no checkpoint.
        _publish(name, int(_read_manifest(_OpenFiles(source), source)["step"]), fill, source)


def remove(name: Path) -> None:
    """Delete the sharded checkpoint `NAME.pt`, if there is one. The target of `last` stays, as it is a `step-N`."""
    if name.suffix != ".pt":
        return
    path = name.with_suffix("")
    folder = path.resolve()
    if path.is_symlink():
        path.unlink()
        if name == CheckpointFolder(name.parent).last or folder.parent != name.parent.resolve():
            return
    _delete_folder(folder)


def is_sharded(path: Path) -> bool:
    """Whether the checkpoint at `path` is a folder, or an index or a tar of one."""
    if path.is_dir() or shard_store.read_index(path):
        return True
    # A tar begins with the name of its first file. `tarfile.is_tarfile` would accept torch's legacy files too.
    prefix = SHARD_FILE_PREFIX.encode()
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(len(prefix)) == prefix
    return False


def is_shardable(value: Tensor | ShardedTensor, keys: tuple[Any, ...]) -> bool:
    """Whether the tensor under these `keys` of a state may be weight-sized, so that a rank reads only its shard."""
    if isinstance(value, Tensor) and (not is_dense(value) or value.is_quantized):
        return False
    is_optimizer_state = keys[0] == "optimizers" and keys[2:4] == ("optimizer", "state")
    return len(value.shape) > 0 and (
        is_optimizer_state or keys[0] in ("model", "trained_weights", "evaluation_weights", "callbacks")
    )


def _write_folder(state: dict[str, Any], folder: Path) -> None:
    """Fill an empty `folder`: first the shards, then the rest of the state, and last the manifest."""
    tensors: list[ShardedTensor] = []
    names: list[str] = []
    indices: dict[object, int] = {}  # Tied weights are stored once.

    def to_placeholder(value: Tensor | ShardedTensor, keys: tuple[Any, ...]) -> Any:
        if isinstance(value, Tensor) and not is_shardable(value, keys):
            return value
        index = indices.setdefault(value.id if isinstance(value, SnapshotTensor) else id(value), len(tensors))
        if index == len(tensors):
            tensors.append(ShardedTensor.of(value))
            names.append("/".join(map(str, keys)))
        return {_PLACEHOLDER: index, "type": value.dtype, "split": isinstance(value, ShardedTensor)}

    rest = io.BytesIO()
    torch.save(map_state(to_placeholder, state), rest)
    # If no tensor is sharded, this rank has everything, and writes alone.
    writer = next((each.writer for each in tensors if isinstance(each, SnapshotTensor)), None)
    writer = writer or ShardWriter(Communicator())
    # In this order, a snapshot's `last` and `best` have the same files even if they differ in which weights are which.
    order = [indices[each] for each in sorted(indices, key=str)]
    with writer.writing(folder, state.get(SAVE_ID, ""), [tensors[index] for index in order]) as (entries, files):
        listed = []
        for index, shards in sorted(zip(order, entries, strict=True)):
            name, tensor = names[index], tensors[index]
            if sum(math.prod(shard["shape"]) for shard in shards) != tensor.numel():
                raise OSError(f"the ranks' shards do not cover all of {name}")
            listed.append({"name": name, "shape": list(tensor.shape), "pieces": shards})
        _write_synced(folder / _STATE_FILE, rest.getvalue())
        manifest = {
            "format": SHARDED_FORMAT,
            "step": state["step"],
            "state_crc32": zlib.crc32(rest.getbuffer()),
            "tensors": listed,
        }
        content = json.dumps({**manifest, "crc32": _manifest_checksum(manifest)}).encode()
        for name, each in {_STATE_FILE: rest.getvalue(), MANIFEST: content}.items():
            files[name] = shard_store.StoredFile.of(name, each, len(each))
        shard_store.write_index(folder, files)
        _write_synced(folder / MANIFEST, content)


def _write_synced(path: Path, content: bytes) -> None:
    with open(path, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _manifest_checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({**manifest, "crc32": None}, sort_keys=True).encode())


def _publish(name: Path, step: int, fill: Callable[[Path], None], source: Path | None = None) -> None:
    """Create the checkpoint `NAME.pt` such that, at every moment, the name leads to a complete checkpoint.

    `fill` writes the files into a temporary folder. It is skipped if `source` already is the checkpoint's folder.
    """
    checkpoints = CheckpointFolder(name.parent)
    folder, link = checkpoints.sharded_folder(name, step), name.with_suffix("")
    replaced = None
    if link.is_symlink() and name != checkpoints.last:  # The target of `last` stays, as it is a `step-N`.
        replaced = link.resolve()
    try:
        if folder.resolve() != source:
            temporary = _temporary_name(name)
            temporary.mkdir()
            fill(temporary)
            sync_folder(temporary)
            if folder.exists():  # A rename cannot replace a folder, so the link bridges the gap between two.
                if link != folder:
                    _replace_symlink(link, temporary)
                folder.rename(_temporary_name(name))
            temporary.rename(folder)
        if link != folder:
            _replace_symlink(link, folder)
        name.unlink(missing_ok=True)  # A single file of the same name is now out of date.
        if replaced and replaced.parent == folder.resolve().parent and replaced != folder.resolve():
            sync_folder(name.parent)
            _delete_folder(replaced)
    finally:
        in_use = {each.resolve() for each in name.parent.iterdir() if each.is_symlink()}
        for leftover in name.parent.glob(f"{_TEMPORARY_PREFIX}*"):
            if leftover.resolve() not in in_use:
                shutil.rmtree(leftover, ignore_errors=True)


def _temporary_name(sibling: Path) -> Path:
    return sibling.with_name(f"{_TEMPORARY_PREFIX}{uuid.uuid4().hex}")


def _replace_symlink(link: Path, folder: Path) -> None:
    partial = partial_path(link)
    partial.unlink(missing_ok=True)
    partial.symlink_to(folder.name)
    if link.is_dir() and not link.is_symlink():  # Copying a run, as `cp -L` does, turns its links into folders.
        link.rename(_temporary_name(link))
    os.replace(partial, link)


def _delete_folder(folder: Path) -> None:
    """It is renamed first, so that a kill leaves no half-deleted checkpoint."""
    if folder.is_dir():
        shutil.rmtree(folder.rename(_temporary_name(folder)), ignore_errors=True)


class _OpenFiles:
    """The files of a checkpoint. They stay open, so they can be read after a save has deleted them.

    What a partial checkpoint lacks comes from the folders `nearby`, or else from its remote store, by byte ranges.
    """

    def __init__(self, path: Path, nearby: Sequence[Path] = (), is_verifying: bool = False) -> None:
        self._extents: dict[str, tuple[int, int, int]] = {}
        """By name: a file descriptor, and the start and length of the content in it."""
        self._nearby, self._is_verifying = nearby, is_verifying
        self._index, self._store = shard_store.read_index(path), None
        descriptors: list[int] = []
        weakref.finalize(self, _close_all, descriptors)
        if path.is_dir() or self._index:
            files = shard_store.local_files(path)
            if (url := shard_store.store_url(path)) is not None:
                self._store = Remote(checked_url(str(path), url))
                weakref.finalize(self, self._store.close)
                held = [(name, folder / each.key) for name, each in self._index.items() for folder in nearby]
                files = {name: file for name, file in held if file.exists()} | files
            for name, file in files.items():
                descriptors.append(os.open(file, os.O_RDONLY))
                self._extents[name] = descriptors[-1], 0, os.fstat(descriptors[-1]).st_size
            return
        descriptors.append(os.open(path, os.O_RDONLY))
        with tarfile.open(path, "r:") as archive:
            self._extents = {each.name: (descriptors[0], each.offset_data, each.size) for each in archive}

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytearray:
        if name not in self._extents:
            if self._store is not None and name in self._index:
                return self._fetch(self._store, name, start, size or self._index[name].size)
            if self._extents.keys() == {shard_store.INDEX_FILE}:
                raise UnreadableCheckpoint("it is only an index, whose files must be in the folder shards/ beside it")
            raise UnreadableCheckpoint(f"it lacks {name}")
        descriptor, origin, length = self._extents[name]
        if size is None:
            size = length
        if start + size > length:
            raise UnreadableCheckpoint(f"its {name} is cut short")
        content = bytearray(size)
        for at in range(0, size, _READ_CHUNK_BYTES):
            wanted = min(_READ_CHUNK_BYTES, size - at)
            chunk = os.pread(descriptor, wanted, origin + start + at)
            if len(chunk) < wanted:
                raise UnreadableCheckpoint(f"its {name} is cut short")
            content[at : at + wanted] = chunk
        return content

    def _fetch(self, store: Remote, name: str, start: int, size: int) -> bytearray:
        """An outage is a `ConfigError`: taken for damage, it would send a resume back to an older checkpoint."""
        key, content = self._index[name].key, bytearray()
        kept = self._nearby[0] / f"{key}.{start}" if self._nearby else None
        if kept is not None and kept.exists():
            return bytearray(kept.read_bytes())
        with store.as_config_error("remote"):
            while len(content) < size:
                chunk = store.read_range(Path(key), start + len(content), min(_FETCH_CHUNK_BYTES, size - len(content)))
                if not chunk:
                    raise self._missing(store, name)
                content += chunk
            if kept is not None and self._is_verifying:
                kept.write_bytes(content)
        return content

    def _missing(self, store: Remote, name: str) -> Exception:
        """Once its shards have been verified, it is too late to fall back to another checkpoint."""
        if self._nearby and not self._is_verifying and name.startswith(SHARD_FILE_PREFIX):
            return ConfigError(
                f"The checkpoint's {name} was deleted while it was being loaded from {store.url}, as happens when its "
                "run saves a newer one. Try again, or take a checkpoint that keep_every has kept."
            )
        return UnreadableCheckpoint(f"its {name} is missing from {store.url}, or cut short")


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _read_manifest(files: _OpenFiles, path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(files.read(MANIFEST))
        is_intact = manifest["crc32"] == _manifest_checksum(manifest)
    except (ValueError, LookupError, TypeError, RecursionError):
        is_intact = False
    if not is_intact:
        raise UnreadableCheckpoint("its manifest fails its checksum")
    if manifest["format"] > SHARDED_FORMAT:
        raise ConfigError(
            f"{path} has format {manifest['format']}, and this xltrain reads up to {SHARDED_FORMAT}. Upgrade xltrain."
        )
    return manifest


def _read_shard(files: _OpenFiles, entry: ShardEntry) -> Tensor:
    dtype = getattr(torch, entry["type"])
    content = files.read(entry["file"], entry["start"], math.prod(entry["shape"]) * dtype.itemsize)
    if zlib.crc32(content) != entry["crc32"]:
        raise UnreadableCheckpoint(f"its {entry['file']} fails its checksum")
    return torch.frombuffer(content, dtype=dtype).view(entry["shape"])


def _fill_placeholders(value: Any, tensor_at: Callable[[int, torch.dtype, bool | None], ShardedTensor]) -> Any:
    if isinstance(value, dict) and _PLACEHOLDER in value:
        return tensor_at(value[_PLACEHOLDER], value["type"], value.get("split"))
    if isinstance(value, dict):
        return mapping_like(value, {key: _fill_placeholders(each, tensor_at) for key, each in value.items()})
    if type(value) in (list, tuple):
        return type(value)(_fill_placeholders(each, tensor_at) for each in value)
    return value
