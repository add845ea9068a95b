"""A function that keeps state without `stateful=True`: a resume gives the unbroken run's records, or is refused."""

import functools
import itertools
import os
import random

import pytest
import torch
from torch.utils.data import DataLoader

import xltrain as xt
from tests.support import engine
from xltrain.data import source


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
