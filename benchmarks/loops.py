"""One pass over a `Work`, by each trainer with its own defaults, in the working folder."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler

import xltrain as xt
from benchmarks.work import Work, build


class Classifier(xt.Task):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def step(self, batch: Any) -> Tensor:
        inputs, targets = batch
        return cross_entropy(self.model(inputs), targets)


def timed(loop: str, work: str, size: float, fused: bool = False, **changes: Any) -> dict[str, float]:
    """Times all of the training call: the trainer's and the optimizer's set-up, and any saving at the end."""
    built = build(work, size, **changes)
    if fused:
        built = replace(built, optimizer=partial(built.optimizer, fused=True))
    if (ranks := int(os.environ.get("WORLD_SIZE", 1))) > 1:
        _meet()
    began = perf_counter()
    LOOPS[loop](built)
    if built.device == "cuda":
        torch.cuda.synchronize()
    seconds = perf_counter() - began
    return {"seconds": seconds, "step_seconds": seconds * ranks / built.steps, "loss": built.loss_after()}


def plain(work: Work) -> None:
    optimizer = work.optimizer(work.model.parameters())
    _train(work.model, optimizer, work.batches)


def gradients_only(work: Work) -> None:
    """The model's own arithmetic, with no data to read and no optimizer."""
    inputs, targets = next(iter(work.batches))
    params = list(work.model.parameters())
    for _ in range(work.steps):
        torch.autograd.grad(cross_entropy(work.model(inputs), targets), params)


def plain_on_device(work: Work) -> None:
    """The plain loop with what a GPU adds to it: copies, autocast and compiling."""
    model: Any = work.model.to(work.device)
    optimizer = work.optimizer(model.parameters())
    if work.compile:
        model = torch.compile(model, mode=work.compile)
    for inputs, targets in work.batches:
        inputs, targets = inputs.to(work.device, non_blocking=True), targets.to(work.device, non_blocking=True)
        optimizer.zero_grad()
        with torch.autocast(work.device, torch.bfloat16, enabled=work.bf16):
            loss = cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()


def ddp(work: Work) -> None:
    assert isinstance(work.batches, DataLoader)
    model = nn.parallel.DistributedDataParallel(work.model)
    dataset = work.batches.dataset
    loader = DataLoader(dataset, batch_size=work.batches.batch_size, sampler=DistributedSampler(dataset))
    _train(model, work.optimizer(model.parameters()), loader)


def xltrain(work: Work) -> None:
    _engine(work).fit(Classifier(work.model), work.batches)


def experiment(work: Work) -> None:
    """With the task of `experiment=mnist`, which also computes its metrics."""
    from xltrain.experiments.mnist import Mlp

    task = Mlp()
    _copy_weights(work.model, task)
    _engine(work).fit(task, work.batches)
    _copy_weights(task, work.model)


def ignite(work: Work) -> None:
    from ignite.engine import create_supervised_trainer

    trainer = create_supervised_trainer(work.model, work.optimizer(work.model.parameters()), cross_entropy)
    trainer.run(work.batches, max_epochs=1)


def accelerate(work: Work) -> None:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, optimizer, batches = accelerator.prepare(work.model, work.optimizer(work.model.parameters()), work.batches)
    for inputs, targets in batches:
        optimizer.zero_grad()
        accelerator.backward(cross_entropy(model(inputs), targets))
        optimizer.step()


def lightning(work: Work, barebones: bool = False) -> None:
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model: Any = torch.compile(work.model, mode=work.compile) if work.compile else work.model

        def training_step(self, batch: Any) -> Tensor:
            inputs, targets = batch
            loss = cross_entropy(self.model(inputs), targets)
            if not barebones:
                self.log("train/loss", loss)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return work.optimizer(self.parameters())

    precision: Any = "bf16-mixed" if work.bf16 else "32-true"
    trainer = Trainer(accelerator=work.device, devices=1, max_epochs=1, precision=precision, barebones=barebones)
    trainer.fit(Module(), work.batches)


def _train(model: nn.Module, optimizer: torch.optim.Optimizer, batches: Iterable[Any]) -> None:
    for inputs, targets in batches:
        optimizer.zero_grad()
        cross_entropy(model(inputs), targets).backward()
        optimizer.step()


def _engine(work: Work) -> xt.Engine:
    return xt.Engine(
        accel=xt.accel.Gpu(processes=1) if work.device == "cuda" else "cpu",
        optimizer=work.optimizer,
        max_epochs=1,
        precision="bf16" if work.bf16 else "fp32",
        compile=work.compile or False,
        run_dir="run",
    )


def _copy_weights(source: nn.Module, target: nn.Module) -> None:
    for theirs, ours in zip(source.parameters(), target.parameters(), strict=True):
        ours.data.copy_(theirs.data)


def _meet() -> None:
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    dist.barrier()


LOOPS: dict[str, Callable[[Work], None]] = {
    **{loop.__name__: loop for loop in (plain, plain_on_device, ddp, xltrain, experiment, ignite, accelerate)},
    "gradients_only": gradients_only,
    "lightning": lightning,
    "barebones": partial(lightning, barebones=True),
}
