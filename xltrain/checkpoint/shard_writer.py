"""Lets rank 0, which alone decides what is saved and under which name, have the others write their pieces."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import tempfile
import threading
import uuid
import weakref
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from xltrain._utils.shards import ShardedTensor, map_state
from xltrain.checkpoint._transfer import send_file
from xltrain.distributed.comm import Communicator
from xltrain.errors import XltrainError

Entry = dict[str, Any]
"""One piece in a manifest."""

Label = tuple[int, tuple[Any, ...]]
"""A snapshot's number, and the keys that lead to a tensor in it."""


@dataclass(frozen=True)
class _Order:
    folder: Path
    labels: list[Label | None]


@dataclass(frozen=True)
class _Release:
    """No more will be written now. Only the snapshots to `keep` may be asked for again."""

    keep: list[int]


def _sees(path: Path) -> bool:
    return path.exists()


def ranks_without_access(folder: Path, comm: Communicator) -> list[int]:
    """The ranks on whose hosts rank 0's `folder` is not to be seen. All processes must call this."""
    token = comm.broadcast(folder / f".{uuid.uuid4().hex}.partial")
    if comm.world_size == 1:
        return []
    try:
        if comm.rank == 0:
            token.touch()
        comm.all_gather(None)
        return [rank for rank, sees in enumerate(comm.all_gather(_sees(token))) if not sees]
    finally:
        if comm.rank == 0:
            token.unlink(missing_ok=True)


class ShardWriter:
    """Its `comm` are a line of its own, as it works in the background. The pieces of `far` ranks go by rank 0."""

    def __init__(self, comm: Communicator, far: Sequence[int] = ()) -> None:
        self._comm = comm
        self._far = far
        self._snapshots = 0
        self._stock: dict[Label, ShardedTensor] = {}
        self._unwritten: weakref.WeakValueDictionary[Label, ShardedTensor] = weakref.WeakValueDictionary()
        self._pool = concurrent.futures.ThreadPoolExecutor(1, "xltrain-pieces")
        self._lock = threading.Lock()
        self._is_served = comm.world_size == 1

    def register(self, state: dict[str, Any]) -> dict[str, Any]:
        """A new snapshot's `state`, with a label on each of its `ShardedTensor` by which all processes know it."""
        self._snapshots += 1
        done: dict[int, ShardedTensor] = {}

        def label(value: Tensor | ShardedTensor, path: tuple[Any, ...]) -> Tensor | ShardedTensor:
            if isinstance(value, Tensor):
                return value
            return done.setdefault(id(value), replace(value, label=(self._snapshots, path), shard_writer=self))

        return map_state(label, state)

    @contextlib.contextmanager
    def saving(self, state: dict[str, Any], writes: list[concurrent.futures.Future[Any]]) -> Iterator[None]:
        """All processes enter this around their `on_save` hooks, which add their work in the background to `writes`."""
        if self._comm.rank:
            writes.append(self._pool.submit(self._serve, _by_label(state)))
            yield
            return
        self._pool.submit(lambda: None).result()  # The earlier snapshot has been released.
        self._is_served = True
        try:
            yield
        finally:
            writes.append(self._pool.submit(self._release, list(writes)))

    @contextlib.contextmanager
    def writing(self, folder: Path, tensors: list[ShardedTensor]) -> Iterator[list[list[Entry]]]:
        """On rank 0: write all processes' pieces, and yield each tensor's entries. After a failure, they are kept."""
        labels = [each.label for each in tensors]
        self._unwritten.update({each.label: each for each in tensors if each.label})
        with self._lock:
            if not self._is_served:
                raise OSError("a split model can be saved only from on_save, or by the future that it returns")
            try:
                self._comm.broadcast(_Order(folder, labels))
                reports = self._write(folder, list(tensors))
            except XltrainError as error:
                raise OSError(str(error).rstrip(".")) from error
        for report in reports:
            if isinstance(report, OSError):
                raise report
        yield [[entry for report in reports for entry in report[at]] for at in range(len(tensors))]
        for label in filter(None, labels):
            self._unwritten.pop(label, None)

    def close(self) -> None:
        """Wait for the last write."""
        self._pool.shutdown()
        self._stock.clear()

    def _release(self, writes: list[concurrent.futures.Future[Any]]) -> None:
        concurrent.futures.wait(writes)
        with self._lock:
            self._is_served = False
            self._comm.broadcast(_Release([snapshot for snapshot, _ in self._unwritten]))

    def _serve(self, stock: dict[Label, ShardedTensor]) -> None:
        self._stock.update(stock)
        stock.clear()
        while True:
            message: Any = self._comm.broadcast(None)
            if isinstance(message, _Release):
                self._stock = {label: each for label, each in self._stock.items() if label[0] in message.keep}
                return
            self._write(message.folder, [self._stock.get(label) for label in message.labels])

    def _write(self, folder: Path, tensors: list[ShardedTensor | None]) -> list[Any]:
        """Each process's entries by tensor, or its error."""
        comm, report = self._comm, None
        with contextlib.ExitStack() as stack:
            file: Any = None
            try:
                if comm.rank in self._far:
                    file = stack.enter_context(tempfile.TemporaryFile())
                else:
                    file = stack.enter_context(open(folder / _file_of(comm.rank), "wb"))
                report = _write_pieces(file, _file_of(comm.rank), tensors)
            except OSError as error:
                report, file = error, None  # type: ignore[assignment]
                with contextlib.suppress(OSError):  # Closing it tries to write again.
                    stack.close()
            for rank in self._far:
                target = folder / _file_of(rank) if comm.rank == 0 else None
                report = send_file(comm, rank, file, target) or report  # type: ignore[assignment]
        return comm.all_gather(report)


def _file_of(rank: int) -> str:
    return f"pieces-{rank}.bin"


def _by_label(state: dict[str, Any]) -> dict[Label, ShardedTensor]:
    found: list[Any] = []
    map_state(lambda value, path: found.append(value), state)
    return {each.label: each for each in found if isinstance(each, ShardedTensor) and each.label}


def _write_pieces(file: IO[bytes], name: str, tensors: list[ShardedTensor | None]) -> list[list[Entry]]:
    report: list[list[Entry]] = []
    for tensor in tensors:
        report.append([])
        if tensor is None or tensor.is_replica:
            continue
        for piece in tensor.shards:
            values = piece.read().resolve_conj().contiguous().view(-1)
            if values.numel():
                content = values.view(torch.uint8).numpy().data
                place = {"offset": piece.offset, "shape": piece.shape, "type": str(values.dtype).removeprefix("torch.")}
                report[-1].append({**place, "file": name, "start": file.tell(), "crc32": zlib.crc32(content)})
                file.write(content)
    file.flush()
    os.fsync(file.fileno())
    return report
