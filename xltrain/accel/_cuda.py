"""NVIDIA GPUs, one to a process. Nothing here makes the host wait between two logs."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.profiler import ProfilerActivity

from xltrain._utils.batches import is_dense, map_tensors
from xltrain._utils.console import counted
from xltrain.accel import _adam, _layout, _placement, _shortcuts
from xltrain.accel._base import Accelerator
from xltrain.accel._cuda_graphs import CudaRecorder
from xltrain.accel._presence import devices_present
from xltrain.accel._recorder import StepRecorder
from xltrain.accel._staging import Staging
from xltrain.accel._types import OptimizerStep, ProcessInfo, Report, RunOptions, Scalar
from xltrain.errors import ConfigError
from xltrain.settings import whole

_INLINE_BYTES = 64 << 10
"""Up to this size, CUDA takes a copy from unpinned memory without making the host wait."""
_OVERLAP_BYTES = 2 << 20
"""Below this size, a copy takes the GPU less time than changing streams takes the host."""


def _check_count(wanted: int, setting: str) -> None:
    count = torch.cuda.device_count()
    if count == 0:
        reason = "is a build without CUDA"
        if torch.version.cuda or torch.version.hip:
            reason = "sees none"
        raise ConfigError(
            f"accel=gpu needs a GPU, but torch {torch.__version__} {reason}. Present here: {devices_present()}. "
            "Use accel=cpu or accel=auto."
        )
    if wanted > count:
        raise ConfigError(
            f"{setting} needs a GPU for each process, but this host has {counted(count, 'GPU')}. "
            f"Use {count} at most, or check CUDA_VISIBLE_DEVICES."
        )


def _sees_only_its_own(world_size: int) -> bool:
    """Some schedulers show each process one GPU. Whether those differ shows in `identity`, once they have joined."""
    return world_size > 1 and torch.cuda.device_count() == 1


@contextlib.contextmanager
def _pinned(device: torch.device, address: int, size: int) -> Iterator[None]:
    """Memory that can't be pinned still serves. CUDA keeps that error for the calling thread, so it must not train."""
    torch.cuda.set_device(device)
    runtime = torch.cuda.cudart()
    failed = int(runtime.cudaHostRegister(address, size, 0))
    try:
        yield
    finally:
        if not failed:
            runtime.cudaHostUnregister(address)


class Gpu(Accelerator):
    """GPUs of this host, with a process for each. Gradients travel over NCCL.

    Args:
        processes: How many GPUs to use; by default, all that are visible. The command line launches the processes;
            from Python, `torchrun` does, and without it one GPU is used.
    """

    kind = "cuda"
    backend = "cpu:gloo,cuda:nccl"
    gradient_backend = "nccl"
    profiler_activities = (ProfilerActivity.CPU, ProfilerActivity.CUDA)

    _staging: Staging
    _held: Callable[[], list[Tensor]] | None = None
    _has_reserved = False

    def __init__(self, processes: int | None = None) -> None:
        self._asked = 1
        self.processes = torch.cuda.device_count()
        if processes is not None:
            self._asked = self.processes = whole("accel.processes", processes, 1)
        if not _sees_only_its_own(int(os.environ.get("WORLD_SIZE", 1))):
            _check_count(self._asked, f"accel.processes={processes}")
        self._uses_graphs = False

    def start(self, process: ProcessInfo) -> None:
        process.check_launched(self._asked)
        if process.world_size == 1 or _sees_only_its_own(process.world_size):
            index = torch.cuda.current_device()
        else:
            _check_count(process.local_rank + 1, f"Running {process.local_size} processes on a host")
            index = process.local_rank
        self.device = torch.device("cuda", index)
        torch.cuda.set_device(self.device)
        self._copy_stream = torch.cuda.Stream(self.device)
        self.identity = f"GPU-{torch.cuda.get_device_properties(self.device).uuid}"

    @contextlib.contextmanager
    def running(self, options: RunOptions) -> Iterator[Accelerator]:
        with contextlib.ExitStack() as stack:
            if options.matmul_precision is not None:  # Convolutions have a switch of their own, which starts at TF32.
                stack.callback(setattr, torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
                torch.backends.cudnn.allow_tf32 = options.matmul_precision != "highest"
            own = stack.enter_context(super().running(options))
            assert isinstance(own, Gpu)
            own._staging = stack.enter_context(contextlib.closing(Staging(functools.partial(_pinned, self.device))))
            stack.callback(setattr, own, "_held", None)  # The task keeps its run, which must not keep the fit alive.
            yield own

    def describe(self) -> str:
        name = f"cuda, {torch.cuda.get_device_name(self.device)}"
        if torch.backends.cuda.matmul.fp32_precision == "tf32":
            return f"{name}, multiplying fp32 in TF32"
        return name

    def prepare(self, step: Callable[[Any], Any], precision: str, compile: bool | str) -> Callable[[Any], Any]:
        self._uses_graphs = compile in ("reduce-overhead", "max-autotune")
        return super().prepare(step, precision, compile)

    def stepper(self, optimizer: Optimizer, must_hold: bool, fuse: bool = True) -> OptimizerStep:
        _placement.move_state(optimizer)
        _layout.keep_state_like_params(optimizer)
        kernel = None
        if fuse:
            kernel = _adam.fuse(optimizer)

        def step_unless(hold: Tensor) -> None:
            # Fused SGD would leave the momentum of a first step that is held uninitialized.
            is_ready = optimizer.state or not optimizer.defaults.get("momentum")
            if is_ready and all(group.get("fused") for group in optimizer.param_groups):
                # This is how torch's loss scaler tells a fused kernel to do nothing.
                vars(optimizer).update(grad_scale=None, found_inf=hold.float())
                try:
                    optimizer.step()
                finally:
                    del optimizer.grad_scale, optimizer.found_inf  # type: ignore[attr-defined]
            elif not hold:
                optimizer.step()

        return _shortcuts.stepper(optimizer, kernel, step_unless)

    def send(self, batches: list[Any], joined: bool = False) -> list[Any]:
        if self._uses_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        return self._laid_out([map_tensors(self._send_tensor, batch, self.device) for batch in batches])

    def _send_tensor(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu or not is_dense(tensor):
            return tensor.to(self.device)
        size = tensor.nbytes
        if size > _INLINE_BYTES and not tensor.is_pinned():
            tensor = tensor.contiguous().pin_memory()
        if size < _OVERLAP_BYTES:
            return tensor.to(self.device, non_blocking=True)
        # The host runs ahead of the GPU, so on a stream of its own this copy overlaps the previous step.
        compute_stream = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._copy_stream):
            copied = tensor.to(self.device, non_blocking=True)
        copied.record_stream(compute_stream)
        compute_stream.wait_stream(self._copy_stream)
        return copied

    def norm(self, tensors: list[Tensor]) -> Scalar:
        # torch's own function sorts the tensors by device and type, and then moves each norm, one call at a time.
        kinds = {(tensor.get_device(), tensor.dtype) for tensor in tensors}
        if _shortcuts.norms_at_once and len(kinds) == 1 and tensors[0].is_cuda:
            return torch.linalg.vector_norm(torch.stack(_shortcuts.norms_at_once(tensors)))
        return super().norm(tensors)

    def finish_step(self, training: bool) -> None:
        if training and not self._has_reserved:
            self._reserve()

    def expect_snapshots(self, held: Callable[[], list[Tensor]]) -> None:
        self._held = held

    def snapshot(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self._held is None:
            return self.to_host(tensors)
        self._reserve()  # The state may have grown, as when a layer thaws.
        return [self._staging.copy(tensor, self._host_format(tensor)) for tensor in tensors]

    def _reserve(self) -> None:
        self._has_reserved = True
        if self._held is not None:
            self._staging.reserve(self._held())

    def recorder(self, compile: bool | str) -> StepRecorder | None:
        return CudaRecorder(self.device, compile, send=self.send, send_into=self._send_into, finish=self.finish_step)

    def _send_into(self, target: Tensor, tensor: Tensor) -> None:
        size = tensor.nbytes
        if size >= _OVERLAP_BYTES:
            tensor = self._send_tensor(tensor)
        elif size > _INLINE_BYTES and tensor.is_cpu:
            tensor = tensor.pin_memory()
        target.copy_(tensor, non_blocking=True)

    def read(self, scalars: Sequence[Tensor]) -> list[float]:
        numbers = [0.0] * len(scalars)
        for dtype in {scalar.dtype for scalar in scalars}:
            places = [at for at, scalar in enumerate(scalars) if scalar.dtype == dtype]
            for at, number in zip(places, torch.stack([scalars[at] for at in places]).tolist(), strict=True):
                numbers[at] = number
        return numbers

    def report(self) -> Report:
        return Report(peak_memory=torch.cuda.max_memory_allocated(self.device))
