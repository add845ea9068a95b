"""Division among real processes."""

import itertools
import random
import time

import pytest
import torch
from torch.utils.data import (
    ChainDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Sampler,
    TensorDataset,
    get_worker_info,
)

import xltrain as xt
from tests.data.test_feed import MAP_STYLE, BuiltOnce
from tests.data.test_workers import divide
from tests.ranks import Ranks, on_ranks
from tests.support import Ids, IdStream, Net, Records, Replay, batches, engine, place, saved, told


def read(make, shard="auto", epochs=2, **settings):
    task = Records()
    result = engine(max_epochs=epochs, **settings).fit(task, xt.Data(make, shard=shard))
    ids = [[each for at, _, batch in task.seen if at == epoch for each in batch] for epoch in range(epochs)]
    return ids, told(result)


def together(outcomes):
    """Each epoch's sorted ids over all processes, and rank 0's warnings."""
    ids, warnings = zip(*outcomes, strict=True)
    return [sorted(itertools.chain(*parts)) for parts in zip(*ids, strict=True)], warnings[0]


def refusal(make, shard="auto", **settings):
    """The error's text, and how many steps came before it."""
    task = Net()
    task.step = lambda batch: task.loss(batch[0] if isinstance(batch, (list, tuple)) else batch)
    with pytest.raises(xt.DataError, match="shard=") as raised:
        engine(**{"max_epochs": 1, **settings}).fit(
            task, xt.Data(make, shard), resume=settings.get("run_dir") and "auto"
        )
    return str(raised.value), task.run.step


class FromFile(IterableDataset):
    def __init__(self, path, by):
        self.file, self.by = open(path), by  # noqa: SIM115
        self.lines = (int(line) for line in self.file)

    def __iter__(self):
        lines, info = self.lines, get_worker_info()
        if "rank" in self.by:
            lines = itertools.islice(lines, place()[0], None, place()[1])
        return itertools.islice(lines, info.id, None, info.num_workers) if info and "worker" in self.by else lines


def every_kind_of_stream(path):
    found = {}
    for workers, by in itertools.product(
        [0, 2], [(), ("rank",), ("worker",), ("rank", "worker"), ("init",), ("rank", "init")]
    ):
        options = {"num_workers": workers, "worker_init_fn": divide if "init" in by else None}
        found[workers, by, "list"] = read(DataLoader(IdStream(3000, by, "random"), 400, **options))
        if "init" not in by:
            found[workers, by, "file"] = read(
                lambda by=by, options=options: DataLoader(FromFile(path, by), 400, **options)
            )
    return found


@pytest.mark.parametrize("world", [1, *(pytest.param(world, marks=pytest.mark.slow) for world in (2, 3))])
def test_every_way_of_dividing_a_stream_gives_each_sample_once(world, tmp_path):
    (tmp_path / "ids").write_text("".join(f"{each}\n" for each in range(3000)))
    outcomes = on_ranks(world, every_kind_of_stream, tmp_path / "ids")
    for kind in outcomes[0]:
        assert together([outcome[kind] for outcome in outcomes]) == ([[*range(3000)]] * 2, []), kind


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_an_unseeded_stream_comes_once_when_split_and_is_refused_when_not(workers):
    loader = DataLoader(IdStream(2000, shuffle="unseeded"), 128, num_workers=workers)
    assert together(on_ranks(2, read, loader, "split")) == ([[*range(2000)]] * 2, [])
    for text, steps in on_ranks(2, refusal, loader):
        assert 'shard="split"' in text and steps == 0


@pytest.mark.parametrize("by", [(), ["rank"]])
@pytest.mark.parametrize("ids", [[7] * 400 + [*range(20)], [7] * 40], ids=["at first", "throughout"])
def test_constant_samples_come_once(ids, by):
    assert together(on_ranks(2, read, DataLoader(IdStream(ids, by), 10))) == ([sorted(ids)] * 2, [])


@pytest.mark.slow
@pytest.mark.parametrize(("size", "divided", "common"), [(40, 20_801, 2000), (128, 17_001, 2000), (1, 521, 40)])
def test_a_later_part_that_ignores_ranks_saves_the_run_and_is_an_error(size, divided, common, tmp_path):
    chain = ChainDataset([IdStream(divided, ["rank"]), IdStream(range(30_000, 30_000 + common))])
    for text, steps in on_ranks(2, refusal, DataLoader(chain, size), run_dir=tmp_path):
        assert "reached more than one" in text and saved(tmp_path)["step"] == steps > 0


def stopped_then_resumed(folder):
    loader = DataLoader(ChainDataset([IdStream(400, ["rank"]), IdStream(range(1000, 1200))]), 10)
    first = engine(max_steps=5, run_dir=folder).fit(Net(), loader)
    return told(first), [refusal(loader, max_epochs=3, run_dir=folder) for _ in range(2)]


def test_the_watch_for_repeats_goes_on_after_a_resume(tmp_path):
    before, refusals = on_ranks(2, stopped_then_resumed, tmp_path)[0]
    assert before == [] and [steps for _, steps in refusals] == [40, 80]


def with_duplicates():
    engine()
    found = []
    for seed in range(12):
        chance = random.Random(seed)
        ids = chance.sample([*range(300), *range(1 + seed)], 301 + seed)
        own = [float(each) for each in ids[place()[0] :: 2]]
        for data in (DataLoader(IdStream(ids, ["rank"]), 50), DataLoader(own, 50), batches(own, 50)):
            found.append((sorted(ids), read(data, epochs=1)))
    return found


@pytest.mark.slow
def test_true_duplicates_are_not_taken_for_repeats():
    for (ids, first), (_, second) in zip(*on_ranks(2, with_duplicates), strict=True):
        assert together([first, second]) == ([ids], [])


def first_predictions():
    run, task, found = engine(timeout="20s"), Net(), []
    task.predict_step = lambda batch: batch
    for output in itertools.islice(run.predict(task, batches(range(5))), 3):
        found += output.tolist()
        time.sleep(0.1 * run.rank)
    return found


def test_a_rank_that_has_all_its_predictions_may_leave_before_a_slower_one():
    assert on_ranks(2, first_predictions) == [[0, 2, 4], [1, 3]]


class PartsLate(IterableDataset):
    def __iter__(self):
        return iter([*range(200), *range(1000 * (place()[0] + 1), 1000 * (place()[0] + 1) + 50)])


def test_a_stream_that_parts_ways_late_is_an_error_on_every_rank():
    for failure in Ranks(2, read, DataLoader(PartsLate(), 10)).outcomes():
        assert failure.kind == "DataError" and "shard=" in failure.text


class OwnPart(Sampler):
    def __iter__(self):
        return iter(range(place()[0], 23, place()[1]))


class Unseeded(Sampler):
    def __iter__(self):
        return iter(random.Random().sample(range(23), 23))

    def __len__(self):
        return 23


class Noisy(Ids):
    def __getitem__(self, index):
        return index + random.Random().random() / 2


def every_kind_of_map_style_data():
    engine()
    rank, world = place()
    own = [*range(24)][rank::world]
    kinds = {
        **{name: make() for name, make in MAP_STYLE.items()},
        "rank-aware sampler": DataLoader(Ids(23), 4, sampler=OwnPart()),
        "unseeded sampler": DataLoader(Ids(23), 4, sampler=Unseeded()),
        "unseeded transform": DataLoader(Noisy(23), 4),
        "list": batches(range(23), 4),
        "own list": batches(own, 4),
        "own dataset": DataLoader(own, 4, shuffle=True),
        "fewer batches than ranks": DataLoader(Ids(23), 32),
        "one streamed batch": Replay(batches(range(23), 32)),
        "spent": lambda: DataLoader(BuiltOnce(), batch_size=None),
    }
    return {name: read(data) for name, data in kinds.items()}


@pytest.mark.parametrize("world", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_map_style_data_is_divided_without_padding(world):
    outcomes = on_ranks(world, every_kind_of_map_style_data)
    special = {"subclass": range(100, 123), "own list": range(24), "own dataset": range(24), "spent": range(6)}
    for kind in outcomes[0]:
        epochs, warnings = together([outcome[kind] for outcome in outcomes])
        assert ([list(map(int, ids)) for ids in epochs], warnings) == ([[*special.get(kind, range(23))]] * 2, []), kind


def with_distributed_sampler():
    engine()
    sampler = DistributedSampler(Ids(20), seed=3)
    epochs, warnings = read(DataLoader(Ids(20), 4, sampler=sampler))
    return epochs, [sampler.set_epoch(epoch) or list(sampler) for epoch in range(2)], warnings


def test_a_distributed_sampler_is_kept_and_told_the_epoch():
    for epochs, expected, warnings in on_ranks(2, with_distributed_sampler):
        assert epochs == expected and epochs[0] != epochs[1] and warnings == []


def test_a_limit_counts_batches_for_each_process():
    for data in (DataLoader(Ids(40)), DataLoader(IdStream(40)), DataLoader(IdStream(40, ["rank"]))):
        assert together(on_ranks(2, read, data, limit_train_batches=3))[0] == [[*range(6)]] * 2


def build_in_turn(cache):
    def make():
        found = cache.exists()
        if not found:
            time.sleep(0.2)
            cache.touch()
        seen.append(found)
        return batches(range(4))

    seen = []
    engine(max_epochs=1).fit(Net(), make)
    return seen


def test_a_hosts_first_process_calls_the_function_first(tmp_path):
    assert on_ranks(3, build_in_turn, tmp_path / "cache") == [[False], [True], [True]]


class Echo(Net):
    def predict_step(self, batch):
        return batch[0]


def predictions():
    loader = DataLoader(TensorDataset(torch.arange(9)), 2)
    return [(index, ids.tolist()) for index, ids in engine().predict(Echo(), loader, with_indices=True)]


def test_predictions_carry_their_place_in_the_pass():
    assert on_ranks(2, predictions) == [[(0, [0, 1]), (2, [4, 5]), (4, [8])], [(1, [2, 3]), (3, [6, 7])]]


def generator():
    yield from batches(range(7))


def test_a_spent_generator_that_only_rank_0_reads_is_built_again_by_all():
    assert together(on_ranks(2, read, generator, "split")) == ([[*range(7)]] * 2, [])


def test_shard_self_warns_if_all_processes_read_the_same():
    _, (warning,) = together(on_ranks(2, read, generator, "self"))
    assert "same samples on every process" in warning
    assert together(on_ranks(2, read, DataLoader(IdStream([7] * 40, ["rank"]), 4), "self")) == ([[7] * 40] * 2, [])


class Labelled(IdStream):
    """Its samples are ids under an unseeded augmentation, and labels."""

    def __init__(self, by=(), label=lambda number: number % 7, draw=lambda: random.Random().random()):
        super().__init__(160, by)
        self.label, self.draw = label, draw

    def __iter__(self):
        return ((number + self.draw() / 2, self.label(number)) for number in super().__iter__())


def seed_worker(worker):
    random.seed(worker)


def augmented():
    engine()
    own = [*range(160)][place()[0] :: 2]
    kinds = {
        "undivided": DataLoader(Labelled(), 8),
        "undivided, two classes": DataLoader(Labelled(label=lambda number: number % 3 == 0), 8),
        "undivided, a generator of its own": DataLoader(Labelled(draw=random.Random().random), 8),
        "undivided, workers": DataLoader(Labelled(), 8, num_workers=2, worker_init_fn=seed_worker),
        "asks for its rank": DataLoader(Labelled(["rank"]), 8),
        "asks for its rank, in workers": DataLoader(Labelled(["rank", "worker"]), 8, num_workers=2),
        "holds its part": lambda: ([ids + random.Random().random() / 2] for ids in batches(own, 8)),
        "sorted by class": DataLoader(Labelled(["rank"], lambda number: number // 8, lambda: 0), 8),
    }
    found = {}
    for name, data in kinds.items():
        task, ids = Net(), []
        task.step = lambda batch, task=task, ids=ids: ids.extend(batch[0].int().tolist()) or task.loss(batch[0])
        found[name] = [ids], told(engine(max_epochs=1).fit(task, data))
    return found


@pytest.mark.slow
def test_an_unseeded_augmentation_needs_no_setting():
    first, second = on_ranks(2, augmented)
    for name in first:
        assert together([first[name], second[name]]) == ([[*range(160)]], []), name


def only_unseeded():
    engine()
    generator, by_rank = random.Random(), random.Random(place()[0])
    kinds = [
        DataLoader(Labelled(label=lambda number: 0), 8),
        (ids + random.Random().random() for ids in batches(range(160), 8)),
        lambda: (ids + generator.random() for ids in batches(range(160), 8)),
        DataLoader(Labelled(label=int, draw=lambda: by_rank.random() + place()[0]), 8),
    ]
    return [refusal(data)[1] for data in kinds]


def test_a_stream_that_differs_only_by_its_draws_does_not_pass_for_divided():
    assert on_ranks(2, only_unseeded) == [[0] * 4] * 2


class Masked(IdStream):
    """Each id comes with a draw from a global generator, which all ranks have seeded alike."""

    def __iter__(self):
        return ((float(number), torch.rand(20) < 0.3) for number in super().__iter__())


def with_random_masks():
    engine()
    task, ids = Net(), []
    task.step = lambda batch: ids.extend(batch[0].int().tolist()) or task.loss(batch[0])
    warnings = told(engine(max_epochs=1).fit(task, DataLoader(Masked(160, ["rank"], "random"), 8)))
    return ([ids], warnings), refusal(DataLoader(Masked(400, shuffle="unseeded"), 8))[1]


@pytest.mark.slow
def test_random_masks_are_not_taken_for_labels():
    divided, steps = zip(*on_ranks(2, with_random_masks), strict=True)
    assert together(divided) == ([[*range(160)]], []) and steps == (0, 0)


def with_padding(workers):
    run, found = engine(), []
    for count, size in ((21, 5), (23, 4), (1, 1)):
        loader = DataLoader(Ids(count), size, sampler=DistributedSampler(Ids(count)), num_workers=workers)
        task = Net()
        task.eval_step = lambda batch: batch.float().mean()
        found.append((read(loader), run.evaluate(task, loader)["test/loss"]))
    even = DataLoader(Ids(15), 4, sampler=DistributedSampler(Ids(15)), drop_last=True)
    return found, read(even, epochs=1)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_distributed_samplers_padding_is_left_out(workers):
    (first, first_even), (second, second_even) = on_ranks(2, with_padding, workers)
    for count, (one, loss), (other, _) in zip((21, 23, 1), first, second, strict=True):
        assert together([one, other]) == ([[*range(count)]] * 2, [])
        assert loss == pytest.approx((count - 1) / 2)
    assert len(set(together([first_even, second_even])[0][0])) == 2 * len(first_even[0][0]) == 8


def with_hidden_padding():
    engine()

    def wrapped(count):
        return lambda: (ids for ids in DataLoader(Ids(count), 4, sampler=DistributedSampler(Ids(count))))

    return refusal(wrapped(21)), read(wrapped(20))


def test_padding_that_cannot_be_left_out_is_refused():
    ((text, steps), first), (_, second) = on_ranks(2, with_hidden_padding)
    assert "DistributedSampler" in text and steps == 0
    assert together([first, second]) == ([[*range(20)]] * 2, [])


class OpensInWorker(Ids):
    def __getitem__(self, index):
        return self.table[index]


def open_table(worker_id):
    get_worker_info().dataset.table = range(9)


def test_a_dataset_that_loads_only_in_workers_is_divided():
    loader = DataLoader(OpensInWorker(9), 2, num_workers=1, worker_init_fn=open_table)
    assert together(on_ranks(2, read, loader)) == ([[*range(9)]] * 2, [])


def with_a_passing_fault(folder, faulty):
    def stream():
        for at, batch in enumerate(batches(range(40), 2)):
            if faulty and at == 5 and place()[0]:
                raise OSError("try again")
            yield batch

    return read(stream, epochs=1, run_dir=folder)


def test_a_read_that_fails_while_the_processes_compare_trains_nothing(tmp_path):
    assert [each.kind for each in Ranks(2, with_a_passing_fault, tmp_path, True).outcomes()] == ["PeerError", "OSError"]
    assert not (tmp_path / "checkpoints").exists()
