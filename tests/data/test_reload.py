"""A function that hands out its data part by part is called once for each pass."""

import itertools

import pytest
from torch.utils.data import DataLoader

import xltrain as xt
from tests.support import Records, batches, engine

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
