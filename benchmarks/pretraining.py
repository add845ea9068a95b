"""How long `experiment=lm` takes to reach a loss, beside a hand-written AdamW loop on the same model and data.

The learning rate decays to 0 at a run's end, so the time to a loss is that of the shortest run that ends on it. Each
contender searches for that run, for each seed, in its untimed first turn.
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable
from pathlib import Path
from tempfile import mkdtemp
from time import perf_counter

import torch
import torch._dynamo  # The first optimizer imports it. Here, one import serves all the forked contenders.

from benchmarks.turns import Stopwatch
from xltrain.app import main
from xltrain.data import Stream
from xltrain.experiments.lm.batches import python_text
from xltrain.experiments.lm.task import LanguageModel

_SEEDS = (0, 1, 2)
_LENGTH, _ROWS = 128, 16
_GROWTH = 1.04
"""The search's next run is this much longer or shorter."""


def time_to_loss(stopwatch: Stopwatch, trainer: str, bits: float, first_guess: int) -> None:
    """Each turn is the shortest run that reaches `bits` a byte, with the next seed."""
    train = {"by_hand": by_hand, "experiment": experiment}[trainer]
    budgets = {seed: fewest_steps(train, seed, bits, first_guess) for seed in _SEEDS}
    stopwatch.hand_over({})
    for seed, steps in itertools.cycle(budgets.items()):
        began = perf_counter()
        reached = train(seed, steps)
        stopwatch.hand_over({"seconds": perf_counter() - began, "steps": steps, "bits": reached})


def fewest_steps(train: Callable[[int, int], float], seed: int, bits: float, steps: int) -> int:
    """Lengthen the run until it reaches `bits`, or shorten it for as long as it does."""
    if train(seed, steps) > bits:
        while train(seed, steps := math.ceil(steps * _GROWTH)) > bits:
            pass
        return steps
    while (fewer := int(steps / _GROWTH)) and train(seed, fewer) <= bits:
        steps = fewer
    return steps


def by_hand(seed: int, steps: int) -> float:
    """The bits a byte on held-out text after so many steps, with the best settings that were found for AdamW."""
    torch.manual_seed(seed)
    model = LanguageModel(width=64, layers=2, heads=2)
    optimizer = model.optimizers(
        lambda groups: torch.optim.AdamW(groups, lr=6e-3, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 30, 1, (1 - step / steps) / 0.3)
    )
    for batch in itertools.islice(_text(held_out=False), steps):
        optimizer.zero_grad()
        loss = model.step(batch).loss
        assert loss is not None
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    total = count = 0.0
    with torch.no_grad():
        for batch in _text(held_out=True):
            out = model.eval_step(batch)
            assert out.loss is not None and out.weight is not None
            total, count = total + float(out.loss * out.weight), count + float(out.weight)
    return total / count / math.log(2)


def experiment(seed: int, steps: int) -> float:
    """The same for the command line's `experiment=lm`, as one epoch with one validation."""
    folder = Path(mkdtemp(dir="."))
    budget = [f"engine.max_tokens={steps * _ROWS * _LENGTH}", f"epoch.steps={steps}"]
    if main(["experiment=lm", "accel=cpu", f"engine.seed={seed}", *budget, f"hydra.run.dir={folder}"]):
        raise RuntimeError("experiment=lm failed.")
    return json.loads((folder / "summary.json").read_text(encoding="utf-8"))["metrics"]["val/bits_per_byte"]


def _text(held_out: bool) -> Stream:
    return python_text(held_out, _LENGTH, _ROWS, tokenizer=None, weights={"code": 3, "prose": 1})
