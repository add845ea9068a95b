"""Kills one run with SIGKILL at random moments, and checks that it ends on the unbroken run's weights."""

import argparse
import functools
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import xltrain as xt
from tests import ranks
from tests.engine.test_resume import Restless, cosine
from tests.support import At, Ids, IdStream, engine, logged, saved, weights
from xltrain.callbacks import EMA, Checkpoint

EPOCH_STEPS = 37


def job(folder, epochs, accel, armed_from=0):
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    callbacks = [
        EMA(0.9),
        Checkpoint(every=5),
        At(range(armed_from, EPOCH_STEPS * epochs), lambda run: (folder.parent / "training").touch(), rank=0),
    ]
    run = engine(
        accel=accel,
        epoch=xt.Steps(EPOCH_STEPS),
        max_epochs=epochs,
        scheduler=cosine,
        log_every_n_steps=3,
        run_dir=folder,
        callbacks=callbacks,
    )
    task, train = Restless(), DataLoader(IdStream(400, ["worker"], "random", noisy=True), 8, num_workers=2)
    run.fit(task, train, DataLoader(Ids(32), 8), resume="auto")
    return weights(task)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("kills", 50), ("processes", 1), ("seed", 0), ("accel", "cpu")):
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = parser.parse_args()
    chance, epochs = random.Random(options.seed), 4 * options.kills
    with tempfile.TemporaryDirectory() as scratch:
        whole, broken, marker = (Path(scratch) / name for name in ("whole", "broken", "training"))
        start = functools.partial(ranks.Ranks, options.processes, job, epochs=epochs, accel=options.accel)
        expected = start(whole).outcomes(3600)[0]
        steps = sorted(chance.sample(range(EPOCH_STEPS * epochs * 9 // 10), options.kills))
        for kill, step in enumerate(steps, start=1):
            marker.unlink(missing_ok=True)
            run = start(broken, armed_from=step)
            # Most kills fall among the steps and saves; the rest while the run starts and replays.
            if training := chance.random() < 0.8:
                ranks.wait_for(marker.exists, 300)
            time.sleep(chance.uniform(0, 0.05 if training else 0.3))
            # A rank cannot notice the death of one that it has not met yet; then it is the launcher that ends it.
            for process in [chance.choice(run.processes)] if training else run.processes:
                os.kill(process.pid, signal.SIGKILL)
            run.outcomes()
            if -signal.SIGKILL not in run.exit_codes or not run.left_nothing():
                sys.exit(f"Kill {kill} found the run over, or left a process behind.")
            newest = saved(broken)["step"] if (broken / "checkpoints" / "last.pt").exists() else 0
            print(f"kill {kill}: the newest checkpoint is at step {newest}", flush=True)
        found = start(broken).outcomes(3600)[0]
        same = all(torch.equal(found[name], expected[name]) for name in expected)
        verdicts = {"weights": same, "metrics.jsonl": logged(broken) == logged(whole)}
    print(f"After {options.kills} kills in {EPOCH_STEPS * epochs} steps, equal to the unbroken run's: {verdicts}")
    sys.exit(not all(verdicts.values()))


if __name__ == "__main__":
    try:
        main()
    finally:
        ranks.end_all()
