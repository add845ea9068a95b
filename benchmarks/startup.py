"""Times whole commands. Run as a module, it is a script that trains on the bundled MNIST and exits after one step."""

from __future__ import annotations

import os
import subprocess
import sys
from functools import partial
from time import perf_counter
from typing import Any


def command(arguments: list[str], status: int = 0) -> dict[str, float]:
    began = perf_counter()
    finished = subprocess.run([sys.executable, *arguments], timeout=300)
    seconds = perf_counter() - began
    if finished.returncode != status:
        raise RuntimeError(f"{arguments} ended with status {finished.returncode}, not {status}.")
    return {"seconds": seconds}


def stop_at_first_step() -> Any:
    """A callback that ends the process with no clean-up, so that its time is the time to the first step."""
    import xltrain as xt

    class Stop(xt.Callback):
        def on_step_end(self, run: xt.Run) -> None:
            os._exit(0)

    return Stop()


def _script(trainer: str) -> None:
    import torch
    from torch.utils.data import DataLoader

    from benchmarks.work import MNIST_BATCH, mlp
    from xltrain.experiments.mnist_data import sample

    model, loader = mlp(), DataLoader(sample("train"), batch_size=MNIST_BATCH, shuffle=True)
    adam = partial(torch.optim.Adam, lr=1e-3)
    if trainer == "plain":
        optimizer = adam(model.parameters())
        inputs, targets = next(iter(loader))
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        os._exit(0)

    import xltrain as xt
    from benchmarks.loops import Classifier

    engine = xt.Engine(accel="cpu", optimizer=adam, callbacks=[stop_at_first_step()], max_epochs=1, run_dir="run")
    engine.fit(Classifier(model), loader)


if __name__ == "__main__":
    _script(sys.argv[1])
