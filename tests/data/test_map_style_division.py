"""Map-style data on two processes: every sample once, or a refusal that names `shard`."""

import collections
import os
import random
import socket
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    RandomSampler,
    Sampler,
    Subset,
    TensorDataset,
    default_collate,
    get_worker_info,
)

import xltrain as xt
from tests.ranks import on_ranks
from tests.support import Ids, Net, batches, engine, noise, place, told

COUNT = 96


class Notes(Net):
    def __init__(self):
        super().__init__()
        self.ids = []

    def step(self, batch):
        ids = batch[0] if isinstance(batch, list) else batch
        self.ids += ids.int().tolist()
        return self.loss(ids)


class Augmented(Dataset):
    """An id under a random transform, and a label that neighbours share."""

    def __init__(self, ids, draw, **extras):
        self.ids, self.draw = ids, draw
        vars(self).update(extras)

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        return self.ids[index] + self.draw() / 2, self.ids[index] // 8


class OpensInWorker(Augmented):
    def __getitem__(self, index):
        return self.table[self.ids[index]]


def open_table(worker_id):
    get_worker_info().dataset.table = range(COUNT)


class AsksItsRank(Ids):
    def __getitem__(self, index):
        return 2 * index + place()[0]


class Caches(Augmented):
    def __getitem__(self, index):
        return self.cache.setdefault(index, index) + self.draw() / 2


class ByKey(Dataset):
    def __getitem__(self, key):
        return key.number if isinstance(key, Key) else int(key)


class SizedByKey(ByKey):
    def __len__(self):
        return COUNT


class Key:
    __slots__ = ("number",)

    def __init__(self, number):
        self.number = number

    def __repr__(self):
        return "Key"


class KeepsItsTurn(DataLoader):
    def __iter__(self):
        return (batch for at, batch in enumerate(super().__iter__()) if at % 2 == place()[0])


class Drawn(Sampler):
    def __init__(self, draw, length=None):
        self.draw, self.length = draw, length

    def __iter__(self):
        return iter(self.draw())

    def __len__(self):
        return self.length


def unseeded():
    return random.Random().random()


def beyond_reach():
    return os.urandom(1)[0] / 256


class Bare(DistributedSampler):
    def __init__(self, own):
        self.own = own

    def __iter__(self):
        return iter(self.own)

    def __len__(self):
        return len(self.own)


class Redrawn(Augmented):
    """Its parts are true parts in the first pass only."""

    def set_epoch(self, epoch):
        if epoch:
            self.ids = random.Random(place()[0]).sample(range(COUNT), len(self.ids))


def exact_cases():
    rank = place()[0]
    everything, own = [*range(COUNT)], [*range(rank, COUNT, 2)]
    by_class = type("ByClass", (Augmented,), {"ids": own, "__init__": lambda self: None, "draw": staticmethod(noise)})
    shuffled_by_rank = RandomSampler(everything, generator=torch.Generator().manual_seed(rank))
    used = Caches(everything, unseeded, cache={})
    used[rank + 1]
    datasets = {
        "noise made on the spot": Augmented(everything, unseeded),
        "noise beyond reach": Augmented(everything, beyond_reach),
        "noise made on the spot, and a rank": Augmented(
            everything, lambda: unseeded() * np.random.default_rng().random(), rank=rank
        ),
        "divided, noise made on the spot": Augmented(own, unseeded),
        "a generator of its own": Augmented(everything, np.random.default_rng().random),
        "a generator seeded by rank": Augmented(everything, random.Random(rank).random, seed=rank),
        "a path and a pid of its own": Augmented(everything, noise, path=f"/cache/{rank}", pid=os.getpid()),
        "files in a folder of its own": Augmented(everything, noise, files=[f"{rank}/{n}" for n in everything]),
        "a cache": used,
        "divided": Augmented(own, noise),
        "divided, a generator of its own": Augmented(own, np.random.default_rng().random),
        "divided in its class": by_class(),
        "divided by a subset": Subset(Augmented(everything, noise), own),
        "a rank, and noise": Augmented(everything, noise, rank=rank),
        "divided tensors": TensorDataset(torch.tensor(own), torch.zeros(len(own))),
        "divided as it loads": AsksItsRank(COUNT // 2),
    }
    keys = [Key(number) for number in everything]
    return {name: DataLoader(dataset, 8, shuffle=True) for name, dataset in datasets.items()} | {
        "divided, opened in a worker": DataLoader(
            OpensInWorker(own, None), 8, num_workers=1, worker_init_fn=open_table
        ),
        "shuffled by rank": DataLoader(everything, 8, sampler=shuffled_by_rank),
        "a DistributedSampler for one": DataLoader(everything, 8, sampler=DistributedSampler(everything, 1, 0)),
        "a DistributedSampler in name only": DataLoader(everything, 8, sampler=Bare(own)),
        "keys": DataLoader(ByKey(), 8, sampler=list(map(str, everything))),
        "divided keys": DataLoader(ByKey(), 8, sampler=list(map(str, own))),
        "keys that print alike": DataLoader(SizedByKey(), 8, sampler=keys),
        "divided keys that print alike": DataLoader(SizedByKey(), 8, sampler=keys[rank::2]),
        "unseeded keys, no length": DataLoader(ByKey(), 8, sampler=Drawn(lambda: random.Random().sample(keys, COUNT))),
    }


def unclear_cases():
    rank = place()[0]
    everything, own = [*range(COUNT)], [*range(rank, COUNT, 2)]
    reordered = random.Random(rank).sample(everything, COUNT)
    half = RandomSampler(everything, num_samples=COUNT // 2, generator=torch.Generator().manual_seed(rank))
    mostly_common = ConcatDataset([range(41), Subset(everything, [41 + rank]), range(43, COUNT)])
    return {
        "divided, noise beyond reach": DataLoader(Augmented(own, beyond_reach), 8),
        "parts that overlap in the second pass": DataLoader(Redrawn(own, noise), 8),
        "another order": DataLoader(Augmented(reordered, noise), 8),
        "an unseeded split": DataLoader(Subset(Augmented(everything, noise), reordered[:70]), 8),
        "one sample of its own": DataLoader([*range(41), 41 + rank, *range(43, COUNT)], 8),
        "one sample of its own, nested": DataLoader(Subset(mostly_common, range(COUNT - 1)), 8),
        "half, drawn by rank": DataLoader(everything, 8, sampler=half),
        "a DistributedSampler seeded by rank": DataLoader(
            everything, 8, sampler=DistributedSampler(everything, seed=rank)
        ),
        "divided by collate_fn": DataLoader(everything, 8, collate_fn=lambda ids: default_collate(ids[rank::2])),
        "divided by the loader": KeepsItsTurn(everything, 8),
        "divided twice": DataLoader(own, 8, sampler=DistributedSampler(own)),
        "a list in another order": batches(reordered, 8),
        "an unseeded split, dealt": xt.Data(DataLoader(Subset(everything, reordered[:70]), 8), shard="split"),
        "asks its rank over a connection": DataLoader(AsksAsItsRank(COUNT // 2), 8),
    }


def read_all(cases):
    run, found = engine(max_epochs=2), {}
    for name, data in cases().items():
        task = Notes()
        found[name] = task.ids, told(run.fit(task, data))
    return found


@pytest.mark.slow
def test_ordinary_and_divided_data_comes_once_without_a_warning():
    first, second = on_ranks(2, read_all, exact_cases)
    found = {name: (sorted(ids + second[name][0]), warnings) for name, (ids, warnings) in first.items()}
    once = sorted([*range(COUNT)] * 2), []
    assert {name: (len(each[0]), each[1]) for name, each in found.items() if each != once} == {}


def steps_before_the_refusal():
    run, found = engine(max_epochs=2), {}
    for name, data in unclear_cases().items():
        task = Notes()
        with pytest.raises(xt.DataError, match="shard="):
            run.fit(task, data)
        found[name] = task.run.step
    return found


@pytest.mark.slow
def test_unclear_data_is_refused_before_it_is_trained_on():
    for found in on_ranks(2, steps_before_the_refusal):
        assert {name: steps for name, steps in found.items() if steps} == {"parts that overlap in the second pass": 6}


def with_own_draws():
    engine()
    generator = torch.Generator().manual_seed(place()[0])
    task, sampler = Notes(), RandomSampler(range(10**6), True, 16, generator)
    result = engine(max_epochs=1).fit(task, xt.Data(DataLoader(range(10**6), 8, sampler=sampler), shard="self"))
    return task.ids, told(result)


def test_a_sampler_that_is_seeded_by_rank_draws_by_rank_under_shard_self():
    (first, warnings), (second, _) = on_ranks(2, with_own_draws)
    assert len({*first, *second}) == 32 and warnings == []


class Connects(Ids):
    connection = None
    loads = collections.Counter()

    def __getitem__(self, index):
        self.connection = self.connection or os.getpid()
        Connects.loads[index] += 1
        return index


class Asks(Ids):
    """Loads over a connection that is open already."""

    def __init__(self, count):
        super().__init__(count)
        self.connection, server = socket.socketpair()
        self.answered = []

        def serve():
            while question := server.recv(1):
                self.answered.append(question[0])
                server.send(question)

        threading.Thread(target=serve, daemon=True).start()

    def __getitem__(self, index):
        self.connection.send(bytes([index]))
        return self.connection.recv(1)[0]


class AsksAsItsRank(Asks):
    def __getitem__(self, index):
        return super().__getitem__(2 * index + place()[0])


def traces():
    run, lazy, asks = engine(max_epochs=1), Connects(COUNT), Asks(COUNT)
    run.fit(Net(), DataLoader(ConcatDataset([Subset(lazy, range(COUNT))]), 8, num_workers=2))
    opened, loading, asking = lazy.connection, Notes(), Notes()
    run.fit(loading, DataLoader(lazy, 8))
    run.fit(asking, DataLoader(asks, 8))
    return opened, sorted(Connects.loads.elements()) == loading.ids, asks.answered == asking.ids, len(asking.ids)


def test_looking_opens_and_loads_nothing_in_the_users_objects():
    assert on_ranks(2, traces) == [(None, True, True, COUNT // 2)] * 2


def with_a_long_sampler(kind):
    engine()
    drawn = [0]

    def endless():
        for _ in range(10**10):
            drawn[0] += 1
            yield random.randrange(COUNT)

    samplers = {
        "endless": (COUNT, Drawn(endless, 10**10), 5),
        "unseeded": (70_000, Drawn(lambda: random.Random().sample(range(70_000), 70_000), 70_000), None),
        "parts late": (70_000, Drawn(lambda: [*range(20_000), *range(20_000 + place()[0], 70_000, 2)]), None),
    }
    count, sampler, steps = samplers[kind]
    task = Notes()
    loader = DataLoader(TensorDataset(torch.arange(count)), 1000, sampler=sampler)
    try:
        said = told(engine(max_epochs=1, max_steps=steps).fit(task, loader))
    except xt.DataError as error:
        said = error
    return task.ids, drawn[0], said


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["endless", "unseeded", "parts late"])
def test_a_long_sampler_is_compared_by_its_beginning(kind):
    (first, drawn, warnings), (second, _, _) = on_ranks(2, with_a_long_sampler, kind)
    if kind == "endless":
        assert len(first) == 5000 and first != second and drawn <= 70_000 and warnings == []
    elif kind == "unseeded":
        assert (sorted(first + second), warnings) == ([*range(70_000)], [])
    else:
        assert isinstance(warnings, xt.DataError) and "later it differs" in str(warnings) and "shard=" in str(warnings)
