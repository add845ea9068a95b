"""`engine.remote` and URLs from the command line."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support import assert_same, logged, saved, summary


@pytest.mark.slow
def test_one_command_carries_on_from_an_empty_disk_with_the_saved_config(toy_project, tmp_path):
    copy, run = tmp_path / "copy", toy_project.root / "run"
    command = f"experiment=toy resume=auto engine.remote=file://{copy} hydra.run.dir=run"
    toy_project.run("experiment=toy optim.lr=0.01 engine.max_epochs=3 ~dataset.test hydra.run.dir=whole")
    toy_project.run(f"{command} optim.lr=0.01 ~dataset.test")
    assert list(copy.glob("tensorboard/*hparams")) and (copy / ".hydra/config.yaml").exists()
    shutil.rmtree(run)
    assert "at step 12" in toy_project.run(f"{command} engine.max_epochs=3").out
    assert_same(saved(copy)["model"], toy_project.weights("whole"))
    assert logged(copy) == logged(toy_project.root / "whole")
    assert len(json.loads((copy / "run.json").read_text())["starts"]) == 2
    assert (copy / "xltrain.log").read_text().count("device: ") == 2
    assert len(list(copy.glob("tensorboard/*hparams"))) == 1


@pytest.mark.slow
def test_a_url_gives_the_runs_config_and_weights(toy_project, tmp_path):
    moved = tmp_path / "moved"
    toy_project.run(f"experiment=toy engine.remote={tmp_path}/copy resume=auto")
    (tmp_path / "copy").rename(moved)
    url, loss = f"file://{moved}", summary(moved)["metrics"]["test/loss"]
    commands = [f"resume={url}", f"experiment=toy init={url}", f"experiment=toy checkpoint={url}/checkpoints/best.pt"]
    for number, command in enumerate(commands):
        assert not toy_project.run(f"{command} mode=test hydra.run.dir={number}").err
        assert toy_project.json(f"{number}/summary.json")["metrics"]["test/loss"] == loss
    assert "at step 12" in toy_project.run(f"resume={url} engine.max_epochs=3 hydra.run.dir=more").out
    assert saved(moved)["step"] == 18 and not (tmp_path / "copy").exists()
    assert "does not exist" in toy_project.refusal(f"resume={url}x")
    assert "does not exist" in toy_project.refusal(f"experiment=toy checkpoint={url}/checkpoints/bets.pt")


@pytest.mark.parametrize(
    "given",
    [
        "engine.remote=memory://me:hunter2@host/run",
        "-m engine.remote=memory://host/run?token=hunter2 optim.lr=1,2",
        "resume=memory://me:hunter2@host/run",
        "init=${oc.env:PLACE}",
        "engine.remote=${oc.env:PLACE}",
        "resume=${oc.env:PLACE}",
    ],
)
def test_credentials_in_a_url_are_refused_and_not_repeated(toy_project, monkeypatch, given):
    monkeypatch.setenv("PLACE", "memory://me:hunter2@host/run")
    answer = toy_project.run(f"experiment=toy {given}", status=2)
    assert "password" in answer.err and "hunter2" not in answer.out + answer.err
    assert not (toy_project.root / "outputs").exists()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::xltrain.XltrainWarning")
def test_predictions_that_cannot_be_uploaded_fail_the_command_and_stay_on_disk(toy_project, tmp_path):
    copy = tmp_path / "copy"
    toy_project.run(f"experiment=toy engine.remote={copy} engine.max_steps=1 hydra.run.dir=run")
    (copy / "predictions").write_text("a file in the folder's way")
    assert "were not added" in toy_project.run("resume=run mode=predict", status=1).err
    assert summary(toy_project.root / "run")["status"] == "completed"
    (copy / "predictions").unlink()
    toy_project.run("resume=run")
    [file] = (toy_project.root / "run/predictions").iterdir()
    assert (copy / "predictions" / file.name).read_bytes() == file.read_bytes()


def test_a_runs_config_is_fetched_and_checked_without_torch(toy_project, tmp_path):
    toy_project.run(f"experiment=toy engine.remote={tmp_path}/copy engine.max_epochs=1")
    program = f"""
import sys
from xltrain.app import main
assert main(["resume=file://{tmp_path}/copy", "engine.precision=8"]) == 2
assert main(["experiment=toy", "engine.remote=s4://bucket"]) == 2
assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0 and "engine.precision=8" in result.stderr, result.stderr


@pytest.mark.slow
def test_each_job_of_a_sweep_has_a_copy_and_carries_on_from_no_other(toy_project, tmp_path):
    copy = tmp_path / "copy"
    command = f"-m experiment=toy resume=auto engine.remote=file://{copy} hydra.sweep.dir=sweep"
    toy_project.run(f"{command} optim.lr=0.1,0.2")
    second = saved(copy / "1")["model"]
    assert_same(second, toy_project.weights("sweep/1"))
    shutil.rmtree(toy_project.root / "sweep")
    toy_project.run(f"{command} optim.lr=0.1,0.3")
    assert "the run had ended" in (copy / "0/xltrain.log").read_text()
    assert "the run had ended" not in (copy / "1/xltrain.log").read_text()
    assert_same(saved(copy / "1/previous/1")["model"], second)
