"""The engine resumes streams by position: exactly on the same readers, and with every record once on others."""

import itertools
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, get_worker_info

import xltrain as xt
from tests.data import chains
from tests.data.chains import tokenize, tokens_of, write_corpus
from tests.ranks import Ranks, on_ranks
from tests.support import Net, assert_same, engine, noise, quietly, stop_at, told, weights
from xltrain.data import mix, records, source, stream

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Tokens(Net):
    """Its weights depend on each token and on their order."""

    def __init__(self):
        super().__init__(dropout=0.2)
        self.seen = []

    def step(self, batch):
        tokens = tokens_of(batch)
        self.seen.append(tokens)
        return xt.Out(self.loss(torch.tensor([0, *tokens])), weight=1)


def shuffled_together(samples):
    return torch.tensor(sorted((token for sample in samples for token in tokens_of(sample)), key=lambda _: noise()))


def train(build, folder, workers=0, stop=None, batch_size=None, epochs=1, accumulate=1, **loading):
    """Trains or carries on. Gives the batches' tokens, the weights and the warnings."""
    loader = DataLoader(
        build(), batch_size, num_workers=workers, collate_fn=shuffled_together if batch_size else None, **loading
    )
    task, callbacks = Tokens(), [stop_at(stop)] if stop else []
    with quietly():
        trainer = engine(max_epochs=epochs, run_dir=folder, callbacks=callbacks, accumulate_grad_batches=accumulate)
        result = trainer.fit(task, loader, resume=folder and "auto")
    return task.seen, weights(task), told(result)


def on(world, *arguments, **options):
    return [train(*arguments, **options)] if world == 1 else on_ranks(world, train, *arguments, **options)


def check_resumes(recipe, before, after, stop, batch_size):
    (world, workers), (other_world, other_workers) = before, after
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        build, options = chains.builder(recipe, folder), {"batch_size": batch_size}
        unbroken = on(world, build, None, workers, **options)
        first = on(world, build, folder / "same", workers, stop, **options)
        shutil.copytree(folder / "same", folder / "other", symlinks=True)
        same = on(world, build, folder / "same", workers, **options)
        other = on(other_world, build, folder / "other", other_workers, **options)
    if len(first[0][0]) < len(unbroken[0][0]):
        assert_same(same[0][1], unbroken[0][1])
    assert [head[0] + tail[0] for head, tail in zip(first, same, strict=True)] == [each[0] for each in unbroken]
    tokens = [token for seen, _, _ in first + other for batch in seen for token in batch]
    assert chains.finite(tokens) == chains.finite_tokens(recipe)
    assert not [text for _, _, warnings in same + other for text in warnings if "data" in text]


def layouts(worlds):
    return st.tuples(st.sampled_from(worlds), st.sampled_from([0, 2, 3]))


some_data = chains.recipes.filter(lambda recipe: len(chains.finite_tokens(recipe)) > 30)
stops, batch_sizes = st.integers(1, 6), st.sampled_from([None, 2])


@settings(max_examples=4, phases=[Phase.generate])
@given(recipe=some_data, before=layouts([1]), after=layouts([1]), stop=stops, batch_size=batch_sizes)
def test_a_resume_on_one_process(recipe, before, after, stop, batch_size):
    check_resumes(recipe, before, after, stop, batch_size)


@pytest.mark.slow
@settings(max_examples=20, phases=[Phase.generate])
@given(recipe=some_data, before=layouts([2, 3, 1]), after=layouts([1, 2, 3]), stop=stops, batch_size=batch_sizes)
def test_a_resume_on_up_to_three_processes(recipe, before, after, stop, batch_size):
    check_resumes(recipe, before, after, stop, batch_size)


def numbers():
    return source(range(40), shuffle=True, seek=True).map(tokenize).map(chains.shuffle_tokens).shuffle(4)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"workers": 2, "persistent_workers": True}, {"accumulate": 3}])
def test_stops_in_and_between_several_passes(tmp_path, options):
    options |= {"batch_size": 3, "drop_last": True, "epochs": 3}
    unbroken, expected, _ = train(numbers, None, **options)
    a_pass, seen = -(-len(unbroken) // 3 // options.get("accumulate", 1)), []
    for stop in (3, a_pass, a_pass + 1, None):
        batches, last, warnings = train(numbers, tmp_path, stop=stop, **options)
        seen += batches
        assert not warnings
    assert seen == unbroken and unbroken[:5] != unbroken[len(unbroken) // 3 :][:5]
    assert_same(last, expected)


@pytest.mark.slow
def test_spawned_workers_resume_too(tmp_path):
    def build():
        return source(range(20), shuffle=True, seek=True).map(partial(np.full, 3)).shuffle(4).pack(4).batch(2)

    first = train(build, tmp_path, workers=1, stop=3)[0]
    rest = train(build, tmp_path, workers=1, multiprocessing_context="spawn")[0]
    assert first + rest == train(build, None)[0]


def test_a_resume_reads_little_and_takes_another_batch_size(tmp_path, capsys):
    pattern, calls = write_corpus(tmp_path, [50] * 8, "jsonl.gz"), []

    def build():
        return records(pattern, shuffle=True).map(lambda each: calls.append(each) or tokenize(each)).shuffle(10)

    first = train(build, tmp_path / "run", stop=36, batch_size=10)[0]
    calls.clear()
    rest, _, warnings = train(build, tmp_path / "run", batch_size=7)
    assert len(calls) == 40 and not warnings and "resumed by position" in capsys.readouterr().out
    assert sorted(itertools.chain(*first, *rest)) == [token for number in range(400) for token in tokenize(number)]


def test_other_stages_are_refused_unless_a_restart_is_asked_for(tmp_path):
    pattern = write_corpus(tmp_path, [5, 5])
    train(lambda: records(pattern).map(tokenize), tmp_path / "run", stop=3)
    write_corpus(tmp_path, [5, 5, 5])
    with pytest.raises(xt.DataError, match=r"its stages and files.*on_change"):
        train(lambda: records(pattern).map(tokenize).shuffle(2), tmp_path / "run")
    task, data = Tokens(), xt.Data(DataLoader(records(pattern).map(tokenize).shuffle(2), None), on_change="restart")
    (warning,) = told(engine(max_epochs=1, run_dir=tmp_path / "run").fit(task, data, resume="auto"))
    assert len(task.seen) == 15 and "its stages and files" in warning


def test_other_rows_in_a_batch_lose_nothing_and_the_warning_says_so(tmp_path):
    first = train(lambda: numbers().pack(4).batch(2), tmp_path, stop=3)[0]
    rest, _, (warning,) = train(lambda: numbers().pack(4).batch(3), tmp_path)
    assert sorted(itertools.chain(*first, *rest)) == [token for number in range(40) for token in tokenize(number)]
    assert "each record still comes once" in warning


def test_a_part_of_a_mixture_that_nothing_divides_is_refused_unless_one_reads_it():
    chain = mix({"files": source([[1]] * 30, seek=True), "own": stream([[2]] * 10)}).pack(4).batch(2)
    task, loader = Tokens(), DataLoader(chain, None, num_workers=2)
    with pytest.raises(xt.DataError, match=r"'own'. Its samples would come 2 times.*shard=\"split\""):
        engine(max_epochs=1).fit(task, loader)
    assert told(engine(max_epochs=1).fit(task, xt.Data(loader, shard="split"))) == []
    assert sorted(itertools.chain(*task.seen)) == [1] * 30 + [2] * 10


def test_a_collate_function_and_a_stage_draw_anew_for_each_batch_and_item():
    def with_a_draw(values):
        return [*values, int(noise() * 1e12)]

    class Draws(Tokens):
        def step(self, batch):
            self.seen.append(batch)
            return xt.Out(self.loss(torch.tensor([0])), weight=1)

    chain, task = source([[number] for number in range(24)], seek=True).map(with_a_draw), Draws()
    engine(max_epochs=2).fit(task, DataLoader(chain, 4, num_workers=2, collate_fn=with_a_draw))
    ids, draws = zip(*(item for batch in task.seen for item in batch[:-1]), strict=True)
    assert sorted(ids) == sorted([*range(24)] * 2)
    assert (len(set(draws)), len({batch[-1] for batch in task.seen})) == (48, 12)


def test_a_chain_that_draws_nothing_resumes_exactly_beside_dropout(tmp_path):
    def build():
        return source(range(60), shuffle=True, seek=True).map(tokenize, random=False).shuffle(5).repeat(2).pack(9)

    unbroken, expected, _ = train(build, None)
    first, (rest, last, warnings) = train(build, tmp_path, stop=30)[0], train(build, tmp_path)
    assert first + rest == unbroken and not warnings
    assert_same(last, expected)


def stateful():
    counter = itertools.count()
    return numbers().filter(lambda _: next(counter) % 3, stateful=True)


def replayed_mixture():
    noisy = source(range(20), shuffle=True).map(tokenize).map(chains.shuffle_tokens)
    return mix([noisy.repeat(2), numbers()]).pack(5).batch(2)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("build", "remedy"),
    [(stateful, "stateful=True"), (replayed_mixture, "seek=True"), (lambda: source(range(30)).batch(2), "records(")],
)
def test_what_cannot_seek_is_replayed_and_the_remedy_is_named(tmp_path, capsys, build, remedy, workers):
    unbroken = train(build, None, workers)[0]
    seen = train(build, tmp_path, workers, stop=7)[0] + train(build, tmp_path, workers)[0]
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "replaying 7 batches" in line]
    assert seen == unbroken and remedy in line


@pytest.mark.slow
@pytest.mark.parametrize("how", ["split", "torchdata"])
def test_a_chain_that_another_reader_runs_resumes_in_a_later_pass(tmp_path, how):
    def run(folder, stop=None):
        data = xt.Data(numbers().batch(4).pad(-1), shard="split")
        if how == "torchdata":
            kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
            data = kind(data.source, batch_size=None, num_workers=2)
        task = Tokens()
        with quietly():
            engine(max_epochs=3, run_dir=folder, callbacks=[stop_at(stop or 0)]).fit(
                task, data, resume=folder and "auto"
            )
        return task.seen

    assert run(tmp_path, 10) + run(tmp_path, 13) + run(tmp_path) == run(None)


def test_workers_see_the_chain_and_the_loaders_own_settings(tmp_path):
    def build():
        return source(range(4), seek=True).map(lambda _: [get_worker_info().dataset.mark])

    def mark(worker):
        get_worker_info().dataset.mark = 7

    assert train(build, None, workers=2, worker_init_fn=mark)[0] == [[7]] * 4


def test_a_refilled_buffer_is_not_overwritten_by_reading_ahead():
    buffer = torch.zeros(1, dtype=torch.int64)
    assert train(lambda: source(range(9), seek=True).map(buffer.fill_), None)[0] == [[number] for number in range(9)]


def _with_files_by_rank(folder):
    rank = os.environ["RANK"]
    return train(lambda: records(write_corpus(folder / rank, [3 + int(rank)])).map(tokenize), None)


@pytest.mark.slow
def test_processes_with_different_files_are_refused(tmp_path):
    for outcome in Ranks(2, _with_files_by_rank, tmp_path).outcomes():
        assert outcome.kind == "DataError" and "Give every process all of the files" in outcome.text
