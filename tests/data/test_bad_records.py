"""Errors that name their record, and `on_error="skip"`."""

import json
import random
from itertools import islice

import pytest

from tests.data.chains import as_reader, write_corpus
from xltrain.data import mix, records, source
from xltrain.errors import ConfigError, DataError
from xltrain.experiments.lm.batches import text_files


def write(path, numbers, broken=()):
    path.write_text("".join("{oops\n" if n in broken else json.dumps({"id": n}) + "\n" for n in numbers))
    return path


def fails_on(*numbers):
    def check(record):
        if record["id"] in numbers:
            raise KeyError("title")
        return [record]

    return check


@pytest.mark.parametrize("stage", ["map", "filter", "flat_map"])
@pytest.mark.parametrize(("kind", "place"), [("jsonl", "line 3"), ("parquet", "row 3")])
def test_an_error_in_a_function_names_the_record(tmp_path, stage, kind, place):
    files = records(write_corpus(tmp_path, [5, 5], kind), shuffle=True).flat_map(lambda record: [record])
    chain = mix([source([{"id": -1}], seek=True), files.shuffle(4).repeat(2)])
    with pytest.raises(DataError, match=rf"01\.{kind}, {place}: {stage}\(check\) raised KeyError: 'title'") as caught:
        list(getattr(chain, stage)(fails_on(7)))
    assert isinstance(caught.value.__cause__, KeyError)


def test_only_the_errors_of_a_record_that_may_be_skipped_are(tmp_path):
    lenient = records(write(tmp_path / "a.jsonl", range(5)), on_error="skip")
    both = mix([lenient, records(write(tmp_path / "b.jsonl", range(5, 9)))])
    assert sorted(each[0]["id"] for each in both.map(fails_on(2))) == [0, 1, 3, 4, 5, 6, 7, 8]
    with pytest.raises(DataError, match=r"b\.jsonl, line 2"):
        list(both.map(fails_on(6)))
    with pytest.raises(ZeroDivisionError):
        list(lenient.batch(2).map(lambda batch: 1 / 0))
    with pytest.raises(ImportError):
        list(lenient.map(lambda record: __import__("xltrain.nonesuch")))


@pytest.mark.parametrize("seed", range(12))
def test_skipping_leaves_out_exactly_the_bad_records_and_resumes(tmp_path, seed):
    draw = random.Random(seed)
    broken, in_map, in_filter, half_way = (set(draw.sample(range(60), 4)) for _ in range(4))
    for shard in range(3):
        write(tmp_path / f"{shard}.jsonl", range(20 * shard, 20 * shard + 20), broken)

    def halves(listed):
        yield listed[0]["id"], 0
        fails_on(*half_way)(listed[0])
        yield listed[0]["id"], 1

    def build():
        chain = records(tmp_path / "*", shuffle=True, on_error="skip", max_bad_share=0.9).filter(fails_on(*in_filter))
        chain = chain.shuffle(4).map(fails_on(*in_map)).flat_map(halves).shuffle(5).repeat(2)
        chain.set_epoch(0)
        return chain

    good = set(range(60)) - broken - in_map - in_filter
    expected = sorted(2 * ([(n, 0) for n in good] + [(n, 1) for n in good - half_way]))
    whole, chain, read = list(build()), build(), []
    assert sorted(whole) == expected
    for _ in range(3):
        read += islice(chain, draw.randrange(1, 50))
        state, chain = chain.state_dict(), build()
        chain.load_state_dict(state)
    assert read + list(chain) == whole
    for reader in range(2):
        with as_reader(reader, 2):
            (part := build()).load_state_dict([state])
            read += part
    assert sorted(read) == expected


def test_skips_are_logged_with_their_first_places_and_count(tmp_path, capsys):
    path = write(tmp_path / "a.jsonl", range(3000), broken=range(100, 3000, 150))
    assert len(list(records(path, on_error="skip").map(fails_on(0)))) == 2979
    lines = capsys.readouterr().out.splitlines()
    assert "a.jsonl, line 1: map(check) raised" in lines[0]
    assert "a.jsonl, line 101: '{oops'" in lines[1]
    assert lines[-1].startswith("Skipped 21 of the 3000 records")
    assert len(lines) < 10


def test_too_many_stop_a_resumed_run_where_they_stop_the_unbroken_one(tmp_path):
    path = write(tmp_path / "a.jsonl", range(3000), broken=range(1000, 3000, 10))
    whole, first, second = (records(path, on_error="skip", max_bad_share=0.02).shuffle(3) for _ in range(3))
    unbroken, resumed = [], list(islice(first, 1100))
    second.load_state_dict(first.state_dict())
    for read, chain in [(unbroken, whole), (resumed, second)]:
        with pytest.raises(DataError, match=r"25 of the 1241 records .* max_bad_share=0\.02.*a\.jsonl, line 1241"):
            read.extend(chain)
    assert resumed == unbroken


@pytest.mark.parametrize("size", [6000, 500], ids=["one file", "many files"])
def test_skipping_from_a_resume_on_counts_what_was_read_before(tmp_path, size):
    bad = range(5000, 5030)
    for start in range(0, 6000, size):
        lines = ["{" if number in bad else f'{{"n": {number}}}' for number in range(start, start + size)]
        (tmp_path / f"{start:04}.jsonl").write_text("\n".join(lines))
    first, second = (records(str(tmp_path / "*.jsonl"), on_error=each) for each in ("raise", "skip"))
    read = list(islice(first, 4999))
    second.load_state_dict(first.state_dict())
    assert [each["n"] for each in [*read, *second]] == [number for number in range(6000) if number not in bad]


def test_a_short_corpus_that_is_mostly_bad_stops_at_its_end(tmp_path):
    with pytest.raises(DataError, match="30 of the 40 records"):
        list(records(write(tmp_path / "a.jsonl", range(40), broken=range(30)), on_error="skip", max_bad_share=0.5))


@pytest.mark.parametrize("setting", [{"on_error": "ignore"}, {"max_bad_share": 5}, {"max_bad_share": "1%"}])
def test_a_wrong_setting_is_refused(tmp_path, setting):
    with pytest.raises(ConfigError, match=next(iter(setting))):
        records(write(tmp_path / "a.jsonl", [1]), **setting)


def test_the_language_model_skips_a_bad_line_and_a_record_without_text(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "ab"}\n{oops\n{"title": "x"}\n{"text": "cd"}\n')
    settings = {"path": f"{tmp_path}/a.jsonl", "held_out": True, "length": 6, "batch_size": 1, "tokenizer": None}
    assert [batch["tokens"].tolist() for batch in text_files(**settings, on_error="skip")] == [
        [[*b"ab", 256, *b"cd", 256]]
    ]
    with pytest.raises(DataError, match=r"a\.jsonl, line 2"):
        list(text_files(**settings))
