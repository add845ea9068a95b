"""`records` on files as people have them."""

import bz2
import gzip
import json
import lzma
import tracemalloc
import zipfile
from itertools import islice

import fsspec
import pytest

from tests.data.chains import as_reader, write_corpus
from tests.support import noise
from xltrain.data import records
from xltrain.data.stages import _lines
from xltrain.errors import ConfigError, DataError

LINES = ["plain", "  naïve 日本語\u2028\x0c\x85 ", '"quoted"', "last"]
RECORDS = [{"text": line} for line in LINES]
CLEAN = {
    "txt": "".join(f"{line}\n" for line in LINES),
    "jsonl": "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS),
}
SAVED_AS = {
    "clean": lambda text: text,
    "BOM": lambda text: "\ufeff" + text,
    "joined files with BOMs": lambda text: "\ufeff" + text.replace("\n", "\n\ufeff"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\ufeff\n" + text.replace("\n", "\n\n \t\r\n"),
    "no last newline": lambda text: text[:-1],
}
COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("kind", CLEAN)
def test_a_file_reads_and_resumes_like_a_clean_one(tmp_path, monkeypatch, kind, saved_as):
    monkeypatch.setattr(_lines, "_CHUNK", 3)
    (tmp_path / f"clean.{kind}").write_bytes(CLEAN[kind].encode())
    (tmp_path / f"a.{kind}").write_bytes(SAVED_AS[saved_as](CLEAN[kind]).encode())
    assert list(records(tmp_path / f"a.{kind}")) == (LINES if kind == "txt" else RECORDS)

    def build(name):
        return records(tmp_path / f"{name}.{kind}").map(lambda record: (record, noise())).shuffle(2)

    first, second = build("a"), build("a")
    head = list(islice(first, 1))
    second.load_state_dict(first.state_dict())
    assert head + list(second) == list(build("clean"))


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_and_empty_files(tmp_path, suffix):
    (tmp_path / f"a.jsonl{suffix}").write_bytes(b"")
    (tmp_path / f"b.jsonl{suffix}").write_bytes(COMPRESSORS[suffix](b""))
    (tmp_path / f"c.JSON{suffix}").write_bytes(COMPRESSORS[suffix](CLEAN["jsonl"].encode()))
    assert list(records(tmp_path / "*")) == RECORDS
    assert list(records(tmp_path / "a*", shuffle=True).shuffle(3).pack(3).batch(2)) == []


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz"])
def test_a_cut_archive_is_named_with_its_line(tmp_path, suffix):
    whole = COMPRESSORS[suffix]("".join(f'{{"id": {number}}}\n' for number in range(20_000)).encode())
    (tmp_path / f"cut.jsonl{suffix}").write_bytes(whole[:-20])
    read = []
    with pytest.raises(DataError, match="cut short") as caught:
        read.extend(records(tmp_path / "*"))
    assert f"cut.jsonl{suffix}, line {len(read) + 1} " in str(caught.value)


@pytest.mark.parametrize(
    ("line", "says"),
    [
        (b'{"a": ', "is not JSON"),
        (b'{"a": 1} {"a": 2}', "is not JSON"),
        (b"[" * 100_000, "is not JSON"),
        (b'[{"a": 1}]', "is not a JSON object"),
        (b'{"a": "caf\xe9"}', "byte 11 is not UTF-8"),
    ],
    ids=range(5),
)
def test_a_bad_line_is_named(tmp_path, line, says):
    (tmp_path / "bad.jsonl").write_bytes(b'{"a": 0}\r\n\r\n' + line + b"\r\n")
    chain = records(tmp_path / "bad.jsonl")
    assert next(iter(chain)) == {"a": 0}
    chain.load_state_dict(chain.state_dict())
    with pytest.raises(DataError, match=rf"bad\.jsonl, line 3: .*{says}"):
        list(chain)


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(_lines, "LONGEST_LINE", 2**20)
    (tmp_path / "long.txt.gz").write_bytes(gzip.compress(b"a" * (2**20 - 1) + b"\nb\n" + b"c" * 2**22))
    lines = iter(records(tmp_path / "long.txt.gz"))
    assert [len(line) for line in islice(lines, 2)] == [2**20 - 1, 1]
    with pytest.raises(DataError, match=r"long\.txt\.gz, line 3: it is longer than the limit of 1 MB"):
        next(lines)


def test_memory_does_not_grow_with_the_file(tmp_path):
    (tmp_path / "big.txt.gz").write_bytes(gzip.compress((b"x" * 4000 + b"\n") * 5000, 1))
    chain = records(tmp_path / "big.txt.gz").shuffle(10)
    tracemalloc.start()
    try:
        assert sum(1 for _ in chain) == 5000
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("sizes", "parts"),
    [([2, 2, 2], [[0, 1], [2, 3], [4, 5]]), ([4, 2], [[0, 2], [4, 5], [1, 3]]), ([2], [[0], [1], []])],
)
def test_files_are_split_by_record_only_when_there_are_too_few(tmp_path, sizes, parts):
    chain = records(write_corpus(tmp_path, sizes, "txt")).map(int)
    for reader, part in enumerate(parts):
        with as_reader(reader, 3):
            assert list(chain) == part


def test_patterns_lists_links_and_odd_names(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("b[1].txt", "a.txt", ".hidden", "sub/c.txt"):
        (tmp_path / name).write_text(name)
    assert list(records(tmp_path / "*")) == ["a.txt", "b[1].txt"]
    assert list(records(f"{tmp_path}/**/*.txt")) == ["a.txt", "b[1].txt", "sub/c.txt"]
    assert list(records([tmp_path / "b[1].txt", f"{tmp_path}/*.txt"])) == ["b[1].txt", "a.txt"]
    (tmp_path / "sub/link.txt").symlink_to(tmp_path / "a.txt")
    (tmp_path / "sub/folder").symlink_to(tmp_path)
    assert list(records(tmp_path / "sub/*")) == ["sub/c.txt", "a.txt"]
    (tmp_path / "sub/broken").symlink_to(tmp_path / "gone")
    with pytest.raises(ConfigError, match="broken"):
        records(tmp_path / "sub/*")


def test_urls_and_a_stated_format(tmp_path):
    with fsspec.open(f"memory://{tmp_path.name}/a.data.gz", "wt", compression="gzip", encoding="utf-8") as file:
        file.write(CLEAN["jsonl"])
    assert list(records(f"memory://{tmp_path.name}/*.gz", format="jsonl")) == RECORDS
    with zipfile.ZipFile(tmp_path / "both.zip", "w") as archive:
        archive.writestr("a.jsonl", CLEAN["jsonl"])
        archive.writestr("b.jsonl", CLEAN["jsonl"])
    assert list(records(f"zip://*.jsonl::{tmp_path}/both.zip")) == RECORDS * 2
    with pytest.raises(ConfigError, match="archive of files"):
        records(tmp_path / "both.zip")


def test_parquet(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    rows = [{"id": number, "tokens": [number, 1], "meta": {"name": None}} for number in range(1500)]
    parquet.write_table(pytest.importorskip("pyarrow").Table.from_pylist(rows), tmp_path / "a.parquet", 700)
    whole = (tmp_path / "a.parquet").read_bytes()
    (tmp_path / "b.parquet.gz").write_bytes(gzip.compress(whole))
    assert list(records(tmp_path / "*")) == rows * 2
    with as_reader(1, 3):
        first, second = (records(tmp_path / "a.parquet").shuffle(100) for _ in range(2))
        head = list(islice(first, 300))
        second.load_state_dict(first.state_dict())
        assert sorted([*head, *second], key=lambda row: row["id"]) == rows[1::3]
    (tmp_path / "a.parquet").write_bytes(whole[:-100])
    with pytest.raises(DataError, match=r"a\.parquet, row 1 .*cut short"):
        list(records(tmp_path / "a.parquet"))


def test_what_names_no_files_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    for given, says in [
        (tmp_path / "*.jsonl", "No file matches"),
        ([tmp_path / "a.txt", tmp_path / "b.txt"], r"No file matches .*b\.txt"),
        (tmp_path, "is a folder"),
        ("nonesuch://a/*", "cannot list"),
        ([], "needs a path"),
        (None, "needs a path"),
        ({"a", "b"}, "needs a path"),
    ]:
        with pytest.raises(ConfigError, match=says):
            records(given)
    with pytest.raises(ConfigError, match="jsonl, text, parquet"):
        records(tmp_path / "a.txt", format="csv")
