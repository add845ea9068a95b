"""Programs written against release 477ae4a, whose runs are in stored/477ae4a/. Changing one spoils its stored runs.

Each ends on a validation, and takes its corpus and its remote copy from beside the run folder.
"""

import functools
import gzip
import json
import random

import torch
from torch import nn
from torch.utils.data import DataLoader

import xltrain as xt
from tests.ranks import on_ranks
from tests.released.programs import TERMINATE, Noisy, Plain, Regression, Terminate
from xltrain.callbacks import EMA, Checkpoint, EarlyStopping
from xltrain.data import mix, records

SHARDS, DOCUMENTS = 5, 40
FIRST_WORD = 1000
"""The ids of the large corpus begin here, and each comes once in it. The repeated corpus and the noise lie below."""


def write_corpus(folder):
    folder.mkdir()
    lengths, word = random.Random(0), FIRST_WORD
    for shard in range(SHARDS):
        with gzip.open(folder / f"large-{shard}.jsonl.gz", "wt") as file:
            for _ in range(DOCUMENTS):
                first, word = word, word + lengths.randint(1, 9)
                print(json.dumps({"ids": list(range(first, word))}), file=file)
    (folder / "small.txt").write_text("".join(f"{number} {number + 100}\n" for number in range(200, 211)))


def with_noise(record):
    return [*record["ids"], random.randrange(2, 100), torch.randint(100, 200, ()).item()]


def numbers(line):
    return [int(word) for word in line.split()]


def chain(corpus, workers):
    large = records(corpus / "large-*.jsonl.gz", shuffle=True).map(with_noise)
    small = records(corpus / "small.txt").map(numbers, random=False).repeat()
    mixed = mix({"large": large, "small": small}, weights={"large": 3, "small": 1})
    return DataLoader(mixed.shuffle(8).pack(4, separator=1).batch(4), batch_size=None, num_workers=workers)


class OnTokens(Regression):
    def step(self, batch):
        return super().step(batch.tokens)


class Layers(xt.Task):
    """Writes what reaches `step` to `seen-<rank>.jsonl` in the run folder."""

    def __init__(self, norm=False):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(4, 6, bias=False), nn.Linear(6, 2)])
        self.norm = nn.BatchNorm1d(6) if norm else nn.Identity()
        for weight in self.blocks.parameters():
            weight.data.copy_(torch.arange(1.0, weight.numel() + 1).square().sin().view_as(weight) / 2)

    def loss(self, batch, sign):
        inputs = torch.sin(batch / 100)
        return (self.blocks[1](self.norm(self.blocks[0](inputs)).tanh()) - sign * inputs[:, 1:3]).square().mean()

    def step(self, batch):
        with open(self.run.run_dir / f"seen-{self.run.rank}.jsonl", "a") as file:
            print(json.dumps([self.run.epoch, self.run.step, batch.tolist()]), file=file)
        return self.loss(batch, 1)

    def eval_step(self, batch):
        return self.loss(batch, 0.3)  # Training passes this target by, so the loss falls and then rises.


def on_chain(folder, workers=2):
    return OnTokens(), chain(folder.parent / "corpus", workers), {"max_epochs": 2}


def map_style(folder):
    loader = DataLoader(Noisy(61), 2, shuffle=True, num_workers=2)
    return Regression(), loader, {"max_epochs": 3, "accumulate_grad_batches": 2}


def averaged(folder, **options):
    settings = {
        "max_steps": 80,
        "val_check_interval": 4,
        "callbacks": [EMA(0.7, **options), Checkpoint(keep_best=3), EarlyStopping(patience=6 if options else 50)],
    }
    return Layers(norm=True), DataLoader(Noisy(160), 8, shuffle=True), settings


def sharded(folder):
    settings = {
        "max_epochs": 3,
        "parallel": "fsdp",
        "optimizer": functools.partial(torch.optim.AdamW, lr=0.01),
        "scheduler": functools.partial(xt.schedules.cosine, warmup_steps=5),
        "callbacks": [EMA(0.7), Checkpoint(keep_best=2)],
    }
    return Layers(), DataLoader(Noisy(80), 4, shuffle=True), settings


def copied(program, folder):
    task, loader, settings = program(folder)
    return task, loader, {**settings, "remote": str(folder.with_name(f"{folder.name}-copy"))}


RUNS = {
    "chain": (on_chain, 1, 37),
    "chain-two-processes": (on_chain, 2, 19),
    "map-style": (map_style, 1, 21),
    "map-style-two-processes": (map_style, 2, 11),
    "averaged-buffers": (functools.partial(averaged, buffers=True), 1, 30),
    "averaged": (averaged, 1, 30),
    "sharded": (sharded, 2, 23),
    "remote": (functools.partial(copied, map_style), 1, 21),
    "remote-sharded": (functools.partial(copied, sharded), 2, 23),
}
"""For each run its program, its number of processes, and the step at which the stored one got a SIGTERM."""


def validation_data():
    return DataLoader(Plain(), 4)


def fit(program, folder, stop=0):
    task, loader, settings = program(folder)
    settings = {"optimizer": functools.partial(torch.optim.SGD, lr=0.02, momentum=0.5), **settings}
    settings["callbacks"] = [*settings.get("callbacks", []), Terminate(stop)]
    engine = xt.Engine(accel="cpu", seed=3, run_dir=folder, progress=False, log_every_n_steps=10, **settings)
    try:
        engine.fit(task, loader, val=validation_data(), resume="auto")
    except xt.Interrupted:
        assert stop


def train(name, folder, stop=0):
    """Begin the named run in `folder`, or carry it on. It gets a SIGTERM at step `stop`."""
    program, processes, _ = RUNS[name]
    if processes > 1:
        on_ranks(processes, fit, program, folder, stop)
    else:
        fit(program, folder, stop)


TEXT = "conf/experiment/stored.yaml"
"""Any text serves, and this one is in the project."""
COMMANDS = {
    "command-lm": f"experiment=lm accel=cpu dataset=text dataset.train.path={TEXT} dataset.val.path={TEXT} "
    "dataset.length=8 dataset.batch_size=2 model.width=4 model.layers=1 optim=sgd optim.lr=0.05 epoch.steps=20 "
    "engine.max_tokens=null engine.max_epochs=2 callbacks.samples.tokens=2 " + TERMINATE,
}
