import os
import random
import signal
import subprocess

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader, IterableDataset, get_worker_info

import xltrain as xt
from tests.support import IdStream, Net, Records, engine, saved, told


def read(dataset, shard="auto", epochs=2, size=8, **options):
    task = Records()
    loader = DataLoader(dataset, size, **{"num_workers": 4, **options})
    result = engine(max_epochs=epochs).fit(task, xt.Data(loader, shard=shard))
    return task.by_epoch(), told(result)


def once(epochs, ids):
    return all(sorted(epoch) == sorted(ids) for epoch in epochs)


def seed_worker(worker_id):
    random.seed(torch.initial_seed())
    np.random.seed(worker_id)


def test_a_stream_that_ignores_workers_comes_once_and_the_run_says_so(accel, capsys):
    task = Records()
    engine(accel=accel, epoch=xt.Steps(5), max_epochs=4).fit(task, DataLoader(IdStream(80), 8, num_workers=4))
    assert task.ids == [*range(80)] * 2
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "ignores workers" in line]
    assert "1 of the 4" in line and "get_worker_info" in line


@pytest.mark.parametrize("shuffle", ["random", "numpy", "torch", "unseeded"])
def test_a_shuffling_stream_comes_once_in_a_new_order(accel, shuffle):
    task = Records()
    loader = DataLoader(IdStream(80, shuffle=shuffle), 8, num_workers=4, persistent_workers=shuffle == "numpy")
    engine(accel=accel, max_epochs=3).fit(task, loader)
    assert once(task.by_epoch(), range(80)) and len(set(map(tuple, task.by_epoch()))) == 3


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [None, "random", "numpy"])
def test_a_worker_init_fn_that_only_seeds_does_not_hide_a_naive_stream(shuffle):
    epochs, warnings = read(IdStream(20_000, shuffle=shuffle), size=2000, worker_init_fn=seed_worker)
    assert once(epochs, range(20_000)) and warnings == []


class Chatty(IdStream):
    def __iter__(self):
        self.where = f"{get_worker_info().id} of {get_worker_info().num_workers}"
        return super().__iter__()


@pytest.mark.parametrize("shuffle", [None, "unseeded"])
def test_a_stream_that_only_mentions_its_worker_comes_once(shuffle):
    epochs, warnings = read(Chatty(150, shuffle=shuffle))
    assert once(epochs, range(150)) and warnings == []


def divide(worker_id):
    info = get_worker_info()
    info.dataset.ids = info.dataset.ids[worker_id :: info.num_workers]


class TellsProcess(IdStream):
    def __iter__(self):
        return (os.getpid() for _ in super().__iter__())


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("how", [{"by": ["worker"]}, {"init": divide}], ids=["iter", "init"])
def test_a_stream_that_divides_itself_keeps_all_of_its_workers(how, persistent):
    options = {"worker_init_fn": how.get("init"), "persistent_workers": persistent}
    epochs, warnings = read(IdStream(103, how.get("by", ()), "random"), **options)
    assert once(epochs, range(103)) and epochs[0] != epochs[1] and warnings == []
    epochs, _ = read(TellsProcess(103, how.get("by", ())), **options)
    assert [len(set(epoch)) for epoch in epochs] == [4, 4]


def test_dividing_workers_draw_different_random_numbers():
    (epoch,), _ = read(IdStream(40, ["worker"], noisy=True), epochs=1)
    assert len({each % 1 for each in epoch}) == 40


@pytest.mark.slow
@pytest.mark.parametrize("ids", [[5] * 400, [0, 0, 0, 0, 1, 1, 1, 1] * 50, [0] * 300 + [*range(100)]])
@pytest.mark.parametrize("how", [{"by": ["worker"]}, {"init": divide}], ids=["iter", "init"])
def test_where_the_first_items_are_alike_a_stream_that_divides_itself_comes_once(ids, how):
    epochs, warnings = read(IdStream(ids, how.get("by", ())), worker_init_fn=how.get("init"))
    assert once(epochs, ids) and warnings == []


class SeedsByWorker(IterableDataset):
    def __iter__(self):
        generator = random.Random(get_worker_info().id)
        return ((number + generator.random(), number) for number in range(100))


def test_an_augmentation_that_is_seeded_by_worker_does_not_pass_for_a_division():
    task = Records()
    with pytest.raises(xt.DataError, match=r'labels are the same.*shard="split"'):
        engine(max_epochs=1).fit(task, DataLoader(SeedsByWorker(), 8, num_workers=2))
    assert task.seen == []


class AsksLate(IterableDataset):
    def __init__(self, count_workers):
        self.count_workers = count_workers

    def __iter__(self):
        yield from range(100)
        info = get_worker_info()
        yield from range(100 + info.id, 200, info.num_workers if self.count_workers else 4)


@pytest.mark.slow
def test_a_stream_that_divides_only_late_is_whole_or_an_error():
    epochs, warnings = read(AsksLate(count_workers=True))
    assert once(epochs, range(200)) and warnings == []
    with pytest.raises(xt.DataError, match=r"only late.*shard="):
        read(AsksLate(count_workers=False))


@pytest.mark.parametrize(("workers", "listed"), [(2, 1), (4, 1), (4, 2)])
def test_a_later_part_that_ignores_workers_saves_the_run_and_is_an_error(workers, listed, tmp_path):
    chain = ChainDataset([IdStream(3000, ["worker"]), IdStream([*range(3000, 3200)] * listed, shuffle="random")])
    task = Records()
    with pytest.raises(xt.DataError, match=r"every one of them.*shard="):
        engine(max_epochs=1, run_dir=tmp_path).fit(task, DataLoader(chain, 100, num_workers=workers))
    assert saved(tmp_path)["step"] == len(task.seen)
    with pytest.raises(xt.DataError, match="every one of them"):
        engine(max_epochs=2, run_dir=tmp_path).fit(task, DataLoader(chain, 100, num_workers=workers), resume="auto")


def test_a_large_shuffled_stream_that_only_mentions_its_worker_is_an_error_in_mid_pass():
    loader = DataLoader(Chatty(200_000, shuffle="unseeded"), 1000, num_workers=2)
    with pytest.raises(xt.DataError, match="every one of them"):
        engine(max_steps=100).fit(Net(), loader)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.parametrize("repeated", [0.003, 0.03, 0.3])
def test_equal_samples_in_a_divided_stream_are_not_taken_for_copies(workers, repeated):
    chance = random.Random(workers)
    later = [*range(400, 3000), *chance.sample(range(400, 3000), int(3000 * repeated)), *[-1] * 50]
    ids = [*range(400), *chance.sample(later, len(later))]
    epochs, warnings = read(IdStream(ids, ["worker"]), epochs=1, size=100, num_workers=workers)
    assert once(epochs, ids) and warnings == []


class FromOpenFile(IterableDataset):
    def __init__(self, file, by_worker):
        self.lines, self.by_worker = (int(line) for line in file), by_worker

    def __iter__(self):
        info = get_worker_info() if self.by_worker else None
        return (each for at, each in enumerate(self.lines) if info is None or at % info.num_workers == info.id)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"worker_init_fn": seed_worker}])
@pytest.mark.parametrize("by_worker", [False, True])
def test_a_generator_over_an_open_file_comes_once(tmp_path, by_worker, options):
    (tmp_path / "ids").write_text("".join(f"{each}\n" for each in range(6000)))
    with open(tmp_path / "ids") as file:
        epochs, _ = read(FromOpenFile(file, by_worker), size=500, **options)
    assert once(epochs, range(6000))


def test_shard_overrules_the_finding():
    assert once(read(IdStream(20), "self")[0], [*range(20)] * 4)
    assert once(read(IdStream(20, shuffle="unseeded"), "split", worker_init_fn=seed_worker)[0], range(20))
    assert once(read(IdStream(20, ["worker"]), "split")[0], range(20))


@pytest.mark.slow
def test_spawned_workers_are_watched_too():
    epochs, _ = read(IdStream(30), epochs=1, num_workers=2, multiprocessing_context="spawn")
    assert once(epochs, range(30))


class Breaks(IterableDataset):
    def __iter__(self):
        raise KeyError("no such shard")


def test_an_error_before_the_first_item_does_not_strand_the_other_workers():
    with pytest.raises(KeyError, match="no such shard"):
        engine(max_epochs=1).fit(Net(), DataLoader(Breaks(), num_workers=3))


class RunsPrograms(IterableDataset):
    def __iter__(self):
        with subprocess.Popen(["sleep", "60"]) as program:
            program.terminate()
            yield program.wait(30)


def test_a_worker_can_end_the_programs_that_it_runs():
    assert read(RunsPrograms(), epochs=1, num_workers=1)[0] == [[-signal.SIGTERM]]
