"""Sends a checkpoint that only rank 0 has, such as a single file, to the ranks on hosts that do not share its disk.

Shards in a remote copy don't go this way, but by `shard_transfer`. All functions here are collectives.
Files are broadcast in chunks, so that none has to fit in memory.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
from pathlib import Path
from typing import IO

from xltrain.distributed.comm import Communicator
from xltrain.errors import ConfigError
from xltrain.storage.run_folder import MANIFEST, SHARD_FILE_PREFIX
from xltrain.storage.shard_store import local_files, read_index, store_url

_CHUNK_BYTES = 32 << 20
_FINGERPRINT_BYTES = 1 << 20


def ranks_without_access(folder: Path, comm: Communicator) -> list[int]:
    """The ranks that cannot see a file that rank 0 creates in its `folder`."""
    probe = comm.broadcast(folder / f".{uuid.uuid4().hex}.partial")
    if comm.world_size == 1:
        return []
    try:
        if comm.rank == 0:
            probe.touch()
        comm.all_gather(None)  # A barrier.
        return [rank for rank, is_visible in enumerate(comm.all_gather(_is_visible(probe))) if not is_visible]
    finally:
        if comm.rank == 0:
            probe.unlink(missing_ok=True)


def readable_copy(path: Path, comm: Communicator, scratch: Path) -> Path:
    """Where this rank can read rank 0's checkpoint `path`: that same path, or a copy that it receives in `scratch`."""
    fingerprints = comm.all_gather(_fingerprint(path))
    if len(set(fingerprints)) == 1:
        return path
    needs_copy = fingerprints[comm.rank] != fingerprints[0]
    files = {"": path}  # The empty name stands for a single file.
    if comm.rank == 0 and (path.is_dir() or read_index(path)):
        files = local_files(path)
        if store_url(path) is not None:  # Each rank gets the shards of a partial checkpoint from the remote copy.
            files = {name: file for name, file in files.items() if not name.startswith(SHARD_FILE_PREFIX)}
    names = comm.broadcast(list(files))
    copy, failure = scratch / "checkpoint", None
    if needs_copy and names != [""]:
        copy.mkdir()
    for name in names:
        with contextlib.ExitStack() as stack:
            content = None if comm.rank else stack.enter_context(open(files[name], "rb"))
            failure = _send_file(comm, content, copy / name if needs_copy else None) or failure
    for rank, error in enumerate(comm.all_gather(failure)):
        if error is not None:
            raise ConfigError(
                f"Rank {rank} does not see {path}, and could not take a copy: {error}. Give TMPDIR more room."
            )
    return copy if needs_copy else path


def _send_file(comm: Communicator, content: IO[bytes] | None, target: Path | None) -> OSError | None:
    """Copy rank 0's `content` to `target`, on each rank that gives one.

    A rank that cannot write returns its error at the end: to raise it at once would leave the other ranks blocked.
    """
    mode, failure = "wb", None
    while True:
        chunk = comm.broadcast(b"" if content is None else content.read(_CHUNK_BYTES))
        if target is not None and failure is None:
            try:
                with open(target, mode) as file:
                    file.write(chunk)
                    if not chunk:
                        os.fsync(file.fileno())
            except OSError as error:
                failure = error
        if not chunk:
            return failure
        mode = "ab"


def _is_visible(path: Path) -> bool:
    """A function of its own, so that tests can simulate a host with another disk."""
    return path.exists()


def _fingerprint(path: Path) -> bytes | None:
    """Identifies a checkpoint cheaply: a manifest, and the end of a zip or of a tar, hold checksums of the rest."""
    if path.is_dir():
        path = path / MANIFEST
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, path.stat().st_size - _FINGERPRINT_BYTES))
        return hashlib.blake2b(file.read()).digest()
    return None
