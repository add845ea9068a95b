"""Slips in a task or a callback that would otherwise show late, or never."""

import functools
from collections import defaultdict

import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

import xltrain as xt
from tests.ranks import Ranks
from tests.support import SGD, Net, Records, assert_same, batches, engine, plain_loop, told
from xltrain.callbacks import EMA, Checkpoint, EarlyStopping


class Scores(Net):
    def finalize(self, metrics):
        return {"accuracy": 0.5}


@pytest.mark.parametrize("kind", [Checkpoint, EarlyStopping, ReduceLROnPlateau])
@pytest.mark.parametrize(
    ("monitor", "mode", "advice"),
    [("val/accuracy", "min", "mode=max"), (None, "max", "mode=min"), ("val/accuracy", "max", None)],
)
def test_a_mode_at_odds_with_the_metric_is_warned_of(kind, monitor, mode, advice, tmp_path):
    if kind is ReduceLROnPlateau:
        settings = {"scheduler": xt.Schedule(functools.partial(kind, mode=mode), "eval", monitor)}
    else:
        settings = {"callbacks": [kind(monitor=monitor, mode=mode)]}
    result = engine(max_epochs=1, run_dir=tmp_path, **settings).fit(Scores(), batches(range(2)), batches(range(2)))
    assert [advice in warning for warning in told(result)] == [True] * bool(advice)


def test_a_hook_with_the_wrong_parameters_is_refused_before_training():
    class Short(xt.Callback):
        def on_epoch_end(self, run):
            pass

    task = Records()
    with pytest.raises(xt.ConfigError, match=r"Short.on_epoch_end .* on_epoch_end\(self, run, ended_by\)"):
        engine(max_epochs=1, callbacks=[Short()]).fit(task, batches(range(2)))
    assert task.seen == []


@pytest.mark.parametrize(
    ("name", "method", "advice"),
    [
        ("validation_step", lambda self, batch, index: None, r"eval_step\(self, batch\)"),
        ("test_step", lambda self, batch, index: None, "eval_step"),
        ("configure_optimizers", lambda self: None, r"optimizers\(self, make\)"),
        ("optimizer", lambda self, make: None, "optimizers"),
        ("val_step", lambda self, batch: None, "eval_step"),
        ("finalise", lambda self, metrics: None, "finalize"),
        ("on_train_start", lambda self: None, "nearest hook"),
        ("on_step_ended", lambda self, run: None, "on_step_end"),
        ("evaluation_weight", lambda self: None, "evaluation_weights"),
    ],
)
def test_a_tasks_method_that_would_never_be_called_is_refused(name, method, advice):
    task = type("Ported", (Net,), {name: method})()
    with pytest.raises(xt.ConfigError, match=f"never calls Ported.{name}.*{advice}"):
        engine(max_epochs=1).fit(task, batches(range(2)), batches(range(2)))
    assert_same(task, Net())


def test_a_test_alone_refuses_only_what_it_would_miss():
    ported = type("Ported", (Net,), {"configure_optimizers": lambda self: None})
    assert engine().evaluate(ported(), batches(range(2))) == engine().evaluate(Net(), batches(range(2)))
    ported.test_step = lambda self, batch, index: None
    with pytest.raises(xt.ConfigError, match="never calls Ported.test_step"):
        engine().evaluate(ported(), batches(range(2)))


@pytest.mark.parametrize(
    ("methods", "advice"),
    [
        ({"on_train_epoch_end": lambda self, trainer, module: None}, "is on_epoch_end"),
        ({"on_step_ended": lambda self, r: None}, "is on_step_end"),
        ({"on_finish": lambda self, run, error: None}, "nearest hook"),
        ({"load_statedict": lambda self, state: None}, "load_state_dict"),
        ({"on_save": lambda self, run: None}, r"on_save\(self, run, snapshot\)"),
        ({"on_update": lambda self, run: None, "on_start": lambda self, run: self.on_update(run)}, "no other method"),
        ({"evaluation_weights": lambda self: {"0.bias": torch.zeros(8)}}, "'0.bias'.*'net.0.bias'"),
    ],
)
def test_a_hook_that_would_never_take_effect_is_refused(methods, advice):
    task, callback = Records(), type("Hooked", (xt.Callback,), methods)()
    with pytest.raises(xt.ConfigError, match=f"Hooked.{next(iter(methods))}.*{advice}"):
        engine(max_epochs=1, callbacks=[callback]).fit(task, batches(range(2)))
    assert task.seen == []


def test_helpers_are_neither_refused_nor_warned_of():
    class Helped(Net):
        def step(self, batch):
            return sum(self.validation_step(each) for each in [batch])

        def validation_step(self, batch):
            return self.loss(batch)

        def optimizers(self, make):
            return self.configure_optimizers()

        def configure_optimizers(self):
            return SGD(self.parameters())

        def on_epoch_end(self):
            ends.append("task")

        def optimize(self, inputs):
            raise AssertionError

    class Forwards(xt.Callback):
        def on_epoch_end(self, run, ended_by):
            run.task.on_epoch_end()
            self.on_round_end(run)

        def on_round_end(self, run):
            ends.append("callback")

    ends, task = [], Helped()
    assert told(engine(max_epochs=1, callbacks=[Forwards()]).fit(task, batches(range(2)))) == []
    assert ends == ["task", "callback"]
    assert_same(task, plain_loop(batches(range(2))), 1e-6)


def score(task):
    return task.test_step(torch.arange(2))


def bare_decorator(method):
    return lambda self, run: method(self, run)


HELPED = {
    "a function": {"on_start": lambda self, run: score(run.task)},
    "a static method": {
        "on_start": lambda self, run: self.score(run.task),
        "score": staticmethod(lambda task: task.test_step(torch.arange(2))),
    },
    "a decorated method": {"on_start": bare_decorator(lambda self, run: run.task.test_step(torch.arange(2)))},
    "a tuple of names": {
        "on_start": lambda self, run: [getattr(run.task, name)(torch.arange(2)) for name in ("step", "test_step")]
    },
    "a name that is put together": {
        "on_start": lambda self, run: [getattr(self, f"on_{event}")(run) for event in ["round_start"]],
        "on_round_start": lambda self, run: run.task.test_step(torch.arange(2)),
    },
}


@pytest.mark.parametrize("caller", HELPED)
def test_a_helper_is_known_by_any_caller(caller):
    calls = []
    task = type("Scored", (Net,), {"test_step": lambda self, batch: calls.append(len(batch))})()
    callback = type("Scores", (xt.Callback,), HELPED[caller])()
    assert told(engine(max_epochs=1, callbacks=[callback]).fit(task, batches(range(2)))) == []
    assert calls == [2]


@pytest.mark.slow
def test_only_the_users_own_methods_are_refused_beside_another_librarys_base_class():
    base = pytest.importorskip("transformers").TrainerCallback
    both = type("Both", (xt.Callback, base), {})
    assert told(engine(max_epochs=1, callbacks=[both()]).fit(Net(), batches(range(2)))) == []
    both.on_train_begin = lambda self, args, state, control: None
    with pytest.raises(xt.ConfigError, match="never calls Both.on_train_begin"):
        engine(max_epochs=1, callbacks=[both()]).fit(Net(), batches(range(2)))


def test_a_method_that_may_be_a_helper_of_other_code_is_only_warned_of():
    task = type("Agent", (Net,), {"on_policy": lambda self, states: None})()
    (warning,) = told(engine(max_epochs=1).fit(task, batches(range(2))))
    assert "never calls Agent.on_policy" in warning


class StepsByEpoch(xt.Callback):
    def __init__(self):
        self.steps = defaultdict(list)

    def on_step_end(self, run):
        self.steps[run.epoch].append(run.step)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_a_defaultdict_is_still_one_after_a_resume(tmp_path):
    for epochs in (1, 2):
        callback = StepsByEpoch()
        engine(max_epochs=epochs, run_dir=tmp_path, callbacks=[callback]).fit(Net(), batches(range(2)), resume="auto")
    assert callback.steps == {0: [1, 2], 1: [3, 4]}


class Lazy(xt.Task):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.LazyLinear(1)

    def step(self, batch):
        return (self.net(batch[:, None].float()) - 1).square().mean()


def fit_lazy(**settings):
    return engine(max_epochs=2, **settings).fit(Lazy(), batches(range(8), 2)).steps


def test_a_lazy_module_trains():
    assert fit_lazy() == 8


@pytest.mark.xla
def test_a_lazy_module_is_refused_on_xla():
    with pytest.raises(xt.ConfigError, match="XLA needs .* Call the model once"):
        fit_lazy(accel="xla_cpu")


def test_a_lazy_module_is_refused_where_its_weights_are_needed_first():
    with pytest.raises(xt.ConfigError, match="EMA needs .* net.weight belongs to a lazy module"):
        fit_lazy(callbacks=[EMA(0.9)])
    assert all("Call the model once" in failure.text for failure in Ranks(2, fit_lazy).outcomes(60))
