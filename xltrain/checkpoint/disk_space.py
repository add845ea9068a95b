"""Refuses a run whose first checkpoint could not be written. Sizes are lower bounds, so a run that fits may start."""

from __future__ import annotations

import os
import resource
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn, optim

from xltrain._utils.shards import map_state
from xltrain.checkpoint.weights import as_built
from xltrain.errors import ConfigError
from xltrain.storage.run_folder import RunFolder

_BOOKKEEPING_BYTES = 15_000
"""What even a checkpoint of one weight takes, mostly for RNG state."""

_STATE_TENSORS = {
    **dict.fromkeys((optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.Adamax, optim.SparseAdam), 2),
    **dict.fromkeys((optim.Adadelta, optim.Rprop), 2),
    **dict.fromkeys((optim.RMSprop, optim.ASGD), 1),
    optim.SGD: 0,
}
"""How many tensors of a parameter's size the first step makes. Of other optimizers, only existing state counts."""

_ONE_MORE_TENSOR = ("momentum", "amsgrad", "centered")


def _size(tensor: Tensor) -> int:
    """0 for a lazy, sparse or quantised tensor, whose shape says nothing of its bytes."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) or hasattr(tensor, "device_mesh")
    if not is_plain or tensor.layout != torch.strided:
        return 0
    return tensor.numel() * tensor.element_size()


def _future_state_sizes(optimizer: optim.Optimizer) -> Iterator[int]:
    if type(optimizer) in _STATE_TENSORS and not optimizer.state:
        for group in optimizer.param_groups:
            count = _STATE_TENSORS[type(optimizer)] + sum(bool(group.get(option)) for option in _ONE_MORE_TENSOR)
            yield from (count * _size(param) for param in group["params"] if param.requires_grad)


def checkpoint_size(task: nn.Module, optimizers: Sequence[optim.Optimizer], callback_states: Any) -> int:
    """The bytes that a checkpoint will take at least, once the run has made a step."""
    state = [task.state_dict(keep_vars=True), [list(each.state.values()) for each in optimizers], callback_states]
    tensors: dict[int, Tensor] = {}
    map_state(lambda tensor, path: tensors.setdefault(id(tensor), tensor), state)
    for weight in as_built(task):
        tensors.pop(id(weight), None)
    future = sum(size for optimizer in optimizers for size in _future_state_sizes(optimizer))
    return _BOOKKEEPING_BYTES + sum(map(_size, tensors.values())) + future


def check_disk_space(run_dir: Path, size: int, files: int) -> None:
    """Refuse a `run_dir` that cannot take a checkpoint of `size` bytes, in so many `files`."""
    folder = RunFolder(run_dir).checkpoints.path
    if not folder.exists():  # If it does, it may be a link to another disk.
        folder = run_dir
    needs = f"A checkpoint of this run takes at least {_readable(size)}"
    remedy = "Free some space there, or choose another run_dir (hydra.run.dir)."
    try:
        # Only a write shows a read-only folder, or a user's quota that is used up.
        with tempfile.TemporaryFile(dir=folder, prefix=".", buffering=0) as file:
            file.write(b"xltrain")
            os.fsync(file.fileno())
    except OSError as error:
        raise ConfigError(f"{needs}, but nothing can be written to {folder}: {error.strerror}. {remedy}") from None
    usage = shutil.disk_usage(folder)
    # A mounted bucket may report a size of 0.
    if usage.total and size > usage.free and size > usage.free + _leftovers_size(run_dir):
        raise ConfigError(f"{needs}, but the disk of {folder} has {_readable(usage.free)} free. {remedy}")
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    if limit != resource.RLIM_INFINITY and size > limit * files:
        raise ConfigError(f"{needs}, but this process may write files of {_readable(limit)} at most. Raise ulimit -f.")


def _leftovers_size(run_dir: Path) -> int:
    """The size of the hidden files that a killed save or upload has left, and that this run will delete."""
    hidden = [*run_dir.glob(".*"), *RunFolder(run_dir).checkpoints.path.glob(".*")]
    files = [file.lstat() for path in hidden for file in (path, *path.glob("*")) if file.is_file()]
    return sum(file.st_size for file in files if file.st_nlink == 1)


def _readable(size: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size} bytes"
