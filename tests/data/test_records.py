"""`records` on files as people have them."""

import bz2
import gzip
import http.server
import json
import lzma
import os
import shutil
import tarfile
import threading
import tracemalloc
import zipfile
from functools import partial
from itertools import islice
from pathlib import Path

import fsspec
import pytest
from torch.utils.data import DataLoader

from tests import s3
from tests.data.chains import as_reader, write_corpus
from tests.ranks import on_ranks
from tests.support import noise
from xltrain.data import records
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
    monkeypatch.setattr("xltrain.data.stages.formats.text._CHUNK", 3)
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
    (tmp_path / "a.jsonl").write_bytes(b"")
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
    monkeypatch.setattr("xltrain.data.stages.formats.text._MAX_LINE_BYTES", 2**20)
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


def test_wildcards_match_what_a_shell_would_and_each_file_once(tmp_path, monkeypatch):
    here = tmp_path / "here[1]"
    for name in ("c/a/x.txt", "c/a/.ipynb_checkpoints/x.txt", "c/.old/z.txt", "disk/y.txt"):
        (here / name).parent.mkdir(parents=True, exist_ok=True)
        (here / name).write_text(name)
        fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/{name}", name.encode())
    (here / "c/b").symlink_to(here / "disk")
    (here / "c/latest").symlink_to(here / "c/a")
    monkeypatch.chdir(here)
    assert list(records("c/*/*.txt")) == list(records("c/**/*.txt")) == ["c/a/x.txt", "disk/y.txt"]
    assert list(records(f"memory://{tmp_path.name}/c/**/*.txt")) == ["c/a/x.txt"]
    assert list(records("c/.*/*.txt")) == list(records(f"memory://{tmp_path.name}/c/.*/*.txt")) == ["c/.old/z.txt"]


def test_archives_whose_members_have_one_name_are_all_read(tmp_path):
    for number in range(12):
        (tmp_path / "train.txt").write_text(f"{number}a\n{number}b")
        with tarfile.open(tmp_path / f"{number}.tar.gz", "w:gz") as archive:
            archive.add(tmp_path / "train.txt", "train.txt")

    def build():
        return records([f"tar://*.txt::{tmp_path}/{number % 12}.tar.gz" for number in range(13)]).shuffle(9)

    first, second = build(), build()
    head = list(islice(first, 5))
    second.load_state_dict(first.state_dict())
    assert sorted([*head, *second]) == sorted(f"{number}{line}" for number in range(12) for line in "ab")


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_a_cut_archive_of_files_is_named(tmp_path, kind):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.txt").write_text("".join(f"{number}\n" for number in range(5000)))
    archive = Path(shutil.make_archive(tmp_path / "cut", kind, tmp_path / "in", "a.txt"))
    archive.write_bytes(archive.read_bytes()[:3000])
    with pytest.raises((ConfigError, DataError), match=rf"cut\.{kind}.*cut short"):
        list(records(f"{kind}://*.txt::{archive}"))


@pytest.mark.parametrize("kind", ["txt", "parquet"])
def test_a_file_that_has_gone_is_named(tmp_path, kind):
    chain = records(write_corpus(tmp_path, [9], kind)).shuffle(3)
    next(iter(chain))
    chain.load_state_dict(chain.state_dict())
    (tmp_path / f"00.{kind}").unlink()
    for _ in ("on resuming", "in a new pass"):
        with pytest.raises(DataError, match=rf"00\.{kind}, .*out of reach"):
            list(chain)


@pytest.mark.slow
def test_a_links_query_hides_neither_format_nor_position(tmp_path, monkeypatch):
    write_corpus(tmp_path, [9], "jsonl.gz")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            first, second = (records(f"http://127.0.0.1:{server.server_port}/00.jsonl.gz?key={n}") for n in (1, 2))
            head = list(islice(first, 4))
            second.load_state_dict(first.state_dict())
            assert [*head, *second] == [{"id": number} for number in range(9)]
        finally:
            server.shutdown()


def _read_from_s3(folder, environment):
    os.environ.update(environment)
    fsspec.config.set_conf_env(fsspec.config.conf)
    for kind, first in (("jsonl.gz", 0), ("parquet", 20)):
        write_corpus(folder, [10, 10], kind, first)
    fsspec.filesystem("s3").put(f"{folder}/*", f"{s3.BUCKET}/corpus/")
    first, second = (records(f"s3://{s3.BUCKET}/corpus/*", shuffle=True).shuffle(15) for _ in range(2))
    head = list(islice(first, 7))
    second.load_state_dict(first.state_dict())
    return [*head, *second], list(DataLoader(first, batch_size=None, num_workers=2, timeout=60))


@pytest.mark.slow
def test_a_bucket_is_read_by_workers_and_resumed(tmp_path):
    pytest.importorskip("moto")
    with s3.Server() as server:
        for read in on_ranks(1, _read_from_s3, tmp_path, server.environment)[0]:
            assert sorted(record["id"] for record in read) == list(range(40))


def test_memory_does_not_grow_with_a_parquet_file(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    texts = [os.urandom(1000).hex() for _ in range(10_000)]
    parquet.write_table(arrow.table({"text": texts}), tmp_path / "big.parquet", write_batch_size=64)
    before = arrow.total_allocated_bytes()
    assert max(arrow.total_allocated_bytes() for _ in records(tmp_path / "big.parquet")) - before < 8 * 2**20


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
        records(tmp_path / "a.txt", format="xlsx")
