"""Starts XLA in this process, or says why it cannot be started."""

from __future__ import annotations

import importlib.metadata
import os
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from xltrain.accel._types import ProcessInfo
from xltrain.accel.xla import _runtime
from xltrain.errors import ConfigError


def how_to_install(extra: str) -> str:
    """The command that installs one of xltrain's extras."""
    return f'pip install ".[{extra}]" in a clone of xltrain'


def start_runtime(device_type: str) -> _runtime.Runtime:
    """The runtime for `CPU` or `TPU` devices, with one process driving all of a host's (SPMD)."""
    if "torch_xla" in sys.modules:
        _check_earlier_use(sys.modules["torch_xla"], device_type)
    os.environ["PJRT_DEVICE"] = device_type
    xla = _import_xla()
    try:
        if not xla.runtime.is_spmd():
            xla.runtime.use_spmd()
        runtime = _runtime.Runtime(xla)
    except RuntimeError as error:
        raise ConfigError(
            f"XLA could not start its {device_type} devices: {error} A TPU serves one process at a time, so end any "
            "other program or notebook that uses it."
        ) from error
    _check_autograd(runtime.device)
    return runtime


def check_tpu_host(process: ProcessInfo) -> None:
    """Raise a `ConfigError` if the TPU's driver is missing, or several processes want this host's chips."""
    # A launcher that does not say how many processes a host has leaves `local_size` at that of the whole run.
    if process.local_size > 1 and "LOCAL_WORLD_SIZE" in os.environ:
        raise ConfigError(
            f"This TPU host runs {process.local_size} processes, but one drives all of its chips. Start one on each "
            "host: torchrun --nproc-per-node=1, or srun --ntasks-per-node=1."
        )
    if not _has_libtpu():
        raise ConfigError(
            f"accel=tpu needs libtpu, the TPU's driver, which is not installed. Run {how_to_install('tpu')}, or set "
            "TPU_LIBRARY_PATH to libtpu.so."
        )


def _has_libtpu() -> bool:
    """Looks where torch_xla does."""
    if os.environ.get("TPU_LIBRARY_PATH"):
        return Path(os.environ["TPU_LIBRARY_PATH"]).is_file()
    package = find_spec("torch_xla")
    if package is not None and package.origin and Path(package.origin).with_name("lib").joinpath("libtpu.so").is_file():
        return True
    return find_spec("libtpu") is not None


def _check_earlier_use(xla: Any, device_type: str) -> None:
    if _runtime.is_started(xla) and xla.runtime.device_type() != device_type:
        raise ConfigError(
            f"XLA has already started in this process on {xla.runtime.device_type()} devices, and cannot change to "
            f"{device_type} ones. Use a new process."
        )
    if _runtime.is_bound_to_one_device(xla):
        raise ConfigError(
            "An XLA device was asked for before the engine was made, as torch_xla.device() or .to('xla') does, and "
            "that binds the process to one device. Restart it (in a notebook, the kernel). Then make the Engine "
            "first, or call torch_xla.runtime.use_spmd() before anything else."
        )


def _import_xla() -> Any:
    # At the default level, XLA warns of its own partitioner's future on every compile.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    if "torch_xla" not in sys.modules:
        _check_releases_match()
    try:
        import torch_xla
        import torch_xla.debug.metrics
        import torch_xla.distributed.spmd
    except ImportError as error:
        raise ConfigError(f"torch_xla cannot be loaded: {error}. {_remedy_for(error)}") from error
    return torch_xla


def _check_releases_match() -> None:
    """With another torch, importing torch_xla can end the process."""
    try:
        version = importlib.metadata.version("torch_xla")
    except importlib.metadata.PackageNotFoundError:
        return
    release = version.split(".")[:2]
    if torch.__version__.split(".")[:2] != release:
        raise ConfigError(
            f"torch_xla {version} works only with torch {'.'.join(release)}, and this is torch {torch.__version__}. "
            f'Run pip install "torch=={".".join(release)}.*", best in an environment of its own.'
        )


def _remedy_for(error: ImportError) -> str:
    if "libpython" in str(error):
        python = f"{sys.version_info.major}.{sys.version_info.minor}"
        return (
            f"It needs Python's shared library. Run apt install libpython{python}, or, for a Python from conda, uv or "
            f"pyenv, export LD_LIBRARY_PATH={sysconfig.get_config_var('LIBDIR')} before you start."
        )
    return f"It must be the build for torch {torch.__version__}. Run {how_to_install('xla')}, or [tpu] on a TPU."


def _check_autograd(device: torch.device) -> None:
    try:
        with torch.enable_grad():
            (torch.zeros(()).to(device).requires_grad_() * 2).backward()
    except RuntimeError as error:
        raise ConfigError(
            "XLA was started after this process's first backward pass, and torch's autograd takes no new device "
            "from then on. Make the XLA engine first, or use a new process."
        ) from error
