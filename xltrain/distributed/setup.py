"""How the processes of a run share one model. For xltrain's own use."""

from __future__ import annotations

import sys

import torch.distributed as dist
from torch import nn

from xltrain.accel import Accelerator
from xltrain.distributed._alone import Alone
from xltrain.distributed._base import Strategy
from xltrain.distributed._building import parameters_on_disk
from xltrain.distributed._gradients import Batches, Forward, GradientAccumulator, LossScaler
from xltrain.distributed._launch import Launch
from xltrain.distributed._recompute import activation_checkpointing
from xltrain.distributed._replicated import Replicated
from xltrain.distributed._spmd import Spmd
from xltrain.distributed._spmd_split import SplitSpmd
from xltrain.distributed.comm import Communicator
from xltrain.errors import ConfigError
from xltrain.settings import UNITS, Fsdp, Settings

__all__ = [
    "Batches",
    "Forward",
    "GradientAccumulator",
    "Launch",
    "LossScaler",
    "Strategy",
    "activation_checkpointing",
    "check_settings",
    "create_strategy",
    "parameters_on_disk",
]


def check_settings(settings: Settings, accel: Accelerator, fsdp: Fsdp | None, world_size: int) -> None:
    """Refuse what a split model cannot do on this device."""
    if fsdp is None:
        return
    if accel.one_program:
        fsdp.shards_among(accel.hosts * accel.local_devices)
        return
    fsdp.shards_among(world_size)
    obstacles = {
        "precision=fp16 does not work with parallel=fsdp. Use precision=bf16.": settings.precision == "fp16",
        "compile does not work with parallel=fsdp, except on XLA. Use compile=false.": settings.compile,
        "channels_last does not work with parallel=fsdp. Use channels_last=false.": settings.channels_last,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise ConfigError(obstacle)


def _check_not_split(task: nn.Module, fsdp: Fsdp | None) -> None:
    if UNITS in vars(task):
        if fsdp is None:
            raise ConfigError(
                "An earlier run has split the task. Use parallel=fsdp again, or call xltrain.Fsdp.gather(task) first."
            )
        return
    tensors = sys.modules.get("torch.distributed.tensor")
    is_split = tensors is not None and any(isinstance(param, tensors.DTensor) for param in task.parameters())
    if is_split or any(type(module).__name__.endswith("FullyShardedDataParallel") for module in task.modules()):
        raise ConfigError(
            f"{type(task).__name__} has split its own weights over the processes, which the engine cannot follow. "
            "Build the plain model, and use parallel=fsdp."
        )


def create_strategy(
    task: nn.Module, accel: Accelerator, comm: Communicator, fsdp: Fsdp | None, timeout: float
) -> Strategy:
    """The way in which `comm` share `task` on this kind of device."""
    _check_not_split(task, fsdp)
    if fsdp is not None and accel.one_program:
        return SplitSpmd(task, accel, comm, fsdp)
    if fsdp is not None and dist.is_available() and dist.is_initialized():
        from xltrain.distributed.fsdp._sharded import Sharded

        return Sharded(task, accel, comm, fsdp, timeout)
    if fsdp is not None:
        return Alone(task, accel, comm, fsdp)
    if accel.one_program:
        return Spmd(task, accel, comm)
    if comm.world_size > 1:
        return Replicated(task, accel, comm)
    return Strategy(task, accel, comm)
