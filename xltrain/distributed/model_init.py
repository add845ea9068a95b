"""Builds a model for `parallel=fsdp` that may be larger than the host's memory, by backing parameters with files.

The usual way, building on the meta device, would give other initial weights and lose some buffers.
"""

from __future__ import annotations

import contextlib
import os
import resource
import sys
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from xltrain._compat.modules import may_share_storage
from xltrain.errors import ConfigError

_MIN_BYTES = 1 << 20
_FILE_PREFIX = "xltrain-weights-"

CAN_SHARE_FILES = sys.platform == "linux"
"""The files have no names, so that a kill leaves none behind. Other processes need `/proc` to open them."""

_descriptors: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class TensorFile:
    """How any process of this host can map the file of a tensor from `copy_to_disk`, while that tensor lives."""

    path: str
    stat: os.stat_result
    shape: torch.Size
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> TensorFile | None:
        """None unless the tensor is the whole content of a file."""
        storage = tensor.untyped_storage()
        if storage not in _descriptors or not tensor.is_contiguous() or tensor.nbytes != storage.nbytes():
            return None
        descriptor = _descriptors[storage]
        return cls(f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor), tensor.shape, tensor.dtype)

    def map(self) -> Tensor:
        """The tensor, copy-on-write."""
        if not os.path.samestat(os.stat(self.path), self.stat):  # As in a container with its own process ids.
            raise OSError(f"{self.path} is another file here")
        values = torch.from_file(self.path, shared=False, size=self.shape.numel(), dtype=self.dtype, device="cpu")
        return values.view(self.shape).detach()


@contextlib.contextmanager
def parameters_on_disk() -> Iterator[None]:
    """A context in which each new large parameter moves to a memory-mapped temporary file, which can be paged out."""
    with register_module_parameter_registration_hook(_move_to_file):
        yield


def move_parameters_to_disk(task: nn.Module, pretrained_too: bool) -> None:
    """Move the large parameters that `parameters_on_disk` has not, such as copied and converted ones.

    Args:
        pretrained_too: Whether to move those that are `is_pretrained`, which take memory once they are written to.
    """
    for param in task.parameters():
        if _is_movable(param) or (pretrained_too and is_pretrained(param)):
            param.data = copy_to_disk(param, param.dtype)


def move_parameters_to_memory(task: nn.Module) -> None:
    """Undo `parameters_on_disk`, for a model that trains unsharded on the CPU: each step would write to the files."""
    for param in task.parameters():
        if _is_on_disk(param):
            param.data = param.detach().clone()


def copy_to_disk(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As `tensor.to(dtype)`, but a large tensor is copied to a memory-mapped temporary file."""
    if not is_large(tensor):
        return tensor.to(dtype)
    try:
        with tempfile.NamedTemporaryFile(prefix=_FILE_PREFIX) as file:
            # On a full disk, writing to a mapped file that has holes would kill the process.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, tensor.numel() * dtype.itemsize)
            mapped = torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=dtype, device="cpu")
            if CAN_SHARE_FILES:
                _keep_open(file.fileno(), mapped.untyped_storage())
    except OSError as error:
        raise ConfigError(
            f"parallel=fsdp builds the model in {tempfile.gettempdir()}, but: {error.strerror}. Point TMPDIR at a disk "
            "with room for a copy of the weights."
        ) from None
    return mapped.view(tensor.shape).copy_(tensor.detach())


def is_plain(tensor: Any) -> bool:
    """Whether it is a tensor of no subclass, and neither sparse nor quantized."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_quantized


def is_large(tensor: Tensor) -> bool:
    """Whether it is a plain CPU tensor that is worth a file."""
    return is_plain(tensor) and tensor.is_cpu and tensor.nbytes >= _MIN_BYTES and tensor.is_contiguous()


def is_pretrained(tensor: Tensor) -> bool:
    """Whether it is large and mapped from another library's file, as after Hugging Face's `from_pretrained`."""
    return is_large(tensor) and not tensor.untyped_storage().resizable() and not _is_on_disk(tensor)


def _move_to_file(module: nn.Module, name: str, param: Tensor) -> None:
    if _is_movable(param):
        param.data = copy_to_disk(param, param.dtype)


def _keep_open(descriptor: int, storage: torch.UntypedStorage) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # A model may have more tensors than the usual 1,024.
    _descriptors[storage] = os.dup(descriptor)
    weakref.finalize(storage, os.close, _descriptors[storage])


def _is_movable(param: Tensor) -> bool:
    # Storage that cannot be resized is memory-mapped already: it is a tied weight's, or a pretrained model's.
    # Another tensor with the same storage may yet be used to set the parameter's values.
    return is_large(param) and param.untyped_storage().resizable() and not may_share_storage(param)


def _is_on_disk(param: Tensor) -> bool:
    return is_large(param) and _FILE_PREFIX in (param.untyped_storage().filename or "")
