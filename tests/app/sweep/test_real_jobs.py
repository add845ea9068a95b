"""Sweeps as users run them: the command line, real processes, the real plugins and a real TensorBoard."""

import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from omegaconf import OmegaConf

from tests.app.sweep.dashboard import eventually, hparams_rows, serving
from tests.app.sweep.project import Project

pytestmark = pytest.mark.slow
GRID = "+variant=slow,crash,fast,middle"
VARIANTS = {"slow": (0.001, "none"), "crash": (0.03, "exit"), "fast": (0.1, "none"), "middle": (0.01, "none")}
one_sweep = pytest.mark.xdist_group("crashed sweep")


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    """Four jobs on two (named, not real) GPUs, of which one calls os._exit; then the same command again."""
    project = Project(tmp_path_factory.mktemp("crashed"))
    (project.folder / "conf/variant").mkdir()
    for name, (lr, fault) in VARIANTS.items():
        text = f"# @package _global_\noptim: {{lr: {lr}}}\nmodel: {{fault: {fault}}}\n"
        (project.folder / f"conf/variant/{name}.yaml").write_text(text)
    first = project.sweep(GRID, "hydra.launcher.n_jobs=3", CUDA_VISIBLE_DEVICES="14,15")
    seen = SimpleNamespace(project=project, first=first, first_rows=project.rows(), first_starts=project.starts())
    shutil.copytree(project.sweep_dir, project.folder / "both/before")
    project.mend()
    seen.second = project.sweep(GRID)
    shutil.copytree(project.sweep_dir, project.folder / "both/after")
    with serving(project.folder / "both", project.folder / "tensorboard.log") as seen.url:
        eventually(lambda: sum("test/loss" in row[1] for row in hparams_rows(seen.url).values()) == 7)
        eventually(lambda: len(hparams_rows(seen.url)) >= 8)
        yield seen


@one_sweep
def test_a_hard_crash_costs_one_job(crashed):
    assert crashed.first.returncode == 1, crashed.first.stderr
    assert "Traceback" not in crashed.first.stderr
    rows = [(row["variant"], row["status"]) for row in crashed.first_rows]
    assert rows == [("fast", "completed"), ("middle", "completed"), ("slow", "completed"), ("crash", "failed")]
    assert "status 7" in crashed.first_rows[-1]["error"]
    assert "#1 failed" in crashed.first.stdout
    assert shlex.split(crashed.first.stdout.splitlines()[-1])[-1] == "hydra.sweep.dir='my sweep'"


@one_sweep
def test_each_job_has_a_process_and_one_gpu(crashed):
    assert len({start["pid"] for start in crashed.first_starts}) == 4
    assert {start["gpu"] for start in crashed.first_starts} == {"14", "15"}


@one_sweep
def test_a_second_run_repeats_only_the_failed_job(crashed):
    project = crashed.project
    assert crashed.second.returncode == 0, crashed.second.stderr
    assert [start["fault"] for start in project.starts()[4:]] == ["exit"]
    assert [row["variant"] for row in project.rows()] == ["fast", "crash", "middle", "slow"]
    for row in project.rows():
        summary = project.summary(row["job"])
        assert (row["status"], summary["steps"]) == ("completed", 12)
        assert float(row["val/loss"]) == summary["metrics"]["val/loss"]
        assert float(row["test/loss"]) == summary["metrics"]["test/loss"]
        assert (
            OmegaConf.load(project.sweep_dir / row["job"] / ".hydra/config.yaml").optim.lr
            == (VARIANTS[row["variant"]][0])
        )


def test_a_job_keeps_its_result_if_its_folder_is_trained_on_and_named_validation_ranks_it(toy_project):
    named = "~dataset.val 'dataset.val={news:{_target_:toy.points,size:5}}'"
    command = f"-m experiment=toy {named} vars.note=é,ü hydra.sweep.dir=sweep"
    assert "Jobs by best/val/news/loss, lowest first" in toy_project.run(command).out
    before = Path("sweep/sweep.csv").read_text(encoding="utf-8")
    toy_project.run("resume=sweep/0 engine.max_epochs=5 optim.lr=0.001")
    assert "Skipping 2 finished jobs" in toy_project.run(command).out
    assert Path("sweep/sweep.csv").read_text(encoding="utf-8") == before and ",é," in before


@one_sweep
def test_hparams_has_a_true_row_for_each_job(crashed):
    rows = hparams_rows(crashed.url)
    assert sorted(rows) == [f"{when}/{job}/tensorboard" for when in ("after", "before") for job in range(4)]
    for name, (settings, metrics, sessions) in rows.items():
        job = int(name.split("/")[1])
        assert settings["optim.lr"] == list(VARIANTS.values())[job][0]
        if name.startswith("before/1"):
            assert (settings["status"], sessions) == ("failed", ["STATUS_FAILURE"])
            assert "Final/val/loss" not in metrics
        else:
            assert (settings["status"], sessions) == ("completed", ["STATUS_SUCCESS"])
            for metric in ("val/loss", "test/loss"):
                assert metrics[f"Final/{metric}"] == pytest.approx(crashed.project.summary(job)["metrics"][metric])


@one_sweep
def test_the_hparams_tab_opens_on_the_results_in_a_browser(crashed):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium and not os.environ.get("XLTRAIN_REQUIRE_BROWSER"):
        pytest.skip("needs Chromium")
    from playwright.sync_api import expect, sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(viewport={"width": 1800, "height": 900})
        page.route(lambda url: not url.startswith(crashed.url), lambda route: route.abort())
        expect.set_options(timeout=60_000)
        page.goto(f"{crashed.url}/#hparams", timeout=150_000)
        table = page.locator("tf-hparams-table-view")
        expect(table.get_by_text("/tensorboard")).to_have_count(8, timeout=90_000)
        expect(table.get_by_text("completed", exact=True)).to_have_count(7)
        expect(table.get_by_text("failed", exact=True)).to_have_count(1)
        for column in ("optim.lr", "Final/val/loss"):
            expect(table.get_by_text(column, exact=True)).to_be_visible()
        best = crashed.project.summary(2)["metrics"]["val/loss"]
        expect(table.get_by_text(f"{best:#.5g}", exact=True).first).to_be_visible()


def test_ctrl_c_saves_and_a_second_run_equals_the_unbroken_job(tmp_path):
    project = Project(tmp_path)
    with subprocess.Popen(
        project.command("model.fault=wait,none"),
        cwd=tmp_path,
        start_new_session=True,
        stdout=subprocess.PIPE,
        text=True,
    ) as sweep:
        try:
            eventually((tmp_path / "waiting").exists)
            os.killpg(sweep.pid, signal.SIGINT)
            output = sweep.communicate(timeout=90)[0]
        finally:
            sweep.kill()
    assert sweep.returncode == 130
    assert "To carry on" in output
    assert [row["status"] for row in project.rows()] == ["interrupted", "pending"]
    assert 6 <= project.summary(0)["steps"] < 12

    project.mend()
    again = project.sweep("model.fault=wait,none")
    assert again.returncode == 0, again.stderr
    assert not (project.sweep_dir / "0/previous").exists()
    resumed, unbroken = (torch.load(project.sweep_dir / f"{job}/checkpoints/last.pt")["model"] for job in (0, 1))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_under_submitit_a_crash_costs_one_job_and_a_preempted_job_resumes(tmp_path):
    project = Project(tmp_path)
    done = project.sweep("model.fault=exit,preempted", "hydra/launcher=submitit_local")
    assert done.returncode == 1, done.stderr
    assert [(row["job"], row["status"]) for row in project.rows()] == [("1", "completed"), ("0", "failed")]
    assert sorted(start["fault"] for start in project.starts()) == ["exit", "preempted", "preempted"]
    assert project.summary(1)["steps"] == 12
    assert not (project.sweep_dir / "1/previous").exists()


def test_optuna_gets_real_values_and_outlives_a_failed_trial(tmp_path):
    project = Project(tmp_path)
    # The grid is visited in a random order, and either must work.
    search = ("hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_jobs=1")
    done = project.sweep(*search, "model.fault=choice(raise,none)")
    assert done.returncode == 1, done.stderr
    good, bad = project.rows()
    assert (good["status"], bad["status"]) == ("completed", "failed")
    assert "a fault in the model" in bad["error"]
    results = OmegaConf.load(project.sweep_dir / "optimization_results.yaml")
    assert (results.best_params, results.best_value) == ({"model.fault": "none"}, float(good["val/loss"]))


@pytest.mark.xla
def test_one_sweep_runs_on_the_cpu_and_on_xla(tmp_path):
    project = Project(tmp_path)
    done = project.sweep("accel=xla_cpu,cpu", "engine.max_epochs=1")
    assert done.returncode == 0, done.stderr
    assert [project.summary(job)["accel"]["kind"] for job in (0, 1)] == ["xla", "cpu"]
