"""Has every rank write its own shards of a checkpoint, on a background thread, over a process group of its own.

Only rank 0's callbacks decide whether a snapshot is saved, and under which names. So one save goes like this:

1. All ranks `register` the snapshot, which gives each sharded tensor an id that is the same everywhere.
2. All enter `saving` around the `on_save` hooks. Off rank 0, a thread keeps the local shards and awaits requests.
3. For each checkpoint that rank 0 writes, `writing` broadcasts a request, and each rank writes its file of shards.
4. When the hooks' writes are done, rank 0 broadcasts a release, and the other ranks free the snapshot.

A rank that doesn't see rank 0's folder writes to the store in its own host's, from which it later uploads the file.
"""

from __future__ import annotations

import contextlib
import errno
import os
import threading
import uuid
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from xltrain._utils.shards import ShardedTensor, map_state
from xltrain.checkpoint.state import SHARDED_FORMAT
from xltrain.checkpoint.transfer import ranks_without_access
from xltrain.distributed.comm import Communicator
from xltrain.errors import ConfigError, NonFiniteError, XltrainError
from xltrain.storage import shard_store
from xltrain.storage.files import partial_path
from xltrain.storage.run_folder import RunFolder, shard_file_name
from xltrain.storage.shard_store import Index, StoredFile

SAVE_ID = "save_id"
"""The entry of a state that names its fit and its step. With a file's checksums, it gives the file's key."""


class TensorId(NamedTuple):
    """Names a tensor on all ranks: the number of its snapshot, and the keys that lead to it in the state."""

    snapshot: int
    keys: tuple[Any, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class SnapshotTensor(ShardedTensor):
    """A sharded tensor in a snapshot. Its `writer` can have the other ranks write their shards of it."""

    id: TensorId
    writer: ShardWriter


class ShardEntry(TypedDict):
    """One shard in a manifest: its `offset` in the tensor, and the byte of its `file` at which it `start`s."""

    offset: Sequence[int]
    shape: Sequence[int]
    type: str
    file: str
    start: int
    crc32: int


@dataclass(frozen=True)
class _WriteRequest:
    folder: Path
    save_id: str
    tensors: list[TensorId | None]
    """None stands for a tensor that is not sharded, which rank 0 writes."""


@dataclass(frozen=True)
class _Release:
    """Ends a save. A later save may ask again only for the snapshots in `keep`, whose write has failed."""

    keep: list[int]
    keys: set[str] | None
    """The files that must stay in each host's store; None for all."""


class ShardWriter:
    """Writes the shards of a fit's checkpoints. Each rank has one.

    Args:
        comm: A communicator for this object alone, as it is used from background threads.
        run_folder: The run folder on this host.
        unshared_ranks: The ranks that cannot see rank 0's run folder.
        remote: The URL of the remote copy, through which those ranks' files reach the others.
    """

    def __init__(
        self,
        comm: Communicator,
        run_folder: RunFolder | None = None,
        unshared_ranks: Sequence[int] = (),
        remote: str | None = None,
    ) -> None:
        self._comm = comm
        self._run_folder = run_folder if remote else None
        self._store = run_folder.checkpoints.store if run_folder and comm.rank in unshared_ranks else None
        self._store_url = shard_store.store_of_run(remote) if remote and unshared_ranks else None
        self.shares_disk = not unshared_ranks
        """Whether all ranks write to rank 0's folder."""
        self._id = uuid.uuid4().hex
        self._snapshots = 0
        self._held: dict[TensorId, SnapshotTensor] = {}
        """Off rank 0: the tensors that rank 0 may still ask for."""
        self._unwritten: weakref.WeakValueDictionary[TensorId, SnapshotTensor] = weakref.WeakValueDictionary()
        """On rank 0: the tensors whose write has failed, for as long as a callback keeps them to try again."""
        self._thread = ThreadPoolExecutor(1, "xltrain-shards")
        self._lock = threading.Lock()
        self._others_are_listening = comm.world_size == 1

    def register(self, state: dict[str, Any]) -> dict[str, Any]:
        """A new snapshot's `state` in the sharded format, with a `SnapshotTensor` for each `ShardedTensor`."""
        self._snapshots += 1
        by_id: dict[int, SnapshotTensor] = {}  # Tied weights stay one object.

        def identify(value: Tensor | ShardedTensor, keys: tuple[Any, ...]) -> Tensor | SnapshotTensor:
            if isinstance(value, Tensor):
                return value
            tensor_id = TensorId(self._snapshots, keys)
            tensor = SnapshotTensor(value.shape, value.dtype, value.shards, value.is_replica, id=tensor_id, writer=self)
            return by_id.setdefault(id(value), tensor)

        return map_state(identify, {**state, "format": SHARDED_FORMAT, SAVE_ID: f"{self._id}-{state['step']}"})

    @contextlib.contextmanager
    def saving(self, state: dict[str, Any], writes: list[Future[Any]]) -> Iterator[None]:
        """All ranks enter this around their `on_save` hooks. Background work, the hooks' too, is added to `writes`."""
        if self._comm.rank:
            writes.append(self._thread.submit(self._serve_requests, _snapshot_tensors(state)))
            yield
            return
        self._thread.submit(lambda: None).result()  # Wait until the previous snapshot is released.
        self._others_are_listening = True
        try:
            yield
        finally:
            writes.append(self._thread.submit(self._release_after, list(writes)))

    @contextlib.contextmanager
    def writing(
        self, folder: Path, save_id: str, tensors: list[ShardedTensor]
    ) -> Iterator[tuple[list[list[ShardEntry]], Index]]:
        """On rank 0: have all ranks write their shards of `tensors`. Yields each tensor's entries, and the files.

        Unless the block ends without an error, the other ranks keep their shards, so that the write can be retried.
        """
        ids = [each.id if isinstance(each, SnapshotTensor) else None for each in tensors]
        self._unwritten.update({each.id: each for each in tensors if isinstance(each, SnapshotTensor)})
        with self._lock:
            if not self._others_are_listening:
                raise OSError("a sharded model can be saved only from on_save, or by the future that it returns")
            try:
                self._comm.broadcast(_WriteRequest(folder, save_id, ids))
                outcomes = self._write_on_all_ranks(folder, save_id, tensors)
            except XltrainError as error:
                raise OSError(str(error).rstrip(".")) from error
        entries: list[list[ShardEntry]] = [[] for _ in tensors]
        files = {}
        for rank, outcome in enumerate(outcomes):
            if isinstance(outcome, OSError):
                raise outcome
            by_tensor, files[shard_file_name(rank)] = outcome
            for of_tensor, of_rank in zip(entries, by_tensor, strict=True):
                of_tensor += of_rank
        if self._store_url is not None:
            shard_store.set_store_url(folder, self._store_url)
        yield entries, files
        for tensor_id in filter(None, ids):
            self._unwritten.pop(tensor_id, None)

    def close(self) -> None:
        """Wait for the last write."""
        self._thread.shutdown()
        self._held.clear()

    def _release_after(self, writes: list[Future[Any]]) -> None:
        wait(writes)
        with self._lock:
            self._others_are_listening = False
            keys = None
            with contextlib.suppress(OSError):
                keys = shard_store.keys_in_use(self._run_folder) if self._run_folder else None
            self._comm.broadcast(_Release([tensor_id.snapshot for tensor_id in self._unwritten], keys))
            self._prune_store(keys)

    def _prune_store(self, keys: set[str] | None) -> None:
        if self._run_folder is not None and keys is not None:
            for file in shard_store.unused_among(list(self._run_folder.checkpoints.store.glob("*")), keys):
                with contextlib.suppress(OSError):
                    file.unlink()

    def _serve_requests(self, tensors: dict[TensorId, SnapshotTensor]) -> None:
        """Off rank 0: write shards on request, until the snapshot is released."""
        self._held.update(tensors)
        tensors.clear()  # The executor holds this argument, which must not keep the snapshot alive.
        while True:
            message: Any = self._comm.broadcast(None)
            if isinstance(message, _Release):
                self._held = {key: each for key, each in self._held.items() if key.snapshot in message.keep}
                self._prune_store(message.keys)
                return
            self._write_on_all_ranks(message.folder, message.save_id, list(map(self._held.get, message.tensors)))

    def _write_on_all_ranks(
        self, folder: Path, save_id: str, tensors: Sequence[ShardedTensor | None]
    ) -> list[tuple[list[list[ShardEntry]], StoredFile] | OSError]:
        """A collective: write this rank's file. Returns each rank's entries by tensor and its file, or its error."""
        name = shard_file_name(self._comm.rank)
        path = folder / name if self._store is None else partial_path(self._store / name)
        outcome: tuple[list[list[ShardEntry]], StoredFile] | OSError
        try:
            if self._store is not None:
                self._store.mkdir(parents=True, exist_ok=True)
            with open(path, "wb") as file:
                entries = _write_shards(file, name, tensors)
                outcome = entries, StoredFile.of(name, repr((save_id, entries)).encode(), file.tell())
            if self._store is not None:
                path.replace(self._store / outcome[1].key)
        except OSError as error:
            outcome = error
            with contextlib.suppress(OSError):
                path.unlink()
        return self._comm.all_gather(outcome)


@contextlib.contextmanager
def open_shard_writer(
    run_dir: Path | None, remote: str | None, comm: Communicator, new_communicator: Callable[[], Communicator]
) -> Iterator[ShardWriter]:
    """A collective: check that `run_dir` can take sharded checkpoints, and yield a writer for the length of a fit."""
    unshared_ranks = []
    if run_dir is not None:
        comm.on_rank_zero(lambda: _require_symlinks(run_dir))
        unshared_ranks = ranks_without_access(run_dir, comm)
    if unshared_ranks and remote is None:
        raise ConfigError(
            f"Rank {unshared_ranks[0]} does not see rank 0's folder {run_dir}, and under parallel=fsdp each process "
            "saves its own shards. Use a folder on a disk that all hosts share, or set engine.remote."
        )
    comm.all_gather(None)  # Finds a rank that has failed to load its shards. Creating a group would wait for it.
    writer_comm = new_communicator()
    with contextlib.ExitStack() as stack:
        stack.push(lambda error_type, *_: writer_comm.close(abruptly=error_type is not None))
        writer = ShardWriter(writer_comm, RunFolder(run_dir) if run_dir else None, unshared_ranks, remote)
        yield stack.enter_context(contextlib.closing(writer))


def sharded_snapshot(
    state: dict[str, Any], writer: ShardWriter, comm: Communicator, check_finite: Callable[[Mapping[str, Any]], None]
) -> dict[str, Any]:
    """A collective: `register` a collected `state`. If `check_finite` refuses any rank's weights, all ranks raise."""
    failure = None
    try:
        for name, value in state["model"].items():
            for local in [shard.read() for shard in value.shards] if isinstance(value, ShardedTensor) else [value]:
                check_finite({name: local})
    except NonFiniteError as error:
        failure = error
    for first in filter(None, comm.all_gather(failure)):
        raise first
    return writer.register(state)


def _require_symlinks(folder: Path) -> None:
    """Find out now, rather than at each save, whether `last` and `best` can be created in `folder`."""
    link = folder / f".{uuid.uuid4().hex}.partial"
    try:
        link.symlink_to("checkpoints")
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # That may be temporary, and each save warns of it.
            return
        raise ConfigError(
            f"{folder} cannot hold symbolic links ({error.strerror}), and under parallel=fsdp the checkpoints last and "
            "best are links. Put the run's folder on another disk, with engine.remote for a copy on this one."
        ) from None
    link.unlink()


def _snapshot_tensors(state: dict[str, Any]) -> dict[TensorId, SnapshotTensor]:
    found: list[Tensor | ShardedTensor] = []
    map_state(lambda value, keys: found.append(value), state)
    return {each.id: each for each in found if isinstance(each, SnapshotTensor)}


def _write_shards(file: IO[bytes], name: str, tensors: Sequence[ShardedTensor | None]) -> list[list[ShardEntry]]:
    """Write this rank's shards to its `file`, which the manifest calls `name`. Returns each tensor's entries."""
    entries: list[list[ShardEntry]] = []
    for tensor in tensors:
        entries.append([])
        if tensor is None or tensor.is_replica:
            continue
        for shard in tensor.shards:
            values = shard.read().resolve_conj().contiguous().view(-1)
            if values.numel():
                content = values.view(torch.uint8).numpy().data
                entries[-1].append(
                    ShardEntry(
                        offset=shard.offset,
                        shape=shard.shape,
                        type=str(values.dtype).removeprefix("torch."),
                        file=name,
                        start=file.tell(),
                        crc32=zlib.crc32(content),
                    )
                )
                file.write(content)
    file.flush()
    os.fsync(file.fileno())
    return entries
