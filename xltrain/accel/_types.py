"""The plain values that pass between the engine and a device."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from xltrain._utils.console import counted
from xltrain.errors import ConfigError

Scalar = float | Tensor
"""A number if it is on the host already; else a tensor, which is not read before the next log."""

OptimizerStep = Callable[[Tensor | None], None]
"""Makes an optimizer's step, unless it is given a flag that is true."""

Kernel = Callable[[Tensor | None], bool]
"""A quicker `OptimizerStep`, which may instead return False, and leave the step to the optimizer."""


class Splitter(Protocol):
    """Spreads tensors over the devices of one program, to which each stays one tensor."""

    def split(self, tensor: Tensor) -> None:
        """Spread a `tensor` that is on the devices, unless its shape does not divide among them."""

    def send(self, tensor: Tensor) -> Tensor:
        """A host `tensor` on the devices, spread as by `split`."""

    def is_split(self, tensor: Tensor) -> bool:
        """Whether no device holds all of the `tensor`."""

    def own_parts(self, tensor: Tensor) -> list[tuple[tuple[int, ...], Tensor]]:
        """The parts of a split `tensor` that this process is to save, on the host, each with its first index."""

    def bytes_on_a_device(self, tensor: Tensor) -> int:
        """How much of the `tensor` one device holds."""


@dataclass(frozen=True)
class ProcessInfo:
    """A process's place among those of a run.

    Args:
        world_size: How many processes the run has, on all hosts.
        local_rank: This process's number on its host, from 0.
        local_size: How many processes the run has on this host.
    """

    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1

    def check_launched(self, processes: int) -> None:
        """Raise a `ConfigError` if several processes were asked for, and this host runs another number.

        Args:
            processes: How many the user asked for on this host.
        """
        if processes > 1 and self.local_size != processes:
            raise ConfigError(
                f"processes={processes}, but this host runs {counted(self.local_size, 'process')}, and an Engine "
                f"launches none itself. Start the program with torchrun --nproc-per-node={processes}, or use the "
                "command line."
            )


def _log_warning(cause: str, text: str) -> None:
    logging.getLogger(__name__).warning(text)


@dataclass(frozen=True)
class RunOptions:
    """What a device is told about one fit, evaluation or prediction.

    Args:
        say: Prints a line, once in the run.
        warn: Takes a cause and a text, and warns once in the run for each cause.
        matmul_precision: `engine.matmul_precision`: `highest`, `high`, `medium`, or None to leave it as it is.
        channels_last: `engine.channels_last`: whether 4-D and 5-D weights and batch tensors get that layout.
    """

    say: Callable[[str], None] = print
    warn: Callable[[str, str], None] = _log_warning
    matmul_precision: str | None = None
    channels_last: bool = False


@dataclass(frozen=True)
class Report:
    """What a run has cost a device.

    Args:
        peak_memory: The most bytes that have been in use at once.
        compiles: How many graphs the run has compiled, where that is counted.
        compile_report: What was behind those compiles, as plain data for the summary.
        line: The same in one line, for the end of a fit.
    """

    peak_memory: float
    compiles: int | None = None
    compile_report: dict[str, Any] | None = None
    line: str | None = None
