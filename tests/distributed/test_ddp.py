"""The bucketed gradient all-reduce, against one process that accumulates."""

import functools

import pytest
import torch
from torch import nn

from tests.engine.test_processes import UNEQUAL, Branches, own_batches, train
from tests.ranks import Ranks, on_ranks
from tests.support import SGD, Net, assert_same, features, place
from xltrain.distributed import ddp


class Mixed(Branches):
    """Parameters of three types, and one that is not laid out row by row."""

    def __init__(self):
        super().__init__()
        self.double_ = nn.Parameter(torch.ones(3, dtype=torch.float64))
        self.turned = nn.Parameter(torch.arange(6.0).reshape(2, 3).t() / 9)
        self.complex = nn.Parameter(torch.ones(2, dtype=torch.complex64))

    def step(self, batch):
        x, _ = features(batch)
        extra = ((x * self.double_).float() @ self.turned * self.complex).abs().square().mean()
        return super().step(batch) + extra


def in_small_buckets(*args, **settings):
    ddp._BUCKET_BYTES = 16
    return train(*args, **settings)[0]


@pytest.mark.parametrize(("world", "window"), [(2, 1), (3, 2)])
def test_buckets_that_leave_during_the_backward_pass_give_the_same_weights(world, window):
    settings = {"optimizer": functools.partial(SGD, lr=0.02, weight_decay=0.1), "max_epochs": 2}
    expected, _ = train(Mixed, UNEQUAL, accumulate_grad_batches=world * window, **settings)
    for found in on_ranks(world, in_small_buckets, Mixed, UNEQUAL, accumulate_grad_batches=window, **settings):
        assert_same(found, expected, 1e-6)
        assert found["never"] == 1


def frozen_on_rank_1():
    task = Net()
    task.net[0].requires_grad_(place()[0] == 0)
    return task


def test_processes_that_train_different_parameters_are_refused():
    for failure in Ranks(2, train, frozen_on_rank_1, functools.partial(own_batches, (2, 2)), max_epochs=1).outcomes():
        assert failure.kind == "ConfigError" and "Rank 0 trains 4 parameters and rank 1 trains 2" in failure.text
