"""A run that could save nothing is refused at its start, and one whose saves keep failing stops."""

import contextlib
import errno
import functools
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import optim

import xltrain as xt
from tests.engine.test_faults import limit_files
from tests.ranks import Ranks
from tests.support import At, Net, Records, batches, engine, quietly, saved, summary
from xltrain.callbacks import EMA, Checkpoint
from xltrain.checkpoint import retention

DATA = batches(range(4), 2)
OPTIMIZERS = [
    *(optim.SGD, optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.Adamax),
    *(optim.Adadelta, optim.Adagrad, optim.Rprop, optim.RMSprop, optim.ASGD),
    functools.partial(optim.SGD, momentum=0.9),
    functools.partial(optim.Adam, amsgrad=True),
    functools.partial(optim.RMSprop, momentum=0.9, centered=True),
]


@contextlib.contextmanager
def disk(free, total=10**12):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=total, used=total - free, free=free))
        yield


def train(folder, optimizer=optim.AdamW, ema=False, frozen=False, save_frozen=True, epochs=1, **more):
    task = Net(width=20_000)
    task.tied = task.net[0].weight
    task.net[0].requires_grad_(not frozen)
    callbacks = [Checkpoint(save_frozen=save_frozen), *[EMA(0.9)] * ema, *more.pop("callbacks", [])]
    optimizer = functools.partial(optimizer, lr=1e-5)
    run = engine(run_dir=folder, optimizer=optimizer, max_epochs=epochs, callbacks=callbacks, **more)
    return run.fit(task, DATA, resume="auto")


def size_of_last(folder):
    files = [*folder.glob("checkpoints/last.pt"), *folder.glob("checkpoints/last/*")]
    return sum(file.stat().st_size for file in files)


def assert_the_limit_is_one_checkpoint(folder, **options):
    train(folder / "measured", **options)
    size = size_of_last(folder / "measured")
    with disk(size):
        assert train(folder / "fits", **options).status == "completed"
    never = At(1, lambda run: pytest.fail("it has trained"))
    with disk(int(0.85 * size)), pytest.raises(xt.ConfigError, match=r"takes at least .*B, but the disk .*B free"):
        train(folder / "full", callbacks=[never], **options)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_state_that_the_first_step_makes_is_counted(optimizer, tmp_path):
    assert_the_limit_is_one_checkpoint(tmp_path, optimizer=optimizer)


@settings(max_examples=8)
@given(ema=st.booleans(), frozen=st.booleans(), save_frozen=st.booleans())
def test_the_limit_follows_what_is_saved(tmp_path_factory, ema, frozen, save_frozen):
    assert_the_limit_is_one_checkpoint(tmp_path_factory.mktemp("disk"), ema=ema, frozen=frozen, save_frozen=save_frozen)


def test_the_limit_holds_for_format_2_and_on_each_device(accel, tmp_path):
    assert_the_limit_is_one_checkpoint(tmp_path, parallel="fsdp", accel=accel, ema=True)


def test_an_optimizer_with_less_state_than_its_base_class_is_not_refused(tmp_path):
    class Stateless(optim.AdamW):
        def step(self, closure=None):
            pass

    train(tmp_path / "measured", Stateless)
    with disk(size_of_last(tmp_path / "measured")):
        assert train(tmp_path / "fits", Stateless).steps == 2


def test_the_smallest_run_has_a_limit_too(tmp_path):
    class One(xt.Task):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def step(self, batch):
            return self.weight.sum()

    def fit(name):
        return engine(run_dir=tmp_path / name, optimizer=optim.SGD, max_steps=1).fit(One(), DATA)

    fit("measured")
    with disk(size_of_last(tmp_path / "measured")):
        assert fit("fits").steps == 1
    with disk(10_000), pytest.raises(xt.ConfigError, match="10.0 kB free"):
        fit("full")


def test_a_resumed_run_needs_room_only_if_it_trains(tmp_path):
    train(tmp_path)
    with disk(1000):
        with pytest.raises(xt.ConfigError, match="1.0 kB free"):
            train(tmp_path, epochs=2)
        assert train(tmp_path).steps == saved(tmp_path)["step"] == 2
        shutil.copy(tmp_path / "checkpoints/last.pt", tmp_path / "checkpoints/.last.pt.partial")  # A killed save.
        assert train(tmp_path, epochs=2).steps == 4


def test_a_run_that_saves_little_or_nothing_is_not_refused(tmp_path):
    class Own(Checkpoint):
        def on_save(self, run, snapshot):
            pass

    with disk(1000):
        assert engine(run_dir=tmp_path / "a", fast_dev_run=True).fit(Net(), DATA).steps == 1
        assert engine(run_dir=tmp_path / "b", max_steps=1, callbacks=[Own()]).fit(Net(), DATA).steps == 1
    with disk(0, total=0):
        assert train(tmp_path / "c").steps == 2


@pytest.mark.parametrize("code", [errno.EDQUOT, errno.EROFS])
def test_a_folder_that_takes_no_write_is_refused(code, tmp_path, monkeypatch):
    def refuse(descriptor):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", refuse)
    task = Records()
    with quietly(), pytest.raises(xt.ConfigError, match=os.strerror(code)):
        engine(run_dir=tmp_path, max_epochs=1).fit(task, DATA)
    assert task.seen == []


def under_a_file_size_limit(folder, parallel):
    limit_files(100_000, None)
    train(folder, parallel=parallel)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["replicate", "fsdp"])
def test_all_processes_are_refused(parallel, tmp_path):
    for failure in Ranks(2, under_a_file_size_limit, tmp_path, parallel).outcomes():
        assert failure.kind == "ConfigError" and "ulimit -f" in failure.text
    assert summary(tmp_path)["steps"] == 0


@pytest.fixture
def failing_saves(monkeypatch):
    """Saves fail while the list that this gives has an item."""
    failing, save = [], torch.save

    def failing_save(*args):
        if failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(*args)

    monkeypatch.setattr(torch, "save", failing_save)
    return failing


@pytest.mark.parametrize("background", [False, True])
def test_a_run_stops_once_its_saves_have_failed_for_an_hour(background, tmp_path, monkeypatch, failing_saves):
    class TenMinutesAStep(Checkpoint):
        def on_save(self, run, snapshot):
            monkeypatch.setattr(retention, "monotonic", lambda step=run.step: 600 * step)
            failing_saves[:] = [True] * (2 <= run.step <= 6 or run.step >= 8)
            writing = super().on_save(run, snapshot)
            return writing and writing.result()

    if background:
        monkeypatch.setattr(retention, "_BACKGROUND_BYTES", 0)
    with quietly(), pytest.raises(xt.CheckpointError, match="No space left .* for over an hour"):
        engine(run_dir=tmp_path, max_epochs=99, callbacks=[TenMinutesAStep()]).fit(Net(), DATA[:1])
    assert (saved(tmp_path)["step"], summary(tmp_path)["steps"], summary(tmp_path)["status"]) == (7, 14, "failed")


def test_a_saved_best_does_not_hide_that_the_last_is_missing(tmp_path, failing_saves):
    class Frees(xt.Callback):
        def on_eval_start(self, run):
            failing_saves.clear()

    callbacks = [At(1, failing_saves.append), Frees()]
    with quietly(), pytest.raises(xt.CheckpointError, match="No space left"):
        engine(run_dir=tmp_path, max_steps=1, callbacks=callbacks).fit(Net(), DATA, DATA)
    assert saved(tmp_path, "best")["step"] == 1
