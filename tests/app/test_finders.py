"""`mode=find_lr` and `mode=find_batch_size`."""

import random
import re
import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from xltrain.app.launch import find_batch_size
from xltrain.app.launch.find_batch_size import Fit, search
from xltrain.app.run.find_lr import has_diverged, suggest

TASKS = '''
import torch
from toy import Line

import xltrain as xt
import xltrain.callbacks

RATES = []


class Bowl(xt.Task):
    """Gradient descent finds its bottom in one step at 1 / curvature, and diverges above twice that."""

    def __init__(self, curvature=1.0, own=None, nan_above=None):
        super().__init__()
        self.a, self.b = (torch.nn.Parameter(torch.ones(())) for _ in "ab")
        self.curvature, self.own, self.nan_above = curvature, own, nan_above

    def step(self, batch):
        loss = self.curvature / 2 * (self.a**2 + self.b**2) + 0 * batch[1].sum()
        if self.nan_above and self.run.optimizers[0].param_groups[0]["lr"] > self.nan_above:
            return loss * torch.nan
        return loss

    def on_before_update(self, run):
        RATES.append([group["lr"] for group in run.optimizers[0].param_groups])

    def optimizers(self, make):
        if self.own == "phases":
            return [xt.Phase(name, make([getattr(self, name)]), self.step) for name in "ab"]
        slow = 0.001 if self.own == "fixed" else self.run.config["optim"]["lr"] / 4
        return make([{"params": [self.a]}, {"params": [self.b], "lr": slow}])


class Spoilt(Bowl):
    def step(self, batch):
        if self.run.step == 70:
            batch[1].fill_(torch.nan)
        return super().step(batch)


class Saver(xt.Callback):
    def on_save(self, run, snapshot):
        torch.save(snapshot.state["model"], "brought.pt")


class Keeps(Bowl):
    def on_save(self, run, snapshot):
        torch.save(snapshot.state["model"], "own.pt")

    def callbacks(self, run):
        return [Saver(), xt.callbacks.EarlyStopping()]


class Hungry(Line):
    def __init__(self, width, train, val=99, rank=0):
        super().__init__(width)
        self.most, self.rank = {"train": train, "val": val}, rank

    def step(self, batch):
        has_state = bool(self.run.optimizers[0].state)
        if has_state and self.run.rank == self.rank and len(batch[0]) > self.most[self.run.stage]:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return (self.net(batch[1]).squeeze(1) - batch[2]).square().mean()
'''
BOWL = "experiment=toy mode=find_lr model._target_=tasks.Bowl ~model.width optim=sgd optim.momentum=0"
HUNGRY = "experiment=toy mode=find_batch_size model._target_=tasks.Hungry"


@pytest.fixture
def project(toy_project):
    toy_project.write("tasks.py", TASKS)
    yield toy_project
    sys.modules.pop("tasks", None)


def suggested(answer):
    return float(re.search(r"Suggested: optim.lr=(\S+)", answer.out)[1])


def files(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


@pytest.mark.parametrize("curvature", [1, 1000])
def test_the_suggestion_suits_a_known_curvature(project, curvature):
    answer = project.run(f"{BOWL} +model.curvature={curvature} schedule=cosine hydra.run.dir=out")
    assert 0.1 <= suggested(answer) * curvature <= 1
    rates = np.array(sys.modules["tasks"].RATES)
    assert rates[:, 0] == pytest.approx(np.geomspace(1e-7, 10, 100)[: len(rates)])
    assert rates[:, 1] == pytest.approx(rates[:, 0] / 4)
    assert curvature == 1 or (len(rates) < 75 and "diverged" in answer.out)
    events = EventAccumulator(str(project.root / "out/find_lr/tensorboard")).Reload()
    assert events.Scalars("find_lr/loss")[0].value == curvature and events.Images("find_lr/curve")


@pytest.mark.slow
def test_what_ends_a_sweep_without_the_usual_suggestion(project):
    assert "still falling" in project.run(f"{BOWL} find_lr.end=0.01 find_lr.steps=20", status=1).out
    assert "only 0 steps" in project.run(f"{BOWL} +model.nan_above=1e-9", status=1).out
    assert "by parameter group" in project.run(f"{BOWL} +model.own=fixed +model.curvature=100").out
    for nonfinite in ("stop", "skip"):
        answer = project.run(f"{BOWL} +model.nan_above=0.1 engine.nonfinite={nonfinite}")
        assert "NaN" in answer.out and suggested(answer) <= 0.01
    assert "2 phases" in project.refusal(f"{BOWL} +model.own=phases")
    assert "below find_lr.end" in project.refusal(f"{BOWL} find_lr.start=20")
    assert "without -m" in project.refusal(f"-m {BOWL}")
    assert "no effect" in project.refusal("experiment=toy find_lr.steps=30")


def test_a_tasks_own_hooks_and_callbacks_save_and_stop_nothing(project):
    answer = project.run(f"{BOWL} model._target_=tasks.Keeps +model.curvature=1000")
    assert suggested(answer) and "EarlyStopping" not in answer.out + answer.err
    assert not list(project.root.glob("*.pt"))


@pytest.mark.slow
@pytest.mark.parametrize("settings", ["optim=muon", "engine.precision=fp16", "accel.processes=2 parallel=fsdp"])
def test_a_sweep_under_other_settings(project, settings):
    command = "experiment=toy mode=find_lr engine.overfit_batches=1"
    project.run(f"{command} {settings} hydra.run.dir=out")
    assert "Suggested: optim.lr=" in next(project.root.glob("out/find_lr/*.log")).read_text()


@pytest.mark.slow
def test_nan_on_two_processes_is_no_failure(project):
    project.run(f"{BOWL} +model.nan_above=0.1 accel.processes=2 hydra.run.dir=out")
    log = next(project.root.glob("out/find_lr/*.log")).read_text()
    assert "NaN" in log and "failed" not in log


def test_nan_in_the_data_is_not_taken_for_divergence(project):
    answer = project.run(BOWL.replace("Bowl", "Spoilt"), status=1)
    assert "Mend the data" in answer.err and "optim.lr=" not in answer.out


def test_noise_alone_gives_no_suggestion_and_no_divergence():
    rates, generator = list(np.geomspace(1e-7, 10, 100)), np.random.default_rng(0)
    for mean in (-5, 0, 2):
        losses = list(generator.normal(mean, 0.3, 100))
        assert "never fell" in suggest(rates, losses, diverged=False)
        assert not any(has_diverged(losses[:end]) for end in range(100))


@pytest.mark.slow
@pytest.mark.parametrize("where", ["accel.processes=2", pytest.param("accel=xla_cpu", marks=pytest.mark.xla)])
def test_a_stream_on_other_devices_gives_the_same_suggestion(project, where):
    command = f"{BOWL} +model.curvature=100 dataset.train._target_=toy.stream loader.batch_size=8"
    expected = suggested(project.run(f"{command} engine.accumulate_grad_batches=2"))
    project.run(f"{command} {where} hydra.run.dir=out")
    assert f"optim.lr={expected:g}" in next(project.root.glob("out/find_lr/*.log")).read_text()


@pytest.mark.slow
def test_a_run_is_left_as_it_is(project):
    command = f"experiment=toy hydra.run.dir=runs/one engine.remote=file://{project.root}/copy loader.batch_size=12"
    project.run(f"{command} mode=find_lr", status=None)
    project.run(command)
    assert not list(project.root.glob("copy/find_lr/*")) and not list(project.root.glob("runs/one/previous"))
    before = files(project.root / "runs/one"), files(project.root / "copy")
    for again in (command, f"{command} resume=auto", "resume=runs/one", f"resume=file://{project.root}/copy"):
        assert "find_lr: " in project.run(f"{again} mode=find_lr", status=None).out
    project.run("resume=runs/one mode=find_batch_size find_batch_size.limit=2")
    assert (files(project.root / "runs/one"), files(project.root / "copy")) == before
    new, resumed = (
        EventAccumulator(str(project.root / f"runs/{name}/tensorboard")).Reload().Scalars("find_lr/loss")[0].value
        for name in ("one-find_lr", "one-find_lr_2")
    )
    assert resumed < new


def test_the_search_finds_the_largest_size_that_is_allowed_and_fits():
    generator = random.Random(0)
    for _ in range(300):
        most, start, limit = generator.randrange(300), generator.choice([1, 8, 64]), generator.randrange(1, 400)
        processes, global_batch = generator.choice([1, 2]), generator.choice([None, 384])
        tried = []

        def attempt(size, some_fit, most=most, processes=processes, tried=tried):
            tried.append(size)
            return Fit(size, 4 * size, processes, processes, processes) if size <= most else "out of memory"

        allowed = [size for size in range(1, limit + 1) if global_batch is None or 384 % size == 0]
        expected = max([size for size in allowed if size <= most], default=0)
        assert search(attempt, "loader.batch_size", start, limit, global_batch)[0] == expected
        assert set(tried) <= set(allowed) and len(set(tried)) == len(tried) <= 20


def test_the_search_keeps_to_the_data_and_the_devices():
    assert (
        search(lambda size, _: Fit(min(size, 50), min(size, 50), 1, 1, 1), "loader.batch_size", 4, 999, None)[0] == 50
    )
    assert "no larger batches" in search(lambda size, _: Fit(6, 24, 1, 1, 1), "vars.size", 4, 999, None)[1]
    assert search(lambda size, _: Fit(size, size, 1, 8, 1) if size < 100 else "", "vars.size", 4, 999, None)[0] == 96
    assert search(lambda size, _: Fit(size, size, 4, 4, 2), "vars.size", 4, 999, 32)[0] == 16  # Under tensor=2.


def test_the_key_is_found_or_asked_for(project):
    assert "find_batch_size.key=" in project.refusal("experiment=speech_dynamic mode=find_batch_size")
    assert "loader.batch_size" in project.refusal("experiment=toy mode=find_batch_size find_batch_size.key=loader.size")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("+model.train=9 +model.val=1 loader.batch_size=2", "loader.batch_size=1 (2 is out of memory)"),
        ("+model.train=1 +model.rank=1 loader.batch_size=1 accel.processes=2", "loader.batch_size=1 (2 is out of"),
        pytest.param(
            "+model.train=16 accel=xla_cpu accel.devices=8 loader.batch_size=16 dataset.train.size=96 "
            "find_batch_size.limit=30",
            "loader.batch_size=16 (24 is out of memory)",
            marks=pytest.mark.xla,
        ),
    ],
)
def test_real_trials(project, overrides, expected):
    assert f"Largest that fits: {expected}" in project.run(f"{HUNGRY} {overrides}").out


def test_a_trial_is_killed_before_the_host_runs_out(project, monkeypatch):
    left = iter([1000, 900, 500, 199])
    monkeypatch.setattr(find_batch_size, "available_memory", lambda: next(left))
    answer = project.run("experiment=toy mode=find_batch_size loader.batch_size=1", status=1)
    assert "1 is out of memory on the host" in answer.out


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    contents = {
        "meminfo": "MemAvailable: 1000 kB",
        "cgroup": "0::/job/step",
        "job/memory.max": "5000",
        "job/memory.current": "3000",
        "job/memory.stat": "inactive_file 500",
        "job/step/memory.max": "max",
    }
    (tmp_path / "job/step").mkdir(parents=True)
    for name, text in contents.items():
        (tmp_path / name).write_text(text)
    for name, path in {"_MEMINFO": "meminfo", "_OWN_CGROUPS": "cgroup", "_CGROUPS": ""}.items():
        monkeypatch.setattr(find_batch_size, name, tmp_path / path)
    assert find_batch_size.available_memory() == 2500
