"""The few things that are done to files under a URL. Only this module calls fsspec's file systems."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Collection, Iterator

# These show an object only once it is whole, and copy it on the server. Making a folder there would make a bucket.
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "az"}


class Storage:
    """Names are relative to `url`, and the empty one is `url` itself. No name is read as a pattern."""

    def __init__(self, url: str) -> None:
        import fsspec

        self._fs, self._root = fsspec.core.url_to_fs(url)
        names = self._fs.protocol
        if isinstance(names, str):
            names = [names]
        self._has_objects = not _OBJECT_STORES.isdisjoint(names)

    def is_file(self) -> bool:
        try:
            return bool(self._fs.info(self._root)["type"] == "file")
        except FileNotFoundError:
            return False

    def entries(self, folder: str) -> list[str]:
        return [name for name, _ in self._list(folder)]

    def sizes(self, but: Collection[str], folder: str = "") -> dict[str, int]:
        """All files by name, `but` for those in some folders. fsspec's `find` would take an outage for no files."""
        sizes = {}
        for entry, size in self._list(folder):
            name = posixpath.join(folder, entry)
            if size is not None:
                sizes[name] = size
            elif name not in but:
                sizes.update(self.sizes(but, name))
        return sizes

    def read(self, name: str, limit: int) -> bytes | None:
        self._fs.invalidate_cache()
        try:
            return bytes(self._fs.cat_file(self._path(name), start=0, end=limit))
        except FileNotFoundError:
            return None

    def get(self, name: str, file: str) -> None:
        self._fs.get_file(self._path(name), file)

    def put(self, file: str, name: str, twin: str | None) -> None:
        """`name` appears only once it is whole. `twin` is a file there with the same bytes, if there is one."""
        path = self._path(name)
        if self._has_objects and twin is not None:
            self._fs.cp_file(self._path(twin), path)
        elif self._has_objects:
            self._fs.put_file(file, path)
        else:
            folder, base = posixpath.split(path)
            partial = posixpath.join(folder, f".{base}.partial")
            self._fs.makedirs(folder, exist_ok=True)
            self._fs.put_file(file, partial)
            self._fs.mv(partial, path)

    def move(self, name: str, new_name: str) -> None:
        path, new_path = self._path(name), self._path(new_name)
        if self._has_objects:
            self._fs.cp_file(path, new_path)
            self._fs.rm_file(path)
        else:
            self._fs.makedirs(posixpath.dirname(new_path), exist_ok=True)
            self._fs.mv(path, new_path)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))

    def _path(self, name: str) -> str:
        if not name:
            return str(self._root)
        return posixpath.join(self._root, name)

    def _list(self, folder: str) -> Iterator[tuple[str, int | None]]:
        """What lies in `folder`, with each file's size, and None for a folder."""
        path = self._path(folder).rstrip("/")
        self._fs.invalidate_cache()
        try:
            entries = self._fs.ls(path, detail=True)
        except FileNotFoundError:
            return
        for entry in entries:
            inner = entry["name"].rstrip("/")
            if inner == path:  # A console marks a folder by an empty object of its name.
                continue
            if entry["type"] == "directory":
                yield posixpath.basename(inner), None
            else:
                yield posixpath.basename(inner), entry["size"] or 0
