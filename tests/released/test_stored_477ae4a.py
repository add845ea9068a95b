"""Runs, remote copies and sweeps that release 477ae4a left behind carry on to the end of its unbroken run."""

import functools
import os

import pytest

import xltrain as xt
from tests.released import programs_477ae4a as programs
from tests.released.test_stored_runs import (
    ROUNDING,
    assert_like_unbroken,
    resume_command,
    resume_sweep,
    seen,
    unpack,
    weights_in,
)
from tests.support import assert_same, engine, saved, summary

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*waiting for the loader")
QUICK = ("averaged-buffers",)


def stored(name, folder):
    """The stopped run and the unbroken one, in another place and with other file times than they were made with."""
    unpack(f"477ae4a/{name}", folder)
    for file in folder.glob("corpus/*"):
        os.utime(file, (1e9, 1e9))
    return folder / "stopped", folder / "unbroken"


def best_steps(folder):
    return summary(folder)["best"]["step"], sorted(path.stem for path in folder.glob("checkpoints/top-*"))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in programs.RUNS
        if name != "averaged"
    ],
)
def test_a_stored_run_resumes(name, tmp_path):
    stopped, unbroken = stored(name, tmp_path)
    programs.train(name, stopped)
    assert_like_unbroken(stopped, unbroken)
    assert summary(stopped)["reason"] == summary(unbroken)["reason"]
    assert not (stopped / "previous").exists()
    assert best_steps(stopped) == best_steps(unbroken)
    if name.startswith("remote"):
        assert_same(weights_in(tmp_path / "stopped-copy"), weights_in(unbroken), ROUNDING)


@pytest.mark.slow
def test_an_average_without_running_statistics_goes_on(tmp_path):
    """Its validation figures are not compared: that release validated with the latest statistics."""
    stopped, unbroken = stored("averaged", tmp_path)
    programs.train("averaged", stopped)
    ours, theirs = saved(stopped), saved(unbroken)
    assert seen(stopped) == seen(unbroken)
    assert_same(ours["model"], theirs["model"], ROUNDING)
    averages = theirs["evaluation_weights"]
    assert_same({name: ours["evaluation_weights"][name] for name in averages}, averages, ROUNDING)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["chain", "chain-two-processes"])
def test_a_stored_chain_gives_each_record_once_to_other_readers(name, tmp_path):
    def words(folder):
        rows = [row for rank in seen(folder) for epoch, _, batch, _ in rank if epoch == 0 for row in batch]
        return sorted(word for row in rows for word in row if word >= programs.FIRST_WORD)

    stopped, unbroken = stored(name, tmp_path)
    programs.fit(functools.partial(programs.on_chain, workers=0), stopped)
    assert words(stopped) == words(unbroken) == list(range(programs.FIRST_WORD, words(unbroken)[-1] + 1))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["averaged-buffers", "sharded"])
def test_the_stored_best_scores_what_it_scored(name, tmp_path):
    _, unbroken = stored(name, tmp_path)
    task, loader = programs.Layers(norm=name != "sharded"), programs.validation_data()
    tested = engine(run_dir=unbroken).evaluate(task, loader, "best")
    assert tested["test/loss"] == pytest.approx(summary(unbroken)["best"]["metrics"]["val/loss"], abs=ROUNDING)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["command", "command-lm"])
def test_a_stored_run_resumes_from_the_command_line_and_loads(name, tmp_path):
    resume_command(f"477ae4a/{name}", tmp_path)
    assert_same(xt.load(tmp_path / "unbroken"), weights_in(tmp_path / "unbroken", "best"))


@pytest.mark.slow
def test_a_stored_sweep_carries_on_without_repeating_a_job(tmp_path):
    resume_sweep("477ae4a/sweep", tmp_path)
