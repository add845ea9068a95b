"""Keeps gRPC out of a process that lists a `gs://` corpus, and then forks its workers.

gcsfs's default file system asks for a bucket's layout over gRPC, which can hang in a fork of a process that has used
it. Its base class speaks HTTP only. gcsfs's own switch is read on import, which may have happened already.
"""

from __future__ import annotations

import importlib
import os

import fsspec

from xltrain._utils.urls import protocols

_SWITCH = "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"


def avoid_grpc(url: str) -> None:
    """Have fsspec read Google Cloud Storage over HTTP, unless the user has set the switch or another file system."""
    for protocol in {"gs", "gcs"}.intersection(protocols(url)):
        if _SWITCH not in os.environ and fsspec.get_filesystem_class(protocol).__module__.startswith("gcsfs."):
            fsspec.register_implementation(protocol, importlib.import_module("gcsfs.core").GCSFileSystem, clobber=True)
