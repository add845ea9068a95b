"""Optimizers that have modes, or that need a closure."""

import functools

import pytest
import torch

import xltrain as xt
from tests.engine.test_processes import UNEQUAL, train
from tests.ranks import on_ranks
from tests.support import Net, Records, Validations, assert_same, batches, engine, logged, saved, stop_at, weights
from xltrain.callbacks import EMA

DATA = batches(range(32), 8)


class Averaging(torch.optim.Optimizer):
    """Trains at a point between its iterate and their mean, and evaluates at that mean."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr, "training": False, "count": 0})

    @torch.no_grad()
    def _switch(self, training, share):
        for group in self.param_groups:
            for param in group["params"]:
                if group["training"] != training and self.state[param]:
                    param.lerp_(self.state[param]["iterate"], share)
            group["training"] = training

    def train(self):
        self._switch(True, 0.3)

    def eval(self):
        self._switch(False, 1 - 1 / 0.7)

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            assert group["training"]
            group["count"] += 1
            for param in group["params"]:
                iterate = self.state[param].setdefault("iterate", param.clone())
                mean = param.lerp(iterate, 1 - 1 / 0.7)
                iterate.sub_(group["lr"] * param.grad)
                param.copy_(mean.lerp(iterate, 1 / group["count"]).lerp(iterate, 0.3))


def schedule_free(name):
    def make(params, lr=0.05):
        return getattr(pytest.importorskip("schedulefree"), name)(params, lr=lr)

    return pytest.param(make, marks=pytest.mark.slow, id=name)


with_modes = pytest.mark.parametrize(
    "make", [Averaging, schedule_free("AdamWScheduleFree"), schedule_free("SGDScheduleFree")]
)


def by_hand(make, windows):
    task = Net()
    optimizer = make(task.parameters())
    optimizer.train()
    for window in windows:
        optimizer.zero_grad()
        task.loss(window).backward()
        optimizer.step()
    optimizer.eval()
    return task


class SwitchesForValidation(xt.Callback):
    def on_start(self, run):
        run.optimizers[0].train()

    def on_eval_start(self, run):
        run.optimizers[0].eval()

    def on_eval_end(self, run, metrics):
        run.optimizers[0].train()


class SwitchesBetweenEpochs(xt.Callback):
    def on_epoch_start(self, run):
        run.optimizers[0].train()

    def on_epoch_end(self, run, ended_by):
        run.optimizers[0].eval()


EXTRAS = [xt.Callback, SwitchesForValidation, SwitchesBetweenEpochs, functools.partial(EMA, 0.5)]


@with_modes
@pytest.mark.parametrize("extra", EXTRAS)
def test_modes_are_switched_and_the_best_is_what_was_validated(make, extra, tmp_path):
    task, validations = Net(), Validations()
    run = engine(optimizer=make, max_epochs=3, run_dir=tmp_path, callbacks=[extra(), validations])
    run.fit(task, DATA, DATA)
    assert_same(task, by_hand(make, DATA * 3), 1e-6 * (extra is SwitchesBetweenEpochs))
    assert_same(saved(tmp_path)["model"], task, 1e-6 * (extra is SwitchesBetweenEpochs))
    best = engine().evaluate(Net(), DATA, tmp_path / "checkpoints" / "best.pt")
    assert best["test/loss"] == min(metrics["val/loss"] for metrics in validations.metrics)


@with_modes
@pytest.mark.parametrize("extra", EXTRAS)
def test_an_optimizer_with_modes_resumes_exactly(make, extra, tmp_path):
    def fit(folder, stop, resume="auto"):
        run = engine(optimizer=make, max_epochs=3, run_dir=tmp_path / folder, callbacks=[extra(), stop_at(stop)])
        run.fit(task := Net(dropout=0.2), DATA, DATA, resume=resume)
        return task

    for stop in (3, 4, 6):
        fit("broken", stop)
    from_best = fit("branch", 99, tmp_path / "broken" / "checkpoints" / "best.pt")
    whole = fit("whole", 99)
    assert_same(fit("broken", 99), whole)
    assert_same(from_best, whole, 1e-6 * (extra is SwitchesBetweenEpochs))


@with_modes
def test_a_new_rate_leaves_what_an_optimizer_counts_in_its_groups(make, tmp_path):
    def halve(run):
        run.optimizers[0].param_groups[0]["lr"] = 0.01

    callback = xt.Callback()
    callback.on_epoch_end = lambda run, ended_by: halve(run)
    engine(optimizer=make, max_epochs=2, callbacks=[callback]).fit(expected := Net(), DATA)
    engine(optimizer=make, max_epochs=1, run_dir=tmp_path).fit(Net(), DATA)
    engine(optimizer=functools.partial(make, lr=0.01), max_epochs=2).fit(task := Net(), DATA, resume=tmp_path)
    assert_same(task, expected)


LBFGS = functools.partial(torch.optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe")


def with_closure(windows):
    task, first_losses = Net(), []
    optimizer = LBFGS(task.parameters())
    for window in windows:

        def closure(window=window):
            optimizer.zero_grad()
            loss = task.loss(window)
            loss.backward()
            return loss

        first_losses.append(optimizer.step(closure).item())
    return task, first_losses


def test_a_closure_trains_as_in_a_plain_loop_and_resumes(tmp_path):
    expected, losses = with_closure(DATA)
    for steps in (2, 4):
        run = engine(optimizer=LBFGS, max_steps=steps, log_every_n_steps=1, run_dir=tmp_path)
        run.fit(task := Net(), DATA, resume="auto")
    assert_same(task, expected)
    assert [row["train/loss"] for row in logged(tmp_path)] == losses


def test_a_closure_covers_all_batches_and_processes():
    expected, _ = with_closure([torch.cat(UNEQUAL[:4]), UNEQUAL[4]])
    first, second = on_ranks(2, train, Net, UNEQUAL[:5], optimizer=LBFGS, max_epochs=1, accumulate_grad_batches=2)
    assert_same(first[0], second[0])
    assert_same(first[0], weights(expected), 1e-4)


@pytest.mark.parametrize(
    "settings",
    [{"precision": "fp16"}, {"nonfinite": "skip"}, pytest.param({"accel": "xla_cpu"}, marks=pytest.mark.xla)],
)
def test_a_closure_that_cannot_be_exact_is_refused_at_the_start(settings):
    with pytest.raises(xt.ConfigError, match="LBFGS needs a closure"):
        engine(optimizer=LBFGS, max_steps=1, **settings).fit(task := Records(), DATA)
    assert task.seen == []


def test_a_loss_that_is_not_finite_in_a_later_call_of_the_closure_stops_the_run():
    task, factors = Net(), iter([1, float("nan")])
    task.step = lambda batch: task.loss(batch) * next(factors)
    with pytest.raises(xt.NonFiniteError, match="At step 1"):
        engine(optimizer=LBFGS, max_steps=1).fit(task, DATA)
