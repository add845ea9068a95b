"""Slips in a task or a callback that would otherwise show late, or never."""

import functools
from collections import defaultdict

import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

import xltrain as xt
from tests.ranks import Ranks
from tests.support import Net, Records, batches, engine, told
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


def test_lightnings_names_are_not_passed_over_in_silence():
    class Ported(xt.Task):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def step(self, batch):
            return self.weight * 2

        validation_step = on_train_start = step

    class Hooked(xt.Callback):
        def on_train_epoch_end(self, run):
            pass

    first, second, third = told(engine(max_epochs=1, callbacks=[Hooked()]).fit(Ported(), batches(range(2))))
    assert "Ported.validation_step" in first and "eval_step(self, batch)" in first
    assert "Ported.on_train_start" in second and "Callback" in second
    assert "Hooked.on_train_epoch_end" in third and "is on_epoch_end" in third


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
