"""The contenders of the GPU workloads. For a smoke run, all but the graphs also run on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import xltrain as xt
from benchmarks.contenders import Figures
from benchmarks.gpu_models import JOBS, Batch
from benchmarks.loops import AfterStep, Classifier
from benchmarks.turns import Stopwatch
from benchmarks.work import Ready

_ADAMW = partial(torch.optim.AdamW, lr=3e-4)
_DISTINCT_BATCHES = 4
_STEPS = 1_000_000
_STEPS_BEFORE_CAPTURE = 3


class _Training:
    """A job's model on the device, with the same first weights every time, and its batches."""

    def __init__(self, stopwatch: Stopwatch, job: str, device: str, small: bool, on_device: bool = False) -> None:
        self.job, self.device = JOBS[job](small), device
        torch.manual_seed(0)
        with torch.device(device):
            self.model = self.job.model()
        distinct = [self.job.batch() for _ in range(_DISTINCT_BATCHES)]
        if on_device:
            distinct = [(inputs.to(device), targets.to(device)) for inputs, targets in distinct]
        self.batches = distinct * (_STEPS // _DISTINCT_BATCHES)
        stopwatch.after_warm_up = self._present_loss
        if device == "cuda":
            stopwatch.wait_for_device, stopwatch.after_turn = torch.cuda.synchronize, _memory

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast(self.device, torch.bfloat16, enabled=self.job.bf16):
            return cross_entropy(self.model(inputs), targets)

    def sent(self, batch: Batch) -> list[Tensor]:
        return [tensor.to(self.device, non_blocking=True) for tensor in batch]

    def step(self, optimizer: torch.optim.Optimizer, loss: Callable[..., Tensor], batch: list[Tensor]) -> None:
        optimizer.zero_grad()
        loss(*batch).backward()
        if self.job.clip:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.job.clip)
        optimizer.step()

    def fit(self, callbacks: list[xt.Callback], **settings: Any) -> None:
        xt.Engine(
            accel=xt.accel.Gpu(processes=1) if self.device == "cuda" else "cpu",
            callbacks=callbacks,
            max_epochs=1,
            precision="bf16" if self.job.bf16 else "fp32",
            gradient_clip_val=self.job.clip,
            run_dir="run",
            **{"optimizer": _ADAMW, **settings},
        ).fit(Classifier(self.model), Ready(self.batches))

    @torch.no_grad()
    def _present_loss(self) -> Figures:
        self.model.eval()
        loss = self.loss(*self.sent(self.batches[0]))
        self.model.train()
        return {"loss": float(loss)}


def _memory() -> Figures:
    return {"peak": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}


def plain(stopwatch: Stopwatch, fused: bool | None = None, **job: Any) -> None:
    training = _Training(stopwatch, **job)
    optimizer = _ADAMW(training.model.parameters(), fused=fused)
    for batch in training.batches:
        training.step(optimizer, training.loss, training.sent(batch))
        stopwatch.step()


def one_graph(stopwatch: Stopwatch, compile: bool = False, **job: Any) -> None:
    """The whole step, with clipping and the optimizer, captured once and replayed."""
    training = _Training(stopwatch, **job)
    optimizer = _ADAMW(training.model.parameters(), fused=True, capturable=True)
    loss = torch.compile(training.loss) if compile else training.loss
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for batch in training.batches[:_STEPS_BEFORE_CAPTURE]:
            training.step(optimizer, loss, training.sent(batch))
            stopwatch.step()
    torch.cuda.current_stream().wait_stream(stream)
    inputs = training.sent(training.batches[0])
    optimizer.zero_grad()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        training.step(optimizer, loss, inputs)
    for batch in training.batches[_STEPS_BEFORE_CAPTURE:]:
        for place, tensor in zip(inputs, batch, strict=True):
            place.copy_(tensor.pin_memory(), non_blocking=True)
        graph.replay()
        stopwatch.step()


def xltrain(stopwatch: Stopwatch, settings: dict[str, Any] | None = None, **job: Any) -> None:
    _Training(stopwatch, **job).fit([AfterStep(stopwatch.step)], **settings or {})


def copy_by_hand(stopwatch: Stopwatch, **job: Any) -> None:
    """The least that a checkpoint by hand stops training for: `.cpu()` of the state, with nothing written."""
    training = _Training(stopwatch, **job)
    optimizer = _ADAMW(training.model.parameters(), fused=True)
    training.step(optimizer, training.loss, training.sent(training.batches[0]))
    state = [tensor for param, entry in optimizer.state.items() for tensor in (param, *entry.values())]
    while True:
        stopwatch.wait_for_device()
        began = perf_counter()
        copies = [tensor.detach().to("cpu", copy=True) for tensor in state]
        seconds = perf_counter() - began
        del copies
        stopwatch.hand_over({"seconds": seconds})


class _TimedCheckpoint(xt.callbacks.Checkpoint):
    """Saves once a turn, and reports the longest time between two steps until the file is written."""

    def __init__(self, stopwatch: Stopwatch, first_step: int) -> None:
        super().__init__(keep=1)
        self._stopwatch = stopwatch
        self._due = first_step
        self._write: Future[None] | None = None
        self._gaps: list[float] = []
        self._earlier: Figures = {}
        self._last_end = perf_counter()

    def on_save(self, run: xt.Run, snapshot: Any) -> Future[None] | None:
        self._write = super().on_save(run, snapshot)
        return self._write

    def on_step_end(self, run: xt.Run) -> None:
        self._stopwatch.wait_for_device()
        if run.step > 1:
            self._gaps.append(perf_counter() - self._last_end)
        if run.step == self._due:
            self._earlier.setdefault("before_saving", max(self._gaps))
            self._gaps.clear()
            run.request_checkpoint(agreed=True)
        elif run.step > self._due and (self._write is None or self._write.done()):
            self._earlier.setdefault("first_pause", max(self._gaps))
            self._stopwatch.hand_over({"seconds": max(self._gaps), **self._earlier})
            self._due = run.step + 5
        self._last_end = perf_counter()


def checkpoint(stopwatch: Stopwatch, first_step: int, **job: Any) -> None:
    training = _Training(stopwatch, **job)
    training.fit([_TimedCheckpoint(stopwatch, first_step)], optimizer=partial(_ADAMW, lr=1e-7))
