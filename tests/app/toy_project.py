"""A user's module. The `toy_project` fixture copies it into a scratch project, as `toy.py`."""

import os
import signal
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

import xltrain as xt

SEEN = {"train": [], "val": [], "test": []}


def points(size=24, first=0):
    ids = torch.arange(first, first + size)
    inputs = torch.stack([ids.sin(), ids.cos()], dim=1)
    return TensorDataset(ids, inputs, inputs @ torch.tensor([2.0, -1.0]))


def stream(size=24):
    yield from points(size)


def chain(seek=False, unbatch=False):
    batched = xt.data.source(points(), seek=seek).batch(4).shuffle(2).map(default_collate)
    return batched.flat_map(lambda batch: zip(*batch, strict=True)) if unbatch else batched


def ready(size=24, first=0, batch_size=6):
    return DataLoader(points(size, first), batch_size=batch_size)


class Spent(torch.utils.data.IterableDataset):
    """Batches from a generator that is built once, in `__init__`."""

    def __init__(self, size=24):
        self.batches = (batch for batch in DataLoader(points(size), batch_size=5))

    def __iter__(self):
        return self.batches


def shifted(samples, by=1000):
    ids, *rest = default_collate(samples)
    return ids + by, *rest


def broken():
    raise KeyError("the user's own")


class Line(xt.Task):
    def __init__(self, width=4, dropout=0.0, poison=False):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, width), nn.Dropout(dropout), nn.Linear(width, 1))
        self.poison = poison

    def step(self, batch):
        ids, inputs, targets = batch
        SEEN[self.run.stage].append(ids.tolist())
        loss = (self.net(inputs).squeeze(1) - targets).square().mean()
        return loss + (self.net[0].bias * 0).sqrt().sum() if self.poison else loss

    def predict_step(self, batch):
        return batch[0], self.net(batch[1]).squeeze(1)


class OwnOptimizer(Line):
    def __init__(self, how, width=4):
        super().__init__(width)
        self.how = how

    def optimizers(self, make):
        if self.how == "changes":
            return make(self.parameters(), lr=0.01)
        if self.how == "scales":
            return make(self, lr=self.run.config["optim"]["lr"] / 10)
        if self.how == "groups":
            return make([{"params": self.parameters(), "lr": 0.01}])
        if self.how == "phases":
            return [xt.Phase("only", make(self), self.step, scheduler=torch.optim.lr_scheduler.ConstantLR)]
        return torch.optim.SGD(self.parameters(), lr=self.run.config["optim"]["lr"] if self.how == "reads" else 0.01)


class Signal(xt.Callback):
    """Signals its own process at a step, on one rank. With `once`, only until that file exists."""

    def __init__(self, name, step, rank=0, once=None):
        self.name, self.step, self.rank, self.once = name, step, rank, once

    def on_step_end(self, run):
        if (run.step, run.rank) == (self.step, self.rank) and not (self.once and Path(self.once).exists()):
            if self.once:
                Path(self.once).touch()
            os.kill(os.getpid(), getattr(signal, self.name))


class Announce(xt.Callback):
    """Says where each rank is, in `pid<rank>`, once it is training."""

    def on_step_end(self, run):
        Path(f"pid{run.rank}.new").write_text(str(os.getpid()))
        Path(f"pid{run.rank}.new").replace(f"pid{run.rank}")
