"""Gzipped JSON Lines shards become shuffled, packed batches of byte tokens: by hand, by xltrain, and by two peers."""

from __future__ import annotations

import functools
import glob
import gzip
import json
import random
import re
import shutil
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from isal import igzip

import xltrain as xt
from xltrain.data import Data, Packed, records
from xltrain.data.feed import Feed

if TYPE_CHECKING:
    from benchmarks.contenders import Figures
    from benchmarks.turns import Stopwatch

BUFFER, LENGTH, ROWS, END = 1000, 1024, 16, 256
SHARD = 512
_tokenised = 0


def write_shards(folder: Path, shards: int) -> str:
    """Functions and classes of Python's own library, `SHARD` to a file. Returns the pattern."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = [text for path in sources for text in re.split(r"\n(?=def |class )", path.read_text("utf-8"))]
    chance = random.Random(0)
    distinct = []
    for _ in range(min(shards, 32)):
        lines = "".join(json.dumps({"text": text}) + "\n" for text in chance.sample(texts, SHARD))
        distinct.append(gzip.compress(lines.encode(), compresslevel=1))
    folder.mkdir()
    for number in range(shards):
        (folder / f"{number:04}.jsonl.gz").write_bytes(distinct[number % len(distinct)])
    return f"{folder}/*.jsonl.gz"


def tokenize(record: dict[str, Any]) -> np.ndarray:
    global _tokenised
    _tokenised += 1
    return np.frombuffer(record["text"].encode(), np.uint8)


def _read(path: str, library: Any = gzip) -> Iterator[dict[str, Any]]:
    with library.open(path, "rt", encoding="utf-8") as lines:
        yield from map(json.loads, lines)


def _shuffled(items: Iterable[Any]) -> Iterator[Any]:
    held: list[Any] = []
    for item in items:
        if len(held) < BUFFER:
            held.append(item)
            continue
        slot = random.randrange(BUFFER)
        yield held[slot]
        held[slot] = item
    random.shuffle(held)
    yield from held


def _packed(documents: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Tokens alone, without the segments and positions that xltrain also makes."""
    end, size = np.array([END]), ROWS * LENGTH
    waiting, count = [], 0
    for document in documents:
        waiting += [document, end]
        count += len(document) + 1
        if count >= size:
            joined = np.concatenate(waiting, dtype=np.int64)
            for start in range(0, count - size + 1, size):
                yield torch.from_numpy(joined[start : start + size]).view(ROWS, LENGTH)
            waiting, count = [joined[count - count % size :]], count % size


def _plain(pattern: str, library: Any = gzip) -> Iterable[Any]:
    paths = glob.glob(pattern)
    random.shuffle(paths)
    return _packed(_shuffled(tokenize(record) for path in paths for record in _read(path, library)))


def _plain_with_segments(pattern: str) -> Iterator[Any]:
    places = np.arange(LENGTH)
    for tokens in _plain(pattern):
        is_first = np.ones((ROWS, LENGTH), bool)
        is_first[:, 1:] = tokens.numpy()[:, :-1] == END
        positions = places - np.maximum.accumulate(is_first * places, axis=1)
        yield tokens, torch.from_numpy(is_first.cumsum(axis=1)), torch.from_numpy(positions)


def _xltrain(pattern: str, seeded: bool = False) -> Any:
    documents = records(pattern, shuffle=True).map(tokenize, random=seeded)
    return documents.shuffle(BUFFER).pack(LENGTH, END).batch(ROWS)


def _engine(pattern: str, seeded: bool = False) -> Iterable[Any]:
    feed = Feed(Data(_xltrain(pattern, seeded)), "train")
    return (window.batches[0] for window in feed.one_pass())


def _datasets(pattern: str) -> Iterable[Any]:
    import datasets

    rows = datasets.IterableDataset.from_generator(_read_all, gen_kwargs={"paths": sorted(glob.glob(pattern))})
    rows = rows.map(lambda record: {"tokens": tokenize(record)}, remove_columns="text").shuffle(0, buffer_size=BUFFER)
    return _packed(row["tokens"] for row in rows)


def _read_all(paths: list[str]) -> Iterator[dict[str, Any]]:
    for path in paths:
        yield from _read(path)


def _grain(pattern: str) -> Iterable[Any]:
    import grain

    class Lines(grain.DatasetIterator):
        def __init__(self, path: str) -> None:
            super().__init__()
            self.path = path
            self.set_state({"read": 0})

        def __next__(self) -> Any:
            self.read += 1
            return next(self.records)

        def get_state(self) -> dict[str, int]:
            return {"read": self.read}

        def set_state(self, state: dict[str, int]) -> None:
            self.read, self.records = state["read"], islice(_read(self.path), state["read"], None)

    class Shard(grain.IterDataset):
        def __init__(self, path: str) -> None:
            super().__init__()
            self.path = path

        def __iter__(self) -> Any:
            return Lines(self.path)

    shards = grain.MapDataset.source(sorted(glob.glob(pattern))).shuffle(0).map(Shard)
    documents = grain.experimental.InterleaveIterDataset(shards, cycle_length=1).map(tokenize)
    return _packed(grain.experimental.WindowShuffleIterDataset(documents, window_size=BUFFER, seed=0))


PIPELINES: dict[str, Callable[[str], Iterable[Any]]] = {
    "plain": _plain,
    "isal": functools.partial(_plain, library=igzip),
    "segments": _plain_with_segments,
    "xltrain": _xltrain,
    "engine": _engine,
    "seeded": functools.partial(_xltrain, seeded=True),
    "engine_seeded": functools.partial(_engine, seeded=True),
    "datasets": _datasets,
    "grain": _grain,
}


def steady(stopwatch: Stopwatch, pipeline: str, pattern: str) -> None:
    while True:
        for _ in PIPELINES[pipeline](pattern):
            stopwatch.step()


def resume(pattern: str, share: float) -> Figures:
    """From building the chain to the first batch after the position at which `share` of the pass had been read."""
    state = _position(pattern, share)
    began, before = perf_counter(), _tokenised
    chain = _xltrain(pattern)
    chain.load_state_dict(state)
    next(iter(chain))
    return {"seconds": perf_counter() - began, "loaded": _tokenised - before}


def resume_run(pattern: str, share: float) -> Figures:
    """`fit(resume=...)` on a run that stopped when `share` of the pass had been read, with one more step."""
    return _one_more_step(pattern, *_stopped_run(pattern, share))


def _one_more_step(pattern: str, folder: Path, steps: int) -> Figures:
    shutil.copytree(folder, "run", symlinks=True)
    began, before = perf_counter(), _tokenised
    result = xt.Engine(accel="cpu", max_steps=steps + 1, run_dir="run").fit(_Mean(), _xltrain(pattern), resume="run")
    assert result.steps == steps + 1
    return {"seconds": perf_counter() - began, "loaded": _tokenised - before}


def resume_among_many(shards: int, changed: bool) -> Figures:
    """`fit(resume=...)` with one more step, on that many small shards, of which one may have `changed` since."""
    return _one_more_step(*_stopped_among_many(shards, changed))


@functools.cache
def _stopped_among_many(shards: int, changed: bool) -> tuple[str, Path, int]:
    """The pattern, the run's folder and its steps."""
    root, steps = Path("many").absolute(), 20
    root.mkdir()
    line = (json.dumps({"text": "pass\n" * 200}) + "\n").encode()
    shard = gzip.compress(line * 64)
    for number in range(shards):
        (root / f"{number:05}.jsonl.gz").write_bytes(shard)
    pattern = f"{root}/*.jsonl.gz"
    xt.Engine(accel="cpu", max_steps=steps, run_dir=root / "run").fit(_Mean(), _xltrain(pattern))
    if changed:
        (root / f"{shards // 2:05}.jsonl.gz").write_bytes(gzip.compress(line * 63 + b'{"text": "mended"}\n'))
    return pattern, root / "run", steps


class _Mean(xt.Task):
    """Next to no model, which would hide the time that the data takes."""

    def __init__(self) -> None:
        super().__init__()
        self.mean = torch.nn.Parameter(torch.zeros(1))

    def step(self, batch: Packed) -> torch.Tensor:
        return (self.mean - batch.tokens[0]).square().mean()


@functools.cache
def _stopped_run(pattern: str, share: float) -> tuple[Path, int]:
    folder, steps = Path("stopped").absolute(), _position(pattern, share)["given"]
    xt.Engine(accel="cpu", max_steps=steps, run_dir=folder).fit(_Mean(), _xltrain(pattern))
    return folder, steps


@functools.cache
def _position(pattern: str, share: float) -> dict[str, Any]:
    chain, goal = _xltrain(pattern), _tokenised + share * SHARD * len(glob.glob(pattern))
    for _ in chain:
        if _tokenised >= goal:
            break
    return chain.state_dict()
