"""Metrics of a whole loader: `Cat`, what `eval_step` keeps for `finalize`, and matrices."""

import io
import queue

import numpy as np
import pytest
import torch
import torchmetrics
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader

import xltrain as xt
from tests.ranks import Ranks, on_ranks
from tests.support import Net, Replay, assert_same, batches, curves, engine, logged


class Collects(Net):
    def step(self, batch):
        pairs = torch.stack([batch, -batch], 1)
        return xt.Out(self.loss(batch), metrics={"pairs": xt.Cat(pairs), "first": xt.Cat(batch[0])})

    def finalize(self, metrics):
        self.rows = metrics["pairs"], metrics["first"]
        metrics["median"] = metrics["pairs"][:, 0].median()
        metrics["draw"] = torch.rand(())
        return metrics


def collected(count, size, **options):
    task = Collects()
    result = engine(max_epochs=1, **options).fit(task, batches(range(4), 2), DataLoader(range(count), size))
    assert {name for name in result.metrics if name.startswith("val/")} == {"val/loss", "val/median", "val/draw"}
    assert all(rows.is_cpu for rows in task.rows)
    return [rows.tolist() for rows in task.rows], result.metrics["val/median"]


def expected(count, size):
    return [[[at, -at] for at in range(count)], [*range(0, count, size)]], (count - 1) // 2


@settings(max_examples=10)
@given(st.integers(1, 20), st.integers(1, 6))
def test_cat_gives_finalize_every_row_once_and_in_order(count, size):
    assert collected(count, size) == expected(count, size)


@pytest.mark.parametrize("capture", [False, True])
def test_cat_on_each_device(accel, capture):
    assert collected(67, 8, accel=accel, capture=capture) == expected(67, 8)


@pytest.mark.parametrize(("count", "parallel"), [(3, "replicate"), (19, "replicate"), (19, "fsdp")])
@pytest.mark.slow
def test_cat_joins_the_rows_of_all_processes(count, parallel):
    assert on_ranks(2, collected, count, 4, parallel=parallel) == [expected(count, 4)] * 2


def test_rows_that_cannot_be_joined_are_refused():
    task = Net()
    task.eval_step = lambda batch: xt.Out(None, metrics={"rows": xt.Cat(batch[None])})
    with pytest.raises(xt.ConfigError, match=r"test/rows .*\[2\] in one batch and \[1\]"):
        engine().evaluate(task, batches(range(3), 2))


def error_rate():
    class Computes(Net):
        def eval_step(self, batch):
            self.accuracy.update(batch % 2, (batch < 3).long())
            return xt.Out(None, metrics={"accuracy": self.accuracy})

        def finalize(self, metrics):
            return {"error": 1 - self.accuracy.compute()}

    task = Computes()
    task.accuracy = torchmetrics.Accuracy("binary")
    return engine().evaluate(task, batches(range(8), 2))


@pytest.mark.parametrize("world", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_finalize_can_compute_a_metric_that_the_step_returned(world):
    found = on_ranks(2, error_rate) if world > 1 else [error_rate()]
    assert found == [{"test/accuracy": 0.375, "test/error": 0.625}] * world


ELSEWHERE = []


class Scorer:
    def __init__(self):
        self.by_parity = {0: [], 1: []}


class Keeps(Net):
    """Counts what it has evaluated in the places that people keep such things in."""

    def __init__(self):
        super().__init__()
        self.listed, self.count, self.scorer, self.array = [], 0, Scorer(), np.zeros(1)
        self.register_buffer("in_place", torch.zeros(()))

    def eval_step(self, batch):
        self.listed.append(batch)
        self.count += 1
        self.scorer.by_parity[int(batch[0]) % 2].append(batch)
        self.array += 1
        self.in_place += 1
        ELSEWHERE.append(batch)
        return self.loss(batch)

    def take(self):
        lists = self.listed, ELSEWHERE, [*self.scorer.by_parity[0], *self.scorer.by_parity[1]]
        counts = {*map(len, lists), self.count, self.array.item(), self.in_place.item()}
        self.listed, self.count, self.scorer, self.array = [], 0, Scorer(), np.zeros(1)
        self.in_place.zero_()
        ELSEWHERE.clear()
        return counts


class KeepsForFinalize(Keeps):
    def finalize(self, metrics):
        assert self.run.step > 0
        counts = self.take()
        return {"least": min(counts), "most": max(counts)}


@pytest.mark.parametrize("val", [batches(range(5)), Replay(batches(range(5)))], ids=["list", "stream"])
def test_finalize_sees_nothing_of_the_sanity_run(val, accel):
    metrics = engine(accel=accel, max_epochs=1).fit(KeepsForFinalize(), batches([1]), val).metrics
    assert (metrics["val/least"], metrics["val/most"]) == (5, 5)


def test_nor_does_a_callback():
    class Takes(xt.Callback):
        def on_eval_end(self, run, metrics):
            counts.append(run.task.take())

    counts = []
    engine(max_epochs=2, callbacks=[Takes()]).fit(Keeps(), batches([1]), batches(range(5)))
    assert counts == [{5}] * 2


def test_finalize_clears_what_the_sanity_run_has_left_in_a_librarys_object():
    class Queues(Net):
        def eval_step(self, batch):
            self.queue.put(batch)

        def finalize(self, metrics):
            return {"count": len([self.queue.get() for _ in range(self.queue.qsize())])}

    task = Queues()
    task.queue = queue.Queue()
    assert engine(max_epochs=1).fit(task, batches([1]), batches(range(5))).metrics["val/count"] == 5


def test_what_a_first_call_sets_up_is_there_once():
    class Doubles(Net):
        handle = None

        def step(self, batch):
            self.handle = self.handle or self.net.register_forward_hook(lambda module, inputs, output: 2 * output)
            return self.loss(batch)

    tasks = Doubles(), Doubles()
    for task, sanity in zip(tasks, (0, 2), strict=True):
        engine(max_epochs=1, num_sanity_val_steps=sanity).fit(task, batches(range(4)), batches(range(4)))
    assert_same(*tasks)


def keep_halves():
    engine(max_epochs=1).fit(KeepsForFinalize(), batches(range(2)), batches(range(5)))


@pytest.mark.slow
def test_figures_that_differ_between_processes_are_an_error():
    for outcome in Ranks(2, keep_halves).outcomes():
        assert outcome.kind == "ConfigError" and "val/least" in outcome.text and "xt.Cat" in outcome.text


class Confuses(Net):
    def __init__(self):
        super().__init__()
        self.confusion = torchmetrics.ConfusionMatrix("multiclass", num_classes=4, validate_args=False)

    def eval_step(self, batch):
        self.confusion.update(batch % 2, batch % 4)
        return xt.Out(self.loss(batch), metrics={"confusion": self.confusion})

    def finalize(self, metrics):
        return {"right": metrics["confusion"].trace(), "doubled": 2 * metrics["confusion"].numpy()}


def test_a_matrix_is_kept_whole_and_drawn(accel, tmp_path):
    class Images(xt.Tracker):
        def log_image(self, name, image, step):
            images[name, step] = np.array(Image.open(io.BytesIO(image)))

    images, task, data = {}, Confuses(), batches(range(8), 4)
    run = engine(accel=accel, max_epochs=1, run_dir=tmp_path, trackers=[Images()])
    assert run.fit(task, data, data).metrics["val/right"] == 4
    matrix = np.array([[2, 0, 0, 0], [0, 2, 0, 0], [2, 0, 0, 0], [0, 2, 0, 0]])
    assert (task.run.matrices["val/confusion"].numpy() == matrix).all()
    assert run.evaluate(task, data).keys() == {"test/loss", "test/right"}
    for stage in ("val", "test"):
        with np.load(tmp_path / f"matrices/{stage}.npz") as kept:
            assert (kept[f"{stage}/confusion"] == matrix).all() and (kept[f"{stage}/doubled"] == 2 * matrix).all()
    assert ((images["val/confusion", 2][::128, ::128, 0] < 255) == (matrix > 0)).all()
    assert not any("confusion" in name for names in (curves(tmp_path), *logged(tmp_path)) for name in names)


@pytest.mark.parametrize(("first_step", "name"), [(0, "perf/tokens_per_second"), (3, "perf/tokens_per_second_user")])
def test_a_users_timing_has_a_curve_of_its_own(first_step, name, tmp_path):
    class Times(Net):
        def step(self, batch):
            if self.run.step >= first_step:
                self.run.log("perf/tokens_per_second", 7.0)
            return self.loss(batch["ids"])

    data = [{"ids": torch.arange(2), "attention_mask": torch.ones(2, 3)}] * 3
    engine(max_epochs=3, log_every_n_steps=1, run_dir=tmp_path).fit(Times(), data)
    assert curves(tmp_path)[name] == [(step + 1, 7.0) for step in range(first_step, 9)]
