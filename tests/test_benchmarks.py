"""The benchmark's contenders do the same work, and its harness and tables report it truly. Nothing here is timed."""

import itertools
import random
import re
from dataclasses import replace

import pytest

from benchmarks import loops, pretraining, scaling, tables
from benchmarks.__main__ import main
from benchmarks.contenders import Contender
from benchmarks.harness import Runs, one_round, race
from benchmarks.processes import ROOT, Failed
from benchmarks.ratios import paired
from benchmarks.turns import Stopwatch
from benchmarks.workloads import WORKLOADS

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


@pytest.mark.parametrize("first_guess", [1, 200, 250, 251, 900])
def test_the_search_ends_within_four_percent_of_the_shortest_run_that_reaches_the_loss(first_guess):
    assert 250 <= pretraining.fewest_steps(lambda seed, steps: 500 / steps, 0, 2, first_guess) <= 260


@pytest.mark.slow
def test_both_language_models_are_scored_on_the_same_text(monkeypatch):
    monkeypatch.setattr("torch.optim.AdamW.step", lambda self: None)
    monkeypatch.setattr("xltrain.optim.Muon.step", lambda self: None)
    assert pretraining.experiment(1, 2) == pytest.approx(pretraining.by_hand(1, 2), abs=1e-4)


def test_resuming_late_loads_none_of_the_skipped_samples():
    assert scaling.resume(batch=300, batches=302)["loaded"] <= 4


@pytest.mark.parametrize(("count", "expected"), [(5, None), (6, (1, 6)), (10, (2, 9)), (20, (6, 15)), (100, (40, 61))])
def test_the_interval_is_the_sign_tests(count, expected):
    assert paired(range(count, 0, -1), [1] * count).interval == expected


def test_the_interval_holds_the_true_ratio_on_a_machine_whose_speed_swings():
    chance, held = random.Random(0), 0
    for _ in range(400):
        spells = [chance.choice([1, 1.5, 4]) for _ in range(25)]
        ours, plain = ([cost * spell * chance.lognormvariate(0, 0.05) for spell in spells] for cost in (0.9, 1))
        low, high = paired(ours, plain).interval
        held += low <= 0.9 <= high
        assert high - low < 0.15
    assert 370 <= held < 400


def test_each_contender_has_one_turn_a_round_next_to_the_baseline_and_on_either_side():
    chance = random.Random(0)
    for others in range(1, 6):
        rounds = [one_round(others, chance) for _ in range(30)]
        assert all(sorted(filter(None, itertools.chain(*groups))) == [*range(1, others + 1)] for groups in rounds)
        sides = {(each, at - group.index(0)) for group in itertools.chain(*rounds) for at, each in enumerate(group)}
        assert sides == {(0, 0), *itertools.product(range(1, others + 1), (-1, 1))}


def test_a_table_gives_paired_ratios_their_interval_and_what_the_median_hides():
    def runs(name, seconds, baseline):
        return Runs(name, {"loss": 0.5}, [{"seconds": each} for each in seconds], baseline)

    plain = [1, 2, 1, 2, 1, 3]
    assert tables.comparison([runs("plain", plain, plain), runs("ours", [0.5, 1, 0.4, 1, 0.6, 9], plain)], "time") == [
        "|  | ratio | 95% interval | overall | time | loss |",
        "| --- | --- | --- | --- | --- | --- |",
        "| plain | 1.00 |  | 1.00 | 1.50 s | 0.5000 |",
        "| ours | 0.50 | 0.40 to 3.00 | 1.25 | 800 ms | 0.5000 |",
    ]


def test_the_stopwatch_leaves_out_the_warm_up_and_the_time_between_turns(monkeypatch):
    now, turns = 0, []

    def hand_over(figures):
        nonlocal now
        turns.append(figures)
        now += 1000

    monkeypatch.setattr("benchmarks.turns.perf_counter", lambda: now)
    stopwatch = Stopwatch(hand_over, steps=2, warm_up_steps=3)
    for cost in [50, 50, 50, 1, 3, 5, 7, 9]:
        now += cost
        stopwatch.step()
    assert turns == [{}, {"seconds": 2}, {"seconds": 6}]


def test_a_table_replaces_its_old_one_or_is_added_to_the_last_page(tmp_path):
    pages = [tmp_path / "manual.md", tmp_path / "rest.md"]
    pages[0].write_text("a\n<!-- bench: loop -->\nold\n<!-- end -->\nb\n")
    pages[1].write_text("c\n")
    for name, text in [("loop", "first"), ("gpu", "second"), ("gpu", r"third \1")]:
        tables.update(pages, name, text)
    assert pages[0].read_text() == "a\n<!-- bench: loop -->\nfirst\n\n<!-- end -->\nb\n"
    assert pages[1].read_text() == "c\n\n<!-- bench: gpu -->\nthird \\1\n\n<!-- end -->\n"


def test_each_stored_table_belongs_to_a_workload_and_stands_once():
    text = "".join(
        (ROOT / page).read_text(encoding="utf-8") for page in ("docs/performance.md", "benchmarks/README.md")
    )
    names = re.findall(r"<!-- bench: (\S+) -->\n(?!<!--)", text)
    assert len(set(names)) == len(names) == text.count("<!-- bench:") and set(names) <= {"machine", *WORKLOADS}


def test_the_harness_runs_each_contender_as_often_as_asked_and_shows_a_failure():
    def command(code):
        return Contender(code, "startup:command", {"arguments": ["-c", code]})

    rows = [command("pass"), replace(command("1"), most_rounds=1), command("0")]
    assert [len(runs.turns) for runs in race(rows, 3)] == [3, 1, 3]
    with pytest.raises(Failed, match="ZeroDivisionError"):
        race([command("pass"), command("1 / 0")], 1)


@pytest.mark.slow
def test_trainers_that_take_turns_do_the_same_work(capsys):
    assert main(["loop", "ddp", "--smoke", "--only", "xltrain"]) == 0
    rows = re.findall(r"^\| (.+?) \|.* (\d\.\d{4}) \|$", capsys.readouterr().out, re.MULTILINE)
    adapter, its_loss = rows.pop(2)
    assert "Trainer" in adapter and float(its_loss) == pytest.approx(float(rows[0][1]), abs=2e-4)
    assert [name for name, _ in rows] == ["plain loop", "xltrain", "hand-written DDP, fused optimizer", "xltrain"]
    assert float(rows[0][1]) == pytest.approx(float(rows[1][1]), abs=2e-4)


def test_a_workload_that_cannot_run_here_is_skipped_in_a_line(capsys):
    assert main(["xla-step", "--xla-python", "absent"]) == 0
    assert "Skipped: no Python with torch_xla" in capsys.readouterr().out
