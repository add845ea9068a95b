"""OmegaConf resolvers that a project's own module registers."""

import subprocess
import sys

import pytest
from omegaconf import OmegaConf

MODULE = """
from omegaconf import OmegaConf
from toy import *

OmegaConf.register_new_resolver("mine.twice", lambda value: 2 * value)
"""
TWICE = "experiment=toy engine.max_epochs=1 'optim.lr=${mine.twice:0.125}'"


@pytest.fixture
def project(toy_project):
    toy_project.write("doubling.py", MODULE)
    yield toy_project
    sys.modules.pop("doubling", None)
    OmegaConf.clear_resolver("mine.twice")


@pytest.mark.parametrize(
    "named",
    [
        "model._target_=doubling.Line",
        "loader.collate_fn=doubling.shifted",
        "vars.module=doubling 'dataset.test._target_=${vars.module}.points'",
    ],
)
def test_any_module_that_the_config_names_may_register_one(project, named):
    assert project.run(f"{TWICE} {named} --cfg job --resolve --package optim.lr").out == "0.25\n"


def test_it_serves_for_the_folder_and_in_a_resume(project):
    project.run(f"{TWICE} model._target_=doubling.Line 'hydra.run.dir=run${{mine.twice:4}}'")
    assert project.json("run8/summary.json")["metrics"]["train/lr"] == 0.25
    sys.modules.pop("doubling")
    OmegaConf.clear_resolver("mine.twice")
    project.run("resume=run8 engine.max_epochs=2")
    assert project.json("run8/summary.json")["steps"] == 12


def test_one_that_no_module_registers_is_refused(project):
    assert "register the resolver in a module" in project.refusal(TWICE)


def test_the_modules_own_error_passes_through(project):
    project.write("faulty.py", "int('one')")
    assert "faulty.py" in project.run(f"{TWICE} model._target_=faulty.Line", status=1).err


@pytest.mark.slow
def test_it_resolves_for_the_ranks_of_a_job_under_another_launcher(project):
    arguments = ["-m", "experiment=toy", "model._target_=doubling.Line", "optim.lr=${mine.twice:0.125}"]
    arguments += ["accel=cpu", "accel.processes=2", "hydra/launcher=submitit_local", "hydra.sweep.dir=sweep"]
    subprocess.run([sys.executable, "-m", "xltrain", *arguments], check=True, timeout=240)
    assert project.json("sweep/0/summary.json")["metrics"]["train/lr"] == 0.25
