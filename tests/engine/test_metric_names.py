"""Users' metrics under names that the engine or the record uses."""

import pytest
import torch

import xltrain as xt
from tests.support import SGD, At, Net, assert_same, batches, curves, engine, logged, told
from xltrain.engine import throughput

DATA = batches(range(8), 2)


def fit(task, **settings):
    return engine(**{"max_epochs": 2, "optimizer": SGD, "nonfinite": "skip", **settings}).fit(task, DATA, DATA)


def assert_kept_apart(result, names, plain):
    assert result.metrics == {**plain.metrics, **{f"{name}_user": 7 for name in names}}
    assert len(told(result)) == len(names) and all(f"{name}_user" in " ".join(told(result)) for name in names)


@pytest.mark.parametrize("name", ["loss", "lr", "grad_norm", "skipped_steps"])
def test_a_steps_metric_leaves_the_engines_true(name):
    class Reports(Net):
        def step(self, batch):
            return xt.Out(self.loss(batch), metrics={name: 7})

        def eval_step(self, batch):
            return self.loss(batch)

    assert_kept_apart(fit(Reports()), [f"train/{name}"], fit(Net()))


def test_phases_and_parameter_groups_keep_their_names_too():
    class Phased(Net):
        extra = {}

        def optimizers(self, make):
            groups = [{"params": self.net[0].parameters()}, {"params": self.net[-1].parameters(), "lr": 0.5}]
            return [xt.Phase("a", make(groups), lambda batch: xt.Out(self.loss(batch), metrics=self.extra))]

    task = Phased()
    task.extra = dict.fromkeys(["loss", "lr/1", "grad_norm"], 7)
    assert_kept_apart(fit(task), [f"train/a/{name}" for name in task.extra], fit(Phased()))


@pytest.mark.parametrize("name", ["step", "epoch", "train/loss", "val/loss", "epoch/steps", "perf/data_wait_share"])
def test_run_log_leaves_the_record_true_across_a_resume(name, tmp_path):
    plain = fit(Net(), run_dir=tmp_path / "plain")
    for epochs in (1, 2):
        logs = At(range(99), lambda run: run.log(name, 7))
        run = engine(max_epochs=epochs, optimizer=SGD, nonfinite="skip", run_dir=tmp_path / "run", callbacks=[logs])
        result = run.fit(Net(), DATA, DATA, resume="auto")
    assert_kept_apart(result, [name], plain)
    rows = [{key: value for key, value in row.items() if key != f"{name}_user"} for row in logged(tmp_path / "run")]
    assert rows == logged(tmp_path / "plain")
    assert 7 not in dict(curves(tmp_path / "run").get(name, [])).values()


class InMetrics(Net):
    def eval_step(self, batch):
        return xt.Out(self.loss(batch), metrics={"loss": 7})


class InLog(Net):
    def eval_step(self, batch):
        self.run.log("loss", 7)
        return self.loss(batch)


class InFinalize(Net):
    def finalize(self, metrics):
        return {"loss": 7}


@pytest.mark.parametrize("kind", [InMetrics, InLog, InFinalize])
def test_the_validation_loss_stays_the_loss(kind):
    assert_kept_apart(fit(kind()), ["val/loss"], fit(Net()))


@pytest.mark.parametrize("way", ["metrics", "log", "finalize", "callback"])
def test_without_a_loss_the_name_is_the_users(way):
    class Lossless(Net):
        def eval_step(self, batch):
            if way == "log":
                self.run.log("loss", 7)
            return xt.Out(None, metrics={"loss" if way == "metrics" else "other": 7})

        def finalize(self, metrics):
            return {"loss": 7} if way == "finalize" else metrics

    callback = xt.Callback()
    callback.on_eval_end = lambda run, metrics: way == "callback" and run.log("val/loss", 7)
    result = fit(Lossless(), callbacks=[callback])
    assert (result.metrics["val/loss"], told(result)) == (7, [])


def test_finalize_may_hand_the_loss_back():
    task = Net()
    task.finalize = lambda metrics: {**metrics, "double": 2 * metrics["loss"]}
    result = fit(task)
    assert told(result) == [] and result.metrics["val/double"] == 2 * result.metrics["val/loss"]


@pytest.mark.parametrize("way", ["metrics", "log", "finalize"])
def test_a_name_that_is_no_string_is_refused(way):
    task = Net()
    task.eval_step = lambda batch: xt.Out(task.loss(batch), metrics={3: 1.0} if way == "metrics" else {})
    task.finalize = lambda metrics: {3: 1.0} if way == "finalize" else {}
    with pytest.raises(xt.ConfigError, match="named 3.*strings"):
        fit(task, callbacks=[At(1, lambda run: way == "log" and run.log(3, 1.0))])


def test_a_size_in_doubt_is_refused_if_it_is_the_weight():
    unsure = {"x": torch.zeros(2), "y": torch.zeros(2), "extra": torch.zeros(3)}
    task = Net()
    task.step = lambda batch: task.loss(torch.arange(2))
    with pytest.raises(xt.ConfigError, match=r"Out\(loss, weight=.*num_samples"):
        engine(max_steps=2).fit(task, [unsure] * 3)
    assert_same(task, Net())
    task.step = lambda batch: xt.Out(task.loss(torch.arange(2)), 2)
    assert told(engine(max_steps=2).fit(task, [unsure] * 3, [unsure])) == []


@pytest.mark.parametrize("stage", ["val", "test"])
def test_a_slow_evaluation_loader_is_warned_of(stage, monkeypatch):
    clock = [0.0]
    for module in (throughput, xt.data.feed):
        monkeypatch.setattr(module, "monotonic", lambda: clock[0])

    def slow():
        for batch in batches(range(200)):
            clock[0] += 1
            yield batch

    run = engine(max_epochs=1)
    with pytest.warns(xt.XltrainWarning, match=f"time on the {stage} data waiting for the loader"):
        run.fit(Net(), DATA, slow) if stage == "val" else run.evaluate(Net(), slow)
