"""The two settings that XLA's compiler takes once in a process: the precision of products, and the cache's folder."""

from __future__ import annotations

import os
from pathlib import Path

from xltrain.accel._types import RunOptions
from xltrain.accel.xla._runtime import Runtime
from xltrain.errors import ConfigError

_XLA_NAMES = {"medium": "default", "high": "high", "highest": "highest"}
_ON_A_TPU = {"default": "in bf16", "high": "in 3 bf16 passes", "highest": "in full, in 6 bf16 passes"}


def configure(runtime: Runtime, options: RunOptions) -> None:
    """Set the precision that the run asks for, and open the compile cache that belongs to it."""
    if options.matmul_precision is not None:
        _set_precision(runtime, options.matmul_precision)
    if runtime.is_cache_open():
        return
    folder = _cache_folder(runtime)
    if folder is None:
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        options.warn(
            "compile cache",
            f"XLA's compiled graphs are not kept for later runs: {error}. Set XLA_PERSISTENT_CACHE_PATH to a folder "
            "that can be written, or to nothing.",
        )
        folder = None
    runtime.open_cache(folder)


def describe_products(runtime: Runtime) -> str:
    """How a TPU multiplies fp32 under the present setting."""
    return f"fp32 {_ON_A_TPU[runtime.matmul_precision()]}"


def _set_precision(runtime: Runtime, precision: str) -> None:
    if _XLA_NAMES[precision] == runtime.matmul_precision():
        return
    # XLA looks a compiled graph up by a key that leaves the precision out. Its CPU devices always multiply in full.
    if runtime.is_cache_open() and runtime.device_type != "CPU":
        raise ConfigError(
            f"matmul_precision={precision}, but this process has compiled graphs that multiply "
            f"{describe_products(runtime)}, and XLA would go on using them. Use a new process."
        )
    runtime.set_matmul_precision(_XLA_NAMES[precision])


def _cache_folder(runtime: Runtime) -> Path | None:
    root = os.environ.get("XLA_PERSISTENT_CACHE_PATH")
    # XLA's CPU devices write graphs, but cannot read them back.
    if root is None and runtime.device_type != "CPU":
        root = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "xltrain", "xla")
    if not root:
        return None
    if runtime.matmul_precision() == "default":
        return Path(root)
    return Path(root, runtime.matmul_precision())
