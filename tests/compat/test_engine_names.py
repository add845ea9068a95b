"""The private attributes of modules, schedulers and torchmetrics exist, and a missing one costs only its feature."""

import functools

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import xltrain as xt
from tests.support import Net, batches, engine
from xltrain._compat import modules, spectral_norm, torchmetrics_state, updates

DATA = batches(range(8), 4)


def test_a_metric_without_a_private_attribute_is_refused():
    metric = pytest.importorskip("torchmetrics").MeanMetric()
    assert torchmetrics_state.metrics_in(metric) == [metric]

    class Averages(Net):
        def step(self, batch):
            metric.update(batch)
            return xt.Out(self.loss(batch), metrics={"mean": metric})

    del metric._to_sync
    with pytest.raises(xt.ConfigError, match=r"torchmetrics metric relies on torchmetrics.Metric._to_sync"):
        engine(max_epochs=1).fit(Averages(), DATA)


def test_a_nested_scheduler_whose_parts_cannot_be_found_is_refused():
    def chained(optimizer, without=None):
        scheduler = lr_scheduler.ChainedScheduler([lr_scheduler.StepLR(optimizer, 1)])
        assert updates.NESTED_SCHEDULERS in scheduler.state_dict()
        vars(scheduler).pop(without, None)
        return scheduler

    assert engine(max_epochs=1, scheduler=chained).fit(Net(), DATA).steps == 2
    with pytest.raises(xt.ConfigError, match="Saving a ChainedScheduler relies on"):
        engine(max_epochs=1, scheduler=functools.partial(chained, without="_schedulers")).fit(Net(), DATA)


@pytest.mark.filterwarnings("error")
def test_a_scheduler_may_advance_before_the_first_update():
    optimizer = torch.optim.SGD(Net().parameters(), 0.1)
    scheduler = lr_scheduler.StepLR(optimizer, 1)
    updates.silence_step_order_warning(optimizer)
    scheduler.step()


@pytest.mark.parametrize("normalize", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norms_are_found_by_their_names_in_the_state_dict(normalize):
    model = nn.Sequential(normalize(nn.Linear(2, 3)))
    (norm,) = spectral_norm.spectral_norms(model)
    assert {norm.weight, norm.u, norm.v} <= model.state_dict().keys()


def test_a_spectral_norm_whose_vectors_cannot_be_found_is_refused():
    hooked, parametrized = nn.utils.spectral_norm(nn.Linear(2, 3)), nn.Linear(2, 3)
    del hooked._forward_pre_hooks
    del nn.utils.parametrizations.spectral_norm(parametrized).parametrizations.weight[0]._u
    for model in (hooked, parametrized):
        with pytest.raises(xt.ConfigError, match="EMA of a model with spectral norm relies on"):
            spectral_norm.spectral_norms(model)


def test_only_the_sanity_run_needs_a_modules_registries(monkeypatch):
    monkeypatch.setattr(modules, "_REGISTRIES", ("_gone",))
    with pytest.raises(xt.ConfigError, match=r"num_sanity_val_steps\) relies on torch.nn.Module._gone"):
        engine(max_epochs=1).fit(Net(), DATA, DATA)
    assert engine(max_epochs=1, num_sanity_val_steps=0).fit(Net(), DATA, DATA).steps == 2
