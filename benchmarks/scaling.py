"""Long runs against short ones, and resuming late against resuming early."""

from __future__ import annotations

import gc
import os
import resource
import shutil
import sys
from collections.abc import Iterator
from functools import cache, partial
from itertools import count, islice
from pathlib import Path
from time import perf_counter, sleep
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import xltrain as xt
from benchmarks.loops import Classifier
from xltrain.data import stream

_EPOCH_STEPS = 20


class _Counting(Dataset[tuple[Tensor, int]]):
    """Map-style data that counts the samples it loads."""

    def __init__(self, samples: int) -> None:
        self.loaded = 0
        self._samples = samples

    def __len__(self) -> int:
        return self._samples

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        self.loaded += 1
        return torch.full((16,), index % 7 / 7), index % 4


def grow(what: str, amount: int, runs: int) -> dict[str, float]:
    """The time a step in `runs` runs of `amount` steps, epochs or stream batches, and the process's peak memory."""
    train = {"steps": _steps, "epochs": _epochs, "stream": _stream}[what]
    before = _held()
    began = perf_counter()
    steps = sum(train(amount, f"run{number}").steps for number in range(runs))
    seconds = perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    left = sum(max(now - before[name], 0) for name, now in _held().items())
    return {"seconds": seconds / steps, "peak": peak, "left": left}


def resume(batch: int, batches: int) -> dict[str, float]:
    """Open a run that stopped at `batch` of `batches`, and train one more step."""
    shutil.copytree(_stopped_run(batch, batches), "run")
    dataset = _Counting(2 * batches)
    began = perf_counter()
    result = _engine(max_steps=batch + 1).fit(_task(), DataLoader(dataset, batch_size=2, shuffle=True), resume="run")
    seconds = perf_counter() - began
    assert result.steps == batch + 1
    return {"seconds": seconds, "loaded": dataset.loaded}


@cache
def _stopped_run(batch: int, batches: int) -> Path:
    folder = Path("stopped").absolute()
    _engine(folder, max_steps=batch).fit(_task(), DataLoader(_Counting(2 * batches), batch_size=2, shuffle=True))
    return folder


def _engine(run_dir: Path | str = "run", **settings: Any) -> xt.Engine:
    return xt.Engine(accel="cpu", optimizer=partial(torch.optim.SGD, lr=0.01), run_dir=run_dir, **settings)


def _task() -> xt.Task:
    return Classifier(nn.Linear(16, 4))


def _random_batches(batches: int | None) -> Iterator[tuple[Tensor, Tensor]]:
    return ((torch.randn(8, 16), torch.randint(4, (8,))) for _ in islice(count(), batches))


def _steps(steps: int, folder: str) -> xt.Result:
    return _engine(folder, epoch=xt.Steps(steps), max_epochs=1).fit(_task(), _random_batches(None))


def _stream(batches: int, folder: str) -> xt.Result:
    shuffled = stream(partial(_random_batches, batches)).shuffle(100)
    return _engine(folder, epoch=xt.Exhaust(), max_epochs=1).fit(_task(), shuffled)


def _epochs(epochs: int, folder: str) -> xt.Result:
    """Each epoch starts a worker, validates and saves."""
    samples = 8 * _EPOCH_STEPS
    train = DataLoader(_Counting(samples), batch_size=8, shuffle=True, num_workers=1)
    val = DataLoader(TensorDataset(torch.randn(32, 16), torch.randint(4, (32,))), batch_size=8)
    return _engine(folder, max_epochs=epochs).fit(_task(), train, val)


def _held() -> dict[str, int]:
    """The threads, child processes and file descriptors of this process; nothing where there is no /proc."""
    gc.collect()
    sleep(0.1)  # A closed queue's feeder thread ends a moment later.
    if not Path("/proc/self").exists():
        return {}
    children = 0
    for status in Path("/proc").glob("[0-9]*/status"):
        try:
            children += f"\nPPid:\t{os.getpid()}\n" in status.read_text()
        except OSError:
            continue  # That process has just ended.
    return {
        "threads": len(os.listdir("/proc/self/task")),
        "processes": children,
        "files": len(os.listdir("/proc/self/fd")),
    }
