"""What a user's callback can do."""

import functools
import inspect
import math
import re
from pathlib import Path

import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

import xltrain as xt
from tests.callbacks.test_hooks import scripted
from tests.engine.test_processes import own_batches
from tests.ranks import on_ranks
from tests.support import SGD, At, Net, Validations, assert_same, batches, curves, engine, saved, told, weights
from xltrain.callbacks import EMA, Checkpoint, EarlyStopping, TensorBoard

DATA = batches(range(32), 8)


class Scores(xt.Callback):
    def on_eval_end(self, run, metrics):
        run.log("val/bleu", (1, 9, 2, 3, 4)[run.epoch])


@pytest.mark.parametrize("order", [list, lambda callbacks: callbacks[::-1]])
def test_monitors_see_what_any_callback_logs(order, tmp_path):
    monitors = [Checkpoint(monitor="val/bleu", mode="max"), EarlyStopping("val/bleu", 2, "max")]
    plateau = xt.Schedule(functools.partial(ReduceLROnPlateau, mode="max", patience=0), "eval", "val/bleu")
    callbacks = order([*monitors, Scores()])
    result = scripted(*[1.0] * 5, run_dir=tmp_path, callbacks=callbacks, scheduler=plateau, optimizer=SGD)
    assert (saved(tmp_path, "best")["step"], result.steps, result.reason) == (2, 4, "early_stopping")
    assert result.metrics["train/lr"] == pytest.approx(0.01)


class Halves(xt.Callback):
    """Validates half the sum of the biases so far, with the public hooks alone."""

    def on_start(self, run):
        self.total, self.calls = torch.zeros(8), []

    def on_update(self, run):
        self.total += run.task.net[0].bias.detach()

    def evaluation_weights(self):
        return {"net.0.bias": self.total / 2}

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]
        self.calls.append("load")

    def on_resume(self, run):
        self.calls.append((run.step, run.resumed_from.name, torch.rand(()).item() < 1))

    def on_save(self, run, snapshot):
        torch.save(xt.checkpoint.with_evaluation_weights(snapshot.state), run.run_dir / "mine.pt")


def test_a_users_callback_averages_saves_and_resumes(tmp_path):
    biases = []
    engine(max_epochs=2, callbacks=[At(range(9), lambda run: biases.append(weights(run.task)["net.0.bias"]))]).fit(
        whole := Net(dropout=0.5), DATA
    )
    for epochs in (1, 2):
        run = engine(max_epochs=epochs, run_dir=tmp_path, callbacks=[halves := Halves()])
        result = run.fit(task := Net(dropout=0.5), DATA, DATA, resume="auto")
    assert halves.calls == ["load", (4, "last.pt", True)] and told(result) == []
    assert_same(task, whole)
    assert torch.equal(torch.load(tmp_path / "mine.pt")["model"]["net.0.bias"], sum(biases) / 2)
    assert engine().evaluate(Net(), DATA, tmp_path / "mine.pt")["test/loss"] == result.metrics["val/loss"]


@pytest.mark.parametrize(
    "members",
    [
        {"on_update": lambda self, run: None, "on_step_end": lambda self, run: self.on_update(run)},
        {"on_save": lambda self: None},
        {"evaluation_weights": [0.5, 0.5]},
        {"evaluation_weights": lambda self: {"easy": 0.2}},
        {"evaluation_weights": lambda self: None},
    ],
)
def test_a_helper_that_has_a_hooks_name_is_refused(members):
    task, callback = Net(), type("Helps", (xt.Callback,), members)()
    with pytest.raises(xt.ConfigError, match=f"Helps.{next(iter(members))}.*rename it"):
        engine(max_epochs=1, callbacks=[callback]).fit(task, DATA, DATA)
    assert_same(task, Net())


@pytest.mark.parametrize(
    ("method", "wrong", "right"), [("on_log", "trackers", "callbacks"), ("log_scalars", "callbacks", "trackers")]
)
def test_a_tensorboard_subclass_in_the_wrong_list_is_refused(method, wrong, right):
    filters = type("Filters", (TensorBoard,), {method: lambda *args: None})()
    with pytest.raises(xt.ConfigError, match=f"Filters.{method} would never be called. Pass it in {right}="):
        engine(**{wrong: [filters]})


def test_subclasses_of_built_in_callbacks_keep_their_meaning(tmp_path):
    class Patient(EarlyStopping):
        def on_eval_end(self, run, metrics):
            if run.epoch >= 2:
                super().on_eval_end(run, metrics)

    class Filters(TensorBoard):
        def __init__(self):
            self.source = "train/loss"

        def on_log(self, run, metrics):
            super().on_log(run, {"mine": metrics[self.source]})

    results = [
        scripted(1.0, 2.0, 3.0, 4.0, 5.0, run_dir=tmp_path / name, callbacks=[Patient(patience=1), *others])
        for name, others in (("a", [EMA(0.5), Filters()]), ("b", [EMA(0.5), TensorBoard()]), ("c", [EMA(0.5)]))
    ]
    assert [result.steps for result in results] == [4] * 3
    assert_same(saved(tmp_path / "a", "best")["model"], saved(tmp_path / "c", "best")["model"])
    filtered, listed, default = (curves(tmp_path / name) for name in "abc")
    assert filtered["mine"] == listed["train/loss"] == default["train/loss"] and "train/loss" not in filtered
    assert filtered["epoch/steps"] == default["epoch/steps"] and listed.keys() == default.keys()


def test_ema_averages_buffers_on_request(accel, tmp_path):
    task, history = Net(norm=True), [weights(Net(norm=True))]
    task.register_buffer("mask", torch.tensor([0.0, -math.inf]))
    callbacks = [EMA(0.6, buffers=True), At(range(9), lambda run: history.append(weights(run.task)))]
    engine(accel=accel, optimizer=SGD, max_epochs=1, run_dir=tmp_path, callbacks=callbacks).fit(task, DATA, DATA)
    best = saved(tmp_path, "best")["model"]
    for name in ("net.1.running_mean", "net.1.running_var", "net.1.weight"):
        average = functools.reduce(lambda mean, value: 0.6 * mean + 0.4 * value, [each[name] for each in history])
        torch.testing.assert_close(best[name], average)
    assert best["net.1.num_batches_tracked"] == 4 and best["mask"].tolist() == [0, -math.inf]
    assert_same(task, history[-1])


def averaged_buffers(folder):
    validations = Validations()
    run = engine(max_epochs=1, run_dir=folder, callbacks=[EMA(0.5, buffers=True), validations])
    run.fit(Net(norm=True), functools.partial(own_batches, (2, 5)), DATA)
    return validations.metrics[0]["val/loss"]


def test_processes_validate_and_save_the_same_averaged_buffers(tmp_path):
    validated, _ = on_ranks(2, averaged_buffers, tmp_path)
    assert engine(run_dir=tmp_path).evaluate(Net(norm=True), DATA, "best")["test/loss"] == pytest.approx(validated)


def test_built_in_callbacks_and_trackers_use_no_private_member_of_the_run():
    files = [path for package in (xt.callbacks, xt.trackers) for path in Path(package.__file__).parent.glob("*.py")]
    assert files and [path.name for path in files if re.search(r"run\.(accel\.)?_", path.read_text())] == []


DOCUMENTED = [xt.Engine, xt.Engine.fit, xt.Engine.evaluate, xt.Engine.predict, xt.Out, xt.Phase, xt.Schedule, xt.Mean]
DOCUMENTED += [xt.Sum, xt.Steps, xt.Exhaust, xt.Result, xt.trackers.TensorBoard, xt.checkpoint.Retention]
DOCUMENTED += [xt.load, xt.Engine.validate, xt.trackers.WandB, xt.trackers.MLflow, xt.checkpoint.FrozenWeights]
DOCUMENTED += [getattr(module, name) for module in (xt.callbacks, xt.schedules) for name in module.__all__]


@pytest.mark.parametrize("public", DOCUMENTED, ids=lambda each: each.__qualname__)
def test_help_explains_every_argument(public):
    names = inspect.signature(public).parameters.keys() - {"self"}
    assert [name for name in names if not re.search(rf"^ +{name}: \S", public.__doc__, re.MULTILINE)] == []
