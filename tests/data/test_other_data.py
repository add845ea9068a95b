"""A resume with other data or settings has every sample of its pass once, or is refused before an update."""

import random
import tempfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, Subset

import xltrain as xt
from tests.data.test_feed import Shuffling
from tests.data.test_ranks import Labelled, Noisy, Unseeded
from tests.ranks import on_ranks
from tests.support import Ids, IdStream, Net, batches, engine, saved, stop_at, told


class Notes(Net):
    def __init__(self):
        super().__init__()
        self.batches = []

    def step(self, batch):
        ids = batch[0] if isinstance(batch, list) else batch
        self.batches.append(ids.int().tolist())
        return self.loss(ids)

    @property
    def ids(self):
        return [each for batch in self.batches for each in batch]


def leg(folder, data, steps=None, **settings):
    """Train for that many more steps, or to the end."""
    task, stop = Notes(), xt.Callback()
    stop.on_step_end = lambda run: len(task.batches) >= (steps or 10**9) and run.request_stop()
    run = engine(**{"max_epochs": 1, "run_dir": folder, "callbacks": [stop], **settings})
    return task, run.fit(task, data, resume="auto")


LOADERS = {
    "in order": lambda count, size: DataLoader(Ids(count), size),
    "shuffled": lambda count, size: DataLoader(Ids(count), size, shuffle=True),
    "augmented": lambda count, size: DataLoader(Noisy(count), size, shuffle=True),
    "a sampler": lambda count, size: DataLoader(Ids(count), size, sampler=Shuffling(count)),
    "a batch sampler": lambda count, size: DataLoader(
        Ids(count), batch_sampler=BatchSampler(Shuffling(count), size, drop_last=False)
    ),
}
legs = st.tuples(st.integers(1, 9), st.integers(1, 2), st.integers(0, 1), st.integers(1, 4))


@settings(max_examples=10)
@given(st.sampled_from(list(LOADERS)), st.integers(5, 40), st.lists(legs, min_size=2, max_size=4))
def test_the_place_is_kept_in_samples(kind, count, changes):
    ids = []
    with tempfile.TemporaryDirectory() as folder:
        for at, (size, window, seed, steps) in enumerate(changes, 1):
            options = {"accumulate_grad_batches": window, "seed": seed, "max_epochs": 2}
            task, result = leg(folder, LOADERS[kind](count, size), steps if at < len(changes) else None, **options)
            ids += task.ids
    assert sorted(ids[:count]) == sorted(ids[count:]) == [*range(count)]
    assert [epoch["samples"] for epoch in result.epochs] == [count] * 2


@pytest.mark.parametrize("sampler", [None, Shuffling(50)])
def test_drop_last_drops_less_than_one_of_the_new_batches(sampler, tmp_path):
    first, _ = leg(tmp_path, DataLoader(Ids(50), 3, sampler=sampler, drop_last=True), 3)
    rest, result = leg(tmp_path, DataLoader(Ids(50), 8, sampler=sampler, drop_last=True))
    assert list(map(len, rest.batches)) == [8] * 5 and len({*first.ids, *rest.ids}) == 49 and told(result) == []


@pytest.mark.parametrize("epoch", [None, xt.Length()])
@pytest.mark.parametrize(("size", "steps"), [(2, 8 + 4 + 20), (8, 8 + 1 + 5)])
def test_the_schedule_follows_another_batch_size(size, steps, epoch, tmp_path):
    leg(tmp_path, DataLoader(Ids(40), 4), 8, max_epochs=2, epoch=epoch)
    for more in (1, None):
        task, result = leg(tmp_path, DataLoader(Ids(40), size), more, max_epochs=2, epoch=epoch)
        assert task.run.total_steps == steps
    assert result.steps == steps


def on_these_ranks(folder, size, steps, distributed):
    engine()
    sampler = DistributedSampler(Ids(51)) if distributed else None
    return leg(folder, DataLoader(Ids(51), size, shuffle=not distributed, sampler=sampler), steps)[0].ids


@pytest.mark.slow
@pytest.mark.parametrize(("worlds", "distributed"), [((1, 2, 2), False), ((2, 2, 1), False), ((2, 2, 2), True)])
def test_the_place_is_kept_in_samples_on_several_processes(worlds, distributed, tmp_path):
    stretches = zip(worlds, (4, 3, 1), (2, 1, None), strict=True)
    parts = [on_ranks(world, on_these_ranks, tmp_path, size, steps, distributed) for world, size, steps in stretches]
    assert sorted(each for part in parts for ids in part for each in ids) == [*range(51)]


class Opaque(Dataset):
    """Nothing that it holds shows its order."""

    def __init__(self, step):
        self.step = step

    def __len__(self):
        return 41

    def __getitem__(self, index):
        return float(index * self.step % 41)


def split(seed):
    return Subset(Noisy(60), random.Random(seed).sample(range(60), 40))


CHANGES = {
    "samples was 40 and is now 39": lambda: [DataLoader(Ids(count), 2, shuffle=True) for count in (40, 39)],
    "batches was 20 and is now 25": lambda: [batches(range(count), 2) for count in (40, 50)],
    "batch_size was 2 and is now 4": lambda: [DataLoader(IdStream(40), size) for size in (2, 4)],
    "num_workers was 1 and is now 2": lambda: [DataLoader(IdStream(40, ["worker"]), 2, num_workers=n) for n in (1, 2)],
    "differs: another list": lambda: [DataLoader([*range(40)][::step], size) for step, size in ((1, 2), (-1, 3))],
    "differs: another order within": lambda: [DataLoader(Opaque(step), 2) for step in (1, 2)],
    "differs: now shuffled": lambda: [DataLoader(Ids(40), 2), DataLoader(Ids(40), 3, shuffle=True)],
    "differs: an unseeded sampler": lambda: [DataLoader(Noisy(23), 4, sampler=Unseeded())] * 2,
    "differs: an unseeded stream": lambda: [DataLoader(IdStream(99, shuffle="unseeded"), 4)] * 2,
    "differs: a function": lambda: [lambda: (ids for ids in DataLoader(IdStream(99, shuffle="unseeded"), 4))] * 2,
    "other indices": lambda: [DataLoader(split(seed), 2) for seed in (0, 1)],
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_place_that_cannot_be_matched_is_refused_unless_a_restart_is_asked_for(change, tmp_path):
    before, after = CHANGES[change]()
    leg(tmp_path, before, 3)
    with pytest.raises(xt.DataError, match=rf"{change.partition(':')[0]}.*on_change=\"restart\""):
        leg(tmp_path, after)
    assert saved(tmp_path)["step"] == 3
    task, result = leg(tmp_path, xt.Data(after, on_change="restart"))
    whole, _ = leg(tmp_path / "anew", after)
    assert sorted(task.ids) == sorted(whole.ids) and "starts again" in told(result)[0]


def test_another_split_is_refused_between_two_epochs_too(tmp_path):
    leg(tmp_path, DataLoader(split(0), 8))
    with pytest.raises(xt.DataError, match="random_split"):
        leg(tmp_path, DataLoader(split(1), 8), max_epochs=2)
    assert sorted(leg(tmp_path, DataLoader(split(0), 8), max_epochs=2)[0].ids) == sorted(split(0).indices)


def test_other_data_is_welcome_between_two_epochs_and_for_validation(tmp_path):
    engine(max_epochs=1, run_dir=tmp_path).fit(Net(), DataLoader(Ids(8), 4), batches([1, 2]))
    run = engine(max_epochs=2, run_dir=tmp_path, callbacks=[stop_at(3)])
    run.fit(Net(), DataLoader(Ids(12), 3), DataLoader(Ids(9), 2), resume="auto")
    task = Notes()
    engine(max_epochs=2, run_dir=tmp_path).fit(task, DataLoader(Ids(12), 3), batches([50]), resume="auto")
    assert task.ids == [*range(3, 12), 50] and task.run.total_steps == 6


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Noisy(160), 8, shuffle=True),
        lambda: DataLoader(Labelled(), 8),
        lambda: DataLoader(Labelled(label=lambda number: number // 16), 8),
        lambda: [[ids + torch.rand(8) / 2, ids] for ids in batches(range(160), 8)],
    ],
    ids=["map-style", "a stream", "a stream that is sorted by class", "a list"],
)
def test_an_unseeded_augmentation_resumes_with_no_setting(make, tmp_path):
    (first, _), (rest, result) = leg(tmp_path, make(), 3), leg(tmp_path, make())
    assert sorted(first.ids + rest.ids) == [*range(160)] and told(result) == []


@pytest.mark.parametrize("dataset", [Ids(40), IdStream(40)])
def test_other_workers_change_nothing_where_they_do_not_divide_the_data(dataset, tmp_path):
    first, _ = leg(tmp_path, DataLoader(dataset, 2, num_workers=2), 3)
    rest, result = leg(tmp_path, DataLoader(dataset, 2, num_workers=1))
    assert first.ids + rest.ids == [*range(40)] and told(result) == []


def test_another_stream_is_looked_at_anew(tmp_path):
    leg(tmp_path, DataLoader(IdStream(160, ["worker"]), 8, num_workers=2))
    task, _ = leg(tmp_path, DataLoader(Labelled(), 8, num_workers=2), max_epochs=2)
    assert task.ids == [*range(160)]


def by_rank(folder, steps):
    return leg(folder, DataLoader(IdStream(30, ["rank"]), 2), steps)[0].ids


def test_a_stream_that_divides_itself_is_refused_on_another_number_of_processes(tmp_path):
    on_ranks(2, by_rank, tmp_path, 3)
    with pytest.raises(xt.DataError, match="number of processes was 2 and is now 1"):
        by_rank(tmp_path, None)
