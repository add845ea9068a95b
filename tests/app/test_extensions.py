"""A device and a tracker that live in a user's project, and use public names alone."""

import sys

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


@pytest.mark.slow
def test_an_own_device_gets_its_processes_in_a_sweep(project):
    project.run(f"-m experiment=toy {ABACUS} accel.processes=2 hydra.sweep.dir=sweep")
    assert project.json("sweep/0/summary.json")["accel"] == {"kind": "abacus", "processes": 2, "devices": 2}


@pytest.mark.parametrize(
    ("wrong", "remedy"),
    [
        ("accel._target_=own.Counting accel.beds=9", "Did you mean accel.beads?"),
        ("accel._target_=toy.Line", "must make an xltrain.accel.Accelerator"),
    ],
)
def test_a_wrong_target_is_refused(project, wrong, remedy):
    assert remedy in project.refusal(f"experiment=toy {wrong}")
