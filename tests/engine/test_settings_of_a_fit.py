"""When a fit validates, clipping by value, deterministic kernels, and the callbacks that a task brings."""

import functools
import os

import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

import xltrain as xt
from tests.ranks import on_ranks
from tests.support import SGD, At, Net, Replay, Validations, assert_same, batches, engine, weights
from xltrain.callbacks import EarlyStopping

DATA = batches(range(8), 2)


@pytest.mark.parametrize(
    ("train", "interval", "steps"),
    [(DATA, 1.0, [8, 16, 20]), (Replay(DATA), 1.0, [8, 16, 20]), (DATA, 0.5, [6, 8, 14, 16, 20])],
)
def test_every_nth_epoch_and_the_final_weights_are_validated(train, interval, steps):
    seen = Validations()
    engine(max_epochs=5, check_val_every_n_epoch=2, val_check_interval=interval, callbacks=[seen]).fit(
        Net(), train, DATA
    )
    assert seen.steps == steps


@pytest.mark.parametrize(
    "settings",
    [
        {"check_val_every_n_epoch": 0},
        {"check_val_every_n_epoch": 2, "val_check_interval": 3},
        {"check_val_every_n_epoch": 2, "val_check_interval": "1m"},
        {"gradient_clip_algorithm": "values"},
        {"gradient_clip_algorithm": "value"},
        {"deterministic": "yes"},
    ],
)
def test_settings_that_make_no_sense_are_refused(settings):
    with pytest.raises(xt.ConfigError, match=next(iter(settings))):
        engine(**settings)


class Flat(Net):
    def eval_step(self, batch):
        return torch.ones(())


def test_plateaus_and_patience_count_validations_across_a_resume(tmp_path):
    def fit(folder, epochs):
        plateau = xt.Schedule(functools.partial(ReduceLROnPlateau, patience=0), "eval")
        settings = {"optimizer": SGD, "scheduler": plateau, "callbacks": [EarlyStopping(patience=3)]}
        run = engine(max_epochs=epochs, check_val_every_n_epoch=2, run_dir=tmp_path / folder, **settings)
        return run.fit(task := Flat(), DATA, DATA, resume="auto"), task

    whole, unbroken = fit("whole", 20)
    assert (whole.reason, len(whole.epochs)) == ("early_stopping", 8)
    assert whole.metrics["train/lr"] == pytest.approx(0.001)
    fit("parts", 3)
    result, resumed = fit("parts", 20)
    assert result.steps == whole.steps
    assert_same(resumed, unbroken)


@pytest.mark.parametrize(("interval", "steps"), [(None, [3]), (1.0, [3, 4])])
def test_a_validation_can_be_requested(interval, steps):
    seen, asks = Validations(), At(3, xt.Run.request_validation)
    engine(max_epochs=1, val_check_interval=interval, callbacks=[asks, seen]).fit(Net(), DATA, DATA)
    assert seen.steps == steps
    with pytest.raises(xt.ConfigError, match="validation data"):
        engine(max_epochs=1, callbacks=[asks]).fit(Net(), DATA)


def test_a_tasks_own_callback_is_saved_and_may_save_without_a_folder(tmp_path):
    class Counts(xt.Callback):
        needs_run_dir, steps, saved = False, 0, None

        def on_step_end(self, run):
            self.steps += run.settings.accumulate_grad_batches

        def on_save(self, run, snapshot):
            self.saved = snapshot.state["step"]

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    class Brings(Net):
        def callbacks(self, run):
            self.counts = Counts()
            return [self.counts]

    for epochs in (1, 2):
        engine(max_epochs=epochs, run_dir=tmp_path).fit(task := Brings(), DATA, resume="auto")
    assert task.counts.steps == 8
    engine(max_epochs=1).fit(task, DATA)
    assert task.counts.saved == 4


class Gentle(Net):
    def loss(self, ids):
        return super().loss(ids) / 8  # So that fp16's first loss scale overflows nothing.


def clipped(**settings):
    run = engine(max_epochs=1, optimizer=SGD, gradient_clip_val=0.005, gradient_clip_algorithm="value", **settings)
    run.fit(task := Gentle(), batches(range(64), 8))
    xt.Fsdp.gather(task)
    return weights(task)


def clipped_by_torch():
    optimizer = SGD((task := Gentle()).parameters())
    for batch in batches(range(64), 16):
        optimizer.zero_grad()
        task.loss(batch).backward()
        torch.nn.utils.clip_grad_value_(task.parameters(), 0.005)
        optimizer.step()
    return task


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({}, 1e-6),
        ({"precision": "fp16"}, 5e-5),
        pytest.param({"accel": "xla_cpu", "deterministic": True}, 1e-5, marks=pytest.mark.xla),
        pytest.param({"accel": "xla_cpu", "parallel": "fsdp", "capture": True}, 1e-5, marks=pytest.mark.xla),
    ],
)
def test_clipping_by_value_is_torchs(settings, tolerance):
    assert_same(clipped(accumulate_grad_batches=2, **settings), clipped_by_torch(), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["replicate", "fsdp"])
def test_clipping_by_value_follows_the_all_reduce(parallel):
    assert_same(on_ranks(2, clipped, parallel=parallel)[1], clipped_by_torch(), 1e-6)


def switches():
    algorithms = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    cudnn = torch.backends.cudnn
    return *algorithms, cudnn.deterministic, cudnn.benchmark, os.environ.get("CUBLAS_WORKSPACE_CONFIG")


@pytest.mark.slow
def test_deterministic_kernels_hold_for_the_run_alone(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    before, during = switches(), []
    looks = At(1, lambda run: during.append(switches()))
    engine(max_steps=1, deterministic="warn", callbacks=[looks]).fit(Net(), DATA)
    puts = At(1, lambda run: torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2)))
    with pytest.raises(RuntimeError, match="deterministic"):
        engine(max_steps=1, deterministic=True, callbacks=[looks, puts]).fit(Net(), DATA)
    assert during == [(True, warns, True, False, ":4096:8") for warns in (True, False)] and switches() == before
