"""Starts XLA in this process, or says why it cannot be started."""

from __future__ import annotations

import os

import torch

from xltrain.accel.xla._runtime import Runtime
from xltrain.errors import ConfigError


def start_runtime() -> Runtime:
    """The runtime that `PJRT_DEVICE` names, with one process driving all of a host's devices (SPMD)."""
    # At the default level, XLA warns of its own partitioner's future on every compile.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    import torch_xla
    import torch_xla.debug.metrics
    import torch_xla.distributed.spmd

    if not torch_xla.runtime.is_spmd():
        torch_xla.runtime.use_spmd()
    runtime = Runtime(torch_xla)
    _check_autograd(runtime.device)
    return runtime


def _check_autograd(device: torch.device) -> None:
    try:
        with torch.enable_grad():
            (torch.zeros(()).to(device).requires_grad_() * 2).backward()
    except RuntimeError as error:
        raise ConfigError(
            "XLA was started after this process's first backward pass, and torch's autograd takes no new device "
            "from then on. Make the XLA engine first, or use a new process."
        ) from error
