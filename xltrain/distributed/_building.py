"""Builds a model that may be larger than the host's memory. It uses torch's private names."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from xltrain.errors import ConfigError

_SMALL_BYTES = 1 << 20


@contextlib.contextmanager
def parameters_on_disk() -> Iterator[None]:
    """Parameters that are made meanwhile live in temporary files, which the system need not keep in memory.

    The model is built as usual otherwise. On the meta device it would get other first weights, and lose some buffers.
    """
    with register_module_parameter_registration_hook(_move_to_a_file):
        yield


def _move_to_a_file(module: nn.Module, name: str, param: Tensor) -> None:
    if type(param) is not nn.Parameter or not param.is_cpu or param.layout != torch.strided:
        return
    storage = param.untyped_storage()
    # Memory that torch has not allocated is a file's already: a tied weight's, or a pretrained model's.
    if param.nbytes < _SMALL_BYTES or not (storage.resizable() and param.is_contiguous()):
        return
    # Another tensor in the same memory may yet be used to set its values. Two users are `param` and `storage`.
    count_users = getattr(torch._C, "_storage_Use_Count", None)
    if count_users is None or count_users(storage._cdata) > 2:
        return
    try:
        with tempfile.NamedTemporaryFile(prefix="xltrain-weights-") as file:
            # On a full disk, writing to a mapped file that has holes would kill the process.
            getattr(os, "posix_fallocate", lambda *place: None)(file.fileno(), 0, param.nbytes)
            mapped = torch.from_file(file.name, shared=True, size=param.numel(), dtype=param.dtype)
    except OSError as error:
        raise ConfigError(
            f"parallel=fsdp builds the model in {tempfile.gettempdir()}, but: {error.strerror}. Point TMPDIR at a disk "
            "with room for a copy of the weights for each process."
        ) from None
    param.data = mapped.view(param.shape).copy_(param.detach())


def back_in_memory(task: nn.Module) -> None:
    """For parameters that are trained where they are: each step would write them to their files."""
    for param in task.parameters():
        if (
            type(param) is nn.Parameter
            and param.is_cpu
            and "xltrain-weights-" in (param.untyped_storage().filename or "")
        ):
            param.data = param.detach().clone()
