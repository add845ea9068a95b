"""The benchmark's contenders do the same work, and its harness and tables report it truly. Nothing here is timed."""

import pytest

from benchmarks import loops, scaling, tables
from benchmarks.__main__ import main
from benchmarks.harness import Contender, Failed, Runs, race

SIZE = 0.005


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("loop", "work"),
    [("xltrain", "tiny"), ("xltrain", "mnist_stream"), ("experiment", "mnist_stream"), ("xltrain", "language")],
)
def test_xltrain_ends_on_the_plain_loops_loss(loop, work):
    expected = loops.timed("plain_on_device", work, SIZE)["loss"]
    assert loops.timed(loop, work, SIZE)["loss"] == pytest.approx(expected, abs=1e-3)


def test_resuming_late_loads_none_of_the_skipped_samples():
    assert scaling.resume(batch=300, batches=302)["loaded"] <= 4


def test_a_table_gives_medians_spread_and_ratios():
    def runs(name, *seconds):
        return Runs(name, [{"seconds": each} for each in seconds])

    plain, fused, ours = runs("plain", 2, 1.9, 2.3), runs("fused", 1.5), runs("ours", 0.8, 9, 0.7)
    assert tables.comparison([plain, ours])[2:] == [
        "| plain | 2.00 s | 20% | 1.00 |",
        "| ours | 800 ms | 1038% | 0.40 |",
    ]
    assert "0.60 on the baseline: 0.25 through the fused optimizer, and 0.35" in tables.optimizer_share(
        plain, fused, ours
    )


def test_the_harness_runs_each_contender_as_often_as_asked_and_shows_a_failure():
    def command(code):
        return Contender(code, "startup:command", {"arguments": ["-c", code]})

    assert [len(runs.results) for runs in race([command("pass"), command("0")], 3)] == [3, 3]
    with pytest.raises(Failed, match="ZeroDivisionError"):
        race([command("1 / 0")], 1)


def test_a_workload_that_cannot_run_here_is_skipped_in_a_line(capsys):
    assert main(["xla-step", "--xla-python", "absent"]) == 0
    assert "Skipped: no Python with torch_xla" in capsys.readouterr().out
