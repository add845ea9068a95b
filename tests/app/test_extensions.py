"""A device and a tracker that live in a user's project, and use public names alone."""

import json
import sys
from pathlib import Path

import pytest
import torch

MODULE = """
import json
import torch
import xltrain as xt

class Counting(xt.accel.Accelerator):
    device = torch.device("cpu")
    kind = "abacus"

    def __init__(self, beads, processes=1):
        self.beads, self.processes = beads, processes

    def describe(self):
        return f"an abacus of {self.beads} beads"

class Diary(xt.Tracker):
    def __init__(self, path):
        self.path = path

    def note(self, *entry):
        with open(self.path, "a") as file:
            print(json.dumps(entry), file=file)

    def start(self, run, run_id):
        self.note("start", run.stage, run_id)
        return run_id or f"the run in {self.path}"

    def log_config(self, config):
        self.note("config", config)

    def log_scalars(self, scalars, step):
        self.note("scalars", scalars)

    def finish(self, status):
        self.note("finish", status)
"""
ABACUS = "accel._target_=own.Counting accel.beads=9"


@pytest.fixture
def project(toy_project):
    toy_project.write("own.py", MODULE)
    yield toy_project
    sys.modules.pop("own", None)


def test_an_own_device_trains_as_the_cpu_does(project):
    assert "an abacus of 9 beads" in project.run(f"experiment=toy {ABACUS} hydra.run.dir=own").out
    assert project.json("own/summary.json")["accel"]["kind"] == "abacus"
    project.run("experiment=toy accel=cpu hydra.run.dir=cpu")
    torch.testing.assert_close(project.weights("own"), project.weights("cpu"))


def test_a_bundled_device_takes_the_place_of_an_experiments_own(project):
    project.write("conf/experiment/abacus.yaml", "defaults: [toy]\naccel: {_target_: own.Counting, beads: 9}")
    assert project.run("experiment=abacus accel=cpu --cfg job --package accel").out == "name: cpu\nprocesses: 1\n"


def diary(path, kind):
    return [entry[1:] for entry in map(json.loads, Path(path).read_text().splitlines()) if entry[0] == kind]


def test_an_own_tracker_follows_a_run_on_an_own_device_through_a_resume(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    tracker = "tracker._target_=own.Diary tracker.path=diary 'vars.token=${oc.env:TOKEN}'"
    project.run(f"experiment=toy {ABACUS} {tracker} dataset.test=null hydra.run.dir=run")
    project.run("resume=run engine.max_epochs=3")
    assert diary("diary", "start") == [["train", None], ["train", "the run in diary"]]
    assert diary("diary", "finish") == [["completed"]] * 2
    configs = [(config["engine"]["max_epochs"], config["vars"]["token"]) for [config] in diary("diary", "config")]
    assert configs == [(2, "${oc.env:TOKEN}"), (3, "${oc.env:TOKEN}")]
    latest = {name: value for [scalars] in diary("diary", "scalars") for name, value in scalars.items()}
    assert latest["val/loss"] == project.json("run/summary.json")["metrics"]["val/loss"]
    assert not any(b"hunter2" in file.read_bytes() for file in Path("run").rglob("*") if file.is_file())


@pytest.mark.parametrize(
    "several",
    [
        "'tracker=[tensorboard,one,two]'",
        "'tracker.a={_target_:own.Diary,path:one}' 'tracker.b={_target_:own.Diary,path:two}'",
    ],
)
def test_several_trackers_get_the_same(project, several):
    for name in ("one", "two"):
        project.write(f"conf/tracker/{name}.yaml", f"_target_: own.Diary\npath: {name}")
    project.run(f"experiment=toy debug=fast {several} hydra.run.dir=run")
    assert diary("one", "scalars") == diary("two", "scalars") != []
    assert list(Path("run/tensorboard").glob("events.*"))


@pytest.mark.slow
def test_an_own_device_gets_its_processes_in_a_sweep(project):
    project.run(f"-m experiment=toy {ABACUS} accel.processes=2 hydra.sweep.dir=sweep")
    assert project.json("sweep/0/summary.json")["accel"] == {"kind": "abacus", "processes": 2, "devices": 2}


@pytest.mark.parametrize(
    ("wrong", "remedy"),
    [
        ("accel._target_=own.Counting accel.beds=9", "Did you mean accel.beads?"),
        ("tracker._target_=toy.Line", "must make an xltrain.Tracker"),
        ("tracker.mine._target_=own.Diary", "tracker.mine.path="),
        ("tracker.path=diary", "tracker needs a _target_"),
        ("tracker=tensorbord", "Did you mean tracker=tensorboard?"),
        ("accel._target_=toy.Line", "must make an xltrain.accel.Accelerator"),
    ],
)
def test_a_wrong_target_is_refused(project, wrong, remedy):
    assert remedy in project.refusal(f"experiment=toy {wrong}")
