"""A function that seldom draws is not seeded in full, yet gets the numbers that it would get if it were."""

import itertools
import json
import random

import numpy as np
import pytest
import torch

from xltrain.data import records, source

DRAWS = {
    "python": lambda: random.gauss(0, 1),
    "numpy": lambda: np.random.normal(),
    "torch": lambda: torch.rand(()).item(),
}


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"id": number}) + "\n" for number in range(1500)))
    return records(tmp_path / "a.jsonl")


def drawing_at(numbers, draw):
    def function(record):
        number = record.pop("id")
        return number, draw() if number in numbers else None

    return function


@pytest.mark.parametrize("generator", DRAWS)
@pytest.mark.parametrize("first", [0, 199, 200, 201, 1224, 1400])
@pytest.mark.parametrize("size", [7, 1500])
def test_rare_draws_are_those_of_a_function_that_always_draws(corpus, generator, first, size):
    def read(numbers):
        chain = corpus.filter(bool).map(drawing_at(numbers, DRAWS[generator])).batch(size)
        return list(itertools.chain(*chain))

    rare, before = {first, first + 1, first + 50}, (random.getstate(), np.random.get_state()[1].tolist())
    assert read(rare) == [(number, value if number in rare else None) for number, value in read(range(1500))]
    assert before == (random.getstate(), np.random.get_state()[1].tolist())


def test_a_late_draw_in_a_filter_or_before_an_error_is_seeded_too(corpus):
    def kept(start):
        return [each["id"] for each in corpus.filter(lambda each: each["id"] < start or random.random() < 0.5)]

    assert kept(500) == [*range(500), *(number for number in kept(0) if number >= 500)]
    expected = dict(corpus.map(drawing_at(range(1500), random.random)))

    def insists(record):
        assert record["id"] < 500 or random.random() == expected[record["id"]]

    assert len(list(corpus.map(insists))) == 1500


def test_a_function_is_called_once_for_an_item_that_cannot_be_made_again(corpus):
    calls = []

    def counted(record):
        calls.append(record)
        return record

    late = drawing_at({500}, random.random)
    assert len(list(corpus.map(counted, stateful=True).map(late))) == len(calls) == 1500
    assert len(list(source([{"id": number} for number in range(600)], seek=True).map(late))) == 600
