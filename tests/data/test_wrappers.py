"""Streams and loaders as libraries write them: rewinding, wrapped, type-checking, and with states of their own."""

import dataclasses
import multiprocessing
import random
import signal

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import ChainDataset, DataLoader, IterableDataset, get_worker_info

import xltrain as xt
from tests.ranks import on_ranks
from tests.support import Claims, Ids, IdStream, Net, Records, batches, engine, told


def read(data, epochs=2, **settings):
    task = Records()
    result = engine(max_epochs=epochs, **settings).fit(task, data)
    return list(map(sorted, task.by_epoch())), told(result)


class Cursor(IterableDataset):
    def __init__(self, by_worker):
        self.by_worker, self.rewinds = by_worker, 0

    def __iter__(self):
        info = get_worker_info() if self.by_worker else None
        self.left = list(range(info.id, 24, info.num_workers) if info else range(24))
        self.rewinds += 1
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return torch.tensor([self.left.pop(0)])


@pytest.mark.parametrize("by_worker", [False, True])
def test_an_iterator_that_rewinds_comes_once(by_worker):
    bare = Cursor(by_worker)
    for data in (bare, *(DataLoader(Cursor(by_worker), None, num_workers=count) for count in (0, 2))):
        assert read(data) == ([[*range(24)]] * 2, [])
    assert bare.rewinds == 2


class Prefetcher:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


WRAPPERS = {
    "expression": lambda loader: lambda: (batch + 0 for batch in loader),
    "class": Prefetcher,
    "zip": lambda loader: lambda: (pair[0] for pair in zip(loader, range(999), strict=False)),
}


@pytest.mark.slow
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_hidden_workers_are_refused_only_if_they_repeat_each_other(wrap):
    late = ChainDataset([IdStream(400, ["worker"]), IdStream(range(400, 600))])
    for stream, steps in ((IdStream(24, noisy=True), 0), (late, 40)):
        task = Records()
        with pytest.raises(xt.DataError, match=r"once for each worker.*shard="):
            engine(max_epochs=1).fit(task, wrap(DataLoader(stream, 20, num_workers=2)))
        assert len(task.seen) == steps
    for dataset in (IdStream(24, ["worker"]), Ids(24), xt.data.source(range(24))):
        assert read(wrap(DataLoader(dataset, 4, num_workers=2))) == ([[*range(24)]] * 2, [])


def test_hidden_workers_that_started_before_the_run_are_refused_unless_shard_is_self():
    loader = DataLoader(IdStream(24), 4, num_workers=2)
    with pytest.raises(xt.DataError, match=r"cannot watch.*shard="):
        read((batch for batch in loader), epochs=1)
    assert read(xt.Data((batch for batch in loader), shard="self"), epochs=1)[1] == []


class Meets(IdStream):
    """Its workers wait for each other, before or after they ask who they are."""

    def __init__(self, asks_first):
        super().__init__(24, ["worker"])
        self.asks_first, self.barrier = asks_first, multiprocessing.Barrier(2)

    def __iter__(self):
        self.worker = get_worker_info().id if self.asks_first else None
        self.barrier.wait(60)
        return super().__iter__()


@pytest.mark.parametrize("asks_first", [True, False])
def test_workers_may_wait_for_each_other(asks_first, monkeypatch):
    monkeypatch.setattr("xltrain.data.sharding.worker_dataset._HEAD_START_SECONDS", 100 if asks_first else 0)
    assert read(DataLoader(Meets(asks_first), 4, num_workers=2)) == ([[*range(24)]] * 2, [])


@pytest.mark.parametrize("by", [(), ["worker"]])
def test_how_slowly_the_first_worker_starts_changes_nothing(by, monkeypatch):
    def order(head_start):
        monkeypatch.setattr("xltrain.data.sharding.worker_dataset._HEAD_START_SECONDS", head_start)
        task, stream = Records(), IdStream(100_000, by, "random", noisy=True)
        assert told(engine(max_steps=12).fit(task, DataLoader(stream, 4, num_workers=2))) == []
        return task.ids

    assert order(0) == order(100)


class CountsPasses(IterableDataset):
    """It counts its own passes, in shared memory, and needs to be told its place."""

    def __init__(self):
        self.passes, self._skip = multiprocessing.Value("i", 0), 0

    def __iter__(self):
        self.passes.value += 1
        return iter(random.Random(self.passes.value).sample(range(24), 24)[self._skip :])

    def state_dict(self, samples):
        return {"pass": self.passes.value - 1, "samples": samples}

    def load_state_dict(self, state):
        self.passes.value, self._skip = state["pass"], state["samples"]


class LibraryLoader(DataLoader):
    def __iter__(self):
        assert isinstance(self.dataset, CountsPasses)
        self.samples = self.dataset._skip
        batches = super().__iter__()
        self.dataset._skip = 0
        for batch in batches:
            self.samples += len(batch)
            yield batch

    def state_dict(self):
        return self.dataset.state_dict(self.samples)

    def load_state_dict(self, state):
        self.dataset.load_state_dict(state)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [LibraryLoader, DataLoader])
def test_a_stream_that_counts_its_passes_resumes_exactly(kind, workers, tmp_path, capsys):
    def ids(folder, stops):
        task = Records()
        for steps in stops:
            loader = kind(CountsPasses(), 4, num_workers=workers)
            assert told(engine(max_steps=steps, run_dir=tmp_path / folder).fit(task, loader, resume="auto")) == []
        return task.ids

    assert ids("broken", [2, 6, 9, 12, 15]) == ids("whole", [15])
    assert ("replaying" in capsys.readouterr().out) == (kind is DataLoader)


@pytest.mark.parametrize("container", [list, tuple, lambda loaders: dict(enumerate(loaders))])
def test_several_training_loaders_are_refused(container):
    for loader in (DataLoader(Ids(4)), IdStream(4), iter([1]), lambda: [1]):
        for data in (container([loader, loader]), lambda loader=loader: container([loader, loader])):
            with pytest.raises(xt.ConfigError, match=r"lambda: zip\(a, b\)"):
                engine(max_epochs=1).fit(Net(), data)


def test_zipped_loaders_resume_at_the_end_of_a_pass(tmp_path):
    first, second = (DataLoader(Ids(12), 4, shuffle=True, num_workers=1) for _ in range(2))

    def ids(folder, stops):
        task = Records()
        for epochs in stops:
            run = engine(max_epochs=epochs, run_dir=tmp_path / folder)
            run.fit(task, lambda: map(torch.cat, zip(first, second, strict=True)), resume="auto")
        return task.ids

    assert ids("broken", [1, 3]) == ids("whole", [3])


@pytest.mark.parametrize("error", [RuntimeError("call iter first"), AttributeError("size"), OSError(), OverflowError()])
def test_a_len_that_raises_is_no_length(error):
    class Raises(Claims):
        def __len__(self):
            raise error

    assert read(Raises(batches(range(4)), None)) == ([[*range(4)]] * 2, [])
    with pytest.raises(xt.ConfigError, match=f"__len__ raised {type(error).__name__}"):
        read(Raises(batches(range(4)), None), epoch=xt.Length())


class SizedStream(IdStream):
    def __len__(self):
        return len(self.ids)


def test_workers_that_drop_their_last_samples_make_a_length_false():
    loader = DataLoader(SizedStream(28, ["worker"]), 4, num_workers=2, drop_last=True)
    _, (warning,) = read(loader, epoch=xt.Length())
    assert "7 batches, but it has 6" in warning and "drop_last" in warning


@dataclasses.dataclass
class Graphs:
    nodes: torch.Tensor
    edges: torch.Tensor

    @property
    def num_graphs(self):
        return 3


class Flattened:
    def __init__(self):
        self.tokens = torch.ones(40)

    def __len__(self):
        return 3


class Unpacks:
    def __init__(self):
        self.x, self.y = torch.ones(3, 8), torch.ones(3)

    def __iter__(self):
        return iter((self.x, self.y))

    def __len__(self):
        return 2


class Ambiguous:
    def __len__(self):
        raise TypeError("sparse array length is ambiguous")


PACKED = pack_sequence([torch.ones(length, 2) for length in (9, 4, 2)])


def size_and_warnings(batch, weight=None):
    task = Net()
    task.step = lambda batch: xt.Out(task.loss(torch.ones(1)), weight)
    result = engine(max_epochs=1).fit(task, [batch])
    return result.epochs[0]["samples"], result.warnings


@pytest.mark.parametrize(
    "batch",
    [
        (PACKED, torch.ones(3)),
        {"inputs": {"audio": PACKED, "text": PACKED}},
        Graphs(torch.ones(40, 2), torch.ones(2, 90)),
        (Flattened(), torch.ones(3)),
        Unpacks(),
        (Ambiguous(), torch.ones(3)),
        (torch.ones(3, 8), [{"boxes": torch.ones(count, 4), "labels": torch.ones(count)} for count in (5, 5, 7)]),
        {"image": torch.ones(3, 8), "shape": (8, 8), "names": ["a", "b", "c"]},
    ],
)
def test_a_batch_that_knows_its_size_is_believed(batch):
    assert size_and_warnings(batch) == (3, [])


@pytest.mark.parametrize(
    "batch",
    [
        (torch.ones(40, 3), torch.ones(3)),
        {"tokens": torch.ones(40), "positions": torch.ones(40), "labels": torch.ones(3)},
        {"tokens": torch.ones(40), "names": ["a", "b", "c"]},
    ],
)
def test_a_size_in_doubt_is_refused_unless_the_step_gives_a_weight(batch):
    with pytest.raises(xt.ConfigError, match="weight="):
        size_and_warnings(batch)
    assert size_and_warnings(batch, weight=3)[1] == []


def blocked_signals(answer):
    answer.send(signal.pthread_sigmask(signal.SIG_BLOCK, []))


def started_by(method):
    loaders = [
        DataLoader(dataset, 4, num_workers=2, multiprocessing_context=method, persistent_workers=True)
        for dataset in (Ids(24), IdStream(24, ["worker"]), IdStream(24))
    ]
    found = [read(loader) for loader in loaders]
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    context.Process(target=blocked_signals, args=(theirs,)).start()
    assert ours.poll(60)
    return found, ours.recv()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_workers_that_are_not_forked_work_alike_and_leave_no_signal_blocked(method):
    assert on_ranks(1, started_by, method) == [([([[*range(24)]] * 2, [])] * 3, set())]
