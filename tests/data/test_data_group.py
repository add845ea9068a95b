"""Data is sharded, seeded and counted over the data-parallel group, which need not be the world."""

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import xltrain as xt
from tests.data.test_random_draws import COUNT, SIZE, Augmented, augmented
from tests.ranks import on_ranks
from tests.support import place
from xltrain.data import source
from xltrain.data.feed import Feed
from xltrain.distributed.comm import STOP, SyncedFlags
from xltrain.distributed.mesh import Launch

LAYOUTS = {"two groups of two": [[0, 2], [1, 3]], "groups of one": [[0], [1]]}


class Numbers(IterableDataset):
    def __init__(self, rank=0, ranks=1):
        self.numbers = range(rank, COUNT, ranks)

    def __iter__(self):
        return map(augmented, self.numbers)


def joined(groups):
    launch = Launch.detect(60)
    launch.join("gloo")
    return launch.new_communicator(lambda: "testing"), launch.new_communicator(lambda: "testing", groups)


def read_every_kind(groups):
    world, group = joined(groups)
    own = group.rank, group.world_size
    kinds = {
        "map-style": DataLoader(Augmented(), SIZE, shuffle=True),
        "a list": [[ids, ids / 7] for ids in torch.arange(COUNT).split(SIZE)],
        "a stream": DataLoader(Numbers(), SIZE),
        "a stream that rank 0 reads": xt.Data(DataLoader(Numbers(), SIZE), shard="split"),
        "a stream that shards itself": lambda: DataLoader(Numbers(*own), SIZE),
        "stages": DataLoader(source(range(COUNT), shuffle=True).map(augmented), SIZE),
        "seekable stages in a worker": DataLoader(source(range(COUNT), seek=True).map(augmented), SIZE, num_workers=1),
    }
    found = {}
    for name, data in kinds.items():
        feed = Feed(data if isinstance(data, xt.Data) else xt.Data(data), "train", data_group=group, world=world)
        batches = [batch for step in feed.one_pass() for batch in step.batches]
        found[name] = [pair for ids, draws in batches for pair in zip(ids.tolist(), draws.tolist(), strict=True)]
        assert feed.total_samples == COUNT, name
        feed.close()
    return found


@pytest.mark.slow
@pytest.mark.parametrize("groups", LAYOUTS.values(), ids=LAYOUTS)
def test_each_group_reads_every_sample_once_and_all_groups_read_alike(groups):
    by_rank = on_ranks(sum(map(len, groups)), read_every_kind, groups)
    for name in by_rank[0]:
        first, second = ([by_rank[rank][name] for rank in group] for group in groups)
        ids, draws = zip(*(pair for own in first for pair in own), strict=True)
        assert (sorted(ids), len(set(draws))) == ([*range(COUNT)], COUNT), name
        assert first == second, name


def stop_and_fail_on_rank_1():
    world, group = joined(LAYOUTS["groups of one"])
    flags, stopped_at = SyncedFlags(world), None

    def stream():
        yield from torch.arange(6)[:, None]
        if place()[0]:
            raise OSError("gone")
        yield torch.tensor([6])

    feed = Feed(xt.Data(stream), "train", data_group=group, world=world, flags=flags)
    with pytest.raises((OSError, xt.errors.PeerError)) as raised:
        for index, _ in enumerate(feed.one_pass()):
            if world.rank and index == 1:
                flags.request(STOP)
            if flags.consume(STOP):
                stopped_at = index
    return stopped_at, feed.batches, raised.type.__name__


@pytest.mark.slow
def test_flags_and_failures_reach_the_other_groups():
    assert on_ranks(2, stop_and_fail_on_rank_1) == [(3, 6, "PeerError"), (3, 6, "OSError")]
