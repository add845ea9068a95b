"""Streams of other libraries and hand-written generator chains, through the engine and unchanged."""

import copy
import io
import itertools
import operator
import random
import tarfile

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import xltrain as xt
from tests.ranks import on_ranks
from xltrain.data import source, stream

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*waiting for the loader")
FILES, PER_FILE = 4, 10
IDS = list(range(FILES * PER_FILE))
LOADERS = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent workers": {"num_workers": 2, "persistent_workers": True},
}
with_any_loader = pytest.mark.parametrize("options", LOADERS.values(), ids=LOADERS)


class Records(xt.Task):
    """Notes the ids that reach `step`, by epoch."""

    def __init__(self, ids_of):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.ids_of = ids_of
        self.epochs = {}

    def step(self, batch):
        self.epochs.setdefault(self.run.epoch, []).extend(self.ids_of(batch).tolist())
        return self.weight**2


def assert_once_in_a_new_order(data, ids_of, epochs=3):
    task = Records(ids_of)
    result = xt.Engine(accel="cpu", max_epochs=epochs, progress=False).fit(task, data)
    orders = list(task.epochs.values())
    assert [sorted(order) for order in orders] == [IDS] * epochs
    assert len(set(map(tuple, orders))) == epochs
    assert [(epoch["samples"], epoch["ended_by"]) for epoch in result.epochs] == [(len(IDS), "exhausted")] * epochs
    assert [warning for warning in result.warnings if "waiting for" not in warning] == []


@pytest.fixture
def hugging_face(tmp_path):
    datasets = pytest.importorskip("datasets")
    files = [str(tmp_path / f"{number}.jsonl") for number in range(FILES)]
    for number, name in enumerate(files):
        with open(name, "w") as file:
            file.writelines(f'{{"id": {sample}}}\n' for sample in IDS[number::FILES])
    # `load_dataset` would report the download to the hub.
    return datasets.IterableDataset.from_json(files, cache_dir=str(tmp_path / "cache")).shuffle(0, buffer_size=8)


@with_any_loader
@pytest.mark.slow
def test_a_hugging_face_stream(hugging_face, options):
    assert_once_in_a_new_order(DataLoader(hugging_face, batch_size=4, **options), lambda batch: batch["id"])


@pytest.fixture
def shards(tmp_path):
    names = [str(tmp_path / f"{number}.tar") for number in range(FILES)]
    for number, name in enumerate(names):
        with tarfile.open(name, "w") as archive:
            for sample in IDS[number::FILES]:
                member = tarfile.TarInfo(f"{sample}.cls")
                member.size = len(str(sample))
                archive.addfile(member, io.BytesIO(str(sample).encode()))
    return names


@with_any_loader
@pytest.mark.parametrize("own_loader", [False, True])
@pytest.mark.slow
def test_a_webdataset(shards, options, own_loader):
    webdataset = pytest.importorskip("webdataset")
    samples = webdataset.WebDataset(shards, shardshuffle=FILES).shuffle(8, initial=8).decode().to_tuple("cls")
    loader = (webdataset.WebLoader if own_loader else DataLoader)(samples, batch_size=4, **options)
    assert_once_in_a_new_order(loader, lambda batch: batch[0])


def on_this_rank(hugging_face, shards):
    import webdataset
    from datasets.distributed import split_dataset_by_node

    hugging_face = copy.deepcopy(hugging_face)  # It came with its epoch in memory that the ranks share.
    run = xt.Engine(accel="cpu", max_epochs=2, progress=False)
    archives = webdataset.WebDataset(shards, shardshuffle=FILES, seed=0, nodesplitter=webdataset.split_by_node)
    kinds = {
        "whole": (hugging_face, "id"),
        "split by node": (split_dataset_by_node(hugging_face, run.rank, run.world_size), "id"),
        "webdataset": (archives.decode(), "cls"),
    }
    found = {}
    for (name, (dataset, field)), workers in itertools.product(kinds.items(), [0, 2]):
        task = Records(operator.itemgetter(field))
        run.fit(task, DataLoader(dataset, batch_size=4, num_workers=workers))
        found[name, workers] = task.epochs
    return found


@pytest.mark.slow
def test_these_streams_come_once_on_two_processes(hugging_face, shards):
    pytest.importorskip("webdataset")
    first, second = on_ranks(2, on_this_rank, hugging_face, shards)
    for kind in first:
        assert [sorted(first[kind][epoch] + second[kind][epoch]) for epoch in (0, 1)] == [IDS] * 2, kind


def utterances():
    return ({"id": number, "frames": torch.ones(1 + number * 7 % 23, 3)} for number in IDS)


def shuffle(samples, size):
    held = []
    for sample in samples:
        held.append(sample)
        if len(held) == size:
            random.shuffle(held)
            yield from held
            held = []
    yield from held


def sort(samples, size):
    while held := [sample for _, sample in zip(range(size), samples, strict=False)]:
        yield from sorted(held, key=lambda sample: len(sample["frames"]))


def fill(samples, budget):
    batch = []
    for sample in samples:
        if batch and max(len(each["frames"]) for each in [*batch, sample]) * (len(batch) + 1) > budget:
            yield batch
            batch = []
        batch.append(sample)
    if batch:
        yield batch


def pad(batches):
    for batch in batches:
        frames = torch.nn.utils.rnn.pad_sequence([sample["frames"] for sample in batch], batch_first=True)
        yield frames, torch.tensor([sample["id"] for sample in batch])


class GeneratorChain(IterableDataset):
    """Builds its generators once, and has a `__len__` that raises."""

    def __init__(self):
        self.batches = pad(fill(sort(shuffle(utterances(), 20), 8), 60))

    def __iter__(self):
        return self.batches

    def __len__(self):
        return len(self.batches)


@with_any_loader
def test_a_generator_chain_built_in_init(options):
    assert_once_in_a_new_order(lambda: DataLoader(GeneratorChain(), batch_size=None, **options), lambda batch: batch[1])


@pytest.mark.slow
@with_any_loader
@pytest.mark.parametrize(
    "begin", [lambda: source(list(utterances())), lambda: stream(utterances)], ids=["source", "own"]
)
def test_the_same_chain_of_stages(options, begin):
    batches = begin().shuffle(20).sort(8).batch(budget=60, buckets=[8, 16, 24]).pad()
    assert_once_in_a_new_order(DataLoader(batches, batch_size=None, **options), lambda b: b.data["id"][b.mask])


def test_a_source_keeps_all_its_workers_busy():
    task = Records(lambda batch: batch)
    workers = source(IDS).map(lambda _: get_worker_info().id)
    xt.Engine(accel="cpu", max_epochs=1, progress=False).fit(task, DataLoader(workers, batch_size=5, num_workers=2))
    assert sorted(task.epochs[0]) == [0] * 20 + [1] * 20
