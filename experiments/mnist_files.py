"""Finds, downloads and reads MNIST's IDX files."""

from __future__ import annotations

import gzip
import hashlib
import math
import os
import struct
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

import xltrain as xt

# Of the uncompressed bytes, since mirrors may compress them differently.
SHA256 = {
    "train-images-idx3-ubyte": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "train-labels-idx1-ubyte": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "t10k-images-idx3-ubyte": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "t10k-labels-idx1-ubyte": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
}
# torchvision keeps the files in MNIST/raw.
_FOLDERS = (".", "raw", "MNIST/raw")
_UNSIGNED_BYTES = b"\x00\x00\x08"
_BROKEN = (OSError, EOFError, zlib.error)


def load(root: Path, part: str, mirrors: Sequence[str]) -> tuple[Tensor, Tensor]:
    """The images and labels of `part`, "train" or "t10k", as bytes."""
    names = (f"{part}-images-idx3-ubyte", f"{part}-labels-idx1-ubyte")
    files = [_find(root, name) or download(root, name, mirrors) for name in names]
    images, labels = map(read_idx, files)
    if images.shape[1:] != (28, 28) or labels.shape != images.shape[:1] or labels.max() > 9:
        raise xt.DataError(
            f"{files[0]} and {files[1]} must hold 28x28 images and a label from 0 to 9 for each, but have shapes "
            f"{tuple(images.shape)} and {tuple(labels.shape)} and labels up to {int(labels.max())}. "
            "Delete both to download them anew."
        )
    return images, labels


def _find(root: Path, name: str) -> Path | None:
    # Some unzippers turn "-idx" into ".idx", and some put each file in a folder of its own name.
    spellings = [each + suffix for each in (name, name.replace("-idx", ".idx")) for suffix in ("", ".gz")]
    return next(filter(Path.is_file, (root / at / each for at in (*_FOLDERS, name) for each in spellings)), None)


def read_idx(file: Path) -> Tensor:
    """An IDX file of unsigned bytes, gzipped or not, whatever its name says."""
    remedy = "Delete it to download it anew."
    try:
        data = _uncompressed(file.read_bytes())
    except _BROKEN as error:
        raise xt.DataError(f"{file} cannot be read: {error}. {remedy}") from None
    start = 4 + 4 * data[3] if len(data) > 3 else 4
    if not data.startswith(_UNSIGNED_BYTES) or len(data) <= start:
        raise xt.DataError(f"{file} is not an IDX file of unsigned bytes: it starts with {data[:8]!r}. {remedy}")
    shape = struct.unpack(f">{data[3]}I", data[4:start])
    if len(data) - start != math.prod(shape):
        raise xt.DataError(
            f"{file} has {len(data) - start:,} bytes of data, and its header promises {math.prod(shape):,}. {remedy}"
        )
    return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=start).reshape(shape)


def _uncompressed(data: bytes) -> bytes:
    return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data


def download(root: Path, name: str, mirrors: Sequence[str]) -> Path:
    """Fetch a file from the first mirror that has it right. It appears in `root` whole, or not at all."""
    import http.client

    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise xt.ConfigError(f"dataset.root={root} must be a folder, but: {error.strerror}. Choose another.") from None
    failures = []
    for mirror in [mirrors] if isinstance(mirrors, str) else mirrors or ():
        url = f"{mirror.rstrip('/')}/{name}.gz"
        try:
            data = _fetch(url)
            if hashlib.sha256(_uncompressed(data)).hexdigest() != SHA256[name]:
                raise ValueError("the checksum is wrong")
        except (*_BROKEN, ValueError, http.client.HTTPException) as error:
            failures.append(f"\n  {url}: {error}")
        else:
            return _store(data, root / f"{name}.gz")
    raise xt.DataError(
        f"MNIST's {name} is not in {root} and could not be downloaded.{''.join(failures)}\n"
        "Put the four IDX files there, set dataset.root to where they are, or use dataset=mnist_sample."
    )


def _fetch(url: str) -> bytes:
    import urllib.request

    data = bytearray()
    print(f"Downloading {url}", file=sys.stderr, flush=True)
    with urllib.request.urlopen(url, timeout=30) as response:
        total = int(response.headers.get("Content-Length") or 0)
        while chunk := response.read(2**21):
            data += chunk
            progress = f"  {len(data) / 1e3:,.0f}{f' of {total / 1e3:,.0f}' if total else ''} kB"
            redraw = sys.stderr.isatty() and len(chunk) == 2**21
            print(progress, end="\r" if redraw else "\n", file=sys.stderr, flush=True)
    return bytes(data)


def _store(data: bytes, file: Path) -> Path:
    # Jobs of a sweep may download side by side.
    partial = file.with_name(f".{file.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(file)
    except OSError as error:
        raise xt.DataError(f"{file} cannot be written: {error.strerror}. Choose another dataset.root.") from None
    finally:
        partial.unlink(missing_ok=True)
    return file
