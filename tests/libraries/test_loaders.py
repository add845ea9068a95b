"""Other libraries' loaders give every sample once and resume exactly, with and without workers and processes."""

import atexit
import collections
import contextlib
import functools
import importlib.util
import os
import signal
from dataclasses import dataclass

import pytest

import xltrain as xt
from tests.libraries.loaders import CASES, FILLER, IDS
from tests.ranks import on_ranks
from tests.support import At, Records, assert_same, engine, told, weights

pytestmark = pytest.mark.slow
EPOCHS = 2


class ById(Records):
    def step(self, batch):
        return super().step(batch["id"])


@dataclass
class Training:
    passes: list
    weights: dict
    warnings: list
    steps: int


def train(make_loader, shard, folder, stops=()):
    """A run that gets a SIGTERM at each of `stops`, and is then started again with a new task and loader."""
    passes = collections.defaultdict(list)
    for stop in [*stops, None]:
        task, terminate = ById(), At([stop], lambda run: os.kill(os.getpid(), signal.SIGTERM))
        run = engine(max_epochs=EPOCHS, run_dir=folder, callbacks=[terminate], timeout="30s")
        with pytest.raises(xt.Interrupted) if stop else contextlib.nullcontext():
            result = run.fit(task, xt.Data(make_loader(), shard=shard), resume="auto")
        for epoch, _, batch in task.seen:
            passes[epoch].append(batch)
    return Training(list(passes.values()), weights(task), told(result), result.steps)


def on_this_rank(name, folder):
    engine()  # The libraries look for the process group, which an engine makes.
    case, outcomes = CASES[name], {}
    try:
        for workers in (0, 2):
            make_loader = functools.partial(case.load, folder / "files", workers)
            plain = [each for batch in make_loader() for each in batch["id"].tolist()]
            whole = train(make_loader, case.shard, folder / f"whole-{workers}")
            broken = train(make_loader, case.shard, folder / f"broken-{workers}", stops=[5, whole.steps * 3 // 4])
            outcomes[workers] = plain, whole, broken
    finally:
        atexit._run_exitfuncs()  # Frees Mosaic's shared memory, which a forked process would leave behind.
    return outcomes


def in_one_group_if_mosaic(name):
    # Mosaic's processes claim names of shared memory without a lock, so two of its runs can't start together.
    return pytest.param(name, marks=[pytest.mark.xdist_group("mosaic")] * name.startswith("mosaic"))


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("name", [in_one_group_if_mosaic(name) for name in CASES])
def test_every_sample_comes_once_and_a_resume_is_exact(name, processes, tmp_path):
    case = CASES[name]
    if importlib.util.find_spec(case.package) is None:
        pytest.skip(f"could not import {case.package}: run `make test-all`")
    (tmp_path / "files").mkdir()
    case.write(tmp_path / "files")
    ranks = on_ranks(processes, on_this_rank, name, tmp_path)

    for workers in (0, 2):
        plain, whole, broken = zip(*(rank[workers] for rank in ranks), strict=True)
        control = [each for ids in plain for each in ids if each != FILLER]
        assert set(control) == set(IDS), f"the plain loop, {workers=}"
        for epoch in range(EPOCHS):
            trained = [each for rank in whole for batch in rank.passes[epoch] for each in batch if each != FILLER]
            assert set(trained) == set(IDS), f"{workers=}, {epoch=}"
            assert len(trained) == len(control if case.pads else IDS), f"{workers=}, {epoch=}"
        assert whole[0].passes[0] != whole[0].passes[1], f"{workers=}"
        for unbroken, resumed in zip(whole, broken, strict=True):
            assert resumed.passes == unbroken.passes, f"{workers=}, {resumed.warnings}"
            assert_same(resumed.weights, unbroken.weights)
            assert unbroken.warnings == resumed.warnings == [], f"{workers=}"
