"""The values and protocols that pass between the engine and an `Accelerator`."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from xltrain._utils.console import counted
from xltrain.errors import ConfigError

Scalar = float | Tensor
"""A Python number if the value is on the host. Otherwise a 0-d device tensor, which is not read until the next log."""

Stepper = Callable[[Tensor | None], None]
"""Runs `optimizer.step()`. Its argument is None, or a boolean device tensor that skips the step if it is true."""


@dataclass(frozen=True)
class ProcessInfo:
    """This process's position in a distributed run.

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
    """The settings and logging functions that a device gets for one fit, evaluation or prediction.

    Args:
        say: Prints a message, once per run.
        warn: Takes a cause and a message, and warns once per run for each cause.
        matmul_precision: `engine.matmul_precision`: `highest`, `high`, `medium`, or None to leave it as it is.
        channels_last: `engine.channels_last`: whether 4-D and 5-D weights and batch tensors get that memory format.
    """

    say: Callable[[str], None] = print
    warn: Callable[[str, str], None] = _log_warning
    matmul_precision: str | None = None
    channels_last: bool = False


@dataclass(frozen=True)
class Report:
    """A device's memory and compile statistics for one run.

    Args:
        peak_memory: The most bytes that have been in use at once.
        compiles: How many graphs the run has compiled, if the device counts them.
        compile_report: What caused those compiles, as plain data for `summary.json`.
        line: The same in one line, printed at the end of a fit.
    """

    peak_memory: float
    compiles: int | None = None
    compile_report: dict[str, Any] | None = None
    line: str | None = None


class Generator(Protocol):
    """A device's random number generator. A `torch.Generator` satisfies this protocol."""

    def manual_seed(self, seed: int, /) -> object:
        """Reseed the generator."""

    def get_state(self) -> Any:
        """The RNG state, as a tensor or plain data."""

    def set_state(self, state: Any, /) -> object:
        """Restore a `state` that `get_state` returned."""


class Splitter(Protocol):
    """Shards tensors over the devices of an SPMD program. In Python, a sharded tensor keeps its full shape."""

    def split(self, tensor: Tensor, tensor_dim: int | None = None) -> None:
        """Shard a device `tensor` in place, along a dimension that divides evenly, if it has one.

        Under tensor parallelism, `tensor_dim` is split too, if it divides evenly.
        """

    def send(self, tensor: Tensor, tensor_dim: int | None = None) -> Tensor:
        """Copy a host `tensor` to the devices, sharded as by `split`."""

    def tensor_dim(self, tensor: Tensor) -> int | None:
        """The dimension of `tensor` that is split for tensor parallelism."""

    def constrain(self, activation: Tensor, splits_features: bool) -> Tensor:
        """The `activation`, annotated: a tensor-parallel group shares its rows, and may split its last dimension."""

    def is_split(self, tensor: Tensor) -> bool:
        """Whether the `tensor` is sharded, so that no device holds all of it."""

    def own_parts(self, tensor: Tensor) -> list[tuple[tuple[int, ...], Tensor]]:
        """The shards of `tensor` that this process must save, as pairs of offset and host tensor."""

    def bytes_on_a_device(self, tensor: Tensor) -> int:
        """How many bytes of the `tensor` one device holds."""
