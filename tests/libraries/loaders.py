"""Loaders of other libraries, set up as their users would, on local files that hold the numbers in `IDS`.

The libraries are imported inside the functions, since only `make test-all` installs them all.
"""

import contextlib
import io
import itertools
import json
import random
import sys
import tarfile
import types
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from tests.support import place

IDS = list(range(71))
"""An odd number, and on one process more batches than the engine reads ahead."""
BATCH, FILES = 2, 4
FILLER = -1
"""Stands for a cut that lhotse repeats, and marks, so that no rank lacks a last batch."""


@dataclass(frozen=True)
class Case:
    """`write(folder)` makes the files, and `load(folder, workers)` gives a loader whose batches have an "id"."""

    package: str
    write: Callable
    load: Callable
    pads: bool = False
    shard: str = "auto"


def write_nothing(folder):
    pass


def write_litdata(folder):
    from litdata.streaming import Cache

    cache = Cache(str(folder), chunk_size=12)
    for number in IDS:
        cache[number] = {"id": number}
    cache.done()
    cache.merge()


def litdata(folder, workers, own_loader):
    import litdata

    dataset = litdata.StreamingDataset(str(folder), shuffle=True, drop_last=False)
    kind = litdata.StreamingDataLoader if own_loader else DataLoader
    return kind(dataset, batch_size=BATCH, num_workers=workers)


def import_mosaic():
    # Its sample image datasets, which nothing here uses, would import torchvision.
    sys.modules.setdefault("streaming.vision", types.ModuleType("streaming.vision"))
    import streaming

    return streaming


def write_mosaic(folder):
    with import_mosaic().MDSWriter(out=str(folder), columns={"id": "int"}, size_limit=512) as writer:
        for number in IDS:
            writer.write({"id": number})


_views = itertools.count()


def mosaic(folder, workers, own_loader):
    streaming = import_mosaic()
    view = folder.with_name(f"view-{next(_views)}")  # Two datasets of one process may not name the same folder.
    with contextlib.suppress(FileExistsError):
        view.symlink_to(folder)
    dataset = streaming.StreamingDataset(local=str(view), shuffle=True, batch_size=BATCH)
    kind = streaming.StreamingDataLoader if own_loader else DataLoader
    return kind(dataset, batch_size=BATCH, num_workers=workers)


def write_lhotse(folder):
    from lhotse import CutSet
    from lhotse.testing.dummies import dummy_cut

    cuts = (dummy_cut(number, duration=1 + number % 5 / 10, recording_duration=2) for number in IDS)
    CutSet.from_cuts(cuts).to_file(folder / "cuts.jsonl")


class CutIds(Dataset):
    """As lhotse's own datasets do, it takes a whole batch of cuts, and has no length."""

    def __getitem__(self, cuts):
        return {"id": torch.tensor([FILLER if "_dup" in cut.id else int(cut.id[-4:]) for cut in cuts])}


def lhotse_simple(folder, workers, **where):
    from lhotse import CutSet
    from lhotse.dataset import SimpleCutSampler

    cuts = CutSet.from_file(folder / "cuts.jsonl").to_eager()
    sampler = SimpleCutSampler(cuts, max_cuts=BATCH, shuffle=True, **where)
    return DataLoader(CutIds(), sampler=sampler, batch_size=None, num_workers=workers)


def lhotse_bucketing(folder, workers):
    from lhotse import CutSet
    from lhotse.dataset import DynamicBucketingSampler

    cuts = CutSet.from_jsonl_lazy(folder / "cuts.jsonl")
    sampler = DynamicBucketingSampler(cuts, max_duration=4, num_buckets=2, shuffle=True, buffer_size=20)
    return DataLoader(CutIds(), sampler=sampler, batch_size=None, num_workers=workers)


def lhotse_wrapper(folder, workers):
    from lhotse import CutSet
    from lhotse.dataset import DynamicCutSampler, IterableDatasetWrapper

    cuts = CutSet.from_jsonl_lazy(folder / "cuts.jsonl")
    sampler = DynamicCutSampler(cuts, max_cuts=BATCH, shuffle=True, shuffle_buffer_size=20, rank=0, world_size=1)
    return DataLoader(IterableDatasetWrapper(CutIds(), sampler), batch_size=None, num_workers=workers)


def write_json_lines(folder):
    for file in range(FILES):
        (folder / f"{file}.jsonl").write_text("".join(f"{json.dumps({'id': each})}\n" for each in IDS[file::FILES]))


def hugging_face(folder, workers, by_node=False, stateful=False):
    import datasets
    from datasets.distributed import split_dataset_by_node
    from torchdata.stateful_dataloader import StatefulDataLoader

    files = [str(folder / f"{file}.jsonl") for file in range(FILES)]
    dataset = datasets.IterableDataset.from_json(files, cache_dir=str(folder / "cache")).shuffle(0, buffer_size=8)
    if by_node:
        dataset = split_dataset_by_node(dataset, *place())
    kind = StatefulDataLoader if stateful else DataLoader
    return kind(dataset, batch_size=BATCH, num_workers=workers)


def hugging_face_table(folder, workers):
    import datasets

    dataset = datasets.Dataset.from_dict({"id": IDS}).with_format("torch")
    return DataLoader(dataset, batch_size=BATCH, shuffle=True, num_workers=workers)


def write_archives(folder):
    for file in range(FILES):
        with tarfile.open(folder / f"{file}.tar", "w") as archive:
            for number in IDS[file::FILES]:
                member = tarfile.TarInfo(f"{number}.id")
                member.size = len(str(number))
                archive.addfile(member, io.BytesIO(str(number).encode()))


def webdataset(folder, workers, own_loader):
    import webdataset

    files = [str(folder / f"{file}.tar") for file in range(FILES)]
    samples = webdataset.WebDataset(files, shardshuffle=FILES, seed=0, nodesplitter=webdataset.split_by_node)
    kind = webdataset.WebLoader if own_loader else DataLoader
    return kind(samples.shuffle(8, initial=8, rng=random).decode(), batch_size=BATCH, num_workers=workers)


class Resumable(IterableDataset):
    """A stream as torchdata's manual has it: it divides itself, and its state is its place."""

    def __init__(self):
        self.epoch, self.done = 0, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        rank, ranks = place()
        ids = torch.randperm(len(IDS), generator=torch.Generator().manual_seed(self.epoch)).tolist()[rank::ranks]
        if worker := get_worker_info():
            ids = ids[worker.id :: worker.num_workers]
        for number in ids[self.done :]:
            self.done += 1
            yield {"id": number}
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def torchdata_stream(folder, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Resumable(), batch_size=BATCH, num_workers=workers)


def torchdata_table(folder, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader([{"id": each} for each in IDS], batch_size=BATCH, shuffle=True, num_workers=workers)


CASES = {
    "litdata-own-loader": Case("litdata", write_litdata, partial(litdata, own_loader=True)),
    "litdata-torch-loader": Case("litdata", write_litdata, partial(litdata, own_loader=False)),
    "mosaic-own-loader": Case("streaming", write_mosaic, partial(mosaic, own_loader=True), pads=True),
    "mosaic-torch-loader": Case("streaming", write_mosaic, partial(mosaic, own_loader=False), pads=True),
    "lhotse-by-rank": Case("lhotse", write_lhotse, lhotse_simple),
    "lhotse-undivided": Case("lhotse", write_lhotse, partial(lhotse_simple, rank=0, world_size=1)),
    "lhotse-bucketing": Case("lhotse", write_lhotse, lhotse_bucketing),
    "lhotse-wrapper": Case("lhotse", write_lhotse, lhotse_wrapper, shard="split"),
    "datasets-table": Case("datasets", write_nothing, hugging_face_table),
    "datasets-stream": Case("datasets", write_json_lines, hugging_face),
    "datasets-by-node-stateful": Case("datasets", write_json_lines, partial(hugging_face, by_node=True, stateful=True)),
    "webdataset-own-loader": Case("webdataset", write_archives, partial(webdataset, own_loader=True)),
    "webdataset-torch-loader": Case("webdataset", write_archives, partial(webdataset, own_loader=False)),
    "torchdata-table": Case("torchdata", write_nothing, torchdata_table),
    "torchdata-stream": Case("torchdata", write_nothing, torchdata_stream),
}
