"""Corpora and chains for the tests of streams that seek. Each token tells its document, and its place in it."""

import gzip
import json
import random
from contextlib import contextmanager
from functools import partial

import torch
from hypothesis import strategies as st

from tests.support import noise
from xltrain.data import Packed, Padded, mix, records, source
from xltrain.data.scope import DataRank, set_data_rank

ENDLESS = 1000
"""The first id of the corpus that is repeated for ever."""


@contextmanager
def as_reader(reader, readers):
    previous = set_data_rank(DataRank(reader, readers))
    try:
        yield
    finally:
        set_data_rank(previous)


def write_corpus(folder, sizes, kind="jsonl", first=0):
    """A file for each of `sizes`, with that many records. Returns the pattern."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, size in enumerate(sizes):
        ids, first = range(first, first + size), first + size
        path = folder / f"{number:02}.{kind}"
        if kind == "parquet":
            import pyarrow.parquet

            pyarrow.parquet.write_table(pyarrow.table({"id": pyarrow.array(ids, "int64")}), path, row_group_size=4)
            continue
        text = "".join((f"{each}" if kind == "txt" else json.dumps({"id": each})) + "\n" for each in ids).encode()
        path.write_bytes(gzip.compress(text) if kind.endswith(".gz") else text)
    return f"{folder}/*.{kind}"


def tokenize(record):
    number = int(record["id"] if isinstance(record, dict) else record)
    return [number * 10 + place for place in range(1 + number % 7)]


def shuffle_tokens(tokens):
    """Draws from all three global generators."""
    return sorted(tokens, key=lambda _: noise())


def halves(tokens):
    yield shuffle_tokens(tokens[::2])
    if len(tokens) > 1:
        yield shuffle_tokens(tokens[1::2])


def random_length(tokens):
    return len(tokens) + random.random()


def is_kept(tokens):
    return tokens[0] // 10 % 5 != 3


STAGES = {
    "map": lambda chain: chain.map(shuffle_tokens),
    "filter": lambda chain: chain.filter(is_kept, random=False),
    "flat_map": lambda chain: chain.flat_map(halves),
    "shuffle": lambda chain: chain.shuffle(5),
    "large shuffle": lambda chain: chain.shuffle(100),
    "sort": lambda chain: chain.sort(4, random_length),
    "twice": lambda chain: chain.repeat(2),
}
ENDINGS = {
    "samples": lambda chain: chain,
    "rows": lambda chain: chain.pack(6),
    "packed": lambda chain: chain.pack(4, separator=-1).batch(2),
    "shuffled rows": lambda chain: chain.pack(5).shuffle(4).batch(3),
    "shuffled packed": lambda chain: chain.pack(3).batch(2).shuffle(3),
    "count": lambda chain: chain.batch(3).pad(-1),
    "budget": lambda chain: chain.batch(budget=12).shuffle(2).pad(-1),
    "buckets": lambda chain: chain.batch(3, buckets=[2, 5, 7]).shuffle(2).pad(-1),
}

_stages = st.lists(st.sampled_from(sorted(STAGES)), max_size=3)
_corpora = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(["jsonl", "jsonl.gz", "txt", "parquet", "list"]),
        "sizes": st.lists(st.integers(0, 14), min_size=1, max_size=6).filter(sum),
        "shuffle": st.booleans(),
        "stages": _stages,
    }
)
recipes = st.fixed_dictionaries(
    {
        "corpora": st.lists(_corpora, min_size=1, max_size=2),
        "endless": st.none() | _corpora,
        "stages": _stages,
        "ending": st.sampled_from(sorted(ENDINGS)),
    }
)


def _parts(recipe):
    parts = {100 * number: corpus for number, corpus in enumerate(recipe["corpora"])}
    return parts | ({ENDLESS: recipe["endless"]} if recipe["endless"] else {})


def builder(recipe, folder):
    """Writes the recipe's files, and returns a function that builds its chain."""
    patterns = {
        first: write_corpus(folder / str(first), corpus["sizes"], corpus["kind"], first)
        for first, corpus in _parts(recipe).items()
        if corpus["kind"] != "list"
    }
    return partial(_build, recipe, patterns)


def _build(recipe, patterns):
    parts = {}
    for first, corpus in _parts(recipe).items():
        if corpus["kind"] == "list":
            chain = source(range(first, first + sum(corpus["sizes"])), shuffle=corpus["shuffle"], seek=True)
        else:
            chain = records(patterns[first], shuffle=corpus["shuffle"])
        chain = chain.map(tokenize, random=False)
        for name in corpus["stages"]:
            chain = STAGES[name](chain)
        parts[f"from {first}"] = chain.repeat() if first == ENDLESS else chain
    chain = mix(parts, [2, 1, 1][: len(parts)]) if len(parts) > 1 else parts["from 0"]
    for name in recipe["stages"]:
        chain = STAGES[name](chain)
    return ENDINGS[recipe["ending"]](chain)


def finite_tokens(recipe):
    """The independent answer: the tokens of the finite corpora, sorted, as often as the recipe repeats them."""
    expected = []
    for number, corpus in enumerate(recipe["corpora"]):
        stages = corpus["stages"] + recipe["stages"]
        for record in range(100 * number, 100 * number + sum(corpus["sizes"])):
            if "filter" not in stages or record % 5 != 3:
                expected += tokenize(record) * 2 ** stages.count("twice")
    return sorted(expected)


def tokens_of(item):
    if isinstance(item, Packed):
        item = item.tokens[item.segments > 0]
    elif isinstance(item, Padded):
        item = item.data
    return [token for token in torch.as_tensor(item).flatten().tolist() if token >= 0]


def finite(tokens):
    return sorted(token for token in tokens if token < 10 * ENDLESS)
