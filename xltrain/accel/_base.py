"""What the engine needs from a device. The defaults describe the host, where values are read at once."""

from __future__ import annotations

import math
import resource
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from xltrain._console import Console
from xltrain._peers import Peers
from xltrain.accel._adam import Kernel, fuse, is_open_to_choice
from xltrain.accel._processes import Launch

Scalar = float | Tensor
"""A number if it is on the host already; else a tensor, which is not read before the next log."""

Loaded = list[tuple[Any, int | None]]
"""Batches on the device, each with its size."""


class Accelerator:
    """The base of `Cpu`, `Gpu`, `Tpu` and `XlaCpu`. Its underscored members are the engine's."""

    kind: str
    """`cpu`, `cuda` or `xla`."""
    processes = 1
    """How many processes the command line launches on this host."""

    _options: tuple[str, ...] = ()
    _device: torch.device
    _one_program = False
    """Whether all processes compute each step together, so that gradients and metrics need no exchange."""
    _precisions: tuple[str, ...] = ("fp32", "bf16", "fp16")

    @staticmethod
    def _present() -> bool:
        return True

    def _start(self, launch: Launch) -> None:
        """Claim the device, and join the other processes."""
        raise NotImplementedError

    def _begin_run(self, peers: Peers, console: Console) -> None:
        """Forget the previous run."""

    def _devices(self, world_size: int) -> int:
        return world_size

    def _describe(self) -> str:
        return self.kind

    def _gradient_group(self, peers: Any) -> Any:
        """The process group that carries gradients."""
        return peers.another_group()

    def _place(self, task: nn.Module) -> None:
        task.to(self._device)

    def _load(self, batches: list[Any], sizes: list[int | None], same_shapes: bool) -> Loaded:
        """What this process computes on, given the batches that it has read."""
        return list(zip(batches, sizes, strict=True))

    def _own_outputs(self, outputs: list[Any]) -> list[Any]:
        """Of the outputs for what `_load` last gave, those that belong to this process's batch."""
        return outputs

    def _prepare(self, step: Callable[[Any], Any], precision: str, compile: bool | str) -> Callable[[Any], Any]:
        """`step`, under autocast and compiled as asked."""
        if compile:
            step = torch.compile(step, mode=None if compile is True else compile)
        if precision == "fp32":
            return step
        dtype = torch.bfloat16 if precision == "bf16" else torch.float16

        def cast(batch: Any) -> Any:
            with torch.autocast(self._device.type, dtype):
                return step(batch)

        return cast

    def _tune(self, optimizer: Optimizer, holding: bool) -> Kernel | None:
        """Pick the optimizer's fastest implementation. `holding` says that `_step_unless` must hold steps back."""
        return fuse(optimizer) if is_open_to_choice(optimizer) else None

    def _keep(self, value: Tensor) -> Scalar:
        """A one-element tensor's present value."""
        if value.is_cpu:
            return value.item()
        return value.detach().reshape(()).clone()

    def _norm(self, tensors: list[Tensor]) -> Scalar:
        return math.hypot(*[norm.item() for norm in torch._foreach_norm(tensors)])

    def _step_unless(self, optimizer: Optimizer, hold: Tensor, must: bool) -> None:
        """Step, but change nothing if `hold` is true. Where that costs time, do so only if it `must`."""
        if not hold:
            optimizer.step()

    def _finish_step(self, training: bool) -> None:
        """All of a step's work has been asked for."""

    def _adopt(self, tensors: Sequence[Tensor]) -> None:
        """Give tensors that are new or were just loaded the form that they would have after a step."""

    def _flush(self) -> None:
        """Carry out what was asked for between two steps, so that it becomes no part of the next."""

    def _to_host(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copies on the CPU."""
        return [tensor.detach().to("cpu", copy=True) for tensor in tensors]

    def _numbers(self, scalars: Sequence[Tensor]) -> list[float]:
        return [scalar.item() for scalar in self._to_host(scalars)]

    def _seed(self, seed: int) -> None:
        """Seed the device's own generator, if it has one."""

    def _generator_state(self) -> Any:
        return None

    def _set_generator_state(self, state: Any) -> None:
        """Take back what `_generator_state` gave."""

    def _compiles(self) -> int | None:
        """How many graphs this run has compiled, where that is counted."""
        return None

    def _report(self) -> dict[str, Any]:
        """What the summary says about compiling."""
        return {"compiles": 0}

    def _peak_memory(self) -> float:
        """In bytes."""
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def _profiler_activities(self) -> list[torch.profiler.ProfilerActivity]:
        return [torch.profiler.ProfilerActivity.CPU]
