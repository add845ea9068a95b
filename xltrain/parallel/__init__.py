"""How the processes of a run share one model. For xltrain's own use."""

from __future__ import annotations

import sys

import torch.distributed as dist
from torch import nn

from xltrain._utils.peers import Peers
from xltrain.accel import Accelerator
from xltrain.errors import ConfigError
from xltrain.parallel._alone import Alone
from xltrain.parallel._base import Parallel
from xltrain.parallel._building import parameters_on_disk
from xltrain.parallel._gradients import Batches, Forward, Gradients, LossScaling
from xltrain.parallel._launch import Launch
from xltrain.parallel._recompute import recomputing
from xltrain.parallel._replicated import Replicated
from xltrain.parallel._spmd import Spmd
from xltrain.parallel._spmd_split import SplitSpmd
from xltrain.settings import UNITS, Fsdp, Settings

__all__ = [
    "Batches",
    "Forward",
    "Gradients",
    "Launch",
    "LossScaling",
    "Parallel",
    "check_settings",
    "choose",
    "parameters_on_disk",
    "recomputing",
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


def choose(task: nn.Module, accel: Accelerator, peers: Peers, fsdp: Fsdp | None, timeout: float) -> Parallel:
    """The way in which `peers` share `task` on this kind of device."""
    _check_not_split(task, fsdp)
    if fsdp is not None and accel.one_program:
        return SplitSpmd(task, accel, peers, fsdp)
    if fsdp is not None and dist.is_available() and dist.is_initialized():
        from xltrain.parallel.fsdp._sharded import Sharded

        return Sharded(task, accel, peers, fsdp, timeout)
    if fsdp is not None:
        return Alone(task, accel, peers, fsdp)
    if accel.one_program:
        return Spmd(task, accel, peers)
    if peers.world_size > 1:
        return Replicated(task, accel, peers)
    return Parallel(task, accel, peers)
