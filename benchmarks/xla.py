"""The workloads on XLA's CPU devices. The harness sets PJRT_DEVICE=CPU and CPU_NUM_DEVICES."""

from __future__ import annotations

import importlib
import os
import random
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch_xla.distributed.parallel_loader import MpDeviceLoader

import xltrain as xt
from benchmarks.loops import Classifier
from benchmarks.work import Ready, Work, build
from xltrain.data import Padded, source

_UNTIMED_STEPS = 0.2
_ROWS, _FEATURES = 16, 32
_SHORTEST, _LONGEST, _BUCKETS = 17, 64, (32, 48, 64)


class _Stopwatch(xt.Callback):
    """Times the steps after the first fifth, with the device idle at both ends."""

    def __init__(self, steps: int) -> None:
        self._marks = (max(1, round(steps * _UNTIMED_STEPS)), steps)
        self._steps = 0
        self._times: list[float] = []

    def on_step_end(self, run: Any = None) -> None:
        self._steps += 1
        if self._steps in self._marks:
            xm.wait_device_ops()
            self._times.append(perf_counter())

    def figures(self) -> dict[str, float]:
        seconds = self._times[1] - self._times[0]
        return {"seconds": seconds, "step_seconds": seconds / (self._marks[1] - self._marks[0])}


class _Pooled(nn.Module):
    """Classifies a sequence by the mean of its encoded frames."""

    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(_FEATURES, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU())
        self.classify = nn.Linear(128, 10)

    def forward(self, frames: Tensor, lengths: Tensor | None = None) -> Tensor:
        hidden = self.encode(frames)
        if lengths is None:
            return self.classify(hidden.mean(1))
        real = torch.arange(frames.shape[1], device=frames.device) < lengths[:, None]
        return self.classify((hidden * real[..., None]).sum(1) / lengths.clamp(min=1)[:, None])


class _PaddedClassifier(Classifier):
    def step(self, batch: Padded) -> Tensor:
        frames, targets = batch.data
        losses = cross_entropy(self.model(frames, batch.lengths[0]), targets, reduction="none")
        return (losses * batch.mask).sum() / batch.mask.sum()


def steady(loop: str, size: float) -> dict[str, float]:
    work = build("mnist_ready", size)
    stopwatch = _Stopwatch(work.steps)
    if loop == "plain":
        _plain(work, stopwatch.on_step_end)
    else:
        _fit(loop, work, Classifier(work.model), stopwatch)
    return {**stopwatch.figures(), "loss": work.loss_after()}


def varying(loop: str, size: float) -> dict[str, float]:
    """The whole pass in a process that has compiled nothing yet."""
    work = _varying_work(size)
    _finish_imports()
    began = perf_counter()
    if loop == "plain":
        _plain(work, lambda: None)
    else:
        samples = [sample for batch in work.batches for sample in zip(*batch, strict=True)]
        began = perf_counter()
        padded = source(samples).batch(_ROWS, buckets=_BUCKETS).pad()
        _fit(loop, replace(work, batches=padded), _PaddedClassifier(work.model))
    xm.wait_device_ops()
    seconds = perf_counter() - began
    return {"seconds": seconds, "compiles": metrics.metric_data("CompileTime")[0], "loss": work.loss_after()}


def _varying_work(size: float) -> Work:
    """200 batches, each of one length, so that the plain loop needs no padding at all."""
    torch.manual_seed(0)
    model, lengths = _Pooled(), random.Random(0)
    centres = torch.randn(10, 1, _FEATURES) / 4
    batches = []
    for _ in range(max(2, round(200 * size))):
        targets = torch.randint(10, (_ROWS,))
        noise = torch.randn(_ROWS, lengths.randint(_SHORTEST, _LONGEST), _FEATURES)
        batches.append((centres[targets] + noise, targets))
    return Work(model, Ready(batches), len(batches), partial(torch.optim.Adam, lr=1e-3), batches[0])


def _finish_imports() -> None:
    """Stands in for the untimed first run, which would leave compiled graphs behind."""
    for module in ("torch._dynamo", "torch.utils.tensorboard", "xltrain.api"):
        importlib.import_module(module)


def _devices() -> int:
    return int(os.environ["CPU_NUM_DEVICES"])


def _plain(work: Work, after_step: Callable[[], None]) -> None:
    """As torch_xla's guides write it: SPMD if there are several devices, and a loader that ends each step."""
    sharding = None
    if _devices() > 1:
        xr.use_spmd()
        mesh = xs.Mesh(list(range(_devices())), (_devices(),), ("data",))
        sharding = [xs.ShardingSpec(mesh, ("data", *[None] * (part.ndim - 1))) for part in work.probe]
    device = torch_xla.device()
    model = work.model.to(device)
    optimizer = work.optimizer(model.parameters())
    batches: Iterable[Any] = Ready([{"inputs": inputs, "targets": targets} for inputs, targets in work.batches])
    by_name = sharding and dict(zip(("inputs", "targets"), sharding, strict=True))
    for number, batch in enumerate(MpDeviceLoader(batches, device, input_sharding=by_name)):
        if number:
            after_step()  # The loader has just ended the step before.
        optimizer.zero_grad()
        cross_entropy(model(batch["inputs"]), batch["targets"]).backward()
        optimizer.step()
    torch_xla.sync()
    after_step()


def _fit(loop: str, work: Work, task: xt.Task, *callbacks: xt.Callback) -> None:
    # An optimizer whose owner names an implementation is left as it is.
    optimizer = partial(work.optimizer, foreach=False) if loop == "unfused" else work.optimizer
    accel = xt.accel.XlaCpu(devices=_devices())
    engine = xt.Engine(accel=accel, optimizer=optimizer, callbacks=callbacks, max_epochs=1, run_dir="run")
    engine.fit(task, work.batches)
