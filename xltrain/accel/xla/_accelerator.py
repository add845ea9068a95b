"""XLA as an accelerator: one process a host, with each batch split over the devices (SPMD)."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from xltrain._utils.batches import map_tensors
from xltrain._utils.console import counted
from xltrain._utils.parameters import refuse_lazy_modules
from xltrain.accel._base import Accelerator
from xltrain.accel._recorder import StepRecorder
from xltrain.accel._types import OptimizerStep, ProcessInfo, Report, RunOptions, Scalar, Splitter
from xltrain.accel.xla import _batch_norm, _compiler, _layers, _optimizers
from xltrain.accel.xla._compiles import CompileWatch
from xltrain.accel.xla._recomputing import explaining_checkpoints, recomputed, refusing_checkpoints
from xltrain.accel.xla._recorder import XlaRecorder
from xltrain.accel.xla._splitter import XlaSplitter
from xltrain.accel.xla._startup import start_runtime
from xltrain.accel.xla._uneven import UnevenBatches
from xltrain.accel.xla._unique import with_unique_on_the_host
from xltrain.errors import ConfigError


class Xla(Accelerator):
    """What `Tpu` and `XlaCpu` share."""

    kind = "xla"
    one_program = True
    precisions = ("fp32", "bf16")

    _watch: CompileWatch
    _uneven: UnevenBatches
    _device_type: str
    """`CPU` or `TPU`."""

    def start(self, process: ProcessInfo) -> None:
        self._runtime = runtime = start_runtime(self._device_type)
        _layers.restore_gru()
        _batch_norm.register()
        self.device, self.generator = runtime.device, runtime.generator
        self.hosts, self.local_devices = runtime.hosts, runtime.device_count // runtime.hosts
        if self.hosts > 1 and self.hosts != process.world_size:
            raise ConfigError(
                f"This TPU slice has {self.hosts} hosts, but {counted(process.world_size, 'process')} joined the run. "
                f"Start one on each host, with torchrun --nnodes={self.hosts} --nproc-per-node=1."
            )

    @contextlib.contextmanager
    def running(self, options: RunOptions) -> Iterator[Accelerator]:
        _compiler.configure(self._runtime, options)
        own = copy.copy(self)
        own.options = dataclasses.replace(options, channels_last=False)
        if options.channels_last:
            options.say("channels_last: XLA chooses each tensor's layout itself, so the setting changes nothing")
        own._watch = CompileWatch(self._runtime.metrics, options.warn)
        own._uneven = UnevenBatches(self._runtime.device_count, options.warn)
        with contextlib.closing(own._watch), explaining_checkpoints():
            yield own

    def describe(self) -> str:
        return f"xla, {counted(self._runtime.device_count, self._runtime.device_type + ' device')}"

    def place(self, task: nn.Module) -> None:
        refuse_lazy_modules(task, "XLA needs")
        _layers.drop_hub_kernels(task)
        super().place(task)

    def prepare(self, step: Callable[[Any], Any], precision: str, compile: bool | str) -> Callable[[Any], Any]:
        if compile:
            self.options.say("compile: XLA compiles every step as it is, so the setting changes nothing")
        return refusing_checkpoints(with_unique_on_the_host(self._runtime, super().prepare(step, precision, False)))

    def recomputed(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return recomputed(self._runtime, run, args, kwargs)

    def splitter(self, shards: int) -> Splitter:
        return XlaSplitter(self._runtime, shards)

    def stepper(self, optimizer: Optimizer, must_hold: bool, fuse: bool = True) -> OptimizerStep:
        return _optimizers.stepper(self._runtime, optimizer, must_hold, fuse)

    def send(self, batches: list[Any], joined: bool = False) -> list[Any]:
        tensors: list[Tensor] = []
        map_tensors(tensors.append, batches)
        self._shapes, self._joined = tuple([tuple(tensor.shape) for tensor in tensors]), joined
        self._watch.begin_step(self._shapes)
        # The previous step is still running on the devices, so this transfer overlaps it.
        on_host = [tensor for tensor in tensors if tensor.is_cpu]
        sent = iter(self._runtime.send(on_host, [self._split(tensor, joined) for tensor in on_host]))
        return map_tensors(lambda tensor: next(sent) if tensor.is_cpu else tensor.to(self.device), batches, self.device)

    def _split(self, tensor: Tensor, joined: bool) -> Any:
        """How to split a batch's tensor over the devices, or None for each to get all of it."""
        count = self._runtime.device_count
        if count == 1 or not tensor.dim() or not tensor.numel():
            return None
        # XLA would pad the parts, and its compiler aborts the process if those index another tensor.
        if not joined and len(tensor) % count:
            return None
        return self._runtime.split(tensor, joined)

    def norm(self, tensors: list[Tensor]) -> Scalar:
        return torch.stack([(tensor * tensor).sum(dtype=torch.float32) for tensor in tensors]).sum().sqrt()

    def finish_step(self, training: bool) -> None:
        self._runtime.sync()
        self._note_step(training)

    def recorder(self, compile: bool | str) -> StepRecorder | None:
        return XlaRecorder(self._runtime, self.flush, self._note_step)

    def _note_step(self, training: bool, obstacle: str = "") -> None:
        if obstacle.startswith("reads"):
            self._watch.leave_reads_to_others()
        self._watch.end_step(training)
        if training and not self._joined:
            self._uneven.note_step(self._shapes)

    def flush(self, adopt: Sequence[Tensor] = ()) -> None:
        state = self.generator.get_state()
        self._runtime.sync()
        self.generator.set_state(state)
        for tensor in adopt:
            if not tensor.is_cpu:
                self._runtime.settle(tensor)

    def to_host(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        fetched = iter(self._runtime.fetch([tensor for tensor in tensors if not tensor.is_cpu]))
        return [tensor.detach().clone() if tensor.is_cpu else next(fetched) for tensor in tensors]

    def report(self) -> Report:
        compiles, causes = self._watch.count, self._watch.summary()
        fallbacks = ", ".join(causes["cpu_fallbacks"]) or "none"
        line = f"xla: compiled {counted(compiles, 'graph')}; operators that fell back to the CPU: {fallbacks}"
        return dataclasses.replace(super().report(), compiles=compiles, compile_report=causes, line=line)
