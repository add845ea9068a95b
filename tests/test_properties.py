"""Random runs, checked against a simple reference and against the unbroken run."""

import itertools
import tempfile
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import xltrain as xt
from tests.ranks import on_ranks
from tests.support import Ids, IdStream, Records, Replay, assert_same, batches, engine, stop_at, weights

KINDS = ["list", "map", "stream", "generator", "naive", "by worker", "by rank", "by both"]


@dataclass(frozen=True)
class Case:
    kind: str
    count: int
    size: int
    workers: int
    policy: object
    window: int
    epochs: int

    def data(self, shuffle=False):
        ready = batches(range(self.count), self.size)
        if self.kind in ("list", "stream", "generator"):
            return {"list": ready, "stream": Replay(ready), "generator": lambda: (each for each in ready)}[self.kind]
        if self.kind == "map":
            return DataLoader(Ids(self.count, shuffle), self.size, shuffle, num_workers=self.workers)
        return DataLoader(
            IdStream(self.count, self.by, "random" if shuffle else None, shuffle), self.size, num_workers=self.workers
        )

    @property
    def by(self):
        return {"by worker": ["worker"], "by rank": ["rank"], "by both": ["rank", "worker"]}.get(self.kind, [])

    def engine(self, **more):
        return engine(epoch=self.policy, max_epochs=self.epochs, accumulate_grad_batches=self.window, **more)


@st.composite
def cases(draw):
    kind = draw(st.sampled_from(KINDS))
    policies = [None, xt.Exhaust(), xt.Steps(draw(st.integers(1, 7)))] + [xt.Length()] * (kind in ("list", "map"))
    numbers = [draw(st.integers(1, most)) for most in (40, 6)]
    return Case(
        kind,
        *numbers,
        draw(st.sampled_from([0, 0, 1, 2, 3])),
        draw(st.sampled_from(policies)),
        draw(st.integers(1, 3)),
        draw(st.integers(1, 3)),
    )


def chunks(items, size):
    return [items[at : at + size] for at in range(0, len(items), size)]


def reference(case, world):
    """For each epoch, for each step, the sorted ids of all processes."""

    def loaded(ids):
        workers = case.workers if "worker" in case.by and case.workers else 1
        turns = itertools.zip_longest(*(chunks(ids[worker::workers], case.size) for worker in range(workers)))
        return [batch for turn in turns for batch in turn if batch]

    ids = list(range(case.count))
    hands = [loaded(ids[rank::world]) if "rank" in case.by else loaded(ids)[rank::world] for rank in range(world)]
    windows = itertools.zip_longest(*(chunks(hand, case.window) for hand in hands), fillvalue=[])
    steps = [sorted(each for hand in window for batch in hand for each in batch) for window in windows]
    length, endless = case.policy.steps if isinstance(case.policy, xt.Steps) else len(steps), itertools.cycle(steps)
    return [list(itertools.islice(endless, length)) for _ in range(case.epochs)]


def observe(case):
    task = Records()
    return case.engine().fit(task, case.data()).epochs, task.seen


def check(case, outcomes):
    expected = reference(case, len(outcomes))
    found = {}
    for _, seen in outcomes:
        for epoch, step, ids in seen:
            found.setdefault(epoch, {}).setdefault(step, []).extend(ids)
    assert [[sorted(found[epoch][step]) for step in sorted(found[epoch])] for epoch in sorted(found)] == expected
    counts = [(len(steps), sum(map(len, steps))) for steps in expected]
    assert all([(epoch["steps"], epoch["samples"]) for epoch in epochs] == counts for epochs, _ in outcomes)


@settings(max_examples=40)
@given(cases())
def test_ids_and_epochs_match_the_reference(case):
    check(case, [observe(case)])


@pytest.mark.slow
@settings(max_examples=15)
@given(cases(), st.integers(2, 3))
def test_ids_and_epochs_match_the_reference_on_several_processes(case, world):
    check(case, on_ranks(world, observe, case))


def in_legs(case, stops, folder):
    seen = []
    for stop in (*sorted(stops), None):
        task = Records(dropout=0.3)
        run = case.engine(run_dir=folder, callbacks=[stop_at(stop)] if stop else [])
        result = run.fit(task, case.data(shuffle=True), batches([1, 2]), resume="auto")
        seen += task.seen
    return weights(task), seen, result.epochs


def check_resume(case, stops, folder):
    whole, broken = in_legs(case, [], f"{folder}/whole"), in_legs(case, stops, f"{folder}/broken")
    assert broken[1:] == whole[1:]
    assert_same(broken[0], whole[0])


stops = st.sets(st.integers(1, 12), min_size=1, max_size=3)


@pytest.mark.slow
@settings(max_examples=25)
@given(cases(), stops)
def test_stopping_and_resuming_changes_no_bit(case, stops):
    with tempfile.TemporaryDirectory() as folder:
        check_resume(case, stops, folder)


@pytest.mark.slow
@settings(max_examples=6)
@given(cases(), stops, st.integers(2, 3))
def test_stopping_and_resuming_changes_no_bit_on_several_processes(case, stops, world):
    with tempfile.TemporaryDirectory() as folder:
        on_ranks(world, check_resume, case, stops, folder)
