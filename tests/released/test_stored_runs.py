"""Runs and sweeps that release 0.1.0 left behind carry on to the end of that release's unbroken run."""

import csv
import json
import tarfile
import zipfile
from pathlib import Path

import pytest

import xltrain as xt
from tests.released import programs
from tests.released.programs_477ae4a import Layers
from tests.support import assert_same, curves, logged, saved, summary, weights

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*waiting for the loader")
ROUNDING = 1e-5


def unpack(name, folder):
    with tarfile.open(Path(__file__).with_name("stored") / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")


def seen(folder):
    files = sorted(folder.glob("seen-*.jsonl"))
    return [[json.loads(line) for line in file.read_text().splitlines()] for file in files]


def weights_in(folder, checkpoint="last"):
    path = folder / "checkpoints" / checkpoint
    if path.is_dir() or not zipfile.is_zipfile(path.with_suffix(".pt")) or tarfile.is_tarfile(path.with_suffix(".pt")):
        # It is sharded, or the index or the archive of that in a remote copy, which `torch.load` can't open.
        # All such stored runs train `Layers`.
        return weights(xt.load(folder, checkpoint, task=Layers()))
    return saved(folder, checkpoint)["model"]


def assert_like_unbroken(folder, unbroken):
    """Later releases may add metrics and fields, so only the stored ones are compared."""
    assert seen(folder) == seen(unbroken)
    for checkpoint in ("last", "best"):
        assert_same(weights_in(folder, checkpoint), weights_in(unbroken, checkpoint), ROUNDING)
    ours, theirs = summary(folder), summary(unbroken)
    assert (ours["status"], ours["steps"]) == ("completed", theirs["steps"])
    assert [text for text in ours["warnings"] if "waiting for the loader" not in text] == []
    records = zip(
        [ours["metrics"], *ours["epochs"], *logged(folder)],
        [theirs["metrics"], *theirs["epochs"], *logged(unbroken)],
        strict=True,
    )
    for record, expected in records:
        assert {key: record[key] for key in expected} == pytest.approx(expected, abs=ROUNDING)
    assert [step for step, _ in curves(folder)["val/loss"]] == [step for step, _ in curves(unbroken)["val/loss"]]


@pytest.mark.parametrize("stop", programs.STOPS)
@pytest.mark.parametrize("name", programs.LOADERS)
def test_a_stored_run_resumes(name, stop, tmp_path):
    unpack(name, tmp_path)
    folder = tmp_path / f"stopped-{stop}"
    assert stop <= saved(folder)["step"] <= stop + 1
    programs.train(name, folder)
    assert_like_unbroken(folder, tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("name", programs.LOADERS)
def test_a_new_run_repeats_the_stored_one(name, tmp_path):
    unpack(name, tmp_path)
    programs.train(name, tmp_path / "new")
    assert_like_unbroken(tmp_path / "new", tmp_path / "unbroken")


def resume_command(name, tmp_path):
    unpack(name, tmp_path)
    assert saved(tmp_path / "stopped")["step"] == programs.COMMAND_STOP
    programs.command("resume=stopped", tmp_path)
    assert_like_unbroken(tmp_path / "stopped", tmp_path / "unbroken")


def resume_sweep(name, tmp_path):
    def finished_job():
        return {file: file.read_bytes() for file in (sweep / "0").rglob("*") if file.is_file()}

    unpack(name, tmp_path)
    sweep = tmp_path / "sweep"
    before = finished_job()
    assert summary(sweep / "1")["status"] == "interrupted"
    programs.command(programs.SWEEP.replace("step=0,27", "step=-1,27,0"), tmp_path)
    assert finished_job() == before
    with open(sweep / "sweep.csv", newline="", encoding="utf-8-sig") as file:
        jobs = {row["job"]: (row["callbacks.terminate.step"], row["status"]) for row in csv.DictReader(file)}
    assert jobs == {"0": ("0", "completed"), "1": ("27", "completed"), "2": ("-1", "completed")}
    assert not (sweep / "1/previous").exists()
    for job in "12":
        assert_like_unbroken(sweep / job, sweep / "0")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["command", "command-mnist-iter"])
def test_a_stored_run_resumes_from_the_command_line(name, tmp_path):
    resume_command(name, tmp_path)


@pytest.mark.slow
def test_a_stored_sweep_carries_on_without_repeating_a_job(tmp_path):
    resume_sweep("sweep", tmp_path)
