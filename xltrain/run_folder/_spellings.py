"""A checkpoint's name is `NAME.pt` for a file, and `NAME` for a folder of format 2 or a link to one.

Code passes the first around. Under a URL, where only a single file can arrive whole, a folder is a tar of that name.
"""

from __future__ import annotations

import contextlib
import os
import tarfile
from pathlib import Path

MANIFEST = "manifest.json"


def on_disk(name: Path) -> Path:
    """The spelling that exists. If a kill has left both, the newer."""
    folder = name.with_suffix("")
    if name.suffix != ".pt" or not folder.is_dir():
        return name
    with contextlib.suppress(OSError):
        if name.stat().st_mtime_ns > folder.lstat().st_mtime_ns:
            return name
    return folder


def is_checkpoint_folder(path: Path) -> bool:
    """Whether `path` is one checkpoint of format 2, whole or not."""
    return (path / MANIFEST).is_file() or (path / "pieces-0.bin").is_file()


def pack_folder(folder: Path, file: Path) -> None:
    """Write a tar of a checkpoint, with the manifest last. It is of one checkpoint, even if another takes its name."""
    with contextlib.ExitStack() as stack:
        directory = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, directory)
        names = sorted({*os.listdir(directory), MANIFEST}, key=lambda name: (name == MANIFEST, name))
        members = {
            name: stack.enter_context(open(os.open(name, os.O_RDONLY, dir_fd=directory), "rb")) for name in names
        }
        archive = stack.enter_context(tarfile.open(file, "w"))
        for name, member in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = os.fstat(member.fileno()).st_size
            archive.addfile(entry, member)
