"""A function that hands out its data part by part is called once for each pass."""

import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader, Subset, random_split

import xltrain as xt
from tests.support import Ids, Records, batches, engine, saved

PARTS = [[*range(start, start + 4)] for start in (0, 4, 8)]


class Parts(xt.Callback):
    """Its hooks and its validation data change the object too, but nothing that `train` uses."""

    def __init__(self):
        self.starts, self.log, self.offset = itertools.count(0, 4), [], 0

    def train(self):
        return self.part(next(self.starts))

    def part(self, start):
        return DataLoader(range(start + self.offset, start + self.offset + 4), 2)

    def val(self):
        self.held_out = [100, 101]
        return DataLoader(self.held_out)

    def on_epoch_start(self, run):
        self.log.append(run.epoch)


@pytest.mark.parametrize("epoch", [None, xt.Exhaust(count=True)])
def test_no_part_is_skipped(epoch):
    task, parts = Records(), Parts()
    engine(max_epochs=3, epoch=epoch, callbacks=[parts]).fit(task, xt.Data(parts.train, reload=True), parts.val)
    assert task.by_epoch() == PARTS


def test_no_part_is_skipped_where_the_function_is_the_tasks_own():
    class Feeds(Records):
        given = 0

        def train_data(self):
            self.given += 4
            return (batch for batch in batches(range(self.given - 4, self.given), 2))

    task = Feeds()
    engine(max_epochs=3).fit(task, task.train_data, batches([1]))
    assert task.by_epoch() == PARTS


class Wraps:
    def __init__(self, parts):
        self.items = batches([parts.offset] * 4, 2)

    def __iter__(self):
        return iter(self.items)


@pytest.mark.parametrize("make", [lambda parts: parts.part(0), Wraps], ids=["a method", "a constructor"])
def test_a_hook_that_changes_what_the_function_uses_is_obeyed(make):
    class Moves(Parts):
        def on_epoch_start(self, run):
            self.offset = 100 * (run.epoch + 1)

    task, parts = Records(), Moves()
    engine(max_epochs=2, callbacks=[parts]).fit(task, xt.Data(lambda: make(parts), reload=True))
    assert [ids[0] for ids in task.by_epoch()] == [100, 200]


def by_counter():
    starts = itertools.count(0, 4)
    return lambda: (ids for ids in DataLoader(Parts().part(next(starts)).dataset, 2))


def by_list():
    parts = list(PARTS)

    def train():
        yield from batches(parts[0], 2)
        parts.pop(0)

    return train


@pytest.mark.parametrize("make", [by_counter, by_list])
def test_counting_is_refused_where_it_has_used_up_a_part(make):
    task = Records()
    with pytest.raises(xt.DataError, match="max_steps instead of counting"):
        engine(max_epochs=2, epoch=xt.Exhaust(count=True)).fit(task, make())
    assert task.ids == []


def test_counting_allows_a_function_that_gives_the_same_samples_again():
    calls, shuffler = [], random.Random(0)

    def notes_its_calls():
        calls.append(len(calls))
        yield from batches(range(8), 2)

    def shuffles():
        yield from batches(shuffler.sample(range(8), 8), 2)

    for function in (notes_its_calls, shuffles):
        task = Records()
        engine(max_epochs=2, epoch=xt.Exhaust(count=True)).fit(task, function)
        assert list(map(sorted, task.by_epoch())) == [[*range(8)]] * 2


def loader(part, seed=None):
    options = {} if seed is None else {"generator": torch.Generator().manual_seed(seed)}
    return DataLoader(random_split(Ids(60), [40, 20], **options)[part], 10)


@pytest.mark.parametrize(
    "train", [xt.Data(lambda: loader(0), reload=True), lambda: (ids for ids in loader(0))], ids=["reload", "one-shot"]
)
def test_a_split_that_is_drawn_anew_is_refused_before_it_leaks(train, tmp_path):
    task = Records()
    for _ in range(2):  # A resume is refused too.
        with pytest.raises(xt.DataError, match="random_split is drawn anew"):
            engine(max_epochs=2, run_dir=tmp_path).fit(task, train, lambda: loader(1), resume="auto")
    held_out = {each for _, _, ids in task.evaluated for each in ids}
    assert sorted([*task.ids, *held_out]) == [*range(60)] and saved(tmp_path)["step"] == 4


def test_a_function_may_draw_another_part_of_the_training_split_or_move_a_window():
    def some():
        return DataLoader(Subset(Ids(60), random.sample(loader(0, seed=0).dataset.indices, 20)), 10)

    ends = itertools.count(20, 5)
    grows = lambda: DataLoader(Subset(Ids(60), range(next(ends))), 10)  # noqa: E731
    for train, val in ((some, loader(1, seed=0)), (grows, DataLoader(Subset(Ids(60), range(20, 40)), 10))):
        task = Records()
        engine(max_epochs=3).fit(task, xt.Data(train, reload=True), val)
        assert len(set(map(frozenset, task.by_epoch()))) == 3
