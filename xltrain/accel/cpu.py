"""The CPU accelerator. The defaults of `Accelerator` do nearly all of its work."""

from __future__ import annotations

from typing import Any

import torch

from xltrain._utils.console import counted
from xltrain.accel.base import Accelerator
from xltrain.settings import checked_int


class Cpu(Accelerator):
    """Plain PyTorch on the CPU. Several processes all-reduce their gradients over gloo.

    Args:
        processes: How many processes this host runs. The command line launches them; from Python, `torchrun` does.
    """

    kind = "cpu"

    def __init__(self, processes: int = 1) -> None:
        self.processes = checked_int("accel.processes", processes, 1)

    def describe(self) -> str:
        return f"cpu, {counted(torch.get_num_threads(), 'thread')}"

    def send(self, batches: list[Any], joined: bool = False) -> list[Any]:
        if self.options.channels_last:
            return super().send(batches)
        return batches
