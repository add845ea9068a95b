"""Picks the `Strategy` for a run from `parallel`, the device and the number of processes, and refuses bad mixes."""

from __future__ import annotations

import sys

import torch.distributed as dist
from torch import nn

from xltrain._utils.parameters import refuse_lazy_modules
from xltrain.accel import Accelerator
from xltrain.accel.cuda_graphs import CUDA_GRAPH_COMPILE_MODES
from xltrain.distributed.blocks import find_blocks
from xltrain.distributed.comm import Communicator
from xltrain.distributed.ddp import DDPStrategy
from xltrain.distributed.mesh import Mesh
from xltrain.distributed.model_init import move_parameters_to_memory
from xltrain.distributed.model_state import ShardedWeights, describe_sharding
from xltrain.distributed.spmd import ShardedSPMDStrategy, SPMDStrategy
from xltrain.distributed.strategy import Strategy
from xltrain.errors import ConfigError
from xltrain.settings import SHARDED_MODEL, Fsdp, Settings


def create_strategy(task: nn.Module, accel: Accelerator, mesh: Mesh, fsdp: Fsdp | None, timeout: float) -> Strategy:
    """The strategy with which the processes of `mesh` train `task`. `fsdp` is None for `parallel=replicate`."""
    comm = mesh.data_parallel
    _check_not_sharded(task, fsdp)
    if accel.one_program:
        return SPMDStrategy(task, accel, comm) if fsdp is None else ShardedSPMDStrategy(task, accel, comm, fsdp)
    if fsdp is None:
        return DDPStrategy(task, accel, comm) if comm.world_size > 1 else Strategy(task, accel, comm)
    if not (dist.is_available() and dist.is_initialized()):
        return _SingleDeviceFSDPStrategy(task, accel, comm, fsdp)
    from xltrain.distributed.fsdp import FSDPStrategy  # FSDP2 is slow to import.

    return FSDPStrategy(task, accel, mesh, fsdp, timeout)


def check_settings(settings: Settings, accel: Accelerator, fsdp: Fsdp | None, world_size: int) -> None:
    """Refuse settings that do not work with `parallel=fsdp` on this device."""
    if fsdp is None:
        return
    if accel.one_program:
        fsdp.shards_among(accel.hosts * accel.local_devices)
        return
    fsdp.shards_among(world_size)
    if settings.precision == "fp16":
        raise ConfigError("precision=fp16 does not work with parallel=fsdp. Use precision=bf16.")
    if settings.compile in CUDA_GRAPH_COMPILE_MODES:
        raise ConfigError(
            f"compile={settings.compile} uses CUDA graphs, which need the weights at fixed addresses, and "
            "parallel=fsdp frees them after each block. Use compile=true or compile=max-autotune-no-cudagraphs."
        )
    if settings.channels_last:
        raise ConfigError("channels_last does not work with parallel=fsdp. Use channels_last=false.")


def _check_not_sharded(task: nn.Module, fsdp: Fsdp | None) -> None:
    """Refuse a task that is sharded already, unless xltrain has done that and this run uses `parallel=fsdp` too."""
    if SHARDED_MODEL in vars(task):
        if fsdp is None:
            raise ConfigError(
                "An earlier run has sharded the task. Use parallel=fsdp again, or call xltrain.Fsdp.gather(task) first."
            )
        return
    module = sys.modules.get("torch.distributed.tensor")  # It is slow to import, and no DTensor exists without it.
    has_dtensors = module is not None and any(isinstance(param, module.DTensor) for param in task.parameters())
    if has_dtensors or any(type(each).__name__.endswith("FullyShardedDataParallel") for each in task.modules()):
        raise ConfigError(
            f"{type(task).__name__} has sharded its own weights over the processes, which the engine does not support. "
            "Build the plain model, and use parallel=fsdp."
        )


class _SingleDeviceFSDPStrategy(Strategy):
    """`parallel=fsdp` on one device: it trains the whole model, but saves and loads sharded checkpoints."""

    is_sharded = True

    def __init__(self, task: nn.Module, accel: Accelerator, comm: Communicator, fsdp: Fsdp) -> None:
        super().__init__(task, accel, comm)
        self.weights = ShardedWeights(task, accel)
        self._block_count = len(find_blocks(task, fsdp.blocks))

    def to_device(self) -> None:
        refuse_lazy_modules(self._task, "parallel=fsdp needs")
        super().to_device()
        move_parameters_to_memory(self._task)

    def describe(self) -> str:
        size = sum(param.numel() * param.element_size() for param in self._task.parameters())
        return describe_sharding(1, 1, self._block_count, size, size)
