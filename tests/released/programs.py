"""Programs written against release 0.1.0, whose runs are in stored/. Changing one spoils its stored runs.

A sample is a row of whole numbers, its id and some random draws, so that it is the same on every machine.
"""

import functools
import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

import xltrain as xt
from tests.ranks import on_ranks
from xltrain.data import source

SAMPLES, BATCH = 150, 2
STEPS = 160
STOPS = (21, 143)
"""Early in the first pass, and late in the second."""


def draws():
    # Gaussians come in pairs, so half the time these two generators hold one back.
    return [round(1000 * random.gauss(0, 1)), round(1000 * np.random.normal()), torch.randint(1000, ()).item()]


def noisy(number):
    return torch.tensor([number, *draws()])


class Regression(xt.Task):
    """Writes what reaches `step`, and what `step` itself draws, to `seen-<rank>.jsonl` in the run folder."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([0.5, -0.5, 0.25, 1.0]))

    def eval_step(self, batch):
        inputs = torch.sin(batch / 100)
        return (inputs @ self.weight - torch.cos(batch[:, 0] / 7) - inputs[:, 1]).square().mean()

    def step(self, batch):
        own = draws()
        with open(self.run.run_dir / f"seen-{self.run.rank}.jsonl", "a") as file:
            print(json.dumps([self.run.epoch, self.run.step, batch.tolist(), own]), file=file)
        return self.eval_step(batch) * (1 + own[2] / 1000)


class Terminate(xt.Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, run):
        if run.step == self.step:
            os.kill(os.getpid(), signal.SIGTERM)


class Plain(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.tensor([index, 100 * index, -70 * index, 30])


class Noisy(Dataset):
    def __init__(self, count=SAMPLES):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return noisy(index)


def shuffled_by_all(count):
    order = torch.randperm(count).tolist()
    random.shuffle(order)
    np.random.shuffle(order)
    return order


class OwnSampler(Sampler):
    def __len__(self):
        return SAMPLES

    def __iter__(self):
        yield from shuffled_by_all(SAMPLES)


class NoisyStream(IterableDataset):
    """Knows nothing of workers or ranks."""

    def __init__(self, count=SAMPLES):
        self.count = count

    def __iter__(self):
        for number in shuffled_by_all(self.count):
            yield noisy(number)


class StatefulStream(IterableDataset):
    """Counts its passes itself, so only its state can restore it."""

    def __init__(self):
        self.passes, self.place = 0, 0

    def __iter__(self):
        order = random.Random(self.passes).sample(range(SAMPLES), SAMPLES)
        while self.place < SAMPLES:
            self.place += 1
            yield noisy(order[self.place - 1])
        self.passes, self.place = self.passes + 1, 0

    def state_dict(self):
        return {"passes": self.passes, "place": self.place}

    def load_state_dict(self, state):
        self.passes, self.place = state["passes"], state["place"]


def stages():
    return source(range(SAMPLES), shuffle=True).map(noisy).shuffle(10).batch(BATCH).map(torch.stack)


def all_options():
    return {
        "epoch": xt.Steps(50),
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 1.0,
        "optimizer": functools.partial(torch.optim.AdamW, lr=0.01),
        "scheduler": functools.partial(xt.schedules.cosine, warmup_steps=30),
        "callbacks": [xt.callbacks.EMA(0.9), xt.callbacks.EarlyStopping(patience=10)],
    }


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), BATCH, shuffle=True),
    "shuffled-workers": lambda: DataLoader(Noisy(), BATCH, shuffle=True, num_workers=2),
    "own-sampler": lambda: DataLoader(Noisy(), BATCH, sampler=OwnSampler()),
    "stream": lambda: DataLoader(NoisyStream(), BATCH),
    "stream-ignoring-workers": lambda: DataLoader(NoisyStream(), BATCH, num_workers=2),
    "stream-with-state": lambda: DataLoader(StatefulStream(), BATCH),
    "stream-all-options": lambda: DataLoader(NoisyStream(2 * SAMPLES), BATCH),
    "stages": stages,
    "stages-workers": lambda: DataLoader(stages(), batch_size=None, num_workers=2),
    "shuffled-two-processes": lambda: DataLoader(Noisy(2 * SAMPLES), BATCH, shuffle=True),
    "stream-two-processes": lambda: DataLoader(NoisyStream(2 * SAMPLES), BATCH),
}


def fit(name, folder, stop):
    settings = {"optimizer": functools.partial(torch.optim.SGD, lr=0.02, momentum=0.5), "callbacks": []}
    if name.endswith("all-options"):
        settings = all_options()
    settings["callbacks"].append(Terminate(stop))
    engine = xt.Engine(accel="cpu", max_steps=STEPS, seed=3, run_dir=folder, progress=False, **settings)
    try:
        engine.fit(Regression(), LOADERS[name](), val=DataLoader(Plain(), 4), resume="auto")
    except xt.Interrupted:
        assert stop


def train(name, folder, stop=0):
    """Begin the named run in `folder`, or carry it on. It gets a SIGTERM at step `stop`."""
    if name.endswith("two-processes"):
        on_ranks(2, fit, name, folder, stop)
    else:
        fit(name, folder, stop)


TERMINATE = "+callbacks.terminate._target_=tests.released.programs.Terminate +callbacks.terminate.step={stop}"
COMMANDS = {
    "command": "experiment=stored loader.num_workers=2 optim.lr=0.02 callbacks.terminate.step={stop}",
    "command-mnist-iter": "experiment=mnist_iter accel=cpu optim=sgd optim.lr=0.02 model.hidden=[4] epoch.steps=20 "
    "engine.max_epochs=2 engine.limit_test_batches=1 " + TERMINATE,
}
COMMAND_STOP = 27
SWEEP = "-m experiment=stored engine.max_epochs=2 callbacks.terminate.step=0,27 hydra.sweep.dir=sweep"
"""Its first job completes, and its second is interrupted."""


def command(arguments, project, status=0):
    """Run the command line of the xltrain that is imported here, in the folder `project`."""
    roots = [Path(xt.__file__).parents[1], Path(__file__).parents[2]]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, roots))}
    line = [sys.executable, "-m", "xltrain", *arguments.split()]
    done = subprocess.run(line, cwd=project, env=env, capture_output=True, text=True, timeout=240)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr
