"""Tasks, data and callbacks that the tests share."""

import contextlib
import functools
import json
import random
import warnings
import weakref
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import xltrain as xt

CHECKOUT = Path(__file__).parents[1]
SGD = functools.partial(torch.optim.SGD, lr=0.1)


def engine(**settings):
    return xt.Engine(**{"accel": "cpu", "progress": False, **settings})


def batches(ids, size=1):
    ids = list(ids)
    return [torch.tensor(ids[at : at + size]) for at in range(0, len(ids), size)]


def features(ids):
    """Inputs and targets that depend on the ids alone."""
    ids = ids.float().unsqueeze(1)
    x = torch.sin(ids * torch.tensor([0.7, 1.3, 2.9], device=ids.device))
    return x, torch.cos(ids * 0.5)


class Net(xt.Task):
    """A small regression on batches of ids."""

    def __init__(self, dropout=0.0, norm=False, width=8):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(7)
            extra = [nn.BatchNorm1d(width)] if norm else []
            self.net = nn.Sequential(nn.Linear(3, width), *extra, nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 1))

    def loss(self, ids):
        x, y = features(ids)
        return (self.net(x) - y).square().mean()

    def step(self, batch):
        return self.loss(batch)


_EVALUATED = weakref.WeakKeyDictionary()


class Records(Net):
    """Notes the ids that reach it."""

    def __init__(self, **options):
        super().__init__(**options)
        self.seen = []

    @property
    def evaluated(self):
        """Kept outside the task, in which the sanity run leaves no trace."""
        return _EVALUATED.setdefault(self, [])

    @property
    def ids(self):
        return [each for _, _, batch in self.seen for each in batch]

    def by_epoch(self):
        epochs = {}
        for epoch, _, batch in self.seen:
            epochs.setdefault(epoch, []).extend(batch)
        return list(epochs.values())

    def step(self, batch):
        self.seen.append((self.run.epoch, self.run.step, batch.tolist()))
        return self.loss(batch)

    def eval_step(self, batch):
        self.evaluated.append((self.run.step, self.run.loader, batch.tolist()))
        return self.loss(batch)


class Replay:
    """Batches that can be read again, and have no length."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Claims(Replay):
    def __init__(self, items, length):
        super().__init__(items)
        self.length = length

    def __len__(self):
        return self.length


class Ids(Dataset):
    def __init__(self, count, noisy=False):
        self.count, self.noisy, self.loaded = count, noisy, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.loaded.append(index)
        return index + noise() if self.noisy else index


def noise():
    """A random transform that draws from all three global generators, and leaves the id as the whole part."""
    return (random.random() + abs(np.random.normal()) % 1 + torch.rand(()).item()) / 4


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


SHUFFLES = {
    "random": random.shuffle,
    "numpy": lambda ids: np.random.shuffle(ids),
    "torch": lambda ids: ids.__setitem__(slice(None), [ids[at] for at in torch.randperm(len(ids))]),
    "unseeded": lambda ids: random.Random().shuffle(ids),
}


class IdStream(IterableDataset):
    """A stream of ids. `by` names what it divides itself by: "rank", "worker", both or neither."""

    def __init__(self, ids, by=(), shuffle=None, noisy=False):
        self.ids = list(range(ids) if isinstance(ids, int) else ids)
        self.by, self.shuffle, self.noisy = by, shuffle, noisy

    def __iter__(self):
        ids = list(self.ids)
        if "rank" in self.by:
            ids = ids[place()[0] :: place()[1]]
        if "worker" in self.by and (info := get_worker_info()):
            ids = ids[info.id :: info.num_workers]
        if self.shuffle:
            SHUFFLES[self.shuffle](ids)
        for each in ids:
            yield each + noise() if self.noisy else each


class At(xt.Callback):
    """Calls `action(run)` at the end of the given steps."""

    def __init__(self, steps, action, rank=None):
        self.steps, self.action, self.rank = {steps} if isinstance(steps, int) else set(steps), action, rank

    def on_step_end(self, run):
        if run.step in self.steps and self.rank in (None, run.rank):
            self.action(run)


def stop_at(step, rank=None):
    return At(step, xt.Run.request_stop, rank)


class Validations(xt.Callback):
    def __init__(self):
        self.steps, self.metrics = [], []

    def on_eval_end(self, run, metrics):
        self.steps.append(run.step)
        self.metrics.append(metrics)


def weights(task):
    return {name: value.detach().cpu().clone() for name, value in task.state_dict().items()}


def assert_same(first, second, tolerance=0.0):
    first, second = (each if isinstance(each, dict) else weights(each) for each in (first, second))
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=tolerance)


def plain_loop(windows, optimizer=SGD, clip=None, scheduler=None, task=None):
    """The independent answer: one big batch a step, in plain PyTorch."""
    task = task or Net()
    optimizer = optimizer(task.parameters())
    scheduler = scheduler and scheduler(optimizer)
    for window in windows:
        optimizer.zero_grad()
        task.loss(torch.cat(window) if isinstance(window, list) else window).backward()
        if clip:
            nn.utils.clip_grad_norm_(task.parameters(), clip)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return task


def saved(folder, name="last"):
    return torch.load(folder / "checkpoints" / f"{name}.pt", weights_only=True)


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def logged(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def curves(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder / "tensorboard"), size_guidance={"scalars": 0}).Reload()
    return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def told(result):
    """The run's warnings, but for the one that depends on how busy the machine is."""
    return [text for text in result.warnings if "waiting for the loader" not in text]


@contextlib.contextmanager
def quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
