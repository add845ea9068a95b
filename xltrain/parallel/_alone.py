"""`parallel=fsdp` on a single device, which has nobody to share with."""

from __future__ import annotations

from torch import nn

from xltrain._utils.parameters import refuse_lazy_modules
from xltrain._utils.peers import Peers
from xltrain.accel import Accelerator
from xltrain.parallel._base import Parallel
from xltrain.parallel._blocks import find_blocks
from xltrain.parallel._building import back_in_memory
from xltrain.parallel._split_weights import SplitWeights, describe_split
from xltrain.settings import Fsdp


class Alone(Parallel):
    """It trains as under `replicate`, and saves and loads as a split model does."""

    is_split = True

    def __init__(self, task: nn.Module, accel: Accelerator, peers: Peers, fsdp: Fsdp) -> None:
        super().__init__(task, accel, peers)
        self.weights = SplitWeights(task, accel)
        self._blocks = len(find_blocks(task, fsdp.blocks))

    def place(self) -> None:
        refuse_lazy_modules(self._task, "parallel=fsdp needs")
        super().place()
        back_in_memory(self._task)

    def describe(self) -> str:
        size = sum(param.numel() * param.element_size() for param in self._task.parameters())
        return describe_split(1, 1, self._blocks, size, size)
