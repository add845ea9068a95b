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


def move_parameters_to_disk(task: nn.Module) -> None:
    """Move the large parameters that `parameters_on_disk` has not: copied and converted ones, and a pretrained model's.

    The last are mapped from the model's own file, but only until they are written to.
    """
    for param in task.parameters():
        is_mapped = _is_large(param) and not param.untyped_storage().resizable()
        if _is_movable(param) or (is_mapped and not _is_on_disk(param)):
            param.data = copy_to_disk(param, param.dtype)


def move_parameters_to_memory(task: nn.Module) -> None:
    """Undo `parameters_on_disk`, for a model that trains unsharded on the CPU: each step would write to the files."""
    for param in task.parameters():
        if _is_on_disk(param):
            param.data = param.detach().clone()


def copy_to_disk(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As `tensor.to(dtype)`, but a large tensor is copied to a memory-mapped temporary file."""
    if not _is_large(tensor):
        return tensor.to(dtype)
    try:
        with tempfile.NamedTemporaryFile(prefix=_FILE_PREFIX) as file:
            # On a full disk, writing to a mapped file that has holes would kill the process.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, tensor.numel() * dtype.itemsize)
            mapped = torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=dtype, device="cpu")
    except OSError as error:
        raise ConfigError(
            f"parallel=fsdp builds the model in {tempfile.gettempdir()}, but: {error.strerror}. Point TMPDIR at a disk "
            "with room for a copy of the weights for each process."
        ) from None
    return mapped.view(tensor.shape).copy_(tensor.detach())


def _move_to_file(module: nn.Module, name: str, param: Tensor) -> None:
    if _is_movable(param):
        param.data = copy_to_disk(param, param.dtype)


def _is_large(tensor: Tensor) -> bool:
    """Whether it is a plain CPU tensor that is worth a file."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_quantized
    return is_plain and tensor.is_cpu and tensor.nbytes >= _MIN_BYTES and tensor.is_contiguous()


def _is_movable(param: Tensor) -> bool:
    # Storage that cannot be resized is memory-mapped already: it is a tied weight's, or a pretrained model's.
    # Another tensor with the same storage may yet be used to set the parameter's values.
    return _is_large(param) and param.untyped_storage().resizable() and not may_share_storage(param)


def _is_on_disk(param: Tensor) -> bool:
    return _is_large(param) and _FILE_PREFIX in (param.untyped_storage().filename or "")
