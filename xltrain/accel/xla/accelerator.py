"""The XLA accelerators, `XlaTpu` and `XlaCpu`.

One process drives all devices of a host (SPMD). Each batch is sharded along its first dimension, and the compiler
inserts the gradient all-reduce. A whole training step is traced, and then runs as one graph.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from xltrain._utils.batches import map_tensors
from xltrain._utils.console import counted
from xltrain._utils.parameters import refuse_lazy_modules
from xltrain.accel.base import Accelerator
from xltrain.accel.detect import count_tpu_chips, describe_available, has_xla
from xltrain.accel.recording import StepRecorder
from xltrain.accel.types import ProcessInfo, Report, RunOptions, Scalar, Splitter, Stepper
from xltrain.accel.xla import operators
from xltrain.accel.xla.diagnostics import CompileMonitor, UnevenBatchMonitor
from xltrain.accel.xla.optimizers import build_xla_optimizer_step
from xltrain.accel.xla.replay import XlaRecorder
from xltrain.accel.xla.runtime import XlaSplitter
from xltrain.accel.xla.startup import (
    check_tpu_host,
    describe_matmul_precision,
    how_to_install,
    set_precision,
    start_runtime,
)
from xltrain.errors import ConfigError
from xltrain.settings import checked_int


class Xla(Accelerator):
    """The base class of `XlaTpu` and `XlaCpu`, which differ only in how they start."""

    kind = "xla"
    one_program = True
    precisions = ("fp32", "bf16")

    _compile_monitor: CompileMonitor
    _uneven_monitor: UnevenBatchMonitor
    _device_type: str
    """`CPU` or `TPU`, as in `PJRT_DEVICE`."""

    def start(self, process: ProcessInfo) -> None:
        self._runtime = runtime = start_runtime(self._device_type)
        operators.restore_torch_gru()
        self.device, self.generator = runtime.device, runtime.generator
        self.hosts, self.local_devices = runtime.hosts, runtime.device_count // runtime.hosts
        if self.hosts > 1 and self.hosts != process.world_size:
            raise ConfigError(
                f"This TPU slice has {self.hosts} hosts, but {counted(process.world_size, 'process')} joined the run. "
                f"Start one on each host, with torchrun --nnodes={self.hosts} --nproc-per-node=1."
            )

    @contextlib.contextmanager
    def running(self, options: RunOptions) -> Iterator[Accelerator]:
        if options.matmul_precision is not None:
            set_precision(self._runtime, options.matmul_precision)
        xla = copy.copy(self)
        xla.options = dataclasses.replace(options, channels_last=False)
        if options.channels_last:
            options.say("channels_last: XLA chooses each tensor's layout itself, so the setting changes nothing")
        xla._compile_monitor = CompileMonitor(self._runtime.metrics, options.warn)
        xla._uneven_monitor = UnevenBatchMonitor(self._runtime.device_count, options.warn)
        with (
            contextlib.closing(xla._compile_monitor),
            operators.override_batch_norm(),
            operators.explain_checkpoint_errors(),
        ):
            yield xla

    def describe(self) -> str:
        return f"xla, {counted(self._runtime.device_count, self._runtime.device_type + ' device')}"

    def place(self, task: nn.Module) -> None:
        refuse_lazy_modules(task, "XLA needs")
        operators.convert_scan_grus(task)
        operators.disable_hub_kernels(task)
        super().place(task)

    def prepare(self, step: Callable[[Any], Any], precision: str, compile: bool | str) -> Callable[[Any], Any]:
        if compile:
            self.options.say("compile: XLA compiles every step as it is, so the setting changes nothing")
        step = operators.run_unique_on_host(self._runtime, super().prepare(step, precision, False))
        return operators.refuse_torch_checkpoint(step)

    def recomputed(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return operators.checkpoint_activations(self._runtime, run, args, kwargs)

    def splitter(self, shards: int, tensor: int = 1) -> Splitter:
        return XlaSplitter(self._runtime, shards, tensor)

    def stepper(self, optimizer: Optimizer, must_hold: bool, fuse: bool = True) -> Stepper:
        return build_xla_optimizer_step(self._runtime, optimizer, must_hold, fuse)

    def send(self, batches: list[Any], joined: bool = False) -> list[Any]:
        tensors: list[Tensor] = []
        map_tensors(tensors.append, batches)
        self._shapes, self._joined = tuple([tuple(tensor.shape) for tensor in tensors]), joined
        self._compile_monitor.begin_step(self._shapes)
        # The previous step is still running on the devices, so this transfer overlaps it.
        on_host = [tensor for tensor in tensors if tensor.is_cpu]
        sent = iter(self._runtime.send(on_host, [self._sharding_for(tensor, joined) for tensor in on_host]))
        return map_tensors(lambda tensor: next(sent) if tensor.is_cpu else tensor.to(self.device), batches, self.device)

    def _sharding_for(self, tensor: Tensor, joined: bool) -> object | None:
        """How to shard one tensor of a batch over the devices, or None to replicate it."""
        count = self._runtime.device_count
        if count == 1 or not tensor.dim() or not tensor.numel():
            return None
        # XLA would pad uneven shards, and its compiler aborts the process if those index another tensor.
        if not joined and len(tensor) % count:
            return None
        return self._runtime.batch_sharding(tensor, joined)

    def norm(self, tensors: list[Tensor]) -> Scalar:
        return torch.stack([(tensor * tensor).sum(dtype=torch.float32) for tensor in tensors]).sum().sqrt()

    def finish_step(self, training: bool) -> None:
        self._runtime.sync()
        self._update_monitors(training)

    def recorder(self, compile: bool | str) -> StepRecorder[Any] | None:
        return XlaRecorder(self._runtime, self.flush, self._update_monitors)

    def _update_monitors(self, training: bool, capture_obstacle: str = "") -> None:
        if capture_obstacle.startswith("reads"):  # `engine.capture` warns about those reads itself.
            self._compile_monitor.silence()
        self._compile_monitor.end_step(training)
        if training and not self._joined:
            self._uneven_monitor.count_step(self._shapes)

    def flush(self, adopt: Sequence[Tensor] = ()) -> None:
        rng_state = self.generator.get_state()  # A sync advances it, and only a step's sync should.
        self._runtime.sync()
        self.generator.set_state(rng_state)
        for tensor in adopt:
            if not tensor.is_cpu:
                self._runtime.mark_replicated(tensor)

    def to_host(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        fetched = iter(self._runtime.fetch([tensor for tensor in tensors if not tensor.is_cpu]))
        return [tensor.detach().clone() if tensor.is_cpu else next(fetched) for tensor in tensors]

    def report(self) -> Report:
        compiles, causes = self._compile_monitor.compiles, self._compile_monitor.summary()
        fallbacks = ", ".join(causes["cpu_fallbacks"]) or "none"
        line = f"xla: compiled {counted(compiles, 'graph')}; operators that fell back to the CPU: {fallbacks}"
        return dataclasses.replace(super().report(), compiles=compiles, compile_report=causes, line=line)


class XlaTpu(Xla):
    """All cores of a TPU. With `PJRT_DEVICE=CPU` in the environment, XLA's CPU devices stand in."""

    def __init__(self) -> None:
        self._on_cpu = os.environ.get("PJRT_DEVICE") == "CPU"
        if not (self._on_cpu or count_tpu_chips()):
            raise ConfigError(
                f"accel=tpu needs a TPU, and this machine has none. Present here: {describe_available()}. "
                f"accel=xla_cpu runs the same code on the CPU; it needs {how_to_install('xla')}. "
                f"On a TPU VM, run {how_to_install('tpu')} for torch_xla, or the same with [torch-tpu] for TorchTPU."
            )
        if not has_xla():
            raise ConfigError(
                f"accel=tpu needs torch_xla, which is not installed. Run {how_to_install('tpu')}; "
                f"for accel=xla_cpu on a machine without a TPU, {how_to_install('xla')}."
            )

    def start(self, process: ProcessInfo) -> None:
        if self._on_cpu:
            os.environ.setdefault("CPU_NUM_DEVICES", "8")
            self._device_type = "CPU"
        else:
            check_tpu_host(process)
            self._device_type = "TPU"
        super().start(process)

    def describe(self) -> str:
        devices, precision = super().describe(), describe_matmul_precision(self._runtime)
        if self._on_cpu:
            return f"{devices} (not a TPU, because PJRT_DEVICE=CPU is set; a TPU would multiply {precision})"
        return f"{devices}, multiplying {precision} (see engine.matmul_precision)"


class XlaCpu(Xla):
    """XLA on simulated CPU devices: the TPU's code path, on any machine.

    Args:
        devices: How many devices each batch is sharded over. A process cannot change that once XLA has started.
    """

    _device_type = "CPU"

    def __init__(self, devices: int = 8) -> None:
        self.devices = checked_int("accel.devices", devices, 1)
        if not has_xla():
            raise ConfigError(
                f"accel=xla_cpu needs torch_xla, which is not installed. Present here: {describe_available()}. "
                f"Run {how_to_install('xla')}, or use accel=cpu."
            )

    def start(self, process: ProcessInfo) -> None:
        os.environ["CPU_NUM_DEVICES"] = str(self.devices)
        super().start(process)
        if self.local_devices != self.devices:
            raise ConfigError(
                f"accel.devices={self.devices}, but XLA has already started in this process with {self.local_devices}, "
                f"and cannot change. Use devices={self.local_devices}, or a new process."
            )
