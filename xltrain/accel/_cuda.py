"""NVIDIA GPUs, one to a process. Nothing here makes the host wait between two logs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from xltrain._batches import map_tensors
from xltrain._console import counted
from xltrain._settings import whole
from xltrain.accel._base import Accelerator, Loaded, Scalar
from xltrain.accel._cpu import check_launched
from xltrain.accel._presence import devices_present
from xltrain.accel._processes import Launch
from xltrain.errors import ConfigError


def _check_count(wanted: int, setting: str) -> int:
    count = torch.cuda.device_count()
    if count == 0:
        built = "sees none" if torch.version.cuda or torch.version.hip else "is a build without CUDA"
        raise ConfigError(
            f"accel=gpu needs a GPU, but torch {torch.__version__} {built}. Present here: {devices_present()}. "
            "Use accel=cpu or accel=auto."
        )
    if wanted > count:
        raise ConfigError(
            f"{setting} needs a GPU for each process, but this host has {counted(count, 'GPU')}. "
            f"Use {count} at most, or check CUDA_VISIBLE_DEVICES."
        )
    return count


class Gpu(Accelerator):
    """`processes` GPUs of this host: by default, all that are visible."""

    kind = "cuda"
    _options = ("processes",)

    def __init__(self, processes: int | None = None) -> None:
        self._asked = 1 if processes is None else whole("accel.processes", processes, 1)
        count = _check_count(self._asked, f"accel.processes={processes}")
        self.processes = count if processes is None else self._asked

    @staticmethod
    def _present() -> bool:
        return torch.cuda.device_count() > 0

    def _start(self, launch: Launch) -> None:
        check_launched(self._asked, launch)
        # Some schedulers show each process only its own GPU.
        own_gpu = torch.cuda.device_count() == 1 and launch.local_size == 1
        if not own_gpu:
            _check_count(launch.local_rank + 1, f"Running {launch.local_size} processes on a host")
        index = torch.cuda.current_device() if launch.world_size == 1 or own_gpu else launch.local_rank
        self._device = torch.device("cuda", index)
        torch.cuda.set_device(self._device)
        self._copies = torch.cuda.Stream(self._device)
        self._graphs = False
        launch.join("cpu:gloo,cuda:nccl")

    def _describe(self) -> str:
        return f"cuda, {torch.cuda.get_device_name(self._device)}"

    def _gradient_group(self, peers: Any) -> Any:
        return peers.another_group("nccl")

    def _load(self, batches: list[Any], sizes: list[int | None], same_shapes: bool) -> Loaded:
        # The host runs ahead of the GPU, so on a stream of their own these copies overlap the previous step.
        compute = torch.cuda.current_stream(self._device)
        if self._graphs:
            torch.compiler.cudagraph_mark_step_begin()

        def copy(tensor: Tensor) -> Tensor:
            if not tensor.is_cpu or tensor.layout != torch.strided:
                return tensor.to(self._device)
            pinned = tensor if tensor.is_pinned() else tensor.contiguous().pin_memory()
            with torch.cuda.stream(self._copies):
                copied = pinned.to(self._device, non_blocking=True)
            copied.record_stream(compute)
            return copied

        moved = [map_tensors(copy, batch, self._device) for batch in batches]
        compute.wait_stream(self._copies)
        return list(zip(moved, sizes, strict=True))

    def _prepare(self, step: Callable[[Any], Any], precision: str, compile: bool | str) -> Callable[[Any], Any]:
        self._graphs = compile in ("reduce-overhead", "max-autotune")
        return super()._prepare(step, precision, compile)

    def _norm(self, tensors: list[Tensor]) -> Scalar:
        return torch.nn.utils.get_total_norm(tensors)

    def _step_unless(self, optimizer: Optimizer, hold: Tensor, must: bool) -> None:
        if all(group.get("fused") for group in optimizer.param_groups):
            # This is how torch's loss scaler tells a fused kernel to do nothing.
            vars(optimizer).update(grad_scale=None, found_inf=hold.float())
            try:
                optimizer.step()
            finally:
                del optimizer.grad_scale, optimizer.found_inf  # type: ignore[attr-defined]
        elif not (must and hold):
            optimizer.step()

    def _numbers(self, scalars: Sequence[Tensor]) -> list[float]:
        numbers = [0.0] * len(scalars)
        for dtype in {scalar.dtype for scalar in scalars}:
            places = [at for at, scalar in enumerate(scalars) if scalar.dtype == dtype]
            for at, number in zip(places, torch.stack([scalars[at] for at in places]).tolist(), strict=True):
                numbers[at] = number
        return numbers

    def _seed(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)

    def _generator_state(self) -> Any:
        return torch.cuda.get_rng_state(self._device)

    def _set_generator_state(self, state: Any) -> None:
        torch.cuda.set_rng_state(state, self._device)

    def _peak_memory(self) -> float:
        return torch.cuda.max_memory_allocated(self._device)

    def _profiler_activities(self) -> list[torch.profiler.ProfilerActivity]:
        return [*super()._profiler_activities(), torch.profiler.ProfilerActivity.CUDA]
