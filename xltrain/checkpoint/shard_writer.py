"""Has every rank write its own shards of a checkpoint, on a background thread, over a process group of its own.

Only rank 0's callbacks decide whether a snapshot is saved, and under which names. So one save goes like this:

1. All ranks `register` the snapshot, which gives each sharded tensor an id that is the same everywhere.
2. All enter `saving` around the `on_save` hooks. Off rank 0, a thread keeps the local shards and awaits requests.
3. For each checkpoint that rank 0 writes, `writing` broadcasts a request, and each rank writes its file of shards.
4. When the hooks' writes are done, rank 0 broadcasts a release, and the other ranks free the snapshot.
"""

from __future__ import annotations

import contextlib
import errno
import os
import tempfile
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
from xltrain.checkpoint.transfer import ranks_without_access, send_file
from xltrain.distributed.comm import Communicator
from xltrain.errors import ConfigError, NonFiniteError, XltrainError
from xltrain.storage.run_folder import shard_file_name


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
    tensors: list[TensorId | None]
    """None stands for a tensor that is not sharded, which rank 0 writes."""


@dataclass(frozen=True)
class _Release:
    """Ends a save. A later save may ask again only for the snapshots in `keep`, whose write has failed."""

    keep: list[int]


class ShardWriter:
    """Writes the shards of a fit's checkpoints. Each rank has one.

    Args:
        comm: A communicator for this object alone, as it is used from background threads.
        relayed_ranks: The ranks that cannot see the run folder, and so send their files to rank 0.
    """

    def __init__(self, comm: Communicator, relayed_ranks: Sequence[int] = ()) -> None:
        self._comm = comm
        self._relayed_ranks = relayed_ranks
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

        return map_state(identify, {**state, "format": SHARDED_FORMAT})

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
    def writing(self, folder: Path, tensors: list[ShardedTensor]) -> Iterator[list[list[ShardEntry]]]:
        """On rank 0: have all ranks write their shards of `tensors`, and yield each tensor's manifest entries.

        Unless the block ends without an error, the other ranks keep their shards, so that the write can be retried.
        """
        ids = [each.id if isinstance(each, SnapshotTensor) else None for each in tensors]
        self._unwritten.update({each.id: each for each in tensors if isinstance(each, SnapshotTensor)})
        with self._lock:
            if not self._others_are_listening:
                raise OSError("a sharded model can be saved only from on_save, or by the future that it returns")
            try:
                self._comm.broadcast(_WriteRequest(folder, ids))
                outcomes = self._write_on_all_ranks(folder, tensors)
            except XltrainError as error:
                raise OSError(str(error).rstrip(".")) from error
        entries: list[list[ShardEntry]] = [[] for _ in tensors]
        for outcome in outcomes:
            if isinstance(outcome, OSError):
                raise outcome
            for of_tensor, of_rank in zip(entries, outcome, strict=True):
                of_tensor += of_rank
        yield entries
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
            self._comm.broadcast(_Release([tensor_id.snapshot for tensor_id in self._unwritten]))

    def _serve_requests(self, tensors: dict[TensorId, SnapshotTensor]) -> None:
        """Off rank 0: write shards on request, until the snapshot is released."""
        self._held.update(tensors)
        tensors.clear()  # The executor holds this argument, which must not keep the snapshot alive.
        while True:
            message: Any = self._comm.broadcast(None)
            if isinstance(message, _Release):
                self._held = {key: each for key, each in self._held.items() if key.snapshot in message.keep}
                return
            self._write_on_all_ranks(message.folder, [self._held.get(tensor_id) for tensor_id in message.tensors])

    def _write_on_all_ranks(
        self, folder: Path, tensors: Sequence[ShardedTensor | None]
    ) -> list[list[list[ShardEntry]] | OSError]:
        """A collective: write this rank's file. Returns, for each rank, its entries by tensor, or its error."""
        comm, name = self._comm, shard_file_name(self._comm.rank)
        outcome: list[list[ShardEntry]] | OSError
        file: IO[bytes] | None
        with contextlib.ExitStack() as stack:
            try:
                if comm.rank in self._relayed_ranks:
                    file = stack.enter_context(tempfile.TemporaryFile())
                else:
                    file = stack.enter_context(open(folder / name, "wb"))
                outcome = _write_shards(file, name, tensors)
            except OSError as error:
                outcome, file = error, None
                with contextlib.suppress(OSError):  # Closing the file tries to write again.
                    stack.close()
            for rank in self._relayed_ranks:
                target = folder / shard_file_name(rank) if comm.rank == 0 else None
                outcome = send_file(comm, rank, file, target) or outcome
        return comm.all_gather(outcome)


@contextlib.contextmanager
def open_shard_writer(
    run_dir: Path | None, remote: str | None, comm: Communicator, new_communicator: Callable[[], Communicator]
) -> Iterator[ShardWriter]:
    """A collective: check that `run_dir` can take sharded checkpoints, and yield a writer for the length of a fit."""
    relayed_ranks = []
    if run_dir is not None:
        comm.on_rank_zero(lambda: _require_symlinks(run_dir))
        relayed_ranks = ranks_without_access(run_dir, comm)
    if relayed_ranks and remote is None:
        raise ConfigError(
            f"Rank {relayed_ranks[0]} does not see rank 0's folder {run_dir}, and under parallel=fsdp each process "
            "saves its own shards. Use a folder on a disk that all hosts share, or set engine.remote."
        )
    writer_comm = new_communicator()
    with contextlib.ExitStack() as stack:
        stack.push(lambda error_type, *_: writer_comm.close(abruptly=error_type is not None))
        yield stack.enter_context(contextlib.closing(ShardWriter(writer_comm, relayed_ranks)))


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
