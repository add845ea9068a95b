"""`mode=check` on data whose truth is known."""

import itertools
import random
import sys
import threading
import types

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info

import xltrain as xt
from tests.data import chains
from tests.data.test_seeking import numbers
from tests.support import Net, engine
from xltrain.data import mix, source

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Numbers(IterableDataset):
    def __init__(self, count, shuffle=None, divided=False):
        self.count, self.shuffle, self.divided = count, shuffle, divided

    def __iter__(self):
        numbers = list(range(self.count))
        if self.shuffle:
            self.shuffle(numbers)
        if self.divided:
            numbers = numbers[get_worker_info().id :: get_worker_info().num_workers]
        return iter(numbers)


class Stated(Numbers):
    def __init__(self, count, stated, **options):
        super().__init__(count, **options)
        self.stated = stated

    def __len__(self):
        return self.stated


class OneShot(IterableDataset):
    def __init__(self):
        self.numbers = (number for number in random.sample(range(20), 20))

    def __iter__(self):
        return self.numbers

    def __len__(self):
        return len(self.numbers)


@pytest.fixture
def checked(toy_project, monkeypatch):
    """The report on what `build()` returns, by label. `split` says where it goes under `dataset`."""
    module = types.ModuleType("checked_data")
    monkeypatch.setitem(sys.modules, module.__name__, module)

    def run(build, overrides="", split="train", status=0):
        module.build = lambda: build()
        command = f"mode=check loader=prebatched +dataset.{split}._target_=checked_data.build {overrides}"
        answer = toy_project.run(command, status)
        rows = {"warning": "", "verdict": answer.out.rpartition("check: ")[2], "stderr": answer.err}
        for line in answer.out.splitlines():
            if line.startswith("  "):
                label = line[:15].strip()
                rows[label] = rows.get(label, "") + line[15:]
        return rows

    return run


def test_sound_map_style_data(checked):
    rows = checked(lambda: DataLoader(TensorDataset(torch.randn(50, 3)), batch_size=8, shuffle=True))
    assert rows["a pass"] == "7 batches, 50 samples"
    assert rows["length"] == "true: 7 batches"
    assert rows["second pass"] == "works; reshuffled"
    assert rows["same seed"] == "gives the same batches"
    assert rows["repeats"] == "none"
    assert rows["shapes"].startswith("2 (8x3, 2x3)")
    assert float(rows["speed"].split()[0].replace(",", "")) > 0
    assert rows["use"].startswith("epoch=length")
    assert rows["warning"] == ""


def test_a_mixtures_shares_and_its_way_to_resume(checked):
    parts = {"long": source([[1] * 3] * 10, seek=True), "short": source([[2]] * 10, seek=True)}
    rows = checked(lambda: mix(parts).pack(5).batch(2))
    assert "long 75" in rows["corpora"] and "short 25" in rows["corpora"]
    assert rows["resume"].startswith("by position")


@pytest.mark.parametrize("stated", [6, 15])
def test_a_false_length(checked, stated):
    rows = checked(lambda: DataLoader(Stated(10, stated)))
    assert rows["length"] == f"false: says {stated} batches, has 10"
    assert rows["use"] == "epoch=exhaust (an epoch is one pass)"


def test_the_workers_short_last_batches_leave_a_length_true(checked):
    rows = checked(lambda: DataLoader(Stated(18, 18, divided=True), batch_size=4, num_workers=2))
    assert rows["a pass"] == "6 batches, 18 samples"
    assert rows["length"].startswith("true: 5 batches, plus")
    assert "divides itself" in rows["workers"]


def test_a_stream_that_ignores_its_workers(checked):
    def loader():
        return DataLoader(Numbers(20, random.shuffle), batch_size=4, num_workers=2)

    rows = checked(loader)
    assert "ignores workers" in rows["workers"]
    assert (rows["a pass"], rows["repeats"]) == ("5 batches, 20 samples", "none")
    trusted = checked(loader, "loader.shard=self")
    assert trusted["repeats"].startswith("20 of 40 samples")
    assert "loader.shard" in trusted["warning"]


def test_what_a_run_would_refuse_is_a_fault(checked):
    rows = checked(lambda: (batch for batch in DataLoader(Numbers(20), batch_size=4, num_workers=2)), status=1)
    assert "once for each worker" in rows["FAULT"]


@pytest.mark.slow
def test_a_one_shot_dataset_is_rebuilt_from_a_function_and_fails_as_an_object(checked):
    rows = checked(lambda: DataLoader(OneShot(), batch_size=4))
    assert "OneShot.__len__ raised TypeError" in rows["length"]
    assert rows["second pass"] == "works once the spent source is rebuilt; reshuffled"
    loader = DataLoader(OneShot(), batch_size=4)
    spent = checked(lambda: loader, status=1)
    assert spent["a pass"] == "5 batches, 20 samples"
    assert "a generator that has been read already" in spent["FAULT"]
    with pytest.raises(xt.DataError, match="spent"):
        engine(max_epochs=2).fit(Net(), DataLoader(OneShot(), batch_size=4))


def test_a_policy_that_the_data_cannot_serve_is_a_fault(checked):
    rows = checked(lambda: DataLoader(Numbers(9)), "epoch=length", status=1)
    assert "Numbers has no __len__" in rows["FAULT"]


def test_an_endless_stream_is_read_within_bounds(checked, monkeypatch):
    def endless():
        return (torch.tensor([number]) for number in itertools.count())

    monkeypatch.setattr("xltrain.data.check.MOST_BATCHES", 40)
    rows = checked(endless)
    assert rows["a pass"].startswith("more than 40 batches")
    assert rows["use"].startswith("epoch=steps")
    assert "never ends" in rows["warning"]
    assert "never ends" not in checked(endless, "epoch=steps epoch.steps=5")["warning"]
    assert checked(endless, "engine.limit_train_batches=70")["a pass"].startswith("more than 70 batches")
    assert "engine.limit_val_batches" in checked(endless, split="val.news")["warning"]
    monkeypatch.setattr("xltrain.data.check.MOST_SECONDS", 0)
    assert checked(endless)["a pass"].startswith("more than 1 batch,")


def test_only_training_data_must_be_shuffled(checked):
    assert "same order in every pass" in checked(lambda: DataLoader(Numbers(20)))["warning"]
    assert checked(lambda: DataLoader(Numbers(20)), split="val")["warning"] == ""


def test_an_unseeded_shuffle_is_found(checked):
    rows = checked(lambda: DataLoader(Numbers(40, random.SystemRandom().shuffle), batch_size=4))
    assert "shard=split" in rows["processes"]
    assert "resumed run would differ" in rows["warning"]


@pytest.mark.parametrize("buckets", [None, [4, 9]])
def test_samples_are_recognised_under_any_padding(checked, buckets):
    samples = [{"x": torch.randn(1 + number % 9, 2), "name": str(number)} for number in range(40)]
    data = source(samples + samples[:3], shuffle=True).batch(budget=30, buckets=buckets).pad(-1)
    rows = checked(lambda: data)
    assert rows["a pass"].endswith("43 samples")
    assert rows["repeats"].startswith("3 of 43")
    assert "reshuffled" in rows["second pass"]
    assert rows["processes"] == "it divides itself among them"
    assert rows["shapes"].startswith("2 (") == bool(buckets)


def test_a_blocked_loader_is_a_fault_after_the_timeout(checked):
    rows = checked(lambda: (threading.Event().wait(60) for _ in range(2)), "engine.timeout=1s", status=1)
    assert "timeout=1s" in rows["FAULT"]


def test_no_batches_is_a_fault_and_the_users_own_error_passes_through(checked):
    assert "no batches" in checked(lambda: DataLoader([]), status=1)["FAULT"]
    rows = checked(lambda: (torch.ones(1) * (1 / number) for number in (1, 0)), status=1)
    assert "Traceback" in rows["stderr"] and "ZeroDivisionError" in rows["stderr"] and "FAULT" not in rows


@pytest.mark.parametrize("count", [2, 50])
def test_the_shares_are_those_of_the_tokens_in_the_batches_that_were_read(checked, count):
    def build():
        parts = {"long": source([[1] * 9], seek=True).repeat(), "short": source([[2]], seek=True).repeat()}
        return mix(parts).pack(50).shuffle(3).batch(4)

    plain = build()
    plain.set_epoch(0)
    share = sum(int((batch.tokens == 1).sum()) for batch in itertools.islice(plain, count)) / (count * 4 * 50)
    assert share == pytest.approx(0.9, abs=0.02 if count == 50 else 0.1)
    rows = checked(build, f"engine.limit_train_batches={count}")
    assert rows["corpora"] == f"long {share:.1%}, short {1 - share:.1%} of the tokens"
    assert "by position" in rows["resume"]


def without_repeats(stateful=False):
    seen = set()

    def is_new(number):
        return number not in seen and not seen.add(number)

    return source(range(20), shuffle=True, seek=True).filter(is_new, stateful=stateful).map(lambda n: torch.tensor([n]))


def every_third():
    counter = itertools.count()
    return (
        source(range(2000), shuffle=True, seek=True).filter(lambda _: next(counter) % 3 == 0, random=False).batch(500)
    )


@pytest.mark.parametrize(
    ("build", "says"),
    [
        (every_third, "filter(<lambda>) gives another result"),
        (without_repeats, "filter(is_new) gives another result"),
        (lambda: numbers().map(chains.shuffle_tokens, random=False), "map(shuffle_tokens) draws random numbers"),
        (lambda: numbers().flat_map(chains.halves).pack(4).batch(2), None),
    ],
)
def test_a_stage_that_breaks_its_promise_is_named(checked, build, says):
    rows = checked(build, "loader.reload=true")
    assert rows["warning"].startswith(says or "")
    assert f"0 faults, {'1 warning' if says else '0 warnings'};" in rows["verdict"]


def test_a_stage_that_says_it_keeps_state_is_accepted(checked):
    rows = checked(lambda: without_repeats(stateful=True), "loader.reload=true")
    assert rows["warning"] == "" and "replay" in rows["resume"]


def test_nan_is_found_by_batch_and_field(checked):
    data = [{"x": torch.rand(4), "more": (torch.rand(2).numpy(), types.SimpleNamespace(w=1.0))} for _ in range(6)]
    assert "FAULT" not in checked(lambda: data, split="val")
    data[2]["x"][1] = data[5]["x"][0] = data[3]["more"][1].w = float("nan")
    data[4]["more"][0][0] = float("-inf")
    rows = checked(lambda: data, split="val", status=1)
    assert "val has NaN in batch['x'] (2 batches, from batch 2), batch['more'][1].w (1 batch, from" in rows["FAULT"]
    assert "infinity in batch['more'][0] (1 batch, from batch 4)" in rows["warning"]
    assert "NaN" in checked(lambda: data, "engine.nonfinite=skip", split="val")["warning"]
