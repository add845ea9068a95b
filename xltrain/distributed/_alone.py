"""`parallel=fsdp` on a single device, which has nobody to share with."""

from __future__ import annotations

from torch import nn

from xltrain._utils.parameters import refuse_lazy_modules
from xltrain.accel import Accelerator
from xltrain.distributed._base import Strategy
from xltrain.distributed._blocks import find_blocks
from xltrain.distributed._building import back_in_memory
from xltrain.distributed._split_weights import SplitWeights, describe_split
from xltrain.distributed.comm import Communicator
from xltrain.settings import Fsdp


class Alone(Strategy):
    """It trains as under `replicate`, and saves and loads as a split model does."""

    is_sharded = True

    def __init__(self, task: nn.Module, accel: Accelerator, comm: Communicator, fsdp: Fsdp) -> None:
        super().__init__(task, accel, comm)
        self.weights = SplitWeights(task, accel)
        self._blocks = len(find_blocks(task, fsdp.blocks))

    def to_device(self) -> None:
        refuse_lazy_modules(self._task, "parallel=fsdp needs")
        super().to_device()
        back_in_memory(self._task)

    def describe(self) -> str:
        size = sum(param.numel() * param.element_size() for param in self._task.parameters())
        return describe_split(1, 1, self._blocks, size, size)
