"""Takes checkpoints' files to and from hosts that do not see rank 0's disk, a little at a time."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path
from typing import IO

from xltrain.distributed.comm import Communicator
from xltrain.errors import ConfigError
from xltrain.storage.run_folder import MANIFEST

_CHUNK_BYTES = 32 << 20
_TAIL_BYTES = 1 << 20


def send_file(comm: Communicator, source: int, content: IO[bytes] | None, target: Path | None) -> OSError | None:
    """Copy rank `source`'s `content` to each `target`. All processes call it. A receiver returns what went wrong."""
    is_sender, failure = comm.rank == source and content is not None, None
    if is_sender:
        content.seek(0)  # type: ignore[union-attr]
    mode = "wb"
    while True:
        chunk = comm.broadcast(content.read(_CHUNK_BYTES) if is_sender else b"", source)  # type: ignore[union-attr]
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


def _fingerprint(path: Path) -> bytes | None:
    """A manifest, and the end of a file of either format, hold checksums of the rest."""
    if path.is_dir():
        path = path / MANIFEST
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return hashlib.blake2b(file.read()).digest()
    return None


def within_reach(path: Path, comm: Communicator, scratch: Path) -> Path:
    """Where this process can read rank 0's checkpoint `path`: there, or in `scratch`. All processes must call this."""
    views = comm.all_gather(_fingerprint(path))
    if len(set(views)) == 1:
        return path
    is_far = views[comm.rank] != views[0]
    names = comm.broadcast([each.name for each in path.iterdir()] if comm.rank == 0 and path.is_dir() else [""])
    copy, failure = scratch / "checkpoint", None
    if is_far and names != [""]:
        copy.mkdir()
    for name in names:
        with contextlib.ExitStack() as stack:
            content = None if comm.rank else stack.enter_context(open(path / name, "rb"))
            failure = send_file(comm, 0, content, copy / name if is_far else None) or failure
    for rank, error in enumerate(comm.all_gather(failure)):
        if error is not None:
            raise ConfigError(
                f"Rank {rank} does not see {path}, and could not take a copy: {error}. Give TMPDIR more room."
            )
    return copy if is_far else path
