"""Randomly composed loaders give the right result, or are refused before the first update. Ordinary ones never are.

On one process `step` gets what a plain loop does; anywhere, each sample comes once.
"""

import collections
import os
import random
from dataclasses import dataclass

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, get_worker_info

import xltrain as xt
from tests.ranks import on_ranks
from tests.support import Records, engine, place, told


class Samples(Dataset):
    """Ids behind a handle that is opened on first use, and must not be shared by two processes."""

    opened_by = None

    def __init__(self, ids, augmented):
        self.ids, self.generator = ids, random.Random() if augmented else None

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        self.opened_by = self.opened_by or os.getpid()
        assert self.opened_by == os.getpid()
        return self.ids[index] + (self.generator.random() / 2 if self.generator else 0.0)


class Streamed(IterableDataset):
    def __init__(self, samples, by_worker, rewinds):
        self.samples, self.by_worker, self.rewinds = samples, by_worker, rewinds

    def __iter__(self):
        info = get_worker_info() if self.by_worker else None
        places = range(len(self.samples))
        self.rest = map(self.samples.__getitem__, places[info.id :: info.num_workers] if info else places)
        return self if self.rewinds else self.rest

    def __next__(self):
        return next(self.rest)


@dataclass(frozen=True)
class Case:
    count: int
    size: int
    kind: str
    nested: bool
    augmented: bool
    refilled: bool
    wrapped: bool
    by_rank: bool
    workers: int
    window: int
    copies: int
    """How many of the samples equal another."""

    @property
    def ids(self):
        return random.Random(self.count).sample([*range(self.count), *range(self.copies)], self.count + self.copies)

    @property
    def is_stream(self):
        return "stream" in self.kind

    @property
    def workers_repeat(self):
        return self.kind == "naive stream" and self.workers > 1

    def loader(self, workers):
        rank, world = place() if self.by_rank else (0, 1)
        ids = self.ids
        by_sampler = "sampler" in self.kind
        dataset = Samples(ids if by_sampler else ids[rank::world], self.augmented)
        if self.nested:
            dataset = Subset(ConcatDataset([dataset]), range(len(dataset)))
        options = {"batch_size": self.size}
        if self.is_stream:
            dataset = Streamed(dataset, by_worker=self.kind != "naive stream", rewinds="rewinding" in self.kind)
        elif by_sampler:
            order = [*range(len(ids))][::-1][rank::world]
            parts = [order[at : at + self.size] for at in range(0, len(order), self.size)]
            options = {"batch_sampler": parts} if "batch" in self.kind else {**options, "sampler": order}
        buffer = torch.zeros(self.size, dtype=torch.float64)
        if self.refilled:
            options["collate_fn"] = lambda samples: buffer[: len(samples)].copy_(torch.tensor(samples))
        return DataLoader(dataset, num_workers=workers, **options)

    def data(self):
        loader = self.loader(self.workers)
        return (lambda: (batch for batch in loader)) if self.wrapped else loader

    def is_ordinary(self, world):
        """All but two: workers that repeat each other out of reach, and an undivided stream of nothing but noise."""
        only_noise_differs = world > 1 and (self.is_stream or self.wrapped) and self.augmented and not self.by_rank
        return not (self.wrapped and self.workers_repeat) and not only_noise_differs


KINDS = ["map", "sampler", "batch sampler", "stream", "naive stream", "rewinding stream"]
cases = st.builds(
    Case,
    st.integers(12, 70),
    st.integers(1, 6),
    st.sampled_from(KINDS),
    *[st.booleans()] * 5,
    st.sampled_from([0, 0, 1, 2]),
    st.integers(1, 3),
    st.sampled_from([0, 0, 1, 2]),
    # A plain loop that hides its loader gets from the workers whatever is in a shared buffer by then.
).filter(lambda case: not (case.wrapped and case.refilled and case.workers))


def observe(case):
    """Each epoch's batches and the run's warnings; or None, if it was refused in time."""
    task = Records()
    try:
        result = engine(max_epochs=2, accumulate_grad_batches=case.window).fit(task, case.data())
    except xt.DataError as error:
        assert "shard=" in str(error) and task.seen == [], case
        return None
    return [[[*map(int, ids)] for at, _, ids in task.seen if at == epoch] for epoch in range(2)], told(result)


@settings(max_examples=25)
@given(cases)
def test_one_process_gets_the_batches_of_a_plain_loop(case):
    outcome = observe(case)
    if outcome is None:
        assert not case.is_ordinary(world=1)
        return
    control = Case(**{**vars(case), "refilled": False}).loader(0 if case.workers_repeat else case.workers)
    assert outcome == ([[batch.int().tolist() for batch in control]] * 2, [])


def observe_all(several):
    engine()
    return list(map(observe, several))


@pytest.mark.slow
@settings(max_examples=4, phases=[Phase.generate])
@given(st.lists(cases, min_size=8, max_size=8, unique=True), st.integers(2, 3))
def test_several_processes_train_on_each_sample_once_or_refuse(several, world):
    for case, *outcomes in zip(several, *on_ranks(world, observe_all, several), strict=True):
        if None in outcomes:
            assert outcomes == [None] * world and not case.is_ordinary(world), case
            continue
        for epoch in range(2):
            trained = collections.Counter(each for epochs, _ in outcomes for batch in epochs[epoch] for each in batch)
            assert trained == collections.Counter(case.ids), case
        assert outcomes[0][1] == [], case
