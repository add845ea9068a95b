"""How a remote copy holds a sharded checkpoint: its files in a store, and an index of them under the checkpoint's name.

    checkpoints/shards/KEY   the store. A key names one content, so a file never changes, and checkpoints may share it
    checkpoints/last.pt      the index, which is uploaded last: {"xltrain_index": 1, "files": {NAME: [KEY, SIZE]}}

The checkpoint's folder has the same index, as `files.json`. A host that doesn't see that folder writes its files to the
store in a run folder of its own. The folder is then *partial*, and its `remote.txt` has the URL of the remote store.

A host's store keeps the `keys_in_use`. The remote store keeps those, and the keys that its own indexes name.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from xltrain.errors import ConfigError
from xltrain.storage.files import atomic_write
from xltrain.storage.run_folder import LAYOUT, SHARD_FILE_PREFIX, RunFolder

INDEX_FILE = "files.json"
MAX_INDEX_BYTES = 4 << 20
_URL_FILE = "remote.txt"
_INDEX_START = re.compile(rb'{"xltrain_index": (\d+),')
_INDEX_VERSION = 1
_KEY = re.compile(r"[0-9a-f]{32}-(\w[\w.-]*)")


class StoredFile(NamedTuple):
    key: str
    size: int

    @classmethod
    def of(cls, name: str, identity: bytes, size: int) -> StoredFile:
        """The file `name` with the content that `identity` stands for."""
        return cls(f"{hashlib.blake2b(identity, digest_size=16).hexdigest()}-{name}", size)


Index = dict[str, StoredFile]
"""A checkpoint's files, by their names in its folder."""


def parse_index(content: bytes | None) -> Index:
    """Empty if `content` is no index, or a damaged one."""
    if content is not None and _INDEX_START.match(content):
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            index = {name: StoredFile(*each) for name, each in json.loads(content)["files"].items()}
            # Names and keys become paths, which must not lead out of their folder.
            if all((match := _KEY.fullmatch(each.key)) and match[1] == name for name, each in index.items()):
                return index
    return {}


def read_index(checkpoint: Path) -> Index:
    """The index of a folder, or that a file is. Empty if there is none, as in the folders of release 477ae4a."""
    with (
        contextlib.suppress(OSError),
        open(checkpoint / INDEX_FILE if checkpoint.is_dir() else checkpoint, "rb") as file,
    ):
        if start := _INDEX_START.match(file.peek()):
            if int(start[1]) > _INDEX_VERSION:
                raise ConfigError(
                    f"{checkpoint} has an index of version {int(start[1])}, and this xltrain reads up to "
                    f"{_INDEX_VERSION}. Upgrade xltrain."
                )
            return parse_index(file.read(MAX_INDEX_BYTES))
    return {}


def write_index(folder: Path, index: Index) -> None:
    with atomic_write(folder / INDEX_FILE) as file:
        file.write(json.dumps({"xltrain_index": _INDEX_VERSION, "files": index}).encode())


def store_url(folder: Path) -> str | None:
    """The URL of the store that has the files that a partial checkpoint lacks; None for any other checkpoint."""
    if (folder / _URL_FILE).is_file() and not all((folder / name).exists() for name in read_index(folder)):
        return (folder / _URL_FILE).read_text(encoding="utf-8").strip()
    return None


def set_store_url(folder: Path, url: str) -> None:
    with atomic_write(folder / _URL_FILE) as file:
        file.write(f"{url}\n".encode())


def store_of_run(url: str) -> str:
    return f"{url}/{LAYOUT.checkpoints.store}"


def store_beside(index: str) -> str:
    """The store of the index at this path or URL. One that has moved to `previous/N` still uses the run's."""
    folder = index.rpartition("/")[0]
    folder = re.sub(rf"/{LAYOUT.archives}/\d+(/{LAYOUT.checkpoints.path})?$", f"/{LAYOUT.checkpoints.path}", folder)
    return f"{folder}/{LAYOUT.checkpoints.store.name}"


def local_files(checkpoint: Path) -> dict[str, Path]:
    """Where this disk has the files of a folder, or of an index in a remote copy that is used as a run folder."""
    if checkpoint.is_dir():
        return {file.name: file for file in checkpoint.resolve().iterdir()}
    store = Path(store_beside(str(checkpoint.absolute())))
    # On a disk, a new run moves the store to `previous/N` with all other checkpoints.
    archived = RunFolder(store.parent.parent).archives.glob(f"*/{LAYOUT.checkpoints.store}")
    stores = [*archived, checkpoint.with_name(store.name), store]
    files = [(name, each / file.key) for name, file in read_index(checkpoint).items() for each in stores]
    return {name: file for name, file in files if file.exists()} | {INDEX_FILE: checkpoint}


def rank_for(name: str, index: Index, world_size: int) -> int:
    """The rank that transfers a file: the one that wrote it, or with other ranks, the likeliest to load its shards."""
    if not name.startswith(SHARD_FILE_PREFIX):
        return 0
    writers = sum(each.startswith(SHARD_FILE_PREFIX) for each in index)
    return int(Path(name).stem.removeprefix(SHARD_FILE_PREFIX)) * world_size // writers


def keys_in_use(folder: RunFolder) -> set[str]:
    """The keys of a run folder's checkpoints, and those that its archived and staged ones can't do without."""
    # In the order in which a checkpoint moves, so that none is missed on its way.
    own = [each.key for path in folder.checkpoints.path.glob("*") for each in read_index(path).values()]
    staged = folder.path.glob(".*")
    archives = [*folder.archives.glob("*"), *folder.archives.glob(f"*/{LAYOUT.checkpoints.path}")]
    others = [path for place in (*staged, *archives) for path in place.glob("*") if path.is_file() or store_url(path)]
    return {*own, *(each.key for path in others for each in read_index(path).values())}


def unused_among(paths: Collection[Path], keys: Collection[str]) -> list[Path]:
    """Those of a store's `paths` that are ours, and that none of `keys` names."""
    return [path for path in paths if _KEY.fullmatch(path.name) and path.name not in keys]
