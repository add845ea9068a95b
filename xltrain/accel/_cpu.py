"""The CPU, in one process or several."""

from __future__ import annotations

import torch

from xltrain._console import counted
from xltrain._settings import whole
from xltrain.accel._base import Accelerator
from xltrain.accel._processes import Launch
from xltrain.errors import ConfigError


def check_launched(processes: int, launch: Launch) -> None:
    if processes > 1 and launch.local_size != processes:
        raise ConfigError(
            f"processes={processes}, but this host runs {counted(launch.local_size, 'process')}, and an Engine "
            f"launches none itself. Start the program with torchrun --nproc-per-node={processes}, or use the command "
            "line."
        )


class Cpu(Accelerator):
    """Plain PyTorch on the CPU. Several processes exchange gradients over gloo."""

    kind = "cpu"
    _options = ("processes",)
    _device = torch.device("cpu")

    def __init__(self, processes: int = 1) -> None:
        self.processes = whole("accel.processes", processes, 1)

    def _start(self, launch: Launch) -> None:
        check_launched(self.processes, launch)
        launch.join("gloo")

    def _describe(self) -> str:
        return f"cpu, {counted(torch.get_num_threads(), 'thread')}"
