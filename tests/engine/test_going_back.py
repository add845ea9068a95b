"""Checkpoints that are kept for good, and what starts from one: a skip over batches, or a cooldown."""

import functools
import random

import pytest
import torch
from torch.utils.data import DataLoader

import xltrain as xt
from tests.ranks import on_ranks
from tests.support import At, Net, Records, Replay, assert_same, batches, engine, plain_loop, saved
from xltrain.callbacks import Checkpoint


def kept(folder):
    return sorted(int(path.stem.removeprefix("kept-")) for path in (folder / "checkpoints").glob("kept-*"))


def test_kept_checkpoints_stay_here_and_in_the_remote_copy(tmp_path):
    run, copy, data = tmp_path / "run", tmp_path / "copy", batches(range(20))
    settings = {"run_dir": run, "remote": f"file://{copy}"}
    engine(max_steps=7, callbacks=[Checkpoint(keep=1, keep_every=2)], **settings).fit(Net(), data)
    assert kept(run) == kept(copy) == [2, 4, 6]
    assert_same(
        saved(copy, "kept-000000002")["model"], plain_loop(data[:2], functools.partial(torch.optim.AdamW)), 1e-6
    )
    engine(max_steps=9, callbacks=[Checkpoint(every=1, keep=1)], **settings).fit(
        Net(), data, resume=run / "checkpoints/kept-000000004.pt"
    )
    assert kept(run) == kept(copy) == [2, 4]
    assert (run / "previous/1/kept-000000006.pt").exists()


class Killed(Exception):
    pass


def kill(run):
    raise Killed


def ids(folder, steps, data=None, callbacks=(), engine_settings=None, **arguments):
    task, callbacks = Records(), [Checkpoint(keep_every=2), *callbacks]
    fit = engine(max_steps=steps, run_dir=folder, callbacks=callbacks, **(engine_settings or {})).fit
    fit(task, data or batches(range(40)), **arguments)
    return task.ids


@pytest.mark.parametrize("again", [None, 3])
def test_batches_are_passed_over_once(tmp_path, again):
    ids(tmp_path, 4)
    with pytest.raises(Killed):  # Before any checkpoint has the skip.
        ids(tmp_path, 9, callbacks=[At(3, kill)], resume=tmp_path / "checkpoints/kept-000000002.pt", skip_batches=3)
    assert ids(tmp_path, 4, resume="auto", skip_batches=again) == [5, 6]
    assert ids(tmp_path, 6, resume="auto", skip_batches=again) == [7, 8]
    assert ids(tmp_path, 7, resume=tmp_path / "checkpoints/kept-000000006.pt", skip_batches=3) == [12]
    assert ids(tmp_path, 3, resume=tmp_path / "checkpoints/kept-000000002.pt") == [2]


@pytest.mark.parametrize("seed", range(6))
def test_a_skip_leaves_the_rest_of_the_unbroken_run(tmp_path, seed):
    draw = random.Random(seed)
    skip, size = draw.randint(1, 12), draw.choice([1, 2])
    source = Replay(batches(range(10))) if seed % 2 else DataLoader(range(10), shuffle=True)
    epoch = [None, None, xt.Length(), xt.Steps(3), xt.Steps(4), xt.Exhaust()][seed]
    settings = {"accumulate_grad_batches": size, "epoch": epoch}
    run = functools.partial(ids, data=xt.Data(source, read_ahead=draw.choice([0, 32])), engine_settings=settings)
    whole = Records()
    engine(max_steps=8 + skip, **settings).fit(whole, source)
    seen = run(tmp_path, 2) + run(tmp_path, 4, resume="auto", skip_batches=skip) + run(tmp_path, 8, resume="auto")
    assert seen == whole.ids[: 2 * size] + whole.ids[(2 + skip) * size :]


def test_a_skip_shortens_a_budget_of_epochs(tmp_path):
    ids(tmp_path, 2, batches(range(5)))
    task = Records()
    engine(max_epochs=3, run_dir=tmp_path).fit(task, batches(range(5)), resume="auto", skip_batches=4)
    assert task.ids == [1, 2, 3, 4, 0, 1, 2, 3, 4]
    assert task.run.total_steps == task.run.step == 11


def test_a_skip_past_an_epochs_end_leaves_the_kept_checkpoint_alone(tmp_path):
    run, start = functools.partial(ids, tmp_path, 4, batches(range(5))), tmp_path / "checkpoints/kept-000000002.pt"
    run()
    assert run(resume=start, skip_batches=4) == [1, 2]
    assert run(resume=start) == [2, 3]


def test_a_skip_that_outlasts_the_budget_says_so(tmp_path):
    ids(tmp_path, 2, batches(range(5)))
    with pytest.warns(xt.errors.XltrainWarning, match="12 batches left to pass over"):
        engine(max_epochs=2, run_dir=tmp_path).fit(Records(), batches(range(5)), resume="auto", skip_batches=20)


def test_a_skip_needs_a_checkpoint(tmp_path):
    with pytest.raises(xt.ConfigError, match="resume=CHECKPOINT"):
        ids(tmp_path, 2, resume="auto", skip_batches=1)


def _sharded(folder):
    run = functools.partial(ids, folder, engine_settings={"parallel": "fsdp", "remote": f"file://{folder}-copy"})
    run(8)
    return run(4, resume=folder / "checkpoints/kept-000000002", skip_batches=3) + run(5, resume="auto", skip_batches=3)


@pytest.mark.slow
def test_under_fsdp(tmp_path):
    assert on_ranks(2, _sharded, tmp_path / "run") == [[10, 12, 14], [11, 13, 15]]
    assert (tmp_path / "run/previous/1/best").exists()
    assert kept(tmp_path / "run") == kept(tmp_path / "run-copy") == [2, 4]


def test_a_branch_does_not_take_a_later_best(tmp_path):
    engine(max_steps=6, run_dir=tmp_path / "a", callbacks=[Checkpoint(keep_every=2)]).fit(
        Net(), [torch.arange(4)], [torch.arange(4)]
    )
    result = engine(max_steps=3, run_dir=tmp_path / "b").fit(
        Net(), [torch.arange(4)], [torch.arange(4)], resume=tmp_path / "a/checkpoints/kept-000000002.pt"
    )
    assert saved(tmp_path / "a", "best")["step"] == 6
    assert result.best["step"] == 3


@pytest.mark.parametrize("keep_best", [1, 9])
def test_going_back_abandons_a_later_best(tmp_path, keep_best):
    run, copy, data = tmp_path / "run", tmp_path / "copy", [torch.arange(4)]
    for steps, resume in (6, None), (3, run / "checkpoints/kept-000000002.pt"):
        callbacks = [Checkpoint(keep_every=2, keep_best=keep_best)]
        fit = engine(max_steps=steps, run_dir=run, remote=f"file://{copy}", callbacks=callbacks).fit
        result = fit(Net(), data, data, resume=resume)
    assert result.best["step"] == saved(run, "best")["step"] == saved(copy, "best")["step"] == 3
    assert torch.load(run / "previous/1/best.pt")["step"] == 6
    for folder in run, copy:
        assert len(list(folder.glob("checkpoints/top-*"))) == (3 if keep_best > 1 else 0)


@pytest.mark.parametrize("decay", [{"decay_steps": 4}, {"decay_start": 2}])
def test_wsd_takes_its_decay_in_steps(decay):
    schedule = xt.schedules.wsd(torch.optim.SGD(Net().parameters(), lr=1.0), 6, **decay)
    assert list(map(schedule.lr_lambdas[0], range(7))) == [1, 1, 1, 0.75, 0.5, 0.25, 0]


def test_a_decay_cannot_start_within_the_warm_up():
    with pytest.raises(xt.ConfigError, match="within the warm-up of 3 steps"):
        xt.schedules.wsd(torch.optim.SGD(Net().parameters(), lr=1.0), 6, warmup_steps=3, decay_start=2)
