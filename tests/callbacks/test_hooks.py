import copy
import io
import os
import sys
import threading

import pytest
import torch
from torch.utils.data import DataLoader

import xltrain as xt
from tests.epochs.test_policies import Varying
from tests.support import (
    SGD,
    At,
    Ids,
    IdStream,
    Net,
    Validations,
    assert_same,
    batches,
    curves,
    engine,
    logged,
    saved,
    summary,
    weights,
)
from xltrain.callbacks import EMA, Checkpoint, EarlyStopping, Profiler, progress


class Notes(xt.Callback):
    def __init__(self, calls, name=""):
        for hook in (each for each in vars(xt.Callback) if each.startswith("on_") and each != "on_save"):
            setattr(
                self,
                hook,
                lambda run, *args, hook=hook: calls.append((name + hook[3:], run.step, run.epoch, run.stage)),
            )


def test_hooks_come_in_order(accel):
    calls = []
    engine(accel=accel, max_epochs=1, callbacks=[Notes(calls)]).fit(Net(), batches([1, 2]), batches([1]))
    assert calls == [
        ("start", 0, 0, "train"), ("epoch_start", 0, 0, "train"),
        ("gradients", 0, 0, "train"),
        ("before_update", 0, 0, "train"), ("update", 0, 0, "train"), ("batch_end", 1, 0, "train"),
        ("step_end", 1, 0, "train"),
        ("gradients", 1, 0, "train"),
        ("before_update", 1, 0, "train"), ("update", 1, 0, "train"), ("batch_end", 2, 0, "train"),
        ("step_end", 2, 0, "train"),
        ("log", 2, 0, "train"),
        ("eval_start", 2, 0, "val"), ("batch_end", 2, 0, "val"), ("eval_end", 2, 0, "val"),
        ("epoch_end", 2, 1, "train"), ("end", 2, 1, "train"),
    ]  # fmt: skip


def test_callbacks_go_in_list_order_and_saving_follows_them(tmp_path):
    class Marks(xt.Callback):
        def on_epoch_end(self, run, ended_by):
            run.task.net[0].bias.data.fill_(7)
            run.log("marks", 1)

    calls = []
    engine(
        max_steps=1, run_dir=tmp_path, callbacks=[Checkpoint(), Notes(calls, "a "), Notes(calls, "b "), Marks()]
    ).fit(Net(), batches([1]))
    assert [name[0] for name, *_ in calls] == ["a", "b"] * (len(calls) // 2)
    assert saved(tmp_path)["model"]["net.0.bias"].eq(7).all() and logged(tmp_path)[-1] == {
        "step": 1,
        "epoch": 1,
        "marks": 1,
    }


def test_every_on_end_is_called_with_the_error():
    errors, error = [], KeyError("mine")

    class Ends(xt.Callback):
        def on_end(self, run, error):
            errors.append(error)

    def fail(run):
        raise error

    with pytest.raises(KeyError):
        engine(max_epochs=1, callbacks=[Ends(), At(1, fail), Ends()]).fit(Net(), batches([1]))
    assert errors == [error, error]


class Scripted(Net):
    def __init__(self, *losses):
        super().__init__()
        self.losses = losses

    def eval_step(self, batch):
        return xt.Out(torch.tensor(self.losses[self.run.step - 1]), metrics={"score": self.run.step % 3})


def scripted(*losses, **settings):
    task = Scripted(*losses)
    return engine(max_epochs=len(losses), num_sanity_val_steps=0, **settings).fit(
        task, batches([1]), batches([1]), resume="auto" if "run_dir" in settings else None
    )


def test_early_stopping_counts_validations_and_stays_stopped(accel, tmp_path):
    losses = (3.0, 2.0, 2.5, 1.0, 1.0, float("nan"), 4.0, 0.1, 5.0)
    for patience, steps, reason in ((2, 6, "early_stopping"), (2, 6, "early_stopping"), (4, 9, "max_epochs")):
        result = scripted(*losses, accel=accel, run_dir=tmp_path, callbacks=[EarlyStopping(patience=patience)])
        assert (result.status, result.steps, result.reason) == ("completed", steps, reason)


def test_checkpoint_keeps_the_best_and_the_most_recent(tmp_path):
    scripted(3.0, 1.0, 2.0, 4.0, run_dir=tmp_path / "a")
    names = sorted(path.name for path in (tmp_path / "a" / "checkpoints").iterdir())
    assert names == ["best.pt", "last.pt", "step-000000003.pt", "step-000000004.pt"]
    scripted(3.0, 1.0, 2.0, 4.0, 1.5, run_dir=tmp_path / "a")
    assert (saved(tmp_path / "a", "best")["step"], saved(tmp_path / "a")["step"]) == (2, 5)
    scripted(*[1.0] * 7, run_dir=tmp_path / "b", callbacks=[Checkpoint(monitor="val/score", mode="max", keep=1)])
    assert saved(tmp_path / "b", "best")["step"] == 2 and len(list((tmp_path / "b" / "checkpoints").iterdir())) == 3


@pytest.mark.parametrize(("every", "steps"), [(4, [4, 8, 10]), ("0.001ms", [*range(1, 11)]), (None, [10])])
def test_checkpoints_come_by_steps_and_by_time(tmp_path, every, steps):
    engine(max_epochs=1, run_dir=tmp_path, callbacks=[Checkpoint(every, keep=99)]).fit(Net(), batches(range(10)))
    assert sorted(int(path.stem[5:]) for path in tmp_path.glob("checkpoints/step-*")) == steps


def test_an_endless_epoch_is_saved_every_15_minutes(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("xltrain.callbacks.checkpoint.monotonic", lambda: clock[0])
    tick = At(range(99), lambda run: clock.__setitem__(0, run.step * 300.0))
    engine(max_steps=7, run_dir=tmp_path, callbacks=[tick, Checkpoint(keep=99)]).fit(Net(), DataLoader(IdStream(99)))
    assert sorted(int(path.stem[5:]) for path in tmp_path.glob("checkpoints/step-*")) == [3, 6, 7]


def test_a_large_model_is_written_in_the_background_as_it_was(tmp_path):
    task, states = Net(), {}
    task.register_buffer("large", torch.zeros(5_000_000))
    note = At(range(9), lambda run: states.update({run.step: weights(run.task)}))
    engine(max_epochs=1, run_dir=tmp_path, callbacks=[note, Checkpoint(1, keep=3)]).fit(task, batches(range(3)))
    for step in (1, 2, 3):
        assert_same(saved(tmp_path, f"step-{step:09}")["model"], states[step])


def test_without_validation_best_means_last(tmp_path, capsys):
    engine(max_epochs=3, run_dir=tmp_path).fit(Net(), batches([1]))
    assert saved(tmp_path, "best")["step"] == 3 and "best means last" in capsys.readouterr().out


@pytest.mark.parametrize("kind", [Checkpoint, EarlyStopping])
def test_a_monitor_that_does_not_exist_fails_at_the_first_validation(kind, tmp_path):
    with pytest.raises(xt.ConfigError, match=r"'val/scor'.*Try monitor='val/score'"):
        scripted(1.0, 2.0, run_dir=tmp_path, callbacks=[kind(monitor="val/scor", mode="min")])
    assert summary(tmp_path)["steps"] == 1


def test_ema_weights_are_validated_and_are_the_best(accel, tmp_path):
    history, validations, task = [weights(Net())], Validations(), Net()
    callbacks = [EMA(0.6), At(range(9), lambda run: history.append(weights(run.task))), validations]
    engine(accel=accel, optimizer=SGD, max_epochs=1, run_dir=tmp_path, callbacks=callbacks).fit(
        task, batches(range(32), 8), batches([1])
    )
    average = history[0]
    for state in history[1:]:
        average = {name: 0.6 * average[name] + 0.4 * state[name] for name in state}
    averaged = Net()
    averaged.load_state_dict(average)
    assert validations.metrics[0]["val/loss"] == pytest.approx(averaged.loss(torch.tensor([1])).item(), abs=1e-6)
    assert_same(saved(tmp_path, "best")["model"], average, 1e-6)
    assert_same(saved(tmp_path)["model"], history[-1])
    assert_same(task, history[-1])
    engine(accel=accel, optimizer=SGD, max_epochs=1, callbacks=[EMA(0.6)]).fit(
        again := Net(), batches(range(32), 8), resume=tmp_path / "checkpoints" / "best.pt"
    )
    assert_same(again, history[-1])


def test_the_run_folder_holds_the_summary_the_lines_and_the_curves(accel, tmp_path):
    result = engine(accel=accel, epoch=xt.Steps(2), max_epochs=2, run_dir=tmp_path).fit(
        Net(), DataLoader(Ids(24), 8), batches([1])
    )
    assert summary(tmp_path) == vars(result) and result.metrics.keys() == {
        "train/loss",
        "train/lr",
        "train/grad_norm",
        "train/grad_norm_max",
        "val/loss",
    }
    found = curves(tmp_path)
    for name in result.metrics:
        assert found[name] == [(row["step"], pytest.approx(row[name])) for row in logged(tmp_path) if name in row]
    assert found["epoch/steps"] == [(2, 2), (4, 2)] and found["val/loss"][1][0] == 4
    assert {"perf/samples_per_second", "perf/data_wait_share", "perf/peak_memory_mb"} <= found.keys()
    assert ("perf/compiles" in found) == (accel == "xla_cpu")


def test_without_a_folder_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    engine(max_epochs=1, callbacks=[At(1, lambda run: run.writer.add_scalar("x", 1, 1))]).fit(
        Net(), batches([1]), batches([1])
    )
    assert list(tmp_path.iterdir()) == []


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_the_bar_has_a_total_and_the_time_left_from_the_second_epoch(monkeypatch):
    monkeypatch.setattr(sys, "stdout", screen := Terminal())
    monkeypatch.setattr(progress, "_BAR_SECONDS", 0)
    engine(max_epochs=3, progress=True).fit(Net(), Varying(10, 13, 7))
    frames = screen.getvalue().split("\r")
    assert any("epoch 1/3: 5 steps," in frame and "left" not in frame for frame in frames)
    for place in ("epoch 2/3: [##########..........] 5/10", "epoch 3/3: [#######.............] 5/13"):
        assert any(place in frame and "left" in frame for frame in frames)
    assert any("epoch 2/3: 12 steps" in frame for frame in frames)


def test_off_a_terminal_progress_is_plain_lines(capsys):
    engine(max_epochs=2, progress=True).fit(Net(), batches([1, 2]), batches([1]))
    out = capsys.readouterr().out
    assert "\r" not in out and [line.split(":")[0] for line in out.splitlines()] == [
        "device",
        "data",
        "epoch",
        "parameters",
        "epoch 1/2",
        "epoch 2/2",
    ]


def test_the_profiler_writes_a_trace(tmp_path):
    engine(max_epochs=1, run_dir=tmp_path, callbacks=[Profiler(1, 1, 2)]).fit(Net(), batches(range(6)))
    (trace,) = tmp_path.glob("tensorboard/profile/*.json")
    assert "aten::linear" in trace.read_text()


def test_a_callback_may_copy_the_task_and_evaluate_in_mid_run(tmp_path):
    found = []
    run = engine(
        max_epochs=1,
        run_dir=tmp_path,
        callbacks=[At(1, lambda now: found.extend([copy.deepcopy(now.task), run.evaluate(now.task, batches([1]))]))],
    )
    task, plain = Net(dropout=0.5), Net(dropout=0.5)
    run.fit(task, batches(range(4)))
    engine(max_epochs=1).fit(plain, batches(range(4)))
    assert found[1] == engine().evaluate(found[0], batches([1])) and saved(tmp_path)["step"] == 4
    assert_same(task, plain)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts open files through /proc")
def test_a_run_leaves_no_thread_process_or_file_open(tmp_path):
    import multiprocessing

    from tests.ranks import wait_for

    def held():
        return threading.active_count(), len(multiprocessing.active_children()), len(os.listdir("/proc/self/fd"))

    def fit(name):
        train, val = (
            DataLoader(IdStream(30), 4, num_workers=2),
            DataLoader(Ids(9), 2, num_workers=1, persistent_workers=True),
        )
        engine(epoch=xt.Steps(3), max_epochs=4, limit_val_batches=3, run_dir=tmp_path / name).fit(Net(), train, val)

    fit("first")
    before = held()
    fit("second")
    wait_for(lambda: all(now <= then for now, then in zip(held(), before, strict=True)), 20)


@pytest.mark.parametrize("name", ["bleu", "val/bleu"])
def test_a_monitor_may_be_logged_by_an_earlier_callback(tmp_path, name):
    class Scores(xt.Callback):
        _store = {}

        def on_eval_end(self, run, metrics):
            run.log(name, (1, 9, 2, 3)[run.epoch])

    scripted(*[1.0] * 4, run_dir=tmp_path, callbacks=[Scores(), Checkpoint(monitor=name, mode="max")])
    assert saved(tmp_path, "best")["step"] == 2


def test_ema_and_saving_cope_with_wrapped_modules_and_sparse_buffers(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    task = Net()
    task.net[0] = checkpoint_wrapper(task.net[0])
    task.register_buffer("graph", torch.eye(3).to_sparse())
    engine(max_epochs=1, run_dir=tmp_path, callbacks=[EMA(0.0)]).fit(task, batches([1, 2]), batches([1]))
    assert_same(saved(tmp_path, "best")["model"], task, 1e-7)
