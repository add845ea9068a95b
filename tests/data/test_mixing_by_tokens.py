"""Mixtures whose weights count tokens, or change in stages."""

import json
import logging
from collections import Counter
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import xltrain as xt
from tests.support import Net, assert_same, curves, engine, saved
from xltrain.app import main
from xltrain.data import mix, records, source
from xltrain.experiments.lm import tokenizers
from xltrain.experiments.lm.batches import text_files


def corpus(token, sizes):
    return source([[token] * size for size in sizes], shuffle=True, seek=True).repeat()


sizes = st.lists(st.integers(1, 60), min_size=1, max_size=5)


@settings(max_examples=25)
@given(st.lists(st.tuples(sizes, st.integers(1, 9)), min_size=1, max_size=4), st.integers(0, 200))
def test_each_corpus_gets_its_share_of_the_tokens_also_across_a_resume(parts, stop):
    def chain():
        corpora = [corpus(number, sizes) for number, (sizes, _) in enumerate(parts)]
        return mix(corpora, [weight for _, weight in parts], by="tokens")

    whole, broken, resumed = list(islice(chain(), 400)), chain(), chain()
    counts = Counter(token for document in whole for token in document)
    for number, (_, weight) in enumerate(parts):
        assert abs(counts[number] - counts.total() * weight / sum(each for _, each in parts)) <= 60 * len(parts)
    first = list(islice(broken, stop))
    resumed.load_state_dict(broken.state_dict())
    assert first + list(islice(resumed, 400 - stop)) == whole


@pytest.mark.parametrize("by", ["items", "tokens"])
def test_the_weights_change_at_each_stages_token(by):
    parts = {"a": corpus(0, [10]), "b": corpus(1, [5]), "c": source([[2]] * 3, seek=True)}
    stages = {200: {"a": 0, "b": 0, "c": 1}, 100: {"a": 0, "b": 1, "c": 0}}
    tokens = [token for each in mix(parts, {"a": 1, "b": 0, "c": 0}, by=by, stages=stages) for token in each]
    assert tokens == [0] * 100 + [1] * 100 + [2] * 3


def test_a_stage_whose_corpora_have_ended_gives_way_to_the_next():
    assert list(mix([source([[0]]), source([[1]])], [1, 0], stages={99: [0, 1]})) == [[0], [1]]


class Counts(Net):
    def __init__(self):
        super().__init__()
        self.batches = []

    def step(self, batch):
        self.batches.append(set(batch.tokens.flatten().tolist()))
        return self.loss(batch.tokens.flatten())


def nine_of(line):
    return [int(line)] * 9


def train(folder, task, steps, workers, stages):
    parts = {name: records(f"{folder}/{name}*.txt").map(nine_of, random=False).repeat() for name in "ab"}
    rows = mix(parts, {"a": 1, "b": 0}, stages=stages).pack(9).batch(2)
    loader = DataLoader(rows, batch_size=None, num_workers=workers)
    engine(max_steps=steps, run_dir=folder / "run").fit(task, loader, resume="auto")


@pytest.fixture
def two_corpora(tmp_path):
    for name, token in (("a0", 1), ("b0", 2)):
        (tmp_path / f"{name}.txt").write_text(f"{token}\n" * 50)
    return tmp_path


@pytest.mark.slow
def test_the_count_goes_on_over_other_workers_files_and_stages(two_corpora):
    task, decay = Counts(), {18 * 12: {"a": 0, "b": 1}}
    train(two_corpora, task, 4, 2, {})
    train(two_corpora, task, 8, 0, decay)
    (two_corpora / "a1.txt").write_text("1\n")
    train(two_corpora, task, 16, 2, decay)
    assert task.batches == [{1}] * 12 + [{2}] * 4


def test_stages_are_refused_on_a_position_without_a_count(two_corpora):
    train(two_corpora, Counts(), 4, 0, None)
    with pytest.raises(xt.DataError, match="no count of the tokens"):
        train(two_corpora, Counts(), 8, 0, {99: {"a": 0, "b": 1}})


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"by": "bytes"}, xt.ConfigError, "items.*tokens"),
        ({"stages": {0.8: [1]}}, xt.ConfigError, "numbers of tokens"),
        ({"stages": {9: [1, 2]}}, xt.ConfigError, "one weight for each"),
        ({"by": "tokens"}, xt.DataError, "Tokenize each stream"),
    ],
)
def test_what_cannot_be_counted_is_refused(options, error, text):
    with pytest.raises(error, match=text):
        list(mix([source(["some text"])], **options))


def test_the_language_model_resumes_a_chain_that_counted_nothing_and_tokenizes_once(tmp_path, monkeypatch):
    paths = {name: str(tmp_path / f"{name}.csv") for name in "ab"}
    for name in paths:
        (tmp_path / f"{name}.csv").write_text("".join(f"{name}, {number}\n" for number in range(50)))

    def plain():
        parts = {name: records(path, shuffle=True, format="text").map(str) for name, path in paths.items()}
        texts = mix({name: part.shuffle(1000).repeat() for name, part in parts.items()})
        return texts.map(str.encode).pack(8, 256).shuffle(32).batch(2)

    def rows(chain, count):
        return [batch.tokens.tolist() for batch in islice(chain, count)]

    def counting():
        return text_files(paths, False, 8, 2, None, weights_by="documents", stages=[], format="text")

    broken, resumed = plain(), counting()
    first = rows(broken, 5)
    resumed.load_state_dict(broken.state_dict())
    assert first + rows(resumed, 15) == rows(plain(), 20)

    encoded = []
    monkeypatch.setattr(tokenizers.Bytes, "encode", lambda self, text: encoded.append(text) or text.encode())
    rows(counting(), 1)
    assert len(encoded) == len(set(encoded)) > 0


@pytest.mark.slow
def test_one_requeued_command_trains_the_decay_on_another_mixture(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.root, "handlers", [])
    (tmp_path / "web.jsonl").write_text((json.dumps({"text": "w" * 99}) + "\n") * 20)
    (tmp_path / "books.txt").write_text("b\n" * 20)
    command = [
        *["experiment=lm", "dataset=text", "accel=cpu", "dataset.length=16", "dataset.batch_size=4", "resume=auto"],
        *["dataset.train.path={web: web.jsonl, books: books.txt}", "dataset.weights={web: 1, books: 1}"],
        *["dataset.weights_by=tokens", "dataset.stages=[{from_tokens: 6400, weights: {web: 0, books: 1}}]"],
        *["schedule=constant", "epoch.steps=80", "engine.log_every_n_steps=80"],
    ]

    def run(*more):
        return main([*command, *more])

    assert run("hydra.run.dir=whole", "engine.max_steps=240") == 0
    assert (
        run("hydra.run.dir=broken", "engine.max_steps=90") == run("hydra.run.dir=broken", "engine.max_steps=240") == 0
    )
    assert_same(saved(tmp_path / "broken")["model"], saved(tmp_path / "whole")["model"])
    shares = [share for _, share in curves(tmp_path / "whole")["data/share/books"]]
    assert (shares[0], shares[-1]) == (pytest.approx(0.5, abs=0.05), 1)


@pytest.mark.slow
def test_corpora_that_are_typed_again_take_the_place_of_the_saved_ones(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.root, "handlers", [])
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text(f"{name * 15}\n" * 20)
    command = ["experiment=lm", "dataset=text", "accel=cpu", "dataset.length=16", "dataset.batch_size=2", "resume=auto"]
    for start, names in enumerate(["ab", "ac", "ac", "ab"], 1):
        paths, weights = (", ".join(form.format(name) for name in names) for form in ("{0}: {0}.txt", "{}: 1"))
        corpora = [f"dataset.train.path={{{paths}}}", f"dataset.weights={{{weights}}}"]
        assert main([*command, *corpora, "epoch.steps=30", f"engine.max_steps={30 * start}", "hydra.run.dir=run"]) == 0
        shares = {tag[-1]: dict(points) for tag, points in curves(tmp_path / "run").items() if "data/share" in tag}
        assert {name for name in shares if shares[name].get(30 * start)} == set(names)


def test_a_staged_mixture_resumes_inside_one_that_has_not_drawn_from_it_yet():
    def build():
        a, b, c = (source([[number] * 2] * 9, seek=True) for number in range(3))
        chain = mix([mix([a, b], [1, 0], stages={5: [0, 1]}), c], [1, 30])
        chain.set_epoch(0)
        return chain

    whole, stopped, resumed = list(build()), build(), build()
    assert next(iter(stopped)) == whole[0] == [2, 2]
    resumed.load_state_dict(stopped.state_dict())
    assert list(resumed) == whole[1:]
