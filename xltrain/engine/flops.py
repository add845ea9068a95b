"""`perf/tflops` and `perf/mfu`, from the task's `training_flops`, or else from a count of the first step's FLOPs."""

from __future__ import annotations

import re
from collections.abc import Callable

import torch
from torch import Tensor

from xltrain.accel import Scalar
from xltrain.data.micro_batches import MicroBatches
from xltrain.distributed.strategy import Batches, GradientAccumulator
from xltrain.engine.context import RunContext
from xltrain.errors import ConfigError
from xltrain.task import Task

RunStep = Callable[[MicroBatches, int], None]

_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
"""NVIDIA's figures for dense bf16 and fp16 products. The first entry that occurs in the GPU's name holds."""


def gpu_peak_tflops(name: str) -> float | None:
    """None for an unknown GPU, or for a MIG slice of one."""
    peaks = (peak for kind, peak in _PEAK_TFLOPS.items() if re.search(rf"{kind}\b", name))
    return None if "MIG" in name else next(peaks, None)


class FlopMeter:
    """Adds up the FLOPs of a run's steps over all ranks, judging by this rank's batches. It is idle unless asked."""

    def __init__(self, context: RunContext) -> None:
        settings, device = context.settings, context.run.device
        self._task, self._devices = context.task, context.strategy.devices
        self._has_figure = type(context.task).training_flops is not Task.training_flops
        self._counts = not self._has_figure and (settings.count_flops or settings.peak_tflops is not None)
        if self._counts and settings.compile:
            raise ConfigError(
                "count_flops and peak_tflops need the step's FLOPs, which cannot be counted inside torch.compile. "
                "Define the task's training_flops(batch), or set compile=false."
            )
        if self._counts and context.mesh.tensor > 1:
            raise ConfigError(
                "count_flops and peak_tflops need the step's FLOPs, and under parallel.tensor a process computes only "
                "a part of them. Define the task's training_flops(batch)."
            )
        self._peak = settings.peak_tflops
        if self._peak is None and self._is_on() and device.type == "cuda" and settings.precision != "fp32":
            self._peak = gpu_peak_tflops(torch.cuda.get_device_name(device))
        self._counted: list[_CountingAccumulator] = []
        self._flops = 0.0

    def counting(self, accumulator: GradientAccumulator, every: int) -> GradientAccumulator:
        """The accumulator of a phase that runs `every` so many steps, wrapped if its FLOPs are to be counted."""
        if not self._counts:
            return accumulator
        self._counted.append(_CountingAccumulator(accumulator, every))
        return self._counted[-1]

    def measuring(self, run_step: RunStep) -> RunStep:
        """`run_step`, wrapped if FLOPs are measured."""

        def measured(step: MicroBatches, number: int) -> None:
            if self._has_figure and step.batches:
                own = sum(float(self._task.training_flops(batch)) for batch in step.batches)
                self._flops += own * step.count / len(step.batches)
            run_step(step, number)
            per_sample = sum(each.per_sample or 0 for each in self._counted if number % each.every == 0)
            self._flops += per_sample * (step.samples or step.count)

        return measured if self._is_on() else run_step

    def take_rates(self, seconds: float) -> dict[str, float]:
        """The metrics of one device, over the `seconds` since the last call."""
        tflops, self._flops = self._flops / seconds / self._devices / 1e12, 0.0
        if not tflops:
            return {}
        return {"perf/tflops": tflops} | ({} if self._peak is None else {"perf/mfu": tflops / self._peak})

    def _is_on(self) -> bool:
        return self._has_figure or self._counts


class _CountingAccumulator(GradientAccumulator):
    """Counts the first forward and backward passes as they train, so that no extra pass can leave a trace."""

    def __init__(self, inner: GradientAccumulator, every: int) -> None:
        self.every = every
        self.per_sample: float | None = None
        self._inner = inner

    def compute(self, batches: Batches, params: list[Tensor]) -> tuple[Scalar, Scalar]:
        if self.per_sample is not None or not batches:
            return self._inner.compute(batches, params)
        from xltrain._compat.flop_counter import FlopCounter  # Only a run that counts pays for torch's imports.

        with FlopCounter() as counter:
            result = self._inner.compute(batches, params)
        self.per_sample = counter.flops / sum(size or 1 for _, size in batches)
        return result

    def close(self) -> None:
        self._inner.close()
