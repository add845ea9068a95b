"""A function that keeps state without `stateful=True`: a resume gives the unbroken run's records, or is refused."""

import functools
import itertools
import os
import random
import socket

import pytest
import torch
from torch.utils.data import DataLoader

import xltrain as xt
from tests.support import engine
from xltrain.data import mix, source


class Seen(xt.Task):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen = []

    def step(self, batch):
        self.seen += batch.tolist()
        return self.weight * 1


def numbers():
    return source([number // 2 % 30 for number in range(120)], seek=True)


def is_new():
    known = set()
    return lambda number: not (number in known or known.add(number))


def no_repeats(**flag):
    return numbers().shuffle(50).filter(is_new(), **flag)


def no_repeats_by_flat_map(**flag):
    new = is_new()
    return numbers().flat_map(lambda number: [number] * new(number), **flag)


def blanked_repeats(**flag):
    new = is_new()
    return numbers().map(lambda number: number if new(number) else -1, **flag).filter(lambda number: number >= 0)


def no_repeats_in_a_row(**flag):
    before = [None]

    def differs(number):
        before.append(number)
        return before.pop(0) != number

    return numbers().filter(differs, **flag)


def every_third(**flag):
    counter = itertools.count()
    return numbers().filter(lambda _: next(counter) % 3 == 0, **flag)


def own_subsample(**flag):
    chance = random.Random(0)
    return numbers().filter(lambda _: chance.random() < 0.5, **flag)


def train(chain, folder, steps=None, task=None, workers=0):
    task, loader = task or Seen(), DataLoader(chain, batch_size=4, num_workers=workers)
    engine(max_epochs=1, max_steps=steps, run_dir=folder).fit(task, loader, resume=folder and "auto")
    return task.seen


@pytest.mark.parametrize(
    ("build", "method", "workers"),
    [
        (no_repeats, "filter", 0),
        pytest.param(no_repeats, "filter", 2, marks=pytest.mark.slow),
        (no_repeats_by_flat_map, "flat_map", 0),
        (blanked_repeats, "map", 0),
        (no_repeats_in_a_row, "filter", 0),
        (every_third, "filter", 0),
        (own_subsample, "filter", 0),
    ],
)
def test_the_resume_is_refused_and_its_advice_gives_the_unbroken_run(tmp_path, build, method, workers):
    head, task = train(build(), tmp_path, 3, workers=workers), Seen()
    with pytest.raises(xt.DataError, match=rf" {method}\(.*stateful=True"):
        train(build(), tmp_path, task=task, workers=workers)
    assert not task.seen
    assert head + train(build(stateful=True), tmp_path, workers=workers) == train(build(), None, workers=workers)


@pytest.mark.filterwarnings("ignore:.*not with the batch that was due")
def test_ordinary_functions_resume_by_position_and_see_nothing_of_the_test(tmp_path, capfd):
    def build(calls):
        chance = random.Random()

        def logged(number):
            calls.append(number)
            os.write(1, f"<{number}>".encode())
            return True

        chain = source(range(60), seek=True).map(functools.cache(abs)).filter(logged)
        return chain.filter(lambda _: random.random() < 0.9).map(lambda number: number + chance.random() / 2)

    head, calls = train(build([]), tmp_path, 3), []
    capfd.readouterr()
    rest = train(build(calls), tmp_path)
    assert calls == list(range(int(head[-1]) + 1, 60)) and capfd.readouterr().out.count("<59>") == 1
    assert list(map(int, head + rest)) == list(map(int, train(build([]), None)))


def test_a_plain_loop_is_refused_too():
    chain = no_repeats()
    head = list(itertools.islice(chain, 9))
    with pytest.raises(xt.ConfigError, match=r"filter\(.*stateful=True"):
        no_repeats().load_state_dict(chain.state_dict())
    marked = no_repeats(stateful=True)
    marked.load_state_dict(chain.state_dict())
    assert head + list(marked) == list(no_repeats())


def late_repeats(**flag):
    """Its state shows only after the items that are tried before a resume."""
    new = is_new()
    chain = source([*range(300), *list(range(300, 340)) * 2, *range(340, 360)], seek=True)
    return chain.filter(lambda number: number < 300 or new(number), **flag)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_state_that_shows_only_in_the_batch_that_is_due_is_refused(tmp_path, workers):
    steps = 84 if workers else 85
    head, task = train(late_repeats(), tmp_path, steps, workers=workers), Seen()
    with pytest.raises(xt.DataError, match=r"other records come next.*stateful=True"):
        train(late_repeats(), tmp_path, task=task, workers=workers)
    assert not task.seen
    assert sorted(head + train(late_repeats(stateful=True), tmp_path, workers=workers)) == list(range(360))


def test_an_edited_function_that_gives_other_records_is_refused_unless_a_restart_is_asked_for(tmp_path):
    def chain(copies):
        return source(range(12), seek=True).flat_map(lambda number: [number] * copies)

    train(chain(3), tmp_path, 1)
    with pytest.raises(xt.DataError, match="has been edited"):
        train(chain(5), tmp_path)
    task, data = Seen(), xt.Data(DataLoader(chain(5), batch_size=4), on_change="restart")
    with pytest.warns(xt.XltrainWarning, match="starts again"):
        engine(max_epochs=1, run_dir=tmp_path).fit(task, data, resume="auto")
    assert task.seen == sorted(list(range(12)) * 5)


@pytest.mark.filterwarnings("ignore:.*each record still comes once")
@pytest.mark.parametrize("change", [{"weight": 9}, {"buffer": 2}, {"window": 7}, {"size": 5}])
def test_other_settings_are_not_taken_for_hidden_state(tmp_path, change):
    def chain(weight=1, buffer=9, window=3, size=2):
        parts = [source(range(1, 41), seek=True), source(range(41, 81), seek=True)]
        return mix(parts, [1, weight]).shuffle(buffer).sort(window, key=abs).batch(size).flat_map(list)

    assert sorted(train(chain(), tmp_path, 3) + train(chain(**change), tmp_path)) == list(range(1, 81))


def test_an_augmentation_that_only_regroups_the_samples_goes_on(tmp_path):
    def chain(seed):
        chance = random.Random(seed)
        stretched = source(range(60), seek=True).map(lambda number: number + chance.random() / 2)
        return stretched.sort(12, key=lambda number: number % 1)

    head = train(chain(0), tmp_path, 3)
    with pytest.warns(xt.XltrainWarning, match="other lengths"):
        rest = train(chain(1), tmp_path)
    assert sorted(map(int, head + rest)) == list(range(60))


def test_a_function_that_connects_anew_in_the_fork_is_not_taken_for_stateful(tmp_path):
    ends = list(socket.socketpair())

    def echoed(number):
        try:
            ends[0].sendall(bytes([number]))
        except OSError:
            ends[:] = socket.socketpair()
            raise
        return ends[1].recv(1)[0]

    with ends[0], ends[1]:
        legs = [train(source(range(40), seek=True).map(echoed), tmp_path, steps) for steps in (3, None)]
    assert legs[0] + legs[1] == list(range(40))
