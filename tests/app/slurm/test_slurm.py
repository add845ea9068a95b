"""Runs and sweeps under a real Slurm. Time limits are whole minutes, so those jobs start first, and wait."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.app.slurm import cluster
from tests.app.sweep.dashboard import eventually
from tests.app.sweep.project import Project

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]
XLTRAIN = f"{shlex.quote(sys.executable)} -m xltrain experiment=line accel=cpu"
HELD = f"srun {XLTRAIN} model.fault=hold resume=auto"
SUBMITIT = ("hydra/launcher=submitit_slurm", "accel=cpu", "model.fault=hold")


@pytest.fixture(scope="module")
def slurm():
    if cluster.missing() and os.environ.get("XLTRAIN_REQUIRE_SLURM") != "1":
        pytest.skip(f"needs Slurm's {cluster.missing()[0]}")
    with cluster.running() as running:
        yield running


@contextlib.contextmanager
def sweeping(slurm, project, *overrides):
    command = project.command(*SUBMITIT, *overrides)
    with open(project.folder / "sweep.log", "w") as log:
        sweep = subprocess.Popen(command, cwd=project.folder, env=slurm.env, stdout=log, stderr=log)
    try:
        yield sweep
    finally:
        sweep.kill()
        sweep.wait()
        print(*(file.read_text() for file in [project.folder / "sweep.log", *project.folder.rglob("*_log.*")]))


@pytest.fixture(scope="module", autouse=True)
def limited(slurm, tmp_path_factory):
    """Jobs that run into their time limit, in the partition that nothing pre-empts.

    Slurm warns half a minute early, so a limit of one minute would end a job that starts slowly before it trains.
    """
    project = Project(tmp_path_factory.mktemp("limited"))
    flags = "--partition=urgent", "--time=2"
    warned = slurm.submit(f"{HELD} hydra.run.dir=warned", *flags, "--signal=USR1@1", cwd=project.folder)
    unwarned = slurm.submit(f"{HELD} hydra.run.dir=unwarned", *flags, cwd=project.folder)
    limits = [f"hydra.launcher.{each}" for each in ("timeout_min=2", "signal_delay_s=1", "max_num_timeout=1")]
    with sweeping(slurm, project, *limits, "hydra.launcher.partition=urgent") as sweep:
        yield SimpleNamespace(project=project, warned=warned, unwarned=unwarned, sweep=sweep)


@pytest.fixture(scope="module")
def unbroken(slurm, tmp_path_factory):
    """The weights of the run that all the others must end on. `srun` with one task is an ordinary run."""
    project = Project(tmp_path_factory.mktemp("unbroken"))
    slurm.call("srun", *shlex.split(XLTRAIN), "hydra.run.dir=run", cwd=project.folder)
    return weights(project.folder / "run")


def weights(folder):
    return torch.load(folder / "checkpoints/last.pt")["model"]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def assert_carried_on(folder, unbroken):
    """It saved in mid-epoch when it was stopped, and its second start made only the steps that were left."""
    assert summary(folder)["status"] == "completed"
    assert len(json.loads((folder / "run.json").read_text())["starts"]) == 2
    assert "step 7" in (folder / "xltrain.log").read_text() and not (folder / "previous").exists()
    torch.testing.assert_close(weights(folder), unbroken, rtol=0, atol=0)


def test_tasks_with_one_config_are_the_ranks_of_one_run(slurm, tmp_path):
    project = Project(tmp_path)
    output = slurm.call("srun", "-n", "2", *shlex.split(XLTRAIN), cwd=project.folder)
    assert "2 tasks have the same config" in output
    [folder] = (tmp_path / "outputs/line").iterdir()
    assert summary(folder)["accel"]["processes"] == 2
    assert [(epoch["steps"], epoch["samples"]) for epoch in summary(folder)["epochs"]] == [(2, 32)] * 3


def test_tasks_with_different_configs_run_apart(slurm, tmp_path):
    project = Project(tmp_path)
    seed = "engine.seed=${oc.env:SLURM_PROCID}"
    assert "different configs" in slurm.call("srun", "-n", "2", *shlex.split(XLTRAIN), seed, cwd=project.folder)
    one, other = map(summary, (tmp_path / "outputs/line").iterdir())
    assert (one["steps"], other["steps"]) == (12, 12) and one["metrics"]["val/loss"] != other["metrics"]["val/loss"]


def test_tasks_import_torch_with_the_jobs_variables(slurm, tmp_path):
    project = Project(tmp_path)
    variable = "+hydra.job.env_set.TORCH_LOGS=no_such_log"  # torch reads it on import, and refuses this value.
    output = slurm.call("srun", "-n", "2", *shlex.split(XLTRAIN), variable, cwd=project.folder, check=False)
    assert output.count("Invalid log settings: no_such_log") == 2


def test_a_requeued_job_saves_and_carries_on(slurm, unbroken, tmp_path):
    project = Project(tmp_path)
    job = slurm.submit(f"{HELD} hydra.run.dir=run", cwd=project.folder)
    eventually((tmp_path / "run/held").exists, 200)
    slurm.call("scontrol", "requeue", job)
    assert slurm.ended(job)["JobState"] == "COMPLETED"
    assert_carried_on(tmp_path / "run", unbroken)


@pytest.mark.parametrize("partition", ["usual", "graceful"])
def test_a_sweeps_preempted_job_saves_and_carries_on(slurm, unbroken, tmp_path, partition):
    project = Project(tmp_path)
    with sweeping(slurm, project, f"hydra.launcher.partition={partition}", "hydra.launcher.cpus_per_task=9") as sweep:
        eventually((project.sweep_dir / "0/held").exists, 200)
        slurm.submit("true", "--partition=urgent", "--cpus-per-task=9", cwd=tmp_path)
        assert sweep.wait(200) == 0
    assert_carried_on(project.sweep_dir / "0", unbroken)


def test_a_sweeps_cancelled_job_saves_and_is_not_requeued(slurm, tmp_path):
    project = Project(tmp_path)
    with sweeping(slurm, project, "hydra.launcher.name=doomed") as sweep:
        eventually((project.sweep_dir / "0/held").exists, 200)
        job = slurm.call("squeue", "--noheader", "--name=doomed", "--format=%i").strip()
        slurm.call("scancel", job)
        assert sweep.wait(200) == 1
    assert [(row["status"], row["steps"]) for row in project.rows()] == [("interrupted", "7")]
    assert slurm.ended(job)["JobState"] == "CANCELLED"


def test_a_job_that_is_warned_of_its_time_limit_requeues_itself(slurm, limited, unbroken):
    job = slurm.ended(limited.warned)
    assert (job["JobState"], job["Restarts"]) == ("COMPLETED", "1")
    assert_carried_on(limited.project.folder / "warned", unbroken)


def test_a_job_that_hits_its_time_limit_saves(slurm, limited):
    assert slurm.ended(limited.unwarned)["JobState"] == "TIMEOUT"
    stopped = summary(limited.project.folder / "unwarned")
    assert (stopped["status"], stopped["reason"], stopped["steps"]) == ("interrupted", "SIGTERM", 7)


def test_a_sweeps_job_carries_on_after_its_time_limit(limited, unbroken):
    assert limited.sweep.wait(200) == 0
    assert_carried_on(limited.project.sweep_dir / "0", unbroken)
