"""Builds a model for `parallel=fsdp` that may be larger than the host's memory, by backing parameters with files.

The usual way, building on the meta device, would give other initial weights and lose some buffers.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from xltrain._compat.modules import may_share_storage
from xltrain.errors import ConfigError

_MIN_BYTES = 1 << 20
_FILE_PREFIX = "xltrain-weights-"


@contextlib.contextmanager
def parameters_on_disk() -> Iterator[None]:
    """A context in which each new large parameter moves to a memory-mapped temporary file, which can be paged out."""
    with register_module_parameter_registration_hook(_move_to_file):
        yield


def move_parameters_to_memory(task: nn.Module) -> None:
    """Undo `parameters_on_disk`, for a model that trains unsharded on the CPU: each step would write to the files."""
    for param in task.parameters():
        if type(param) is nn.Parameter and param.is_cpu and _FILE_PREFIX in (param.untyped_storage().filename or ""):
            param.data = param.detach().clone()


def _move_to_file(module: nn.Module, name: str, param: Tensor) -> None:
    if type(param) is not nn.Parameter or not param.is_cpu or param.layout != torch.strided:
        return
    # Storage that cannot be resized is memory-mapped already: it is a tied weight's, or a pretrained model's.
    if param.nbytes < _MIN_BYTES or not (param.untyped_storage().resizable() and param.is_contiguous()):
        return
    if may_share_storage(param):  # The other tensor may yet be used to set the parameter's values.
        return
    try:
        with tempfile.NamedTemporaryFile(prefix=_FILE_PREFIX) as file:
            # On a full disk, writing to a mapped file that has holes would kill the process.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, param.nbytes)
            mapped = torch.from_file(file.name, shared=True, size=param.numel(), dtype=param.dtype)
    except OSError as error:
        raise ConfigError(
            f"parallel=fsdp builds the model in {tempfile.gettempdir()}, but: {error.strerror}. Point TMPDIR at a disk "
            "with room for a copy of the weights for each process."
        ) from None
    param.data = mapped.view(param.shape).copy_(param.detach())
