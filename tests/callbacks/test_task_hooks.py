"""A task's own hooks and `device`, and the hook `on_batch_end`."""

import copy
import functools

import pytest
import torch
from torch import nn

import xltrain as xt
from tests.ranks import on_ranks
from tests.support import SGD, Net, batches, engine, plain_loop, quietly

RESULTS = {"vetoes_update": False, "evaluation_weights": {}}
HOOKS = [name for name in vars(xt.Callback) if name.startswith("on_")] + list(RESULTS)


def noting(base, who, calls):
    def hook(name):
        def method(self, *args):
            calls.append((who, name))
            return RESULTS.get(name)

        return method

    return type(who, (base,), {name: hook(name) for name in HOOKS})()


def test_a_task_gets_every_hook_just_before_the_callbacks(tmp_path):
    calls = []
    for epochs in (1, 2):
        fit = engine(max_epochs=epochs, run_dir=tmp_path, callbacks=[noting(xt.Callback, "callback", calls)]).fit
        fit(noting(Net, "task", calls), batches(range(2)), batches(range(2)), resume="auto")
    assert {name for _, name in calls} == set(HOOKS)
    assert calls == [(who, name) for _, name in calls[::2] for who in ("task", "callback")]


def test_a_tasks_hook_with_other_parameters_is_refused():
    task = type("Short", (Net,), {"on_epoch_end": lambda self: None})()
    with pytest.raises(xt.ConfigError, match=r"Short.on_epoch_end .* on_epoch_end\(self, run, ended_by\)"):
        engine(max_epochs=1).fit(task, batches(range(2)))


def test_helpers_with_a_hooks_name_stay_helpers_or_are_refused():
    calls = []

    class Helped(Net):
        def step(self, batch):
            self.on_log("a", 1)
            return self.loss(batch)

        def on_log(self, name, value):
            calls.append(name)

    class Counts(xt.Callback):
        def on_step_end(self, run):
            self.on_batch_end(run)

        def on_batch_end(self, run):
            calls.append("b")

    task = Helped()
    task.evaluation_weights = torch.ones(3)
    engine(max_epochs=1, callbacks=[Counts()]).fit(task, batches(range(2)))
    assert calls == ["a", "b", "a", "b"]

    class Forwards(xt.Callback):
        def on_step_end(self, run):
            run.task.on_step_end(run)

    task = type("Twice", (Net,), {"on_step_end": lambda self, run: None})()
    with pytest.raises(xt.ConfigError, match="Twice.on_step_end is a hook"):
        engine(max_epochs=1, callbacks=[Forwards()]).fit(task, batches(range(2)))


def test_a_callback_may_call_its_own_hook_but_not_the_tasks():
    calls = []

    class Hooked(Net):
        def on_epoch_start(self, run):
            calls.append("task")

    class Own(xt.Callback):
        def on_start(self, run):
            self.on_epoch_start(run)

        def on_epoch_start(self, run):
            calls.append("callback")

    class Tasks(Own):
        def on_start(self, run):
            run.task.on_epoch_start(run)

    engine(max_epochs=1, callbacks=[Own()]).fit(Hooked(), [torch.arange(4.0)])
    assert calls == ["callback", "task", "callback"]
    with pytest.raises(xt.ConfigError, match="no other method may call it"):
        engine(max_epochs=1, callbacks=[Tasks()]).fit(Hooked(), [torch.arange(4.0)])


def test_the_device_is_the_runs_or_the_weights_or_the_tasks_own():
    class Looks(Net):
        def on_start(self, run):
            self.seen = self.device is run.device, copy.deepcopy(self).to("meta").device.type

    task = Looks()
    engine(max_steps=1).fit(task, batches(range(2)))
    assert task.seen == (True, "meta") and task.to("meta").device.type == "meta" and xt.Task().device.type == "cpu"

    class Placed:
        device = property(lambda self: self.place, lambda self, value: setattr(self, "place", value))

    mixed = type("Mixed", (Net, Placed), {})()
    for task, own in ((Net(), "cpu:0"), (Net(), nn.Embedding(2, 2)), (mixed, "mine")):
        task.device = own
        engine(max_steps=1).fit(task, batches(range(2)))
        assert task.device is own
    assert mixed.place == "mine"


@pytest.mark.slow
def test_the_device_can_be_read_in_a_compiled_step():
    class Compiled(Net):
        def step(self, batch):
            return torch.compile(self.shifted, backend="eager", fullgraph=True)(batch)

        def shifted(self, batch):
            return self.loss(batch) + torch.ones((), device=self.device)

    assert engine(max_steps=2).fit(Compiled(), batches(range(2))).steps == 2


class Sees(xt.Callback):
    def __init__(self):
        self.calls, self.outs = [], []

    def on_batch_end(self, run, batch, out):
        self.calls.append((run.stage, run.step, run.accel.to_host([batch])[0].tolist()))
        self.outs.append(out)


def test_each_batch_comes_with_the_loss_that_a_plain_loop_gives():
    sees, data, task = Sees(), batches(range(5), 2), Net()
    runs = engine(max_epochs=1, accumulate_grad_batches=2, optimizer=SGD, callbacks=[sees])
    runs.fit(task, data, data[:1])
    runs.evaluate(task, data[2:])
    stages = [("train", 1, [0, 1]), ("train", 1, [2, 3]), ("train", 2, [4]), ("val", 2, [0, 1]), ("test", 0, [4])]
    assert sees.calls == stages
    models = [plain_loop([data[:2], data[2:]][:steps]) for steps in (0, 0, 1, 2, 2)]
    for out, model, (_, _, ids) in zip(sees.outs, models, stages, strict=True):
        assert out.weight == len(ids) and not out.loss.requires_grad
        torch.testing.assert_close(out.loss, model.loss(torch.tensor(ids)).detach())


def test_phases_share_one_call_and_a_closure_makes_no_more():
    class Two(Net):
        def optimizers(self, make):
            head = xt.Phase("head", make(self.net[-1].parameters()), self.scored, every=2)
            return [xt.Phase("body", torch.optim.LBFGS(self.net[0].parameters(), max_iter=3), self.loss), head]

        def scored(self, batch):
            return xt.Out(self.loss(batch), metrics={"bias": xt.Mean(self.net[-1].bias, 1)})

    sees = Sees()
    engine(max_steps=2, callbacks=[sees]).fit(Two(), batches(range(2)))
    assert [set(out.metrics) for out in sees.outs] == [{"body/loss"}, {"body/loss", "head/loss", "head/bias"}]
    assert sees.outs[1].loss is None and sees.outs[1].metrics["head/bias"].value == Net().net[-1].bias


def seen_by_rank(parallel):
    sees = Sees()
    engine(max_epochs=1, parallel=parallel, callbacks=[sees]).fit(Net(), batches(range(5)), batches(range(3)))
    return [(stage, *ids) for stage, _, ids in sees.calls]


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["replicate", "fsdp"])
def test_the_ranks_see_each_batch_once(parallel):
    expected = [("train", each) for each in range(5)] + [("val", each) for each in range(3)]
    assert sorted(call for calls in on_ranks(2, seen_by_rank, parallel) for call in calls) == expected


@pytest.mark.xla
@pytest.mark.parametrize("capture", [False, True])
def test_on_xla_the_results_are_right_and_compile_no_more(capture):
    class Sums(Net):
        def on_batch_end(self, run, batch, out):
            run.log("doubled", 2 * out.loss)

    def fit(steps, **settings):
        sees, data = Sees(), batches(range(8 * steps), 8)
        with quietly():
            result = engine(max_epochs=1, optimizer=SGD, callbacks=[sees], **settings).fit(Sums(), data, data)
        return result, [out.loss.item() for out in sees.outs]

    on_xla = functools.partial(fit, accel="xla_cpu", capture=capture)
    on_xla(4)
    result, losses = on_xla(12)
    assert losses == pytest.approx(fit(12)[1], abs=1e-4) and result.compiles <= 4
    assert any("on_batch_end" in text for text in result.warnings) == capture
