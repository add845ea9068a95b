import collections
import dataclasses
import random
import time
import types
from collections.abc import Mapping

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    IterableDataset,
    Sampler,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

import xltrain as xt
from tests.support import (
    SGD,
    At,
    Ids,
    IdStream,
    Net,
    Records,
    Replay,
    assert_same,
    batches,
    engine,
    plain_loop,
    saved,
    summary,
)


class BuiltOnce(IterableDataset):
    def __init__(self, kind="generator"):
        self.items = (batch for batch in batches(range(6), 2)) if kind == "generator" else iter(batches(range(6), 2))

    def __iter__(self):
        return self.items


WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


@pytest.mark.parametrize("kind", ["generator", "iterator"])
@pytest.mark.parametrize("workers", WORKERS)
def test_a_spent_source_is_built_again(workers, kind):
    task = Records()
    engine(max_epochs=3).fit(task, lambda: DataLoader(BuiltOnce(kind), batch_size=None, **workers))
    assert task.by_epoch() == [[*range(6)]] * 3


@pytest.mark.parametrize("workers", [WORKERS[0], WORKERS[2]])
def test_a_spent_object_is_an_error_that_keeps_the_first_epoch(workers, tmp_path):
    with pytest.raises(xt.DataError, match=r"pass 2.*spent.*Pass a function"):
        engine(max_epochs=3, run_dir=tmp_path).fit(Net(), DataLoader(BuiltOnce(), batch_size=None, **workers))
    assert (saved(tmp_path)["epoch"], summary(tmp_path)["status"]) == (1, "failed")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ([], "empty"),
        (lambda: iter([]), "empty"),
        (DataLoader(IdStream(0), 4, num_workers=2), "IdStream.*empty"),
        (DataLoader(Ids(3), 4, drop_last=True), "drop_last"),
        (DataLoader(IdStream(3), 4, drop_last=True), "drop_last"),
    ],
)
def test_an_empty_pass_is_an_error(accel, data, cause):
    with pytest.raises(xt.DataError, match=f"train data.*{cause}"):
        engine(accel=accel, max_epochs=1).fit(Net(), data)
    with pytest.raises(xt.DataError, match=f"val/b data.*{cause}"):
        engine(accel=accel, max_epochs=1).fit(Net(), batches([1]), {"a": batches([1]), "b": data})


class StopsAtThree(Ids):
    def __getitem__(self, index):
        return next(iter([])) if index == 3 else index


def stopping_collate(samples):
    return next(iter([])) if 3 in samples else default_collate(samples)


@pytest.mark.parametrize("workers", [0, 2])
def test_stop_iteration_in_a_loader_is_not_the_end_of_the_data(accel, workers):
    for loader, culprit in (
        (DataLoader(StopsAtThree(4), 2, num_workers=workers), "__getitem__"),
        (DataLoader(Ids(4), 2, num_workers=workers, collate_fn=stopping_collate), "collate_fn"),
        (DataLoader(IdStream(4), 2, num_workers=workers, collate_fn=stopping_collate), "collate_fn"),
    ):
        with pytest.raises(xt.DataError, match=f"{culprit} raised StopIteration"):
            engine(accel=accel, max_epochs=1).fit(Net(), loader)


@pytest.mark.parametrize("where", ["step", "eval_step", "on_step_end", "on_epoch_start", "on_eval_end"])
def test_stop_iteration_in_user_code_passes_through(accel, where, tmp_path):
    task, callback = Net(), xt.Callback()
    setattr(callback if where.startswith("on_") else task, where, lambda *args: next(iter([])))
    with pytest.raises(StopIteration):
        engine(accel=accel, max_epochs=2, callbacks=[callback], run_dir=tmp_path).fit(
            task, batches([1, 2]), batches([1])
        )
    assert summary(tmp_path)["status"] == "failed"


def test_a_loaders_exception_comes_through_after_the_steps_before_it_are_saved(accel, tmp_path):
    error = OSError("the disk is gone")

    def breaking():
        yield from batches(range(3))
        raise error

    with pytest.raises(OSError) as raised:
        engine(accel=accel, optimizer=SGD, max_epochs=1, run_dir=tmp_path).fit(Net(), breaking())
    assert raised.value is error
    assert [summary(tmp_path)[key] for key in ("status", "steps", "error")] == ["failed", 3, "the disk is gone"]
    assert_same(saved(tmp_path)["model"], plain_loop(batches(range(3))), 1e-6)


def test_a_slow_loader_gets_one_warning_and_a_slow_step_none():
    def slow():
        for batch in batches(range(12)):
            time.sleep(0.03)
            yield batch

    (text,) = engine(max_epochs=2).fit(Net(), slow).warnings
    assert "% of its training time waiting" in text and "num_workers" in text
    assert (
        engine(max_epochs=1, callbacks=[At(range(99), lambda run: time.sleep(0.03))])
        .fit(Net(), batches(range(12)))
        .warnings
        == []
    )


Pair = collections.namedtuple("Pair", "ids names")


@dataclasses.dataclass(frozen=True)
class Example:
    note: str
    ids: torch.Tensor
    missing: None = None


class Encoding(collections.UserDict):
    pass


class ReadOnly(Mapping):
    def __init__(self, first, second):
        self._items = {"first": first, "ids": second}

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return 2


IDS, NAMES = torch.arange(3), ["a", "b", "c"]


@pytest.mark.parametrize(
    ("batch", "ids_of"),
    [
        ((IDS, torch.arange(7), None), lambda batch: batch[0]),
        ({"targets": torch.arange(7), "ids": IDS, "lengths": IDS + 1}, lambda batch: batch["ids"]),
        (Encoding(names=NAMES, ids=IDS), lambda batch: batch["ids"]),
        (ReadOnly("text", IDS), lambda batch: batch["ids"]),
        (types.MappingProxyType({"ids": IDS}), lambda batch: batch["ids"]),
        (Pair(IDS, NAMES), lambda batch: batch.ids),
        (Example("text", IDS), lambda batch: batch.ids),
        ([NAMES, {"inner": (torch.tensor(2.0), IDS)}], lambda batch: batch[1]["inner"][1]),
    ],
)
def test_batches_of_any_structure_arrive_intact(accel, batch, ids_of):
    arrived = []

    class Looks(Net):
        def step(self, batch):
            arrived.append(batch)
            return xt.Out(self.loss(ids_of(batch)), weight=3)

    task = Looks()
    result = engine(accel=accel, max_epochs=1).fit(task, Replay([batch]))
    (seen,) = arrived
    assert type(seen) is type(batch) and result.epochs[0]["samples"] == 3
    assert ids_of(seen).device.type == task.run.device.type and ids_of(seen).tolist() == [0, 1, 2]
    assert ids_of(batch) is IDS
    if isinstance(batch, (Pair, Example)):
        assert (seen.names if isinstance(batch, Pair) else seen.note) in (NAMES, "text")


def test_a_batch_without_a_size_asks_for_a_weight(accel):
    class Counts(Net):
        weight = None

        def step(self, batch):
            return xt.Out(self.loss(torch.tensor([batch["id"]]).to(self.run.device)), self.weight)

    task = Counts()
    with pytest.raises(xt.ConfigError, match="weight="):
        engine(accel=accel, max_epochs=1).fit(task, [{"id": 1}])
    task.weight = 1
    assert engine(accel=accel, max_epochs=1).fit(task, [{"id": 1}]).steps == 1


@pytest.mark.parametrize(
    ("data", "message"),
    [(Ids(3), "Wrap it in a DataLoader"), ("a.txt", "is a str"), (None, "NoneType"), (lambda: 3, "is a int")],
)
def test_what_is_not_batches_is_refused(data, message):
    with pytest.raises(xt.ConfigError, match=message):
        engine(max_epochs=1).fit(Net(), data)


class Shuffling(Sampler):
    def __init__(self, count):
        self.count, self.epochs = count, []

    def set_epoch(self, epoch):
        self.epochs.append(epoch)

    def __iter__(self):
        return iter(random.sample(range(self.count), self.count))

    def __len__(self):
        return self.count


class Shifting(DataLoader):
    def __init__(self, count, shift):
        super().__init__(Ids(count), batch_size=4, shuffle=True)
        self.shift = shift

    def __iter__(self):
        for batch in super().__iter__():
            yield batch + self.shift


MAP_STYLE = {
    "shuffle": lambda: DataLoader(Ids(23), 4, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "workers": lambda: DataLoader(Ids(23), 4, shuffle=True, num_workers=2, persistent_workers=True),
    "sampler": lambda: DataLoader(Ids(23), 4, sampler=Shuffling(23)),
    "batch sampler": lambda: DataLoader(Ids(23), batch_sampler=BatchSampler(Shuffling(23), 4, False)),
    "weighted": lambda: DataLoader(Ids(23), 4, sampler=WeightedRandomSampler([1] * 23, 23, False, torch.Generator())),
    "unbatched": lambda: DataLoader(batches(range(23), 4), batch_size=None, shuffle=True),
    "subclass": lambda: Shifting(23, shift=100),
}


@pytest.mark.parametrize("kind", MAP_STYLE)
def test_map_style_data_comes_once_in_a_new_order_and_is_left_unchanged(kind):
    loader, task = MAP_STYLE[kind](), Records()
    before, generator = dict(vars(loader)), getattr(loader.sampler, "generator", None)
    state = generator and generator.get_state()
    engine(max_epochs=3).fit(task, loader)
    shift = 100 if kind == "subclass" else 0
    assert list(map(sorted, task.by_epoch())) == [[*range(shift, shift + 23)]] * 3
    assert len(set(map(tuple, task.by_epoch()))) == 3
    assert vars(loader) == before and (generator is None or generator.get_state().equal(state))


def test_the_seed_sets_the_order():
    def order(seed):
        task = Records()
        engine(max_epochs=1, seed=seed).fit(task, DataLoader(Ids(20), 4, shuffle=True))
        return task.ids

    assert order(1) == order(1) != order(2)


class KnowsEpoch(Ids):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch


class StreamKnowsEpoch(IterableDataset):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([self.epoch] * 2)


@pytest.mark.parametrize("workers", WORKERS)
def test_set_epoch_reaches_nested_datasets_samplers_and_workers(workers):
    sampler = Shuffling(2)
    nested = DataLoader(
        Subset(ConcatDataset([KnowsEpoch(3)]), [0, 2]), batch_sampler=BatchSampler(sampler, 1, False), **workers
    )
    for loader in (nested, DataLoader(StreamKnowsEpoch(), **workers)):
        task = Records()
        engine(epoch=xt.Steps(3), max_epochs=2).fit(task, loader)
        assert task.ids == [0, 0, 1, 1, 2, 2]
    assert sampler.epochs == [0, 1, 2]


def test_whole_batches_of_a_tensor_dataset_equal_the_loaders_own():
    seen = []

    class Looks(Net):
        def step(self, batch):
            seen.append(batch)
            return self.loss(batch[0])

    tensors = TensorDataset(torch.arange(20), torch.randn(20, 2, 3))
    loader = DataLoader(Subset(Subset(tensors, [*range(19, 2, -1)]), [0, 5, -1, 3, 7]), 2)
    engine(max_epochs=1).fit(Looks(), loader)
    torch.testing.assert_close(seen, list(loader), rtol=0, atol=0)


def test_a_generator_that_refills_one_buffer_is_read_whole():
    def refilling():
        buffer = torch.zeros(2, dtype=torch.int64)
        for batch in batches(range(10), 2):
            yield buffer.copy_(batch)

    task = Records()
    engine(max_epochs=2, accumulate_grad_batches=2).fit(task, refilling)
    assert task.ids == [*range(10)] * 2


@pytest.mark.parametrize(
    "batch",
    [
        (tuple(torch.ones(3, 4, 4) for _ in range(5)), tuple({"boxes": torch.ones(count, 4)} for count in range(5))),
        [torch.ones(length, 2) for length in (40, 3, 7, 9, 9)],
        ((torch.ones(5, 3), torch.ones(5)), (torch.ones(5), torch.ones(5))),
        {"text": ["a", "b", "c", "d", "e"], "tokens": torch.ones(5, 9, dtype=torch.bfloat16)},
    ],
)
def test_samples_that_are_kept_in_lists_are_counted(batch):
    task = Net()
    task.step = lambda batch: task.loss(IDS)
    assert engine(max_epochs=1).fit(task, Replay([batch])).epochs[0]["samples"] == 5


def test_a_subclass_reaches_its_own_dataset_and_sampler():
    class Steers(DataLoader):
        def __iter__(self):
            self.dataset.epoch = self.batch_sampler.batch_size
            return super().__iter__()

    task = Records()
    engine(max_epochs=1).fit(task, Steers(KnowsEpoch(3), 3))
    assert task.ids == [3, 3, 3]


def test_set_epoch_reaches_a_wrapped_stream_and_validation_does_not_disturb_it():
    class Wraps(IterableDataset):
        def __init__(self):
            self.inner = StreamKnowsEpoch()

        def __iter__(self):
            return iter(self.inner)

    task = Records()
    engine(max_epochs=2).fit(task, DataLoader(Wraps()))
    assert task.ids == [0, 0, 1, 1]
    task, shared = Records(), KnowsEpoch(300)
    train, val = DataLoader(Subset(shared, range(200))), DataLoader(Subset(shared, [299]))
    engine(max_epochs=1, val_check_interval=50).fit(task, train, val)
    assert task.ids == [0] * 200
