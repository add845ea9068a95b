"""Training on several real processes, checked against one."""

import functools
import gc
import os

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import xltrain as xt
from tests.engine.test_update import Masked, TwoPlayers, two_players_by_hand
from tests.ranks import Ranks, on_ranks
from tests.support import (
    SGD,
    At,
    Claims,
    Ids,
    Net,
    Replay,
    assert_same,
    batches,
    engine,
    logged,
    place,
    plain_loop,
    saved,
    stop_at,
    weights,
)

UNEQUAL = list(torch.arange(75).split([3, 9, 1, 16, 5, 2, 11, 8, 4, 13, 3]))
POLICIES = [xt.Length(), xt.Steps(2), xt.Exhaust()]


def train(make_task, data, val=None, **settings):
    run = engine(**settings)
    task = make_task()
    result = run.fit(task, data, val)
    return weights(task), result


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(("world", "window"), [(2, 1), (3, 2)])
def test_processes_equal_one_that_accumulates(policy, world, window):
    data, settings = Claims(UNEQUAL, 11), {"epoch": policy, "max_epochs": 4, "gradient_clip_val": 0.5}
    expected, alone = train(Net, data, data, accumulate_grad_batches=world * window, **settings)
    for found, result in on_ranks(world, train, Net, data, data, accumulate_grad_batches=window, **settings):
        assert_same(found, expected, 1e-6)
        assert result.epochs == alone.epochs and result.metrics == pytest.approx(alone.metrics, abs=1e-6)
        assert result.accel == {"kind": "cpu", "processes": world, "devices": world}


def own_batches(counts):
    rank = place()[0]
    return Replay(batches(range(100 * rank, 100 * rank + 2 * counts[rank]), 2))


@pytest.mark.parametrize("counts", [(10, 7), (10, 0), (0, 3)])
def test_a_process_that_runs_dry_adds_nothing(counts):
    outcomes = on_ranks(2, train, Net, functools.partial(own_batches, counts), optimizer=SGD, max_epochs=2)
    parts = [batches(range(100 * rank, 100 * rank + 2 * count), 2) for rank, count in enumerate(counts)]
    windows = [[part[step] for part in parts if part[step:]] for step in range(max(counts))]
    assert_same(outcomes[0][0], outcomes[1][0])
    assert_same(outcomes[0][0], plain_loop(windows * 2), 1e-6)
    assert outcomes[0][1].epochs[0]["batches"] == sum(counts)


def evaluate(data):
    return engine().evaluate(Net(), data)


def test_101_samples_on_two_processes_give_the_metric_of_one():
    expected = {"test/loss": Net().loss(torch.arange(101)).item()}
    assert on_ranks(2, evaluate, DataLoader(Ids(101), 10)) == [pytest.approx(expected, abs=1e-7)] * 2


def test_a_weightless_batch_adds_nothing_even_as_nan():
    data = [torch.tensor(ids) for ids in ([1, 2, -1], [-1, -1], [-1], [-1, -1], [3], [4, 5, 6], [7], [-1])]
    for window, steps in ((1, [[1, 2], [3, 4, 5, 6], [7]]), (2, [[1, 2], [3, 4, 5, 6, 7]])):
        found, _ = on_ranks(
            2, train, functools.partial(Masked, True), data, optimizer=SGD, max_epochs=1, accumulate_grad_batches=window
        )[1]
        assert_same(found, plain_loop(map(torch.tensor, steps)), 1e-6)


class Branches(Net):
    """One layer is used by some batches, and one by none."""

    def __init__(self):
        super().__init__()
        self.sometimes, self.never = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))

    def step(self, batch):
        return self.loss(batch) * (self.sometimes if len(batch) in (9, 5) else 1)


def test_unused_parameters_stay_put():
    expected, _ = train(Branches, UNEQUAL, max_epochs=2, accumulate_grad_batches=4)
    found, _ = on_ranks(2, train, Branches, UNEQUAL, max_epochs=2, accumulate_grad_batches=2)[1]
    assert_same(found, expected, 1e-6)
    assert found["never"] == 1 != found["sometimes"]


def test_phases_on_two_processes_equal_the_plain_loop():
    found, _ = on_ranks(
        2, train, TwoPlayers, UNEQUAL, optimizer=SGD, max_epochs=2, accumulate_grad_batches=2, gradient_clip_val=0.2
    )[1]
    assert_same(found, two_players_by_hand([UNEQUAL[at : at + 4] for at in (0, 4, 8)] * 2, 0.2), 1e-6)


def exchanges():
    calls = []

    def count(run):
        allreduce = torch.distributed.ProcessGroup.allreduce

        def counting(group, tensors, *args):
            if tensors[0].is_floating_point():
                calls.append(run.step)
            return allreduce(group, tensors, *args)

        torch.distributed.ProcessGroup.allreduce = counting

    engine(max_epochs=1, accumulate_grad_batches=3, callbacks=[At(1, count)]).fit(Net(), batches(range(24)))
    return calls


def test_gradients_travel_once_a_window():
    assert on_ranks(2, exchanges) == [[1, 2, 3]] * 2


def differently_seeded(folder):
    run = engine(max_epochs=2, run_dir=folder)
    task, seen = Net(norm=True), []
    nn.init.constant_(task.net[0].bias, run.rank)
    task.eval_step = lambda batch: seen.append(weights(task)) or task.loss(batch)
    run.fit(task, functools.partial(own_batches, (2, 5)), batches(range(8), 4))
    return weights(task), seen[-1]


def test_weights_and_buffers_agree_when_evaluated_and_saved(tmp_path):
    (first, first_evaluated), (second, second_evaluated) = on_ranks(2, differently_seeded, tmp_path)
    for other in (second, first_evaluated, second_evaluated, saved(tmp_path)["model"]):
        assert_same(first, other)
    assert first["net.1.num_batches_tracked"] == 10
    assert [row["step"] for row in logged(tmp_path) if "val/loss" in row] == [5, 10]


def requests(folder):
    kept = []
    callbacks = [
        At(3, xt.Run.request_checkpoint, rank=1),
        At(6, lambda run: kept.append(saved(folder)["step"])),
        stop_at(8, rank=1),
    ]
    result = engine(max_epochs=1, run_dir=folder, callbacks=callbacks).fit(Net(), batches(range(99)))
    return kept, result.steps, result.reason


def test_one_ranks_request_holds_for_all_within_a_step(tmp_path):
    assert on_ranks(3, requests, tmp_path) == [([4], 9, "requested")] * 3
    assert saved(tmp_path)["step"] == 9


def test_durations_go_by_one_clock():
    (_, first), (_, second) = on_ranks(
        2, train, Net, batches(range(9)), batches([1]), max_time="1s", val_check_interval="0.1s"
    )
    assert (first.steps, first.reason, first.metrics) == (second.steps, "max_time", second.metrics)


def thaw(run):
    run.task.net[0].requires_grad_(True)


def frozen_at_first():
    task = Net()
    task.net[0].requires_grad_(False)
    return task


def test_parameters_may_thaw_in_mid_run():
    settings = {"optimizer": SGD, "max_epochs": 1, "callbacks": [At(2, thaw)]}
    expected, _ = train(frozen_at_first, UNEQUAL, accumulate_grad_batches=2, **settings)
    assert_same(on_ranks(2, train, frozen_at_first, UNEQUAL, **settings)[1][0], expected, 1e-6)


def test_fp16_agrees_with_one_process_though_one_idles():
    settings = {"optimizer": SGD, "max_epochs": 4, "precision": "fp16"}
    expected, _ = train(Net, batches(range(100, 106), 2), **settings)
    assert_same(on_ranks(2, train, Net, functools.partial(own_batches, (0, 3)), **settings)[0][0], expected, 1e-6)


def test_an_engine_launches_nothing_itself():
    with pytest.raises(xt.ConfigError, match="torchrun --nproc-per-node=2"):
        engine(accel=xt.accel.Cpu(processes=2))


def fails_then_lives(device):
    def fail(run):
        raise KeyError("only here")

    try:
        engine(accel=device, max_epochs=1, timeout="10m", callbacks=[At(2, fail, rank=1)]).fit(
            Net(), batches(range(20))
        )
    except Exception as error:
        kept = error  # As a notebook does, which keeps all of the run's frames alive.
    return type(kept).__name__, engine(accel=device, max_epochs=1).fit(Net(), batches(range(4))).steps


@pytest.mark.parametrize(
    ("device", "world"), [("cpu", 2), ("cpu", 4), pytest.param("xla_cpu", 2, marks=pytest.mark.xla)]
)
def test_a_caught_failure_frees_the_others_and_the_next_run_works(device, world):
    expected = [("KeyError" if rank == 1 else "PeerError", 4 // world) for rank in range(world)]
    assert Ranks(world, fails_then_lives, device).outcomes(90) == expected


def with_a_logger_on_rank_0(folder):
    engine()
    logger = xt.Callback()
    logger.on_eval_start = lambda run: None
    return train(
        Net, UNEQUAL, UNEQUAL, max_epochs=1, run_dir=folder, timeout="20s", callbacks=[] if place()[0] else [logger]
    )[1].steps


def test_a_callback_on_one_rank_alone_upsets_nothing(tmp_path):
    assert on_ranks(2, with_a_logger_on_rank_0, tmp_path) == [6, 6]


def _collections_in_a_fork_that_see_the_parents_objects():
    engine(max_steps=1).fit(Net(), batches(range(4)))
    parent, frozen, early = os.getpid(), gc.get_freeze_count(), []
    gc.callbacks.append(lambda *_: early.append(os.getpid() != parent and gc.get_freeze_count() <= frozen))
    gc.set_threshold(1)
    child = os.fork()
    if not child:
        os._exit(any(early) or not gc.isenabled())
    return os.waitpid(child, 0)[1], gc.isenabled()


def test_a_worker_never_collects_an_ended_runs_group_which_would_hang_it():
    assert on_ranks(2, _collections_in_a_fork_that_see_the_parents_objects) == [(0, True)] * 2
