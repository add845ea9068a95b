"""A schedule-free optimizer trains at one point and is evaluated at another. The engine switches between them."""

import functools

import pytest
import torch
from torch.utils.data import DataLoader

from tests.ranks import on_ranks
from tests.support import Net, Records, assert_same, batches, engine, place, saved, stop_at, weights

pytestmark = pytest.mark.slow
SAMPLES, HELD_OUT = 42, range(100, 108)


def optimizer():
    schedulefree = pytest.importorskip("schedulefree")
    return functools.partial(schedulefree.AdamWScheduleFree, lr=0.02, warmup_steps=3)


def train(workers, folder, stop=0):
    task, loader = Records(), DataLoader(range(SAMPLES), batch_size=4, shuffle=True, num_workers=workers)
    run = engine(max_epochs=3, optimizer=optimizer(), run_dir=folder, callbacks=[stop_at(stop)])
    result = run.fit(task, loader, val=batches(HELD_OUT, 4), resume="auto")
    return task.seen, weights(task), result.metrics


def on_this_rank(workers, folder):
    whole = train(workers, folder / "whole")
    steps = 3 * -(-SAMPLES // (4 * place()[1]))
    return whole, [train(workers, folder / "broken", stop) for stop in (2, steps // 2, 0)]


def plain_validation_loss(steps):
    task = Net()
    update = optimizer()(task.parameters())
    update.train()
    for ids in steps:
        update.zero_grad()
        task.loss(torch.tensor(ids)).backward()
        update.step()
    update.eval()
    return task.loss(torch.tensor(HELD_OUT)).item()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("processes", [1, 2])
def test_it_equals_the_plain_loop_and_resumes_exactly(processes, workers, tmp_path):
    optimizer()
    ranks = on_ranks(processes, on_this_rank, workers, tmp_path)
    steps = {}
    for (seen, final, metrics), starts in ranks:
        assert [each for start in starts for each in start[0]] == seen
        assert_same(starts[-1][1], final)
        assert starts[-1][2]["val/loss"] == metrics["val/loss"]
        for _, step, batch in seen:
            steps.setdefault(step, []).extend(batch)
    assert sorted(each for ids in steps.values() for each in ids) == sorted([*range(SAMPLES)] * 3)
    assert metrics["val/loss"] == pytest.approx(plain_validation_loss(steps[key] for key in sorted(steps)), abs=1e-5)

    best, task = saved(tmp_path / "whole", "best"), Net()
    task.load_state_dict(best["model"])
    assert task.loss(torch.tensor(HELD_OUT)).item() == pytest.approx(best["metrics"]["val/loss"], abs=1e-6)
