"""`Eager`, the accelerator for any device that `torch.accelerator` drives, and on it Intel's and Apple's GPUs.

`Gpu` and `TorchTpu` build on it too. Each process has one device, and computes on it in eager mode.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.profiler import ProfilerActivity

from xltrain._compat import shortcuts
from xltrain._utils.batches import map_tensors
from xltrain._utils.console import counted
from xltrain.accel import placement
from xltrain.accel.base import Accelerator
from xltrain.accel.detect import count_devices, describe_available
from xltrain.accel.optimizer_step import build_optimizer_step, fuse_adam
from xltrain.accel.recording import StepRecorder
from xltrain.accel.types import ProcessInfo, Report, Scalar, Stepper
from xltrain.errors import ConfigError
from xltrain.settings import checked_int

_foreach_norm = shortcuts.foreach_norm()


class Eager(Accelerator):
    """This host's devices of the type `kind`, with a process for each.

    Args:
        processes: How many devices to use; by default, all that are visible. The command line launches the processes;
            from Python, `torchrun` does, and without it one device is used.
    """

    _noun: str
    """What messages call one device."""
    _needs = "such a device"
    _visibility_variable: str
    """The environment variable that hides devices from a process."""

    def __init__(self, processes: int | None = None) -> None:
        self._requested = 1
        self.processes = count_devices(self.kind)
        if not self.processes:
            raise ConfigError(
                f"{self._why_absent()}. Present here: {describe_available()}. Use accel=cpu or accel=auto."
            )
        if processes is not None:
            self._requested = self.processes = checked_int("accel.processes", processes, 1)
        if not self._sees_only_its_own(int(os.environ.get("WORLD_SIZE", 1))):
            self._check_count(self._requested, f"accel.processes={processes}")

    def start(self, process: ProcessInfo) -> None:
        process.check_launched(self._requested)
        if process.world_size == 1 or self._sees_only_its_own(process.world_size):
            index = torch.accelerator.current_device_index()
        else:
            self._check_count(process.local_rank + 1, f"Running {process.local_size} processes on a host")
            index = process.local_rank
        self.device = torch.device(self.kind, index)
        torch.accelerator.set_device_index(index)

    def _why_absent(self) -> str:
        return f"accel={self.kind} needs {self._needs}, but torch {torch.__version__} sees none"

    def _sees_only_its_own(self, world_size: int) -> bool:
        """Some schedulers show each process one device. That those differ is checked later, by comparing `identity`."""
        return world_size > 1 and count_devices(self.kind) == 1

    def _check_count(self, needed: int, setting: str) -> None:
        count = count_devices(self.kind)
        if needed > count:
            raise ConfigError(
                f"{setting} needs a {self._noun} for each process, but this host has {counted(count, self._noun)}. "
                f"Use {count} at most, or check {self._visibility_variable}."
            )

    def stepper(self, optimizer: Optimizer, must_hold: bool, fuse: bool = True) -> Stepper:
        placement.move_optimizer_state(optimizer)
        placement.keep_state_in_param_format(optimizer)

        def step_unless(skip: Tensor) -> None:
            if all(group.get("fused") for group in optimizer.param_groups):
                # This is how `GradScaler` tells a fused kernel to do nothing, without a device sync.
                vars(optimizer).update(grad_scale=None, found_inf=skip.float())
                try:
                    optimizer.step()
                finally:
                    del optimizer.grad_scale, optimizer.found_inf  # type: ignore[attr-defined]
            elif not skip:
                optimizer.step()

        return build_optimizer_step(optimizer, fuse_adam(optimizer) if fuse else None, step_unless)

    def norm(self, tensors: list[Tensor]) -> Scalar:
        # `get_total_norm` groups the tensors by device and dtype, and then moves each norm with a call of its own.
        kinds = {(tensor.get_device(), tensor.dtype) for tensor in tensors}
        if _foreach_norm is not None and len(kinds) == 1 and not tensors[0].is_cpu:
            return torch.linalg.vector_norm(torch.stack(_foreach_norm(tensors)))
        return super().norm(tensors)

    def recorder(self, compile: bool | str) -> StepRecorder[Any] | None:
        self.options.say(f"capture: only torch_xla and CUDA record steps; on {self.kind} the setting changes nothing")
        return None

    def read(self, scalars: Sequence[Tensor]) -> list[float]:
        numbers = [0.0] * len(scalars)
        for dtype in {scalar.dtype for scalar in scalars}:
            indices = [index for index, scalar in enumerate(scalars) if scalar.dtype == dtype]
            values = torch.stack([scalars[index] for index in indices]).tolist()
            for index, value in zip(indices, values, strict=True):
                numbers[index] = value
        return numbers

    def report(self) -> Report:
        return Report(peak_memory=torch.accelerator.max_memory_allocated(self.device.index))


class Xpu(Eager):
    """Intel's GPUs, with a process for each. Gradients are all-reduced over XCCL.

    Args:
        processes: How many GPUs to use; by default, all that are visible.
    """

    kind = "xpu"
    backend = "cpu:gloo,xpu:xccl"
    gradient_backend = "xccl"
    profiler_activities = (ProfilerActivity.CPU, ProfilerActivity.XPU)
    precisions = ("fp32", "bf16")  # fp16's loss scaler computes in float64, which many of them lack.

    _noun = "GPU"
    _needs = "an Intel GPU and a build of torch for XPU"
    _visibility_variable = "ZE_AFFINITY_MASK"

    def start(self, process: ProcessInfo) -> None:
        super().start(process)
        self.identity = f"XPU-{torch.xpu.get_device_properties(self.device).uuid}"

    def describe(self) -> str:
        return f"xpu, {torch.xpu.get_device_name(self.device)}"


class Mps(Eager):
    """The GPU of a Mac with Apple silicon. It has no process groups, so a run is one process, and no float64."""

    kind = "mps"
    precisions = ("fp32", "bf16")

    _noun = "GPU"
    _needs = "the GPU of a Mac with Apple silicon"
    _peak_memory = 0

    def __init__(self) -> None:
        super().__init__()

    def start(self, process: ProcessInfo) -> None:
        if process.world_size > 1:
            raise ConfigError(
                f"The run has {process.world_size} processes, but torch.distributed has no backend for accel=mps. "
                "Start one process, or use accel=cpu."
            )
        super().start(process)

    def place(self, task: nn.Module) -> None:
        for name, weight in (*task.named_parameters(), *task.named_buffers()):
            if weight.dtype == torch.float64:
                raise ConfigError(f"{name} is float64, which accel=mps lacks. Call task.float(), or use accel=cpu.")
        super().place(task)

    def stepper(self, optimizer: Optimizer, must_hold: bool, fuse: bool = True) -> Stepper:
        # The host decides whether to skip a step, as MPS's fused kernels are not known to obey `found_inf`.
        return Accelerator.stepper(self, optimizer, must_hold, fuse)

    def send(self, batches: list[Any], joined: bool = False) -> list[Any]:
        return super().send([map_tensors(self._without_float64, batch) for batch in batches])

    def _without_float64(self, tensor: Tensor) -> Tensor:
        """A DataLoader collates Python's floats as float64. Timestamps and ids would not survive the rounding."""
        if tensor.dtype != torch.float64:
            return tensor
        rounded = tensor.float()
        changed = (rounded - tensor).abs() >= 0.5
        if changed.any():
            raise ConfigError(
                f"A batch holds {tensor[changed][0].item()} as float64, which accel=mps lacks, and float32 would make "
                f"it {rounded[changed][0].item()}. Scale it or convert it in the dataset, or use accel=cpu."
            )
        self.options.say("mps has no float64, so such tensors of a batch are rounded to float32")
        return rounded

    def report(self) -> Report:
        """MPS keeps no peak. What its driver holds includes the allocator's cache, and so comes close."""
        self._peak_memory = max(self._peak_memory, torch.mps.driver_allocated_memory())
        return Report(peak_memory=self._peak_memory)
