"""The newest whole checkpoint under a URL, and with it, for a run that carries on, the rest of its folder."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from xltrain.checkpoint._finding import LoadedCheckpoint, SearchResult
from xltrain.checkpoint._store import Store, Unreadable
from xltrain.storage.mirror import Mirror
from xltrain.storage.remote import LAYOUT, Remote
from xltrain.storage.run_folder import CheckpointFolder


def _newest_whole(
    remote: Remote, sizes: dict[Path, int], names: list[Path], file: Path, store: Store
) -> tuple[SearchResult, Path | None]:
    """Download `names` to `file` until one is whole. Also returns that one's name."""
    damaged: list[str] = []
    for name in names:
        remote.get(name, file, sizes[name])
        try:
            return SearchResult(LoadedCheckpoint(file, store.read(file), f"{remote.url}/{name}"), damaged), name
        except Unreadable as reason:
            damaged.append(f"{remote.url}/{name} ({reason})")
    return SearchResult(None, damaged), None


def read_only(remote: Remote, file: Path, store: Store) -> SearchResult:
    """What a URL of a checkpoint, a run or a folder of checkpoints holds, by way of `file`."""
    if remote.is_file():
        remote.get(None, file, None)
        try:
            return SearchResult(LoadedCheckpoint(file, store.read(file), remote.url), [])
        except Unreadable as reason:
            return SearchResult(None, [f"{remote.url} ({reason})"])
    sizes = remote.list_files()
    names = LAYOUT.checkpoints.newest_among(sizes) or CheckpointFolder(Path()).newest_among(sizes)
    return _newest_whole(remote, sizes, names, file, store)[0]


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="xltrain-") as path:
        yield Path(path)


def catch_up(mirror: Mirror, sizes: dict[Path, int], own: SearchResult, store: Store) -> SearchResult:
    """If the copy, which has these files, is ahead of the folder's `own` newest checkpoint, bring the folder to it."""
    step = -1
    if own.saved is not None:
        step = own.saved.state.get("step", 0)
    numbered = LAYOUT.checkpoints.numbered_among(sizes)
    if numbered and max(numbered) <= step:
        return own
    checkpoints = mirror.folder.checkpoints
    with mirror.scratch() as scratch:
        found, name = _newest_whole(
            mirror.remote, sizes, LAYOUT.checkpoints.newest_among(sizes), scratch / "newest", store
        )
        saved, damaged = found.saved, own.damaged + found.damaged
        if saved is None or name is None or saved.state.get("step", 0) <= step:
            return SearchResult(own.saved, damaged)
        mirror.download_records()
        for other in sorted({LAYOUT.checkpoints.best, *LAYOUT.checkpoints.top_among(sizes)} & set(sizes) - {name}):
            best, _ = _newest_whole(mirror.remote, sizes, [other], scratch / other.name, store)
            damaged += best.damaged
            if best.saved is not None:
                mirror.install(best.saved.path, other)
        mirror.install(saved.path, name)
    file = mirror.folder.path / name
    for other in (checkpoints.last, checkpoints.at_step(saved.state.get("step", 0))):
        if other != file:
            store.link(file, other)
    return SearchResult(LoadedCheckpoint(checkpoints.last, saved.state, saved.origin), damaged)
