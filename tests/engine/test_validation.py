import functools
import math

import pytest
import torch
from torch.utils.data import DataLoader

import xltrain as xt
from tests.support import (
    SGD,
    Claims,
    Ids,
    IdStream,
    Net,
    Records,
    Replay,
    Validations,
    assert_same,
    batches,
    engine,
    logged,
    saved,
    summary,
    told,
    weights,
)

quick = functools.partial(engine, num_sanity_val_steps=0, max_epochs=1)


def test_several_loaders_of_mixed_lengths_each_get_the_limit(accel):
    loaders = {"long": Replay(batches(range(40), 8)), "short": DataLoader(Ids(8), 8)}
    run, task = quick(accel=accel, limit_val_batches=3, limit_test_batches=2), Records()
    result = run.fit(task, batches(range(8), 8), loaders)
    assert [name for _, name, _ in task.evaluated] == ["long"] * 3 + ["short"]
    assert {"val/long/loss", "val/short/loss"} <= result.metrics.keys()
    metrics = run.evaluate(task, [xt.Data(loaders["long"]), loaders["short"]])
    task.cpu()
    expected = {"test/0/loss": task.loss(torch.arange(16)).item(), "test/1/loss": task.loss(torch.arange(8)).item()}
    assert metrics == pytest.approx(expected, abs=1e-6)


def test_a_list_that_is_not_all_loaders_is_batches():
    assert quick().evaluate(Net(), batches(range(4), 2)).keys() == {"test/loss"}
    with pytest.raises(xt.ConfigError, match="mixes loaders"):
        quick().evaluate(Net(), [DataLoader(Ids(2)), batches([1])])


@pytest.mark.parametrize("value", [-0.1, 1.2, -1, "many", True, math.nan])
@pytest.mark.parametrize(
    "name", ["limit_train_batches", "limit_val_batches", "limit_test_batches", "val_check_interval", "overfit_batches"]
)
def test_a_bad_amount_is_refused_when_the_engine_is_made(name, value):
    with pytest.raises(xt.ConfigError, match=name):
        engine(**{name: value})


@pytest.mark.parametrize(
    ("limit", "count"), [(0, 0), (0.0, 0), (1.0, 29), (10, 10), (10.0, 10), (1, 1), (0.4, 11), (1e50, 29)]
)
def test_limits_cut_each_stage(accel, limit, count):
    data, task = DataLoader(Ids(29)), Records()
    assert quick(accel=accel, limit_train_batches=limit).fit(task, data).status == "completed"
    assert task.ids == [*range(count)]
    run = quick(accel=accel, limit_val_batches=limit, limit_test_batches=limit)
    run.fit(task, batches([1]), data)
    run.evaluate(task, data)
    assert [ids for _, _, (ids,) in task.evaluated] == [*range(count)] * 2


def test_a_whole_fraction_needs_no_length_and_a_cut_stream_warns():
    assert told(quick(limit_train_batches=1.0).fit(Net(), Replay(batches(range(5))))) == []
    with pytest.warns(xt.XltrainWarning, match="epoch=steps"):
        assert quick(limit_train_batches=2).fit(Net(), Replay(batches(range(5)))).steps == 2


@pytest.mark.parametrize("name", ["limit_train_batches", "limit_val_batches", "val_check_interval"])
def test_a_fraction_needs_a_length_and_must_leave_something(accel, name):
    task, stream, short = Records(), Replay(batches(range(4))), batches(range(4))
    with pytest.raises(xt.ConfigError, match=f"{name}=0.5.*whole number"):
        quick(accel=accel, **{name: 0.5}).fit(task, stream, stream)
    with pytest.raises(xt.ConfigError, match=f"{name}=0.1.*rounds down"):
        quick(accel=accel, **{name: 0.1}).fit(task, short, short)
    assert task.ids == []


@pytest.mark.parametrize(
    ("interval", "steps"),
    [(1.0, [6, 12]), (0.5, [3, 6, 9, 12]), (5, [5, 10, 12]), (12, [12]), ("1h", [12]), ("0.001ms", [*range(1, 13)])],
)
def test_intervals_count_steps_across_epochs(accel, interval, steps):
    validations = Validations()
    settings = {"epoch": xt.Steps(6), "max_epochs": 2, "accumulate_grad_batches": 2, "val_check_interval": interval}
    engine(accel=accel, callbacks=[validations], **settings).fit(Net(), Replay(batches(range(4))), batches([1]))
    assert validations.steps == steps


def test_an_interval_beyond_the_run_is_refused(accel):
    with pytest.raises(xt.ConfigError, match="val_check_interval=9 .* 8 steps"):
        engine(accel=accel, max_epochs=2, val_check_interval=9).fit(Net(), batches(range(4)), batches([1]))


def test_a_budget_that_ends_in_mid_epoch_still_validates(tmp_path):
    task = Net()
    result = engine(max_steps=3, run_dir=tmp_path).fit(task, Replay(batches(range(9))), batches([1]))
    assert result.metrics["val/loss"] == pytest.approx(task.loss(torch.tensor([1])).item())
    assert_same(saved(tmp_path, "best")["model"], task)


def test_fast_dev_run_tries_one_batch_of_everything(accel, tmp_path):
    run, task, data = (
        engine(accel=accel, fast_dev_run=True, epoch=xt.Steps(50), run_dir=tmp_path),
        Records(),
        Replay(batches(range(5))),
    )
    result = run.fit(task, data, {"a": data, "b": data})
    run.evaluate(task, data)
    assert (task.ids, task.evaluated) == ([0], [(1, "a", [0]), (1, "b", [0]), (1, None, [0])])
    assert told(result) == [] and not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize(
    "data",
    [
        lambda: DataLoader(Ids(40), 4, shuffle=True),
        lambda: DataLoader(IdStream(40, shuffle="torch"), 4),
        lambda: iter(batches(range(40), 4)),
    ],
)
def test_overfit_batches_repeats_the_same_batches(data):
    task = Records()
    engine(overfit_batches=2, max_epochs=3).fit(task, data())
    first, *others = task.by_epoch()
    assert len(first) == 8 and others == [first, first]


class Worsens(Net):
    def eval_step(self, batch):
        if self.run.stage == "val":
            return torch.tensor(abs(self.run.epoch - 1.0))
        return xt.Out(None, metrics={"bias": self.net[-1].bias.sum()})


def test_evaluate_takes_the_weights_that_it_is_asked_for(accel, tmp_path):
    biases = []

    class Note(xt.Callback):
        def on_epoch_end(self, run, ended_by):
            biases.append(run.task.net[-1].bias.item())

    run, task, data = (
        engine(accel=accel, optimizer=SGD, max_epochs=3, run_dir=tmp_path, callbacks=[Note()]),
        Worsens(),
        batches([1]),
    )
    with pytest.raises(xt.ConfigError, match=r"checkpoint=best.*does not exist"):
        run.evaluate(task, data, "best")
    run.fit(task, data, data)
    path = tmp_path / "checkpoints" / "step-000000002.pt"
    found = [run.evaluate(task, data, which)["test/bias"] for which in ("best", None, "last", path, str(path))]
    assert len(set(biases)) == 3 and found == [biases[1], biases[2], biases[2], biases[1], biases[1]]
    assert summary(tmp_path)["metrics"]["test/bias"] == logged(tmp_path)[-1]["test/bias"] == biases[1]
    with pytest.raises(xt.ConfigError, match="run_dir"):
        engine(accel=accel).evaluate(task, data, "best")


@pytest.mark.parametrize(("reload", "calls"), [(False, (1, 1)), (True, (3, 6))])
def test_functions_are_called_once_or_before_each_pass(accel, reload, calls):
    made = []

    def maker(name):
        return xt.Data(lambda: made.append(name) or batches(range(4)), reload=reload)

    quick(accel=accel, max_epochs=3, val_check_interval=2).fit(Net(), maker("train"), maker("val"))
    assert (made.count("train"), made.count("val")) == calls


def test_validation_leaves_the_training_bit_for_bit_the_same(accel):
    class Restless(Net):
        def eval_step(self, batch):
            return self.loss(batch) + torch.rand((), device=batch.device) + torch.rand(())

    def trained(val, **settings):
        task, data = Restless(dropout=0.5, norm=True), DataLoader(IdStream(32, shuffle="torch", noisy=True), 8)
        engine(accel=accel, max_epochs=2, **settings).fit(task, data, data if val else None)
        return weights(task)

    alone = trained(False)
    assert_same(trained(True), alone)
    assert_same(trained(True, val_check_interval=1, num_sanity_val_steps=0), alone)


@pytest.mark.parametrize("count", [1, 2, 100])
def test_the_sanity_run_takes_nothing_from_a_one_shot_stream(accel, count):
    task, validations = Records(), Validations()
    engine(accel=accel, max_epochs=1, callbacks=[validations]).fit(task, batches([1]), iter(batches(range(count))))
    assert [ids for step, _, (ids,) in task.evaluated if step == 0] == [*range(min(count, 2))]
    assert [ids for step, _, (ids,) in task.evaluated if step == 1] == [*range(count)]
    assert validations.steps == [1]


def test_frozen_modules_stay_frozen_and_a_frozen_model_warns(accel):
    task, data = Net(norm=True), batches(range(16), 8)
    task.net[1].eval()
    task.net[:2].requires_grad_(False)  # torch_xla cannot differentiate a BatchNorm in eval mode.
    assert told(engine(accel=accel, max_epochs=2).fit(task, data, data)) == []
    assert (task.net[0].training, task.net[1].training, task.net[1].num_batches_tracked.item()) == (True, False, 0)
    task.net.eval()
    with pytest.warns(xt.XltrainWarning, match=r"eval\(\) mode"):
        engine(accel=accel, max_epochs=1).fit(task, data, data)
    assert not task.net.training


def test_finalize_derives_figures_for_each_loader():
    class Perplexed(Net):
        def finalize(self, metrics):
            return {"perplexity": math.exp(metrics["loss"])}

    metrics = engine().evaluate(Perplexed(), {"a": batches([1]), "b": Claims(batches([2, 3]), 2)})
    assert [metrics[f"test/{name}/perplexity"] for name in "ab"] == [
        math.exp(metrics[f"test/{name}/loss"]) for name in "ab"
    ]


def test_predict_yields_outputs_on_the_host_and_leaves_the_caller_alone(accel):
    class Predicts(Net):
        def predict_step(self, batch):
            return {"id": batch, "out": self.net(batch.float().unsqueeze(1).expand(-1, 3))}

    task, outputs = Predicts(dropout=0.5), []
    for index, output in engine(accel=accel).predict(task, DataLoader(Ids(11), 8), with_indices=True):
        assert torch.is_grad_enabled() and output["out"].is_cpu and not output["out"].requires_grad
        outputs.append((index, output))
    assert task.training and [index for index, _ in outputs] == [0, 1]
    expected = Predicts().predict_step(torch.arange(11))["out"]
    torch.testing.assert_close(torch.cat([output["out"] for _, output in outputs]), expected)


def test_fast_dev_run_leaves_a_real_runs_record_alone(tmp_path):
    data = batches(range(4))
    engine(max_epochs=1, run_dir=tmp_path).fit(Net(), data, data)
    before, trial = (summary(tmp_path), logged(tmp_path)), engine(fast_dev_run=True, run_dir=tmp_path)
    trial.fit(Net(), data, data)
    trial.fit(Net(), data, data, resume="auto")
    trial.evaluate(Net(), data)
    assert (summary(tmp_path), logged(tmp_path)) == before
