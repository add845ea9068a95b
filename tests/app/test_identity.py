"""When a stored job and a new one are the same job."""

import json
import tarfile
from pathlib import Path

import pytest

from xltrain.app.config.compose import start_hydra
from xltrain.app.config.identity import differing_keys, job_fingerprint, job_settings
from xltrain.app.config.keys import unresolved_values

STORED_SWEEP = Path(__file__).parents[1] / "released/stored/sweep.tar.xz"


def same(one, other):
    return job_fingerprint(one) == job_fingerprint(other)


@pytest.mark.parametrize(
    "added",
    [
        {"engine.seed": 0},
        {"detect_anomaly": False},
        {"accel.devices": None},
        {"callbacks.ema.buffers": False},
        {"engine.capture": True, "engine.remote": "s3://bucket/run", "tracker.mine._target_": "mine.Tracker"},
        {"optim.lr": 1.0},
    ],
)
def test_a_missing_key_equals_its_default_and_some_keys_never_count(added):
    stored = {"optim.lr": 1, "callbacks.ema.decay": 0.9}
    assert same(stored, stored | added) and same(stored | added, stored)


@pytest.mark.parametrize(
    ("stored", "new"),
    [
        ({}, {"engine.seed": 1}),
        ({}, {"model.depth": None}),
        ({}, {"callbacks.ema.buffers": False}),
        ({"optim._target_": "torch.optim.SGD"}, {"optim._target_": "torch.optim.SGD", "optim.momentum": 0.9}),
        ({"engine.val_check_interval": 1}, {"engine.val_check_interval": 1.0}),
        ({"engine.val_check_interval": 1}, {}),
        ({}, {"trackers_seen": 1}),
    ],
)
def test_all_else_makes_another_job(stored, new):
    assert not same(stored, new)


@pytest.mark.parametrize(
    ("monitor", "mode", "is_same"), [(None, "min", True), ("val/f1", "max", True), ("val/f1", "min", False)]
)
def test_no_mode_equals_the_one_that_the_name_tells(monitor, mode, is_same):
    stored = {"callbacks.checkpoint.monitor": monitor, "callbacks.checkpoint.mode": mode}
    assert same(stored, stored | {"callbacks.checkpoint.mode": None}) == is_same


def test_the_keys_that_the_bundled_files_have_gained_leave_a_stored_job_the_same(toy_project):
    with tarfile.open(STORED_SWEEP) as archive:
        [name] = [name for name in archive.getnames() if name.endswith("jobs.json")]
        stored = json.load(archive.extractfile(name))["jobs"][0]["settings"]
    today = job_settings(unresolved_values(start_hydra().load("config", [])))
    gained = {key: value for key, value in today.items() if key not in stored}
    # The stored sweep has chosen an optimizer and a schedule of its own.
    gained = {key: value for key, value in gained.items() if not key.startswith(("optim.", "schedule."))}
    assert differing_keys(stored, stored | gained) == []
