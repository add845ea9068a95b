"""The best checkpoint in summaries, sweeps and `compare`."""

import contextlib
import csv
import json
import shutil
import statistics
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import xltrain as xt
from tests.support import Net, batches, engine, logged, saved, summary
from xltrain.app.launch.start import start_job

# Validation asks for another line than training does. A quick job passes close to it, and ends far away.
OVERFITS = """
import torch, xltrain as xt

class Passes(xt.Task):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def step(self, batch):
        return (self.weight - (10 if self.training else 1)).square()
"""
SWEEP = (
    "-m experiment=toy ~model.width model._target_=overfits.Passes optim=sgd optim.momentum=0 "
    "engine.val_check_interval=1 engine.max_steps=4 hydra.sweep.dir=sweep "
)


@pytest.fixture
def project(toy_project, monkeypatch):
    """A sweep's jobs train in this process."""

    @contextlib.contextmanager
    def command(job):
        yield ["sh", "-c", f"exit {start_job(job)}"]

    monkeypatch.setattr("xltrain.app.sweep.job_process.child_command", command)
    toy_project.write("overfits.py", OVERFITS)
    return toy_project


def rows():
    with open("sweep/sweep.csv", newline="") as file:
        return list(csv.DictReader(file))


def test_the_summary_names_the_best_checkpoint_also_after_a_resume(tmp_path):
    class Worsens(Net):
        def eval_step(self, batch):
            return self.loss(batch) + abs(self.run.step - 4)

    data = batches(range(4), 2)
    for epochs in (3, 5, 5):
        result = engine(max_epochs=epochs, run_dir=tmp_path).fit(Worsens(), data, data, resume="auto")
        lowest = min(line["val/loss"] for line in logged(tmp_path) if "val/loss" in line)
        assert (result.best["step"], result.best["metrics"]["val/loss"]) == (4, lowest)
        assert summary(tmp_path)["best"] == result.best
    assert saved(tmp_path, "best")["step"] == 4
    assert engine(max_epochs=1, run_dir=tmp_path / "blind").fit(Net(), data).best is None


def test_a_sweep_chooses_the_job_with_the_best_checkpoint(project):
    out = project.run(SWEEP + "optim.lr=0.005,0.05").out
    assert out.split("Jobs by best/val/loss, lowest first:\n")[1].splitlines()[1].split()[:2] == ["1", "0.05"]
    winner, other = rows()
    assert "#1 completed: best/val/loss 0\n" in out and "#0 completed: best/val/loss 0.3672\n" in out
    assert (winner["job"], winner["best/step"]) == ("1", "1")
    assert float(winner["best/val/loss"]) < float(other["best/val/loss"])
    assert float(winner["val/loss"]) > float(other["val/loss"])
    for row in rows():
        [point] = EventAccumulator(f"sweep/{row['job']}/tensorboard").Reload().Scalars("Final/best/val/loss")
        assert point.value == pytest.approx(float(row["best/val/loss"]))

    assert "Jobs by val/loss" in project.run(SWEEP + "optim.lr=0.005 objective=val/loss").out
    assert rows()[0]["job"] == "0"
    assert "sweep/0?" in project.refusal("mode=export resume=sweep")
    with pytest.raises(xt.ConfigError, match="such as .*sweep/0"):
        xt.load("sweep")

    project.run("resume=sweep/0 engine.max_steps=6")
    answer = project.run("compare sweep")
    header, first, _ = (line.split() for line in answer.out.splitlines())
    shown = dict(zip(header, first, strict=True))
    # Each step takes the weight 1% of its way to 10.
    assert (shown["steps"], shown["best/val/loss"]) == ("6", f"{(9 - 10 * 0.99**6) ** 2:.4g}")
    assert "sweep/0 has changed since its sweep" in answer.err and "sweep/1" not in answer.err

    project.write("conf/experiment/toy.yaml", Path("conf/experiment/toy.yaml").read_text() + "objective: val/loss")
    assert "Jobs by val/loss" in project.run(SWEEP + "optim.lr=0.005").out


def table(text, first_column):
    """The rows of the printed table whose header starts with `first_column`."""
    header, *lines = (line.split() for line in text[text.index(f"{first_column}  ") :].splitlines())
    return [dict(zip(header, line, strict=True)) for line in lines if len(line) == len(header)]


def test_every_table_names_the_step_of_its_figures(project):
    out = project.run(SWEEP + "optim.lr=0.05 engine.val_check_interval=2 engine.max_steps=5").out
    steps = {"best/step": "2", "val/step": "5", "test/step": "2", "steps": "5"}
    events = EventAccumulator("sweep/0/tensorboard").Reload()
    tags = {name: f"Final/weights_{name}" for name in steps} | {"steps": "Final/steps"}
    in_tensorboard = {name: f"{events.Scalars(tag)[0].value:g}" for name, tag in tags.items()}
    for row in (*rows(), *table(out, "job"), *table(project.run("compare sweep").out, "run"), in_tensorboard):
        assert steps.items() <= row.items()
    assert float(rows()[0]["val/loss"]) == pytest.approx((9 - 10 * 0.9**5) ** 2)
    assert "Results at step 5\n  val/loss" in out and "Results at step 2\n  test/loss" in out
    assert "Results at step 2\n  val/loss" in project.run("resume=sweep/0 mode=validate").out
    assert table(project.run("compare sweep/0").out, "run")[0]["val/step"] == "2"


def test_a_job_whose_last_weights_were_never_validated_is_not_taken_as_finished(project):
    command = SWEEP + "optim.lr=0.005 engine.val_check_interval=2 engine.max_steps=5"
    project.run(command)
    # As earlier releases left it.
    lines = [line for line in logged(Path("sweep/0")) if line["step"] < 5 or "val/loss" not in line]
    project.write("sweep/0/metrics.jsonl", "".join(f"{json.dumps(line)}\n" for line in lines))
    result = project.json("sweep/0/result.json")
    del result["metric_steps"]
    result["metrics"]["val/loss"] = 99.0
    project.write("sweep/0/result.json", json.dumps(result))
    assert "Skipping" not in project.run(command).out
    assert float(rows()[0]["val/loss"]) == pytest.approx((9 - 10 * 0.99**5) ** 2)
    assert "Skipping" in project.run(command).out


RATED = """
import overfits, torchmetrics, xltrain as xt

class Rated(overfits.Passes):
    def __init__(self, higher):
        super().__init__()
        self.metric = type("Weight", (torchmetrics.MeanMetric,), {"higher_is_better": higher})()

    def eval_step(self, batch):
        self.metric.update(self.weight.detach())
        return xt.Out(self.step(batch), metrics={"quality": self.metric, "recall": self.metric})
"""


@pytest.mark.parametrize(
    ("higher", "order"),
    [(True, ["0.05", "0.005"]), pytest.param(False, ["0.005", "0.05"], marks=pytest.mark.slow), (None, None)],
)
def test_the_direction_of_an_unknown_name_is_its_metrics_or_the_sweep_is_refused(project, higher, order):
    pytest.importorskip("torchmetrics")
    project.write("rated.py", RATED)
    command = SWEEP + f"model._target_=rated.Rated model.higher={json.dumps(higher)} optim.lr=0.005,0.05 objective=val/"
    if order is None:
        assert "direction=maximize" in project.refusal(command + "quality") and not Path("sweep").exists()
        return
    project.run(command + "quality")
    assert [row["optim.lr"] for row in rows()] == order
    if not higher:
        assert "Add direction=minimize" in project.run(command + "recall hydra.sweep.dir=other", status=1).out


def test_a_typed_objective_that_a_run_lacks_is_an_error(toy_project):
    assert "Did you mean objective=val/loss" in toy_project.refusal(
        "experiment=toy objective=val/los hydra.run.dir=run"
    )
    assert toy_project.json("run/summary.json")["status"] == "completed"


@pytest.mark.slow
def test_optuna_chooses_it_too_and_an_older_folder_keeps_its_objective(project):
    search = SWEEP + "hydra/sweeper=optuna hydra/sweeper/sampler=grid 'optim.lr=choice(0.005,0.05)'"
    project.run(search)
    assert OmegaConf.load("sweep/optimization_results.yaml").best_params["optim.lr"] == 0.05
    jobs = project.json("sweep/jobs.json")
    assert jobs.pop("objective") == "best/val/loss"
    project.write("sweep/jobs.json", json.dumps(jobs))
    assert "Jobs by val/loss" in project.run(search).out
    assert OmegaConf.load("sweep/optimization_results.yaml").best_params["optim.lr"] == 0.005


def test_compare_shows_what_differs_and_the_mean_over_seeds(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    swept = project.run("-m experiment=toy engine.seed=0,1 hydra.sweep.dir=all/sweep").out
    project.run("experiment=toy engine.seed=2 hydra.run.dir=all/third")
    project.write("conf/experiment/odd.yaml", 'defaults: [toy]\nvars: {note: "é\\n\\e[2J", key: "${oc.env:TOKEN}"}')
    project.run("experiment=odd optim=sgd hydra.run.dir=odd")
    engine(max_steps=1, run_dir="python").fit(Net(), batches(range(2)))

    lines = project.run("compare all odd all/third python").out.splitlines()
    settings = ["experiment", "optim", "engine.seed", "optim.weight_decay", "vars.key", "vars.note"]
    assert lines[0].split()[:8] == ["run", *settings, "status"]
    assert [line.split()[0] for line in lines[1:6]] == ["all/sweep/0", "all/sweep/1", "all/third", "odd", "python"]
    assert lines[4].split()[5:7] == ["${oc.env:TOKEN}", "é\\n\\x1b[2J"]
    losses = [summary(Path("all", run))["best"]["metrics"]["val/loss"] for run in ("sweep/0", "sweep/1", "third")]
    for text, values in ((lines[-1], losses), (swept, losses[:2])):
        assert f"{statistics.mean(values):.4g} +/- {statistics.stdev(values):.2g}" in text


def test_compare_finds_runs_at_any_depth_and_goes_on_after_a_damaged_one(toy_project):
    engine(max_steps=1, run_dir="all/a/b/c/d/deep").fit(Net(), batches(range(2)))
    Path("all/a/circle").symlink_to("..")
    shutil.copytree("all/a/b/c/d/deep", "all/sweep/0")
    for name in ("jobs.json", "0/run.json"):
        toy_project.write(f"all/sweep/{name}", "{")
    answer = toy_project.run("compare all")
    assert [line.split()[0] for line in answer.out.splitlines()] == ["run", "all/a/b/c/d/deep", "all/sweep/0"]
    assert "jobs.json" in answer.err and "0/run.json" in answer.err


@pytest.mark.parametrize(("path", "words"), [("conf", "is no run"), ("toy.py", "is no run"), ("gone", "not exist")])
def test_compare_refuses_what_is_no_run(toy_project, path, words):
    assert words in toy_project.refusal(f"compare {path}")
