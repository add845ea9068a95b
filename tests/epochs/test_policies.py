import itertools

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import xltrain as xt
from tests.support import Claims, Ids, IdStream, Net, Records, Replay, Validations, batches, engine, told


def shape(result):
    return [(epoch["steps"], epoch["ended_by"]) for epoch in result.epochs]


class LenOfGenerator(IdStream):
    def __len__(self):
        return len(iter(self))


class LenNotImplemented(IdStream):
    def __len__(self):
        raise NotImplementedError


@pytest.mark.parametrize("kind", [IdStream, LenOfGenerator, LenNotImplemented])
def test_a_stream_without_a_length_trains_under_steps_and_exhaust_but_not_length(accel, kind):
    loader = DataLoader(kind(24), batch_size=8)
    for policy, expected in ((xt.Steps(2), [(2, "steps")] * 3), (xt.Exhaust(), [(3, "exhausted")] * 3)):
        task = Records()
        result = engine(accel=accel, epoch=policy, max_epochs=3).fit(task, loader)
        assert shape(result) == expected
        assert task.ids == [*range(24)] * (result.steps // 3)
    with pytest.raises(xt.ConfigError, match=rf"{kind.__name__}.*epoch=exhaust.*epoch=steps"):
        engine(accel=accel, epoch=xt.Length(), max_epochs=1).fit(Net(), loader)


def test_step_epochs_carry_the_stream_on(accel):
    task = Records()
    result = engine(accel=accel, epoch=xt.Steps(10), max_epochs=5).fit(task, Replay(batches(range(25))))
    assert task.ids == [*range(25), *range(25)]
    assert result.epochs == [{"steps": 10, "batches": 10, "samples": 10, "ended_by": "steps"}] * 5


class Varying:
    def __init__(self, *lengths):
        self.lengths = iter(lengths)

    def __iter__(self):
        return iter(batches(range(next(self.lengths))))


def test_passes_may_differ_in_length(accel):
    result = engine(accel=accel, max_epochs=3).fit(Net(), Varying(10, 13, 7))
    assert shape(result) == [(10, "exhausted"), (13, "exhausted"), (7, "exhausted")]
    assert told(result) == []


@pytest.mark.parametrize("claimed", [6, 15])
def test_a_false_length_loses_nothing_and_warns_once(accel, claimed):
    task, validations = Records(), Validations()
    with pytest.warns(xt.XltrainWarning) as caught:
        engine(accel=accel, max_epochs=2, callbacks=[validations]).fit(
            task, Claims(batches(range(10)), claimed), batches([1])
        )
    assert task.by_epoch() == [[*range(10)]] * 2
    assert validations.steps == [10, 20]
    (text,) = [str(each.message) for each in caught if "says" in str(each.message)]
    assert f"{claimed} batches" in text and "has 10" in text


@pytest.mark.parametrize(("claimed", "epochs"), [(6, 5), (15, 2), (6, 1)])
def test_under_length_a_false_length_carries_on_as_steps(claimed, epochs):
    task = Records()
    result = engine(epoch=xt.Length(), max_epochs=epochs).fit(task, Claims(batches(range(10)), claimed))
    assert shape(result) == [(claimed, "length")] * epochs
    assert task.ids == ([*range(10)] * 3)[: claimed * epochs]
    assert len(told(result)) == 1


@pytest.mark.parametrize("claimed", [7, 15])
def test_under_auto_a_sampler_with_a_false_length_gives_whole_passes(claimed):
    task = Records()
    result = engine(max_epochs=2).fit(task, DataLoader(Ids(10), sampler=Claims(range(10), claimed)))
    assert task.by_epoch() == [[*range(10)]] * 2 and shape(result) == [(10, "length")] * 2


def test_under_auto_an_endless_sampler_with_a_length_still_ends_its_epochs():
    loader = DataLoader(Ids(10), sampler=Claims(itertools.cycle(range(10)), 5))
    assert shape(engine(max_epochs=3).fit(Net(), loader)) == [(10, "length"), (5, "length"), (5, "length")]


class SizedByWorker(IdStream):
    def __len__(self):
        return len(self.ids)


@pytest.mark.parametrize("policy", [None, xt.Length()])
def test_workers_that_each_end_on_a_short_batch_lose_nothing(policy):
    task = Records()
    loader = DataLoader(SizedByWorker(100, by=["worker"]), batch_size=8, num_workers=4)
    result = engine(epoch=policy, max_epochs=2).fit(task, loader)
    assert list(map(sorted, task.by_epoch())) == [[*range(100)]] * 2
    assert told(result) == []


def test_auto_says_what_it_chose_and_why(capsys):
    assert shape(engine(max_epochs=1).fit(Net(), DataLoader(Ids(8), 4))) == [(2, "length")]
    assert "epoch: length" in (out := capsys.readouterr().out) and "map-style" in out and "global batch 4" in out
    assert shape(engine(max_epochs=1).fit(Net(), Claims(batches(range(2)), 2))) == [(2, "exhausted")]
    assert "epoch: exhaust" in (out := capsys.readouterr().out) and "stream" in out


class Endless(IterableDataset):
    def __iter__(self):
        return (torch.tensor([each]) for each in itertools.count())


class EndlessWithLength(Endless):
    def __len__(self):
        return 5


class StopWhenWarned(xt.Callback):
    def __init__(self, caught):
        self.caught = caught

    def on_step_end(self, run):
        if any("endless" in str(each.message) for each in self.caught):
            run.request_stop()


def test_steps_and_max_steps_end_an_endless_stream():
    assert shape(engine(epoch=xt.Steps(4), max_epochs=2).fit(Net(), Endless())) == [(4, "steps")] * 2
    result = engine(max_steps=30).fit(Net(), EndlessWithLength())
    assert (shape(result), result.reason, told(result)) == ([(30, "stopped")], "max_steps", [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "step"),
    [(EndlessWithLength(), 10), (Varying(3, 1000), 3 + 6), (Endless(), 10_000)],
    ids=["stated", "last", "neither"],
)
def test_an_endless_epoch_warns(data, step):
    with pytest.warns(xt.XltrainWarning, match="epoch=steps") as caught:
        result = engine(max_epochs=2, accumulate_grad_batches=1, callbacks=[StopWhenWarned(caught)]).fit(Net(), data)
    assert result.steps == step


def test_an_endless_validation_warns_naming_its_limit():
    with pytest.warns(xt.XltrainWarning, match="endless.*limit_val_batches"):
        engine(max_epochs=1).fit(Net(), batches([1]), Claims(batches(range(11)), 5))


def cosine(optimizer, total_steps):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total_steps)


def test_a_schedule_without_a_total_is_refused(accel):
    task = Records()
    with pytest.raises(xt.ConfigError, match=r"max_steps.*epoch=steps.*epoch\.count"):
        engine(accel=accel, scheduler=cosine, max_epochs=2).fit(task, Claims(batches(range(5)), 5))
    assert task.ids == []


@pytest.mark.parametrize(
    "settings",
    [{"max_steps": 6}, {"epoch": xt.Steps(3), "max_epochs": 2}, {"epoch": xt.Exhaust(count=True), "max_epochs": 2}],
)
def test_each_remedy_gives_the_schedule_its_total(settings):
    totals = []

    def schedule(optimizer, total_steps):
        totals.append(total_steps)
        return cosine(optimizer, total_steps)

    task = Records()
    result = engine(scheduler=schedule, accumulate_grad_batches=2, **settings).fit(
        task, lambda: (b for b in batches(range(5)))
    )
    assert totals == [result.steps] == [6]
    assert task.ids == [*range(5)] * 2


def test_counting_never_uses_up_a_generator():
    stream = (batch for batch in batches(range(3)))
    with pytest.raises(xt.ConfigError, match="Pass a function"):
        engine(epoch=xt.Exhaust(count=True), max_epochs=1).fit(Net(), stream)
    assert len(list(stream)) == 3


def test_a_run_needs_a_budget_and_ends_at_the_first():
    data = batches(range(4))
    with pytest.raises(xt.ConfigError, match="max_epochs, max_steps and max_time"):
        engine().fit(Net(), data)

    def fit(**budget):
        return engine(**budget).fit(Net(), data)

    assert (fit(max_epochs=2, max_steps=99).reason, fit(max_epochs=9, max_steps=6).reason) == (
        "max_epochs",
        "max_steps",
    )
    assert shape(fit(max_epochs=2, max_steps=99)) == [(4, "length")] * 2
    assert shape(fit(max_epochs=9, max_steps=6)) == shape(fit(max_steps=6)) == [(4, "length"), (2, "stopped")]
    assert shape(fit(max_steps=8)) == [(4, "length")] * 2
    assert engine(max_time="0.3s").fit(Net(), Endless()).reason == "max_time"
