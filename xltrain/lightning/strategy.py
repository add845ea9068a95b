"""What `self.all_gather` and Lightning's callbacks ask of `trainer.strategy`."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor

from xltrain import ConfigError
from xltrain._compat import lightning as compat
from xltrain.lightning import processes
from xltrain.lightning.metrics import reduction_name


class Strategy:
    """`trainer.strategy`: its collectives and its device. The engine does the rest of a strategy's work."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def __getattr__(self, name: str) -> Any:
        if name in ("world_size", "global_rank", "local_rank", "is_global_zero", "optimizers", "lightning_module"):
            return getattr(self._trainer, name)
        if name == compat.STRATEGY_OPTIMIZERS:
            return self._trainer.optimizers
        raise AttributeError(f"xltrain doesn't serve trainer.strategy.{name}, as it has no strategy. Do without it.")

    @property
    def root_device(self) -> torch.device:
        return self._trainer.device

    def barrier(self, name: str | None = None) -> None:
        processes.barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return processes.broadcast(obj, src)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        decisions = processes.all_gather(bool(decision))
        return min(decisions) if all else max(decisions)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """The processes' tensors, stacked. As in Lightning, one process gets its tensor back as it is."""
        run = self._trainer.run
        if processes.world_size() == 1:
            return tensor
        if group is not None and group is not torch.distributed.group.WORLD:
            raise ConfigError(
                "xltrain doesn't serve all_gather(group=...). Leave it out, to gather from all processes."
            )
        tensor = tensor if sync_grads else tensor.detach()
        if run is not None and run.accel.one_program:
            return tensor[None]
        if run is not None and self._trainer.in_step:
            return run.gather(tensor[None])
        parts = processes.all_gather(tensor.detach().cpu())
        if len({part.shape for part in parts}) > 1:
            raise ConfigError(
                f"all_gather stacks tensors of one shape, but was given {[list(part.shape) for part in parts]}: "
                "xltrain repeats no sample to even them out. Gather sums and counts, or use a torchmetrics CatMetric."
            )
        return torch.stack(parts).to(tensor.device)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: str = "mean") -> Any:
        if processes.world_size() == 1 or not isinstance(tensor, Tensor):
            return tensor
        name = reduction_name(reduce_op)
        return getattr(self.all_gather(tensor, group), {"min": "amin", "max": "amax"}.get(name, name))(0)

    def remove_checkpoint(self, filepath: str | os.PathLike[str]) -> None:
        self._trainer.writer.remove(os.fspath(filepath))
