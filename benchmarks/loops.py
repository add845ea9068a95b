"""Each trainer with its own defaults, training a `Work` in the working folder and calling `after_step`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import torch
import torch._dynamo  # The first optimizer imports it. Here, one import serves all the forked contenders.
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler

import xltrain as xt
from benchmarks.turns import Stopwatch
from benchmarks.work import Work, build

ENDLESS = 1_000_000
"""More epochs than any benchmark reaches."""
Hook = Callable[[], None]


class Classifier(xt.Task):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def step(self, batch: Any) -> Tensor:
        inputs, targets = batch
        return cross_entropy(self.model(inputs), targets)


class AfterStep(xt.Callback):
    def __init__(self, hook: Hook) -> None:
        self._hook = hook

    def on_step_end(self, run: xt.Run) -> None:
        self._hook()


def steady(stopwatch: Stopwatch, loop: str, work: str, size: float, **changes: Any) -> None:
    """Train pass after pass, in the stopwatch's turns."""
    built = _built(work, size, **changes)
    stopwatch.after_warm_up = built.loss_meter()
    if built.device == "cuda":
        stopwatch.wait_for_device = torch.cuda.synchronize
    LOOPS[loop](built, ENDLESS, stopwatch.step)


def timed(loop: str, work: str, size: float, **changes: Any) -> dict[str, float]:
    """One pass on the CPU, with the trainer's and the optimizer's set-up, and any saving at the end."""
    built = _built(work, size, **changes)
    loss = built.loss_meter()
    began = perf_counter()
    LOOPS[loop](built, 1, lambda: None)
    return {"seconds": perf_counter() - began, **loss()}


def _built(work: str, size: float, fused: bool = False, **changes: Any) -> Work:
    built = build(work, size, **changes)
    if fused:
        return replace(built, optimizer=partial(built.optimizer, fused=True))
    return built


def plain(work: Work, epochs: int, after_step: Hook) -> None:
    optimizer = work.optimizer(work.model.parameters())
    for _ in range(epochs):
        _one_pass(work.model, optimizer, work.batches, after_step)


def gradients_only(work: Work, epochs: int, after_step: Hook) -> None:
    """The model's own arithmetic, with no data to read and no optimizer. A pass is one step."""
    inputs, targets = next(iter(work.batches))
    params = list(work.model.parameters())
    for _ in range(epochs):
        torch.autograd.grad(cross_entropy(work.model(inputs), targets), params)
        after_step()


def plain_on_device(work: Work, epochs: int, after_step: Hook) -> None:
    """The plain loop with what a GPU adds to it: copies, autocast and compiling."""
    model: Any = work.model.to(work.device)
    optimizer = work.optimizer(model.parameters())
    if work.compile:
        model = torch.compile(model, mode=work.compile)
    for _ in range(epochs):
        for inputs, targets in work.batches:
            inputs, targets = inputs.to(work.device, non_blocking=True), targets.to(work.device, non_blocking=True)
            optimizer.zero_grad()
            with torch.autocast(work.device, torch.bfloat16, enabled=work.bf16):
                loss = cross_entropy(model(inputs), targets)
            loss.backward()
            optimizer.step()
            after_step()


def ddp(work: Work, epochs: int, after_step: Hook) -> None:
    assert isinstance(work.batches, DataLoader)
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(work.model)
    optimizer = work.optimizer(model.parameters())
    sampler: DistributedSampler[Any] = DistributedSampler(work.batches.dataset)
    loader = DataLoader(work.batches.dataset, batch_size=work.batches.batch_size, sampler=sampler)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        _one_pass(model, optimizer, loader, after_step)


def xltrain(work: Work, epochs: int, after_step: Hook) -> None:
    _engine(work, epochs, after_step).fit(Classifier(work.model), work.batches)


def experiment(work: Work, epochs: int, after_step: Hook) -> None:
    """With the task of `experiment=mnist`, which also computes its metrics."""
    from xltrain.experiments.mnist import Mlp

    task = Mlp()
    for theirs, ours in zip(work.model.parameters(), task.parameters(), strict=True):
        ours.data = theirs.data  # So the work's own model follows the training.
    _engine(work, epochs, after_step).fit(task, work.batches)


def ignite(work: Work, epochs: int, after_step: Hook) -> None:
    from ignite.engine import Events, create_supervised_trainer

    trainer = create_supervised_trainer(work.model, work.optimizer(work.model.parameters()), cross_entropy)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, after_step)
    trainer.run(work.batches, max_epochs=epochs)


def accelerate(work: Work, epochs: int, after_step: Hook) -> None:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, optimizer, batches = accelerator.prepare(work.model, work.optimizer(work.model.parameters()), work.batches)
    for _ in range(epochs):
        for inputs, targets in batches:
            optimizer.zero_grad()
            accelerator.backward(cross_entropy(model(inputs), targets))
            optimizer.step()
            after_step()


def lightning(work: Work, epochs: int, after_step: Hook, barebones: bool = False, adapter: bool = False) -> None:
    from lightning import LightningModule, Trainer

    from xltrain.lightning import Trainer as OurTrainer

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model: Any = work.model
            if work.compile:
                self.model = torch.compile(work.model, mode=work.compile)

        def training_step(self, batch: Any) -> Tensor:
            inputs, targets = batch
            loss = cross_entropy(self.model(inputs), targets)
            if not barebones:
                self.log("train/loss", loss)
            return loss

        def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
            after_step()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return work.optimizer(self.parameters())

    precision: Any = "bf16-mixed" if work.bf16 else "32-true"
    kind = OurTrainer if adapter else Trainer
    trainer = kind(accelerator=work.device, devices=1, max_epochs=epochs, precision=precision, barebones=barebones)
    trainer.fit(Module(), work.batches)


def _one_pass(model: nn.Module, optimizer: torch.optim.Optimizer, batches: Iterable[Any], after_step: Hook) -> None:
    for inputs, targets in batches:
        optimizer.zero_grad()
        cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        after_step()


def _engine(work: Work, epochs: int, after_step: Hook) -> xt.Engine:
    return xt.Engine(
        accel=xt.accel.Gpu(processes=1) if work.device == "cuda" else "cpu",
        optimizer=work.optimizer,
        callbacks=[AfterStep(after_step)],
        max_epochs=epochs,
        precision="bf16" if work.bf16 else "fp32",
        compile=work.compile or False,
        run_dir="run",
    )


LOOPS: dict[str, Callable[[Work, int, Hook], None]] = {
    "plain": plain,
    "plain_on_device": plain_on_device,
    "gradients_only": gradients_only,
    "ddp": ddp,
    "xltrain": xltrain,
    "experiment": experiment,
    "ignite": ignite,
    "accelerate": accelerate,
    "lightning": lightning,
    "barebones": partial(lightning, barebones=True),
    "adapter": partial(lightning, adapter=True),
}
