"""A user's project for sweeps to run in, whose jobs can be told to misbehave."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

MODULE = """
import json, os, pathlib, select, signal
import torch
import xltrain as xt

class Line(xt.Task):
    def __init__(self, fault):
        super().__init__()
        self.fault = None if os.path.exists("mended") else fault
        with open("starts.jsonl", "a") as log:
            print(json.dumps({"fault": fault, "pid": os.getpid(), "gpu": os.getenv("CUDA_VISIBLE_DEVICES")}), file=log)
        if self.fault == "raise":
            raise RuntimeError("a fault in the model")
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(4, 1))

    def step(self, batch):
        if self.training and self.run.step == 6:
            if self.fault == "exit":
                os._exit(7)
            if self.fault == "wait":
                wait_for_a_signal(pathlib.Path("waiting").touch)
            if self.fault == "hold" and not (self.run.run_dir / "held").exists():
                wait_for_a_signal((self.run.run_dir / "held").touch)
            if self.fault == "preempted" and not os.path.exists("preempted"):
                pathlib.Path("preempted").touch()
                wait_for_a_signal(lambda: os.kill(os.getppid(), signal.SIGUSR2))
        return torch.nn.functional.mse_loss(self.layers(batch[0]), batch[1])

def wait_for_a_signal(cause):
    # Python writes to the pipe for each signal that it has a handler for, and then runs that handler.
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    before = signal.set_wakeup_fd(writing)
    cause()
    while select.select([reading], [], [], 240)[0] and os.read(reading, 1)[0] in (signal.SIGCHLD, signal.SIGURG):
        pass
    signal.set_wakeup_fd(before)

def points():
    x = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True))
"""
EXPERIMENT = """# @package _global_
model: {_target_: line.Line, fault: none}
dataset:
  train: {_target_: line.points}
  val: {_target_: line.points}
  test: {_target_: line.points}
loader: {batch_size: 8}
optim: {lr: 0.05}
engine: {max_epochs: 3, log_every_n_steps: 2}
"""


class Project:
    def __init__(self, folder: Path):
        self.folder = folder
        self.sweep_dir = folder / "my sweep"
        (folder / "conf/experiment").mkdir(parents=True)
        (folder / "conf/experiment/line.yaml").write_text(EXPERIMENT)
        (folder / "line.py").write_text(MODULE)

    def arguments(self, *overrides):
        return ["-m", "experiment=line", *overrides, "hydra.sweep.dir=my sweep"]

    def command(self, *overrides):
        return [sys.executable, "-m", "xltrain", *self.arguments(*overrides)]

    def sweep(self, *overrides, **env):
        return subprocess.run(
            self.command(*overrides), cwd=self.folder, env=os.environ | env, capture_output=True, text=True, timeout=240
        )

    def mend(self):
        """From now on no job misbehaves."""
        (self.folder / "mended").touch()

    def starts(self):
        """What each job noted when its model was built."""
        return [json.loads(line) for line in (self.folder / "starts.jsonl").read_text().splitlines()]

    def rows(self):
        with open(self.sweep_dir / "sweep.csv", newline="") as file:
            return list(csv.DictReader(file))

    def summary(self, job):
        return json.loads((self.sweep_dir / str(job) / "summary.json").read_text())
