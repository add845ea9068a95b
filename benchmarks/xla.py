"""The workloads on XLA's CPU devices. The harness sets PJRT_DEVICE=CPU and CPU_NUM_DEVICES."""

from __future__ import annotations

import os
import random
import resource
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import count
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
from benchmarks.loops import ENDLESS, AfterStep, Classifier
from benchmarks.turns import Stopwatch
from benchmarks.work import Ready, Work, build
from xltrain.data import Padded, source

_ROWS, _FEATURES = 16, 32
_LENGTHS, _BUCKETS = range(20, 65, 4), (32, 48, 64)
_widths = count(128)
"""A new width for each turn, so that no graph has been compiled before."""


class _Pooled(nn.Module):
    """Classifies a sequence by the mean of its encoded frames."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(_FEATURES, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        self.classify = nn.Linear(width, 10)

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


def steady(stopwatch: Stopwatch, loop: str, work: str, size: float) -> None:
    built = build(work, size)
    stopwatch.wait_for_device, stopwatch.after_warm_up = xm.wait_device_ops, built.loss_meter()
    stopwatch.times_host = True
    if loop == "plain":
        _plain(built, ENDLESS, stopwatch.step)
    else:
        _fit(loop, built, Classifier(built.model), ENDLESS, AfterStep(stopwatch.step))


def varying(loop: str, size: float) -> dict[str, float]:
    """A whole pass, with its compiles."""
    work = _varying_work(size)
    samples = [sample for batch in work.batches for sample in zip(*batch, strict=True)]
    loss, compiles = work.loss_meter(), _compiles()
    began = perf_counter()
    if loop == "plain":
        _plain(work, 1, lambda: None)
    else:
        padded = source(samples).batch(_ROWS, buckets=_BUCKETS).pad()
        _fit(loop, replace(work, batches=padded), _PaddedClassifier(work.model), 1)
    xm.wait_device_ops()
    return {"seconds": perf_counter() - began, "compiles": _compiles() - compiles, **loss()}


def memory(loop: str, size: float) -> dict[str, float]:
    """A short run whose weights and optimizer state outweigh all else. On XLA:CPU they lie in the process."""
    width = 2048 if size == 1 else 32
    model = nn.Sequential(*[nn.Linear(width, width) for _ in range(8)])
    batches = [(torch.randn(8, width), torch.randint(width, (8,))) for _ in range(8)]
    engine = xt.Engine(accel=xt.accel.XlaCpu(devices=1), max_epochs=1, capture=loop == "capture")
    began = perf_counter()
    engine.fit(Classifier(model), batches)
    xm.wait_device_ops()
    return {"seconds": perf_counter() - began, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}


def _varying_work(size: float) -> Work:
    """100 batches, each of one length, so that the plain loop needs no padding at all."""
    torch.manual_seed(0)
    model, lengths = _Pooled(next(_widths)), random.Random(0)
    centres = torch.randn(10, 1, _FEATURES) / 4
    batches = []
    for _ in range(max(2, round(100 * size))):
        targets = torch.randint(10, (_ROWS,))
        noise = torch.randn(_ROWS, lengths.choice(_LENGTHS), _FEATURES)
        batches.append((centres[targets] + noise, targets))
    return Work(model, Ready(batches), partial(torch.optim.Adam, lr=1e-3), batches[0])


def _compiles() -> int:
    return (metrics.metric_data("CompileTime") or [0])[0]


def _devices() -> int:
    return int(os.environ["CPU_NUM_DEVICES"])


def _plain(work: Work, epochs: int, after_step: Callable[[], None]) -> None:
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
    loader = MpDeviceLoader(batches, device, input_sharding=by_name)
    for number, batch in enumerate(batch for _ in range(epochs) for batch in loader):
        if number:
            after_step()  # The loader has just ended the step before.
        optimizer.zero_grad()
        cross_entropy(model(batch["inputs"]), batch["targets"]).backward()
        optimizer.step()
    torch_xla.sync()


def _fit(loop: str, work: Work, task: xt.Task, epochs: int, *callbacks: xt.Callback) -> None:
    # An optimizer whose owner names an implementation is left as it is.
    optimizer = partial(work.optimizer, foreach=False) if loop == "unfused" else work.optimizer
    accel = xt.accel.XlaCpu(devices=_devices())
    engine = xt.Engine(
        accel=accel,
        optimizer=optimizer,
        callbacks=callbacks,
        max_epochs=epochs,
        run_dir="run",
        capture=loop == "capture",
    )
    engine.fit(task, work.batches)
