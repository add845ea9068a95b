"""Streams resume by position, in plain PyTorch."""

import io
import itertools
import json
import pickle
import random
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset

from tests.data import chains
from tests.data.chains import as_reader, tokenize, tokens_of, write_corpus
from tests.support import noise
from xltrain.data import mix, records, source, stream
from xltrain.errors import ConfigError, DataError

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:The data before repeat")


def plain(item):
    if isinstance(item, tuple):
        return [plain(each) for each in item]
    return item.tolist() if isinstance(item, torch.Tensor) else item


def resumed(build, state):
    chain = build()
    chain.load_state_dict(json.loads(json.dumps(state)))
    return chain


@settings(max_examples=50)
@given(
    recipe=chains.recipes,
    readers=st.integers(1, 3),
    epoch=st.none() | st.integers(0, 2),
    cuts=st.lists(st.integers(0, 15), min_size=1, max_size=4),
)
def test_the_same_reader_goes_on_exactly(recipe, readers, epoch, cuts):
    with tempfile.TemporaryDirectory() as folder, as_reader(readers - 1, readers):
        build = chains.builder(recipe, Path(folder))
        unbroken, chain, seen = build(), build(), []
        if epoch is not None:
            unbroken.set_epoch(epoch)
            chain.set_epoch(epoch)
        for count in cuts:
            seen += islice(chain, count)
            chain = resumed(build, chain.state_dict())
        seen += chain
        assert list(map(plain, seen)) == list(map(plain, unbroken))
        assert list(map(plain, chain)) == list(map(plain, unbroken)), "the next pass"


@settings(max_examples=50)
@given(
    recipe=chains.recipes,
    stretches=st.lists(st.lists(st.integers(0, 12), min_size=1, max_size=5), min_size=1, max_size=3),
    last_readers=st.integers(1, 5),
)
def test_other_readers_read_what_was_left_once(recipe, stretches, last_readers):
    with tempfile.TemporaryDirectory() as folder:
        build = chains.builder(recipe, Path(folder))
        seen, states = [], None
        for counts in [*stretches, [None] * last_readers]:
            before, states = states, []
            for reader, count in enumerate(counts):
                with as_reader(reader, len(counts)):
                    chain = resumed(build, before) if before else build()
                    chain.set_epoch(1)
                    seen += [token for item in islice(chain, count) for token in tokens_of(item)]
                    states.append(chain.state_dict())
        assert chains.finite(seen) == chains.finite_tokens(recipe)


def test_an_endless_corpus_finishes_its_round_on_other_readers(tmp_path):
    pattern = write_corpus(tmp_path, [30] * 4, "txt")
    seen, states = [], []
    for reader in range(4):
        with as_reader(reader, 4):
            chain = records(pattern, shuffle=True).shuffle(4).repeat()
            seen += islice(chain, 5 * reader)
            states.append(chain.state_dict())
    seen += islice(resumed(lambda: records(pattern, shuffle=True).shuffle(4).repeat(), states), 120 - len(seen))
    assert sorted(map(int, seen)) == list(range(120))


def test_one_file_is_split_again_for_more_readers(tmp_path):
    pattern = write_corpus(tmp_path, [50], "txt")
    chain = records(pattern)
    assert len(list(islice(chain, 10))) == 10
    for reader in range(4):
        with as_reader(reader, 4):
            rest = resumed(lambda: records(pattern), chain.state_dict())
            assert list(map(int, rest)) == [number for number in range(10, 50) if number % 4 == reader]


@pytest.mark.parametrize("share", [0.1, 0.9])
def test_a_resume_tokenises_only_what_was_held(tmp_path, share):
    pattern, calls = write_corpus(tmp_path, [100] * 30, "jsonl.gz"), []

    def build():
        tokens = records(pattern, shuffle=True).map(lambda each: calls.append(each) or tokenize(each), random=False)
        return tokens.filter(chains.is_kept, random=False).shuffle(50).pack(8).batch(2)

    chain = build()
    assert all(islice(chain, int(600 * share)))
    state = chain.state_dict()
    calls.clear()
    next(iter(resumed(build, state)))
    assert 50 <= len(calls) <= 70


def test_a_shuffle_holds_items_for_a_buffer_on_average_and_for_three_at_most():
    waits = [place + 50 - item for place, item in enumerate(islice(source(range(9000), seek=True).shuffle(50), 5000))]
    assert set(waits) == set(range(1, 151)) and sum(waits) / 5000 == pytest.approx(50, abs=1)


def test_a_state_is_small_and_safe_to_load(tmp_path):
    (tmp_path / "long.txt").write_text(("secret " * 1000 + "\n") * 300)
    chain = records(tmp_path / "long.txt").shuffle(100)
    next(iter(chain))
    saved = io.BytesIO()
    torch.save(chain.state_dict(), saved)
    assert len(saved.getvalue()) < 6000 and b"secret" not in saved.getvalue()
    assert torch.load(io.BytesIO(saved.getvalue()), weights_only=True) == chain.state_dict()


def test_a_loaded_state_serves_its_own_pass_once():
    def build():
        return source(range(20), shuffle=True, seek=True)

    chain = build()
    chain.set_epoch(3)
    order = list(chain)
    assert list(resumed(build, chain.state_dict())) == []
    head = list(islice(chain, 5))
    same, other = resumed(build, chain.state_dict()), resumed(build, chain.state_dict())
    assert same.state_dict() == chain.state_dict()
    same.set_epoch(3)
    assert head + list(same) == order == list(same)
    other.set_epoch(4)
    assert sorted(order) == sorted(next_order := list(other)) and next_order != order


def test_a_position_survives_another_batch_size_and_buffer():
    def build(buffer, rows):
        return source(range(60), seek=True).map(tokenize).shuffle(buffer).pack(4).shuffle(3).batch(rows)

    chain = build(20, 4)
    seen = list(islice(chain, 5))
    seen += resumed(lambda: build(3, 1), chain.state_dict())
    assert sorted(token for batch in seen for token in tokens_of(batch)) == [t for n in range(60) for t in tokenize(n)]


class Augmented(Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        return index + noise()


def test_random_values_depend_on_the_item_and_the_pass_alone():
    chain = source(Augmented(), seek=True).map(lambda value: value + noise() / 10)
    chain.set_epoch(0)
    whole, parts = list(chain), []
    for reader in range(3):
        with as_reader(reader, 3):
            parts += chain
    assert sorted(parts) == whole and len({value % 1 for value in whole}) == 30
    chain.set_epoch(1)
    assert not set(chain) & set(whole)
    assert len(set(chain.repeat(2))) == 60


def test_a_plain_loop_keeps_its_own_generators():
    def draws(items):
        random.seed(1), np.random.seed(2), torch.manual_seed(3)
        return [(random.random(), np.random.random(), torch.rand(()).item()) for _ in items]

    assert draws(source(Augmented(), seek=True).shuffle(4)) == draws(range(30))


def test_a_stateful_stage_is_replayed():
    def build():
        counter = itertools.count()
        return source(range(40), seek=True).filter(lambda _: next(counter) % 3, stateful=True).shuffle(4)

    chain = build()
    head = list(islice(chain, 11))
    assert head + list(resumed(build, chain.state_dict())) == list(build())
    with as_reader(0, 2), pytest.raises(ConfigError, match="stateful=True stage resumes only with the 1 readers"):
        resumed(build, chain.state_dict())


def test_only_chains_that_seek_have_a_state():
    seeking, replayed = source([[1]], seek=True), source([[1]])
    assert hasattr(mix([seeking, seeking.repeat()]).pack(2), "state_dict")
    for chain in (replayed, stream([1]).map(int), replayed.pack(2), mix([seeking, replayed])):
        assert not hasattr(chain, "state_dict")


def test_a_position_that_does_not_fit_is_refused(tmp_path):
    pattern = write_corpus(tmp_path, [5, 5])
    with as_reader(1, 2):
        state = records(pattern).state_dict()
    with pytest.raises(ConfigError, match="list of all 2 readers' states"):
        records(pattern).load_state_dict(state)
    with pytest.raises(ConfigError, match="not a stream's position"):
        records(pattern).load_state_dict({"step": 3})
    write_corpus(tmp_path, [5, 6])
    with as_reader(1, 2), pytest.raises(ConfigError, match="other files or other stages"):
        records(pattern).load_state_dict(state)


def test_a_list_of_names_may_move_but_not_change_its_order():
    state = source(["/old/a/x", "/old/b/x"], seek=True).state_dict()
    moved = [Path("/new/a/x"), Path("/new/b/x")]
    assert list(resumed(lambda: source(moved, seek=True), state)) == moved
    with pytest.raises(ConfigError, match="other files or other stages"):
        source(["/old/b/x", "/old/a/x"], seek=True).load_state_dict(state)


@pytest.mark.parametrize("how", ["after an interrupt", "in a signal's handler"])
def test_a_state_from_the_middle_of_a_batch_is_refused(how):
    def read(number):
        if number == 5 and how == "after an interrupt":
            raise KeyboardInterrupt
        if number == 5:
            chain.state_dict()
        return [number]

    chain = source(range(9), seek=True).map(read).pack(2).batch(2)
    with pytest.raises(ConfigError, match="would lose records"):
        try:
            list(chain)
        except KeyboardInterrupt:
            chain.state_dict()


def test_a_moved_corpus_still_resumes(tmp_path):
    chain = records(write_corpus(tmp_path / "old", [5, 5], "txt"))
    assert list(islice(chain, 7)) == list("0123456")
    (tmp_path / "old").rename(tmp_path / "new")
    assert list(resumed(lambda: records(tmp_path / "new/*"), chain.state_dict())) == list("789")


@pytest.mark.parametrize("stage", ["pack", "flat_map"])
def test_an_item_that_has_shrunk_is_an_error(stage):
    def build(size):
        chain = source([0], seek=True).map(lambda _: [1] * size)
        return chain.pack(1) if stage == "pack" else chain.flat_map(iter)

    chain = build(9)
    assert len(list(islice(chain, 5))) == 5
    with pytest.raises(DataError, match=rf"an item in {stage}\(\) is shorter"):
        list(resumed(lambda: build(3), chain.state_dict()))


def test_the_state_of_a_stream_that_workers_read_is_refused():
    chain = pickle.loads(pickle.dumps(source(range(8), seek=True)))
    state, loader = chain.state_dict(), DataLoader(chain, batch_size=None, num_workers=2)
    assert sorted(loader) == list(range(8))
    with pytest.raises(ConfigError, match="StatefulDataLoader"):
        chain.state_dict()
    chain.load_state_dict(state)
    items = iter(loader)
    with pytest.raises(ConfigError, match="StatefulDataLoader"):
        next(items)
    items._shutdown_workers()


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_of_a_plain_loop_read_everything_once_in_a_new_order(tmp_path, persistent):
    chain = records(write_corpus(tmp_path, [3] * 11, "txt"), shuffle=True).map(int)
    loader = DataLoader(chain, batch_size=None, num_workers=2, persistent_workers=persistent)
    orders = {tuple(loader) for _ in range(3)}
    assert len(orders) == 3 and all(sorted(order) == list(range(33)) for order in orders)


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("workers", [0, 2])
def test_torchdatas_loader_resumes_it(tmp_path, workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    pattern = write_corpus(tmp_path, [9, 9, 9])

    def loader():
        chain = records(pattern, shuffle=True).map(tokenize).map(chains.shuffle_tokens).shuffle(5).pack(4)
        chain.set_epoch(2)
        return stateful.StatefulDataLoader(chain, batch_size=2, num_workers=workers)

    first, second = loader(), loader()
    head = list(islice(first, 5))
    second.load_state_dict(first.state_dict())
    assert list(map(plain, [*head, *second])) == list(map(plain, loader()))
