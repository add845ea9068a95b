"""The stream stages, in plain PyTorch."""

import pickle
import weakref
from collections import namedtuple
from dataclasses import dataclass
from functools import partial
from itertools import count, islice, pairwise
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset

from tests.support import Records, engine
from xltrain.data import source, stream
from xltrain.errors import ConfigError, DataError

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)
lengths = st.lists(st.integers(1, 40), max_size=60)


def read_as(rank, ranks, data):
    """What a plain loop reads on one rank of a process group."""
    group = {"is_initialized": lambda: True, "get_rank": lambda: rank, "get_world_size": lambda: ranks}
    with mock.patch.multiple(torch.distributed, **group):
        return list(data)


def sequences(sizes):
    return [{"id": index, "x": torch.full((size, 2), index + 1.0)} for index, size in enumerate(sizes)]


@quick
@given(size=st.integers(0, 50), ranks=st.integers(1, 5), shuffle=st.booleans(), epoch=st.none() | st.integers(0, 9))
def test_ranks_share_a_source_evenly_with_no_repeat(size, ranks, shuffle, epoch):
    data = source(range(size), shuffle=shuffle).shuffle(4)
    if epoch is not None:
        data.set_epoch(epoch)
    parts = [read_as(rank, ranks, data) for rank in range(ranks)]
    assert sorted(item for part in parts for item in part) == list(range(size))
    assert max(map(len, parts)) - min(map(len, parts)) <= 1


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("told", [False, True])
def test_a_plain_loop_reads_everything_once_in_a_new_order(persistent, told):
    data = source(range(41), shuffle=True).shuffle(5).batch(4)
    loader = DataLoader(data, batch_size=None, num_workers=2, persistent_workers=persistent)
    orders = []
    for epoch in range(3):
        if told:
            data.set_epoch(epoch)
        orders.append(tuple(item for batch in loader for item in batch))
    assert all(sorted(order) == list(range(41)) for order in orders)
    assert len(set(orders)) == 3


@pytest.mark.slow
def test_a_spawned_worker_knows_its_rank():
    data = source(range(10)).map(partial(np.full, 2)).filter(len).sort(3).batch(2, buckets=[4]).pad()
    loader = DataLoader(data, batch_size=None, num_workers=1, multiprocessing_context="spawn", timeout=120)
    batches = read_as(1, 2, loader)
    assert [int(row[0]) for batch in batches for row in batch.data[batch.mask]] == [1, 3, 5, 7, 9]


def test_the_order_depends_on_the_pass_and_the_seeds_alone():
    def chain(seed=0):
        return pickle.loads(pickle.dumps(source(range(50), shuffle=True, seed=seed).shuffle(8)))

    def order(epoch=0, seed=0):
        data = chain(seed)
        data.set_epoch(epoch)
        return tuple(data)

    def in_a_run(seed):
        task = Records()
        engine(max_epochs=1, seed=seed).fit(task, DataLoader(chain(), batch_size=50))
        return tuple(task.ids)

    of_runs = [in_a_run(0), in_a_run(1)]
    state = torch.get_rng_state()
    assert order() == order() == of_runs[0]
    assert len({order(), order(epoch=1), of_runs[1], order(seed=1)}) == 4
    assert torch.equal(state, torch.get_rng_state())


def test_copies_of_an_undivided_stream_stay_alike_so_that_the_engine_can_tell():
    data = stream(range(30)).shuffle(10)
    data.set_epoch(0)
    both = list(DataLoader(data, batch_size=None, num_workers=2))
    assert both[::2] == both[1::2] == read_as(1, 2, data) != list(range(30))
    assert not data._self_sharding
    assert stream(source(range(3))).batch(2)._self_sharding


def test_stages_chain_onto_the_users_iterable_and_pass_the_epoch_on():
    class Own(IterableDataset):
        epoch = None

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter(range(self.epoch, 8))

    for origin in (Own(), Own):
        data = stream(origin).filter(lambda n: n % 2).map(str).batch(2)
        data.set_epoch(2)
        assert list(data) == list(data) == [["3", "5"], ["7"]]


def test_a_file_list_becomes_its_records(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(f"{name}1\n{name}2\n")
    data = source(sorted(tmp_path.iterdir())).flat_map(lambda path: path.read_text().split())
    assert list(data) == ["a1", "a2", "b1", "b2"]
    assert read_as(1, 2, data) == ["b1", "b2"]


def test_a_stage_leaves_the_chain_before_it_unchanged():
    base = source(range(3))
    assert list(base.map(str)) == ["0", "1", "2"]
    assert list(base) == [0, 1, 2]


def test_leaving_a_pass_early_leaves_the_users_generator_open():
    numbers = (n for n in range(5))
    assert list(islice(stream(numbers).map(int), 2)) == [0, 1]
    assert list(numbers) == [2, 3, 4]


def test_an_endless_stream_holds_only_its_buffers():
    alive = weakref.WeakSet()

    def sample(n):
        tensor = torch.zeros(1 + n % 7)
        alive.add(tensor)
        return tensor

    data = stream(count).map(sample).shuffle(20).sort(10).batch(4, buckets=[4, 8]).pad()
    assert max(len(alive) for _ in islice(data, 300)) <= 20 + 10 + 3 * 4


@pytest.mark.parametrize("stage", ["map", "flat_map", "filter", "sort"])
def test_stop_iteration_in_a_users_function_is_an_error(stage):
    def broken(item):
        return next(iter(()))

    data = source(range(3)).sort(2, broken) if stage == "sort" else getattr(source(range(3)), stage)(broken)
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(data)


@quick
@given(sizes=lengths, window=st.integers(1, 20), key=st.sampled_from([None, "x", lambda sample: len(sample["x"])]))
def test_sort_orders_each_window(sizes, window, key):
    expected = [size for start in range(0, len(sizes), window) for size in sorted(sizes[start : start + window])]
    assert [len(sample["x"]) for sample in source(sequences(sizes)).sort(window, key)] == expected


def test_batches_by_count():
    assert list(source(range(5)).batch(2)) == [[0, 1], [2, 3], [4]]
    assert list(source(range(5)).batch(2, drop_last=True)) == [[0, 1], [2, 3]]


@quick
@given(sizes=lengths, budget=st.integers(1, 120), size=st.none() | st.integers(1, 6))
def test_a_budget_fills_each_batch_and_loses_nothing(sizes, budget, size):
    batches = list(source(sizes).batch(size, budget=budget, length=int))
    assert [item for batch in batches for item in batch] == sizes

    def fits(batch):
        return len(batch) * max(batch) <= budget and len(batch) <= (size or len(batch))

    assert all(fits(batch) or len(batch) == 1 for batch in batches)
    assert not any(fits([*batch, after[0]]) for batch, after in pairwise(batches))


@quick
@given(sizes=lengths)
def test_buckets_fix_both_axes_and_the_filler_is_marked(sizes):
    data = source(sequences(sizes)).batch(budget=100, buckets=[40, 8, 16], multiple_of=4).pad()
    seen = {}
    for batch in data:
        x, real = batch.data["x"], batch.num_samples
        assert x.shape in {(12, 8, 2), (4, 16, 2), (2, 40, 2)}
        assert batch.mask.tolist() == [True] * real + [False] * (len(x) - real)
        assert not batch.lengths["x"][real:].any()
        assert not x[real:].any()
        for row, index, length in zip(x[:real], batch.data["id"].tolist(), batch.lengths["x"].tolist(), strict=False):
            assert (row[:length] == index + 1).all()
            assert not row[length:].any()
            assert index not in seen
            seen[index] = length
    assert seen == dict(enumerate(sizes))


def test_pad_matches_torchs_own():
    rows = [torch.randn(size, 3) for size in (4, 1, 6)]
    (batch,) = source(rows).batch(3).pad(-1)
    assert torch.equal(batch.data, torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1))
    assert batch.lengths.tolist() == [4, 1, 6]


def test_pad_takes_a_value_and_a_width_for_each_field():
    samples = [
        {"audio": np.arange(3, dtype=np.float32)[::-1], "tokens": [], "label": 1, "name": "a"},
        {"audio": np.ones(5, dtype=np.float32), "tokens": [7, 8], "label": 2, "name": "b"},
    ]
    data = source(samples).batch(3, buckets=[8]).pad({"tokens": -1, "label": -100}, to={"tokens": lambda n: n // 4})
    (batch,) = DataLoader(data, batch_size=None)
    assert batch.data["audio"][0].tolist() == [2, 1, 0, 0, 0, 0, 0, 0]
    assert batch.data["tokens"].tolist() == [[-1, -1], [7, 8], [-1, -1]]
    assert batch.data["tokens"].dtype == torch.int64
    assert batch.data["label"].tolist() == [1, 2, -100]
    assert batch.data["name"] == ["a", "b"]
    assert batch.lengths["tokens"].tolist() == [0, 2, 0]
    assert batch.lengths["label"] is None
    assert batch.num_samples == 2


Pair = namedtuple("Pair", "tokens label")


@dataclass
class Record:
    tokens: list
    label: int


@pytest.mark.parametrize(("make", "key"), [(lambda *parts: parts, 0), (Pair, 0), (Record, "tokens")])
def test_pad_reads_tuples_and_dataclasses(make, key):
    (batch,) = source([make([1, 2], 0), make([3], 1)]).sort(2, key).batch(2).pad()
    assert batch.data[key].tolist() == [[3, 0], [1, 2]]
    assert batch.lengths[key].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("build", "says"),
    [
        (lambda: source("data/*.txt"), "glob"),
        (lambda: source({1, 2}), "sorted"),
        (lambda: source(iter([1])), "stream"),
        (lambda: stream(3), "iterable"),
        (lambda: source([1]).map("f"), "function"),
        (lambda: source([1]).shuffle(0), r"shuffle\(buffer=0\)"),
        (lambda: source([1]).sort(2.5), r"sort\(window=2.5\)"),
        (lambda: source([1]).batch(), "size or a budget"),
        (lambda: source([1]).batch(budget=-1), "above 0"),
        (lambda: source([1]).batch(2, buckets=4), "list whole lengths"),
        (lambda: source([1]).batch(2, multiple_of=8), "buckets"),
        (lambda: source([1]).batch(budget=9, drop_last=True), "known size"),
        (lambda: source([1]).batch(2).pad(to={"x": 0}), r"pad\(to=0\)"),
    ],
)
def test_a_bad_setting_is_refused_at_once(build, says):
    with pytest.raises(ConfigError, match=says):
        build()


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (source(sequences([9])).batch(2, buckets=[4, 8]), "length 9 is longer than the last"),
        (source(sequences([9])).batch(2).pad(to={"x": 8}), "'x' has length 9, more than the 8"),
        (source(sequences([9])).batch(2).pad(to={"y": 8}), "names the field 'y'"),
        (source(sequences([9])).sort(2, "y"), "no field 'y'"),
        (source(sequences([9])).pad(), r"batch\(\) before"),
        (source([{"name": "a"}]).sort(2), "length is unknown"),
        (source([{"a": 1}, {"b": 1}]).batch(2).pad(), "same in all"),
        (source([torch.zeros(2, 3), torch.zeros(2, 4)]).batch(2).pad(), "first axis"),
    ],
)
def test_a_sample_that_does_not_fit_is_an_error(data, says):
    with pytest.raises(DataError, match=says):
        list(data)
