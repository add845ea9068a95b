"""`max_tokens`, and what a run logs of its tokens and corpora."""

import functools
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

import xltrain as xt
from tests.ranks import on_ranks
from tests.support import Net, assert_same, curves, engine, logged, quietly, stop_at, told
from xltrain.data import mix, source

COSINE = functools.partial(xt.schedules.cosine, final_ratio=0.1)


class Anything(Net):
    def step(self, batch):
        return xt.Out(self.loss(torch.arange(4, device=self.run.device)), weight=1)


def rows():
    parts = {"long": source([[1] * 9], seek=True).repeat(), "short": source([[2]], seek=True).repeat()}
    return mix(parts).pack(50)


MASK = torch.tensor([[1, 1, 1], [1, 1, 0]])


@pytest.mark.parametrize(
    "batch",
    [
        {"num_tokens": 5, "attention_mask": torch.ones(2, 3)},
        {"num_tokens": torch.tensor([3, 2])},
        {"attention_mask": MASK},
        {"attention_mask": MASK.float()},
        SimpleNamespace(attention_mask=MASK.bool()),
        ({"attention_mask": MASK}, torch.zeros(2)),
    ],
)
def test_the_step_that_reaches_the_budget_is_the_last(batch):
    result = engine(max_tokens=21).fit(Anything(), [batch] * 3)
    assert (result.steps, result.reason, result.metrics["train/tokens"]) == (5, "max_tokens", 25)


@pytest.mark.parametrize("batch", [torch.zeros(2), {"attention_mask": torch.ones(2, 1, 3, 3)}, {"num_tokens": "five"}])
def test_batches_without_a_count_are_refused_only_under_a_budget(batch):
    assert "train/tokens" not in engine(max_steps=1).fit(Anything(), [batch]).metrics
    with pytest.raises(xt.ConfigError, match="num_tokens, or else the ones in its attention_mask"):
        engine(max_tokens=10).fit(Anything(), [batch])


@pytest.mark.parametrize(
    "data", [lambda: rows().batch(2), lambda: rows().shuffle(3).batch(2), lambda: DataLoader(rows(), batch_size=2)]
)
def test_packed_batches_give_a_schedule_its_total(data):
    task = Anything()
    result = engine(max_tokens=1900, accumulate_grad_batches=2, scheduler=COSINE).fit(task, data)
    assert result.steps == task.run.total_steps == 10 and result.metrics["train/tokens"] == 2000


def test_other_batches_do_not():
    with pytest.raises(xt.ConfigError, match="max_tokens, over a chain that packs"):
        engine(max_tokens=10, scheduler=COSINE).fit(Anything(), iter([{"num_tokens": 5}]))


def test_a_resumed_run_counts_on(tmp_path):
    def run(folder, stop=0):
        task, settings = Anything(), {"scheduler": COSINE, "log_every_n_steps": 2, "callbacks": [stop_at(stop)]}
        engine(max_tokens=900, run_dir=tmp_path / folder, **settings).fit(task, rows().batch(2), resume="auto")
        return task

    run("broken", stop=3)
    assert_same(run("broken"), run("whole"))
    assert [line["train/tokens"] for line in logged(tmp_path / "whole")] == [200, 400, 600, 800, 900]
    assert logged(tmp_path / "broken")[-1] == logged(tmp_path / "whole")[-1]


@pytest.mark.parametrize("max_tokens", [None, 10])
def test_a_checkpoint_without_a_count_gives_no_false_one(tmp_path, max_tokens):
    data = [{"num_tokens": 5, "x": torch.zeros(1)}] * 9
    engine(max_steps=2, run_dir=tmp_path / "run").fit(Anything(), data)
    state = torch.load(tmp_path / "run/checkpoints/last.pt")
    del state["tokens"]
    torch.save(state, tmp_path / "old.pt")
    with quietly():
        result = engine(max_steps=6, max_tokens=max_tokens).fit(Anything(), data, resume=tmp_path / "old.pt")
    assert result.metrics.get("train/tokens") == max_tokens
    assert ["counts from this step on" in text for text in told(result)] == [True] * bool(max_tokens)


def test_a_users_metric_of_that_name_wins():
    class Own(Anything):
        def step(self, batch):
            return xt.Out(super().step(batch).loss, weight=1, metrics={"tokens": 7.0})

    result = engine(max_tokens=200).fit(Own(), rows().batch(2))
    assert (result.steps, result.metrics["train/tokens"], told(result)) == (2, 7, [])


def train_on_a_mixture(folder):
    task = Anything()
    result = engine(max_tokens=20_000, run_dir=folder, log_every_n_steps=10).fit(task, rows().batch(10))
    return result.steps, task.run.total_steps, result.metrics["train/tokens"]


@pytest.mark.parametrize("world", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_trackers_get_the_speed_and_the_shares_over_all_processes(tmp_path, world):
    outcomes = [train_on_a_mixture(tmp_path)] if world == 1 else on_ranks(world, train_on_a_mixture, tmp_path)
    assert outcomes == [(40 // world, 40 // world, 20_000)] * world
    found = curves(tmp_path)
    assert len(found["data/share/long"]) == 4 // world and found["perf/tokens_per_second"][-1][1] > 0
    for (_, long), (_, short) in zip(found["data/share/long"], found["data/share/short"], strict=True):
        assert long == pytest.approx(0.9, abs=0.03) and long + short == pytest.approx(1)
    assert not [name for line in logged(tmp_path) for name in line if name.startswith(("perf/", "data/"))]
