"""A run goes on in data that has changed since it stopped, and what is unchanged comes once."""

import gzip
import itertools
import json
import random
import shutil
from collections import Counter
from functools import partial

import pytest

import xltrain as xt
from tests.data import chains
from tests.data.chains import as_reader, tokenize, tokens_of, write_corpus
from tests.data.test_seeking import on, train
from xltrain.data import mix, records, source
from xltrain.data.stages import position
from xltrain.data.stages.files import File
from xltrain.data.stages.manifest import file_infos
from xltrain.data.stages.sources import Records

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

ENDINGS = {
    "samples": lambda chain, length: chain,
    "packed": lambda chain, length: chain.pack(length, separator=-1).batch(2),
    "shuffled rows": lambda chain, length: chain.pack(length).shuffle(4).batch(3),
    "shuffled packed": lambda chain, length: chain.pack(length).batch(2).shuffle(3),
    "buckets": lambda chain, length: chain.batch(3, buckets=[2, 5, 7]).shuffle(2).pad(-1),
}


def tokens_in(record):
    return tokenize(record)[: record["keep"]]


def build(folder, corpora, filtered, length, stages, ending, listed):
    parts = {}
    for name, (shuffle, own) in corpora.items():
        chain = records(f"{folder}/{name}/*", shuffle=shuffle).map(tokens_in, random=False)
        if name in filtered:
            chain = chain.filter(chains.is_kept)
        for stage in own:
            chain = chains.STAGES[stage](chain)
        parts[name] = chain
    chain = mix(list(parts.values()) if listed else parts) if len(parts) > 1 else chain
    for stage in stages:
        chain = chains.STAGES[stage](chain)
    return ENDINGS[ending](chain, length)


class Corpora:
    """Files and a chain over them, which change at random. It keeps the independent answer."""

    def __init__(self, folder, seed):
        self.random, self.folder, self.numbers = random.Random(seed), folder / "data", itertools.count()
        self.corpora, self.files, self.filtered, self.length = {}, {}, set(), 3
        self.times, self.exact, self.banned = {}, set(), set()
        self.stages, self.ending = self.some_stages(), self.random.choice(sorted(ENDINGS))
        self.listed, self.has_begun = self.random.random() < 0.5, False
        for _ in range(self.random.randint(1, 2)):
            self.add_corpus()
        self.anchor, self.has_begun = next(iter(self.files)), True

    def some_stages(self):
        return self.random.sample(["map", "flat_map", "shuffle", "large shuffle", "sort"], self.random.randint(0, 2))

    def builder(self):
        settings = dict(self.corpora), set(self.filtered), self.length, self.stages, self.ending, self.listed
        return partial(build, self.folder, *settings)

    def write(self, file, keep):
        text = "".join(json.dumps({"id": each, "keep": keep}) + "\n" for each in self.files[file]).encode()
        path = self.folder.joinpath(*file)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(text, 0) if path.suffix == ".gz" else text)

    def add_corpus(self):
        name, twice = f"corpus{next(self.numbers)}", ["twice"] * (self.random.random() < 0.3)
        corpora = [*self.corpora.items(), (name, (self.random.random() < 0.5, self.some_stages() + twice))]
        self.corpora = dict(self.random.sample(corpora, len(corpora)))
        for _ in range(self.random.randint(1, 4)):
            self.add_file(name)

    def add_file(self, corpus=None):
        name, number = corpus or self.random.choice(sorted(self.corpora)), next(self.numbers)
        file = name, f"{self.random.randrange(100)}-{number}.jsonl{self.random.choice(['', '.gz'])}"
        self.files[file] = range(100 * number, 100 * number + self.random.randint(8, 30))
        self.times |= dict.fromkeys(self.files[file], 2 if "twice" in self.corpora[name][1] else 1)
        # A file that is added to a repeat has missed the rounds that are over.
        if corpus or "twice" not in self.corpora[name][1]:
            self.exact.update(each for each in self.files[file] if name not in self.filtered or each % 5 != 3)
        self.write(file, 10)

    def forget(self, file):
        self.exact.difference_update(self.files[file])
        self.banned.update(self.files.pop(file))
        self.folder.joinpath(*file).unlink()

    def remove_file(self):
        file = self.random.choice(sorted(self.files))
        if file != self.anchor and sum(name == file[0] for name, _ in self.files) > 1:
            self.forget(file)

    def mend_file(self):
        """Its lines get longer, and give the same tokens."""
        file = self.random.choice(sorted(self.files))
        if self.exact.intersection(self.files[file]):
            self.write(file, 10 ** (2 + next(self.numbers)))

    def shorten_file(self):
        file = self.random.choice(sorted(self.files))
        if file != self.anchor and len(self.files[file]) > 2 and self.exact.intersection(self.files[file]):
            self.exact.difference_update(self.files[file])
            self.times |= dict.fromkeys(self.files[file], 99)
            self.files[file] = self.files[file][:-2]
            self.write(file, 1)

    def drop_corpus(self):
        name = self.random.choice(sorted(self.corpora))
        if name != self.anchor[0]:
            del self.corpora[name]
            for file in [file for file in self.files if file[0] == name]:
                self.forget(file)

    def toggle_filter(self):
        name = self.random.choice(sorted(self.corpora))
        self.filtered ^= {name}
        self.exact -= {each for file, ids in self.files.items() if file[0] == name for each in ids if each % 5 == 3}

    def lengthen_rows(self):
        self.length += 2

    def change(self):
        changes = [self.add_corpus, self.add_file, self.remove_file, self.mend_file, self.shorten_file]
        changes += [self.drop_corpus, self.toggle_filter, self.lengthen_rows]
        for change in self.random.sample(changes, self.random.randint(0, 3)):
            change()

    def check_leg(self, tokens):
        held_off = {
            each for file, ids in self.files.items() if file[0] in self.filtered for each in ids if each % 5 == 3
        }
        assert not {token // 10 for token in tokens} & (self.banned | held_off)

    def check_pass(self, tokens):
        counts = Counter(tokens)
        expected = {token: self.times[each] for each in self.exact for token in tokenize(each)}
        assert {token: counts[token] for token in expected} == expected
        assert all(count <= self.times[token // 10] for token, count in counts.items())


@pytest.mark.parametrize("seed", range(25, 65))
def test_a_plain_loop_goes_on_through_random_changes(tmp_path, seed):
    data, states, seen = Corpora(tmp_path, seed), None, []
    for is_last in (False, False, False, True):
        readers, saved, states = data.random.randint(1, 3), states, []
        for reader in range(readers):
            with as_reader(reader, readers):
                chain = data.builder()()
                chain.set_epoch(0)
                if saved:
                    chain.load_state_dict(json.loads(json.dumps(saved)))
                items = itertools.islice(chain, None if is_last else data.random.randint(0, 6))
                tokens = [token for item in items for token in tokens_of(item)]
                states.append(chain.state_dict())
            data.check_leg(tokens)
            seen += tokens
        if not is_last:
            data.change()
    data.check_pass(seen)


@pytest.mark.parametrize(
    ("seed", "worlds"), [(0, [1]), *(pytest.param(seed, [1, 2], marks=pytest.mark.slow) for seed in (1, 2, 3, 4))]
)
def test_a_run_goes_on_through_random_changes(tmp_path, seed, worlds):
    data, seen = Corpora(tmp_path, seed), []
    for _ in range(3):
        data.add_file(data.anchor[0])
    for stop in (1, 2, 4, None):
        legs = on(data.random.choice(worlds), data.builder(), tmp_path / "run", data.random.choice([0, 2]), stop)
        tokens = [token for batches, _, _ in legs for batch in batches for token in batch]
        data.check_leg(tokens)
        seen += tokens
        if stop:
            data.change()
    data.check_pass(seen)


def ids(*legs):
    return sorted(token // 10 for leg in legs for batch in leg for token in batch if token % 10 == 0)


def test_a_run_that_a_bad_line_stopped_goes_on_once_it_is_mended(tmp_path, capsys):
    pattern, shard = write_corpus(tmp_path / "old", [20, 20, 20]), tmp_path / "new" / "01.jsonl"
    first = train(lambda: records(pattern).map(tokenize).shuffle(4), tmp_path / "run", stop=25)[0]
    shutil.move(tmp_path / "old", tmp_path / "new")
    shard.write_text(shard.read_text().replace("21}", '21, "mended": true}'))
    (tmp_path / "new" / "03.jsonl").write_text('{"id": 60}\n')
    rest, _, warnings = train(lambda: records(f"{tmp_path}/new/*").map(tokenize).shuffle(4), tmp_path / "run")
    assert ids(first, rest) == list(range(61)) and not warnings
    assert f"files changed: {shard}; files added: {shard.with_name('03.jsonl')}" in capsys.readouterr().out


def test_after_a_change_the_run_resumes_exactly_again_and_so_does_the_next_pass(tmp_path):
    def chain():
        return records(f"{tmp_path}/*.jsonl", shuffle=True).map(tokenize).map(chains.shuffle_tokens).shuffle(5).pack(4)

    write_corpus(tmp_path, [8, 8, 8])
    train(chain, tmp_path / "run", stop=3, epochs=2)
    (tmp_path / "00.jsonl").unlink()
    shutil.copytree(tmp_path / "run", tmp_path / "copy", symlinks=True)
    whole = train(chain, tmp_path / "copy", epochs=2)[0]
    assert [batch for stop in (6, None) for batch in train(chain, tmp_path / "run", stop=stop, epochs=2)[0]] == whole
    fresh = train(chain, None, epochs=2)[0]
    assert whole[-len(fresh) // 2 :] == fresh[len(fresh) // 2 :]


def test_changes_that_cannot_be_followed_are_refused_by_name(tmp_path):
    write_corpus(tmp_path, [5, 5, 5])
    a, b, c = sorted(tmp_path.iterdir())

    def rows(length):
        return records(a).map(tokenize).pack(length).shuffle(2)

    for before, after, cause in [
        (records(a), records(a).shuffle(3), "Records is now Shuffle"),
        (records(a), records(a, shuffle=True), "another value of shuffle"),
        (records(a), records(a, format="text"), "another format.*00.jsonl"),
        (records(a), records(b), "none of the data that it had is left"),
        (mix([records([a, b]), records(c)]), mix([records(a), records([b, c])]), "one corpus to another.*01.jsonl"),
        (rows(4), rows(3), "from 4 to 3"),
        (records([a, b]).batch(2).flat_map(list), records(a).batch(2).flat_map(list), "removed.*01.jsonl"),
        (source(range(5), seek=True), source(range(6), seek=True), "5 items.*6 items"),
        (mix([records(a), source([1], seek=True)]), mix([records(a), source([1, 2], seek=True)]), "1 items.*2 items"),
    ]:
        next(iter(before))
        with pytest.raises(xt.ConfigError, match=cause):
            after.load_state_dict(before.state_dict())


def test_rounds_that_are_left_to_catch_up_on_do_not_travel_with_each_batch(tmp_path, monkeypatch):
    pattern, states, seen = write_corpus(tmp_path, [2]), [], []
    for reader, count in enumerate([300, 0]):
        with as_reader(reader, 2):
            chain = records(pattern).repeat(300)
            seen += itertools.islice(chain, count)
            states.append(chain.state_dict())
    sizes, apply = [], position._apply_delta
    monkeypatch.setattr(
        position, "_apply_delta", lambda state, changes: sizes.append(len(repr(changes))) or apply(state, changes)
    )
    for _ in range(3):
        chain.load_state_dict(states)
        for record in itertools.islice(chain, 110):
            seen.append(record)
            states = chain.state_dict()
    assert Counter(record["id"] for record in seen) == {0: 300, 1: 300}
    assert max(sizes) < 300


def test_a_position_without_a_list_of_files_says_how_to_get_one(tmp_path):
    pattern = write_corpus(tmp_path, [5, 5])
    chain = records(pattern)
    chain.set_epoch(0)
    seen = [next(iter(chain))]
    old = {key: value for key, value in chain.state_dict().items() if key != "manifest"}
    write_corpus(tmp_path, [5, 5, 5])
    with pytest.raises(xt.ConfigError, match="Put them back as they were, resume for a step"):
        records(pattern).load_state_dict(old)
    chain.load_state_dict(old)
    seen.append(next(iter(chain)))
    changed = records(pattern)
    changed.set_epoch(0)
    changed.load_state_dict(chain.state_dict())
    assert sorted(record["id"] for record in [*seen, *changed]) == list(range(15))


@pytest.mark.parametrize("through", ["", "simplecache::"])
def test_the_saved_list_of_files_has_no_secret_of_a_link(through):
    file = File(f"zip://*.txt::{through}https://me:secret@127.0.0.1/all.zip?key=secret", "a.txt", 1, "text")
    assert file_infos(Records([file], False, 0)) == [[f"a.txt::{through}https://127.0.0.1/all.zip", 1, "text"]]
