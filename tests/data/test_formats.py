"""`records` on tables, arrays, Arrow and tars, and on shards that are empty, cut or no data."""

import csv
import gzip
import io
import json
import os
import random
import sys
import tarfile
import threading
import traceback
import tracemalloc
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from itertools import islice

import fsspec
import pytest
from fsspec.spec import AbstractBufferedFile

from tests.data.chains import as_reader
from xltrain.data import records
from xltrain.errors import ConfigError, DataError

arrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")


def table(rows, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def columns(rows, **options):
    parquet.write_table(arrow.Table.from_pylist(rows), written := io.BytesIO(), **options)
    return written.getvalue()


def ipc(rows, new=arrow.ipc.new_stream, batch=7):
    whole = arrow.Table.from_pylist(rows)
    with new(written := io.BytesIO(), whole.schema) as writer:
        writer.write_table(whole, batch)
    return written.getvalue()


def tar(members):
    with tarfile.open(fileobj=(written := io.BytesIO()), mode="w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return written.getvalue()


def samples(rows):
    folder = "v1.0/" + "long" * 30
    return tar((f"{folder}/{row['id']}.{field}", text.encode()) for row in rows for field, text in row.items())


def as_row(record):
    if "__key__" not in record:
        return record
    assert record["__key__"].endswith(f"long/{record['id'].decode()}")
    return {field: value.decode() for field, value in record.items() if field != "__key__"}


def zipped(write):
    return lambda rows: gzip.compress(write(rows))


WRITERS = {
    "a.csv": table,
    "a.CSV.gz": zipped(table),
    "a.csv-00001-of-00002": table,
    "a.tsv": lambda rows: table(rows, "\t"),
    "array.json": lambda rows: b"\xef\xbb\xbf\r\n" + json.dumps(rows, indent=1).encode(),
    "array.json.gz": zipped(lambda rows: json.dumps(rows).encode()),
    "lines.json": json_lines,
    "a.jsonlines": json_lines,
    "a.jsonl-00000-of-00001": json_lines,
    "a.jsonl-00000-of-00001.gz": zipped(json_lines),
    "a.jsonl.gz-00000-of-00001": zipped(json_lines),
    "a.jsonl.gzip": zipped(json_lines),
    "a.parquet.gzip": lambda rows: columns(rows, compression="gzip", row_group_size=9),
    "a.parquet.gz": lambda rows: columns(rows, compression="gzip"),
    "a.parquet.zst": lambda rows: columns(rows, compression="zstd"),
    "a.parquet.snappy": columns,
    "a.arrow": ipc,
    "a.arrow.gz": zipped(ipc),
    "a.feather": lambda rows: ipc(rows, arrow.ipc.new_file),
    "a.tar": samples,
    "a.tgz": zipped(samples),
}
ROWS = [{"id": str(number), "text": f"text {number}"} for number in range(40)]


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_its_rows_and_resumes_on_any_readers(tmp_path, name):
    draw = random.Random(name)
    pieces = ["a", " ", ",", ";", "\t", '"', "\n", "\r\n", "\n\n", "\r", "é日", "\u2028"]
    rows = [{"id": str(n), "text": "".join(draw.choices(pieces, k=draw.randrange(8)))} for n in range(40)]
    (tmp_path / name).write_bytes(WRITERS[name](rows))
    assert list(records(tmp_path / name).map(as_row)) == rows

    def build():
        return records(tmp_path / name).map(as_row).shuffle(5)

    whole = list(build())
    for stop in draw.sample(range(41), 4):
        first, second = build(), build()
        read = list(islice(first, stop))
        second.load_state_dict(first.state_dict())
        assert read + list(second) == whole
        readers = draw.randint(2, 3)
        for reader in range(readers):
            with as_reader(reader, readers):
                (part := build()).load_state_dict([first.state_dict()])
                read += part
        assert sorted(read, key=lambda row: int(row["id"])) == rows


@pytest.mark.parametrize("name", WRITERS)
def test_a_shard_that_has_shrunk_since_it_was_listed_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(WRITERS[name](ROWS))
    chain = records(tmp_path / name, on_error="skip")
    (tmp_path / name).write_bytes(WRITERS[name](ROWS[:1]))
    with pytest.raises(DataError, match=f"{name} had .* bytes when it was listed"):
        list(chain)


@pytest.mark.parametrize("name", ["a.jsonlines", "a.csv", "a.arrow", "a.tar"])
def test_a_shard_that_shrinks_while_it_is_read_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(WRITERS[name]([{**row, "text": "x" * 5000} for row in ROWS]))
    reading = iter(records(tmp_path / name, on_error="skip"))
    next(reading)
    os.truncate(tmp_path / name, 100_000)
    with pytest.raises(DataError, match=name):
        list(reading)


@pytest.mark.parametrize("name", ["b.jsonl.gz", "b.txt.xz", "b.zst", "b.parquet", "b.arrow", "b.tar"])
def test_a_compressed_or_binary_shard_of_no_bytes_is_refused(tmp_path, name):
    (tmp_path / "a.jsonl").write_bytes(json_lines(ROWS))
    (tmp_path / "_SUCCESS").touch()
    assert list(records(tmp_path / "*")) == ROWS
    (tmp_path / name).touch()
    with pytest.raises(DataError, match=f"{name} has no bytes"):
        records(tmp_path / "*")


@pytest.mark.parametrize(
    ("data", "stray"), [("a.jsonl", "README.md"), ("a.jsonl", "md5sums"), ("a.txt", "README.txt"), ("a.txt", "LICENSE")]
)
def test_a_file_that_is_no_data_is_refused(tmp_path, data, stray):
    (tmp_path / data).write_text("{}")
    (tmp_path / stray).write_text("about")
    with pytest.raises(ConfigError, match=f"{stray} is among the files"):
        records(tmp_path / "*")
    assert sorted(records(tmp_path / "*", format="text")) == ["about", "{}"]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv"])
def test_nul_bytes_are_refused(tmp_path, name):
    for content, line in [(b"{}\n{}\n\0\0\0\0{}\n", 3), ("{}\n{}\n".encode("utf-16-le"), 1)]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(DataError, match=f"{name}, line {line}: it has NUL bytes"):
            list(records(tmp_path / name))


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff"id",text\r\n1,a\r\n2,b',
        "id,text\r1,a\r2,b\r",
        "\n,\nid, text\n\n1,a\n,\n2,b\n,\n",
    ],
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert list(records(tmp_path / "a.csv")) == [{"id": "1", "text": "a"}, {"id": "2", "text": "b"}]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("id;text\n1;a\n", "line 1: .* has semicolons"),
        ("id;text, long\n1;a, b\n", "line 1: .* has semicolons"),
        ("id\ttext\n1\ta\n", "line 1: .* has tabs"),
        ('"id";"text"\n"1";"a"\n', "line 1: its quotes or its delimiter"),
        ("Export\n\nid,text\n1,a\n", "line 1: .*title"),
        ("Export\nof today\nid,text\n1,a\n", "line 1: .*title"),
        ("Export\nid;text\n1;a\n2;b\n", "line 1: .*semicolons.*title"),
        ("Export\n\nid\ttext\n1\ta\n", "line 1: .*tabs.*title"),
        ("Export,\nid,text\n1,a\n", "line 1: .*title"),
        ("text,text\na,b\n", "line 1: .*a name of its own"),
        ('id,text\n1,"a\n2,b\n3,c\n', "line 2: its quotes"),
    ],
)
def test_a_table_that_would_be_misread_is_refused_even_when_skipping(tmp_path, text, says):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(DataError, match=rf"a\.csv, {says}"):
        list(records(tmp_path / "a.csv", on_error="skip"))


@pytest.mark.parametrize("row", [b"3", b"3,c,d", b'3,"c"d', b"3,caf\xe9", b"id,text"])
def test_a_bad_row_is_named_or_skipped(tmp_path, row):
    (tmp_path / "a.csv").write_bytes(b'id,text\n1,"a\nb"\n' + row + b"\n2," + b"c" * 200_000)
    with pytest.raises(DataError, match=r"a\.csv, line 4: "):
        list(records(tmp_path / "a.csv"))
    assert [row["text"] for row in records(tmp_path / "a.csv", on_error="skip")] == ["a\nb", "c" * 200_000]


def test_a_json_array_that_is_cut_or_too_large_is_refused(tmp_path, monkeypatch):
    (tmp_path / "cut.json").write_text('[\n{"a": 1},\n{"a"')
    with pytest.raises(DataError, match=r"cut\.json, line 3, column 5"):
        list(records(tmp_path / "cut.json", on_error="skip"))
    monkeypatch.setattr("xltrain.data.stages.formats.text._MAX_ARRAY_BYTES", 2**20)
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(json.dumps([{"text": "a" * 2**20}]).encode()))
    with pytest.raises(DataError, match=r"a\.json\.gz is a JSON array of more than 1 MB.*jq -c"):
        list(records(tmp_path / "a.json.gz"))


def test_a_tar_gives_what_webdataset_gives(tmp_path):
    webdataset = pytest.importorskip("webdataset.tariterators")
    content = tar([(name, name.encode()) for name in ["a.b/1.JPG", "a.b/1.seg.png", "a.b/2.json", "c/2.json"]])
    (tmp_path / "a.tar").write_bytes(content)
    files = webdataset.tar_file_expander([{"url": "a", "stream": io.BytesIO(content)}])
    expected = [{k: v for k, v in each.items() if k != "__url__"} for each in webdataset.group_by_keys(files)]
    assert list(records(tmp_path / "a.tar")) == expected


def test_a_tar_that_is_cut_damaged_or_an_archive_of_shards_is_refused(tmp_path):
    whole = tar([(f"{number}.txt", b"text") for number in range(4)])
    cases = [whole[:2048], whole[:2100], whole[:2562], whole[:2048] + b"x" + whole[2049:], whole + whole]
    for content in [*cases, whole[:1024] + bytes(1024) + whole[2048:]]:
        (tmp_path / "a.tar").write_bytes(content)
        with pytest.raises(DataError, match=r"a\.tar, .*cut short, damaged"):
            list(records(tmp_path / "a.tar", on_error="skip"))
    (tmp_path / "a.tar").write_bytes(tar([("train.jsonl", json_lines(ROWS))]))
    with pytest.raises(DataError, match=r"holds train\.jsonl.*tar://"):
        list(records(tmp_path / "a.tar"))


@pytest.mark.parametrize("name", ["a.csv", "a.tar", "a.arrow"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    rows = [{"id": str(number), "text": "x" * 500} for number in range(1500 if name == "a.tar" else 6000)]
    (tmp_path / name).write_bytes(ipc(rows, batch=None) if name == "a.arrow" else WRITERS[name](rows))
    chain, before = records(tmp_path / name), arrow.total_allocated_bytes()
    next(iter(chain))
    tracemalloc.start()
    try:
        held = max(arrow.total_allocated_bytes() for _ in chain) - before
        assert held + tracemalloc.get_traced_memory()[1] < 2**19
    finally:
        tracemalloc.stop()


def test_zstandard_with_a_long_window(tmp_path):
    zstd = pytest.importorskip("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
    frame = bytearray(b"\x28\xb5\x2f\xfd\x00\xa8")  # A window of 2**31 bytes, as `zstd --long=31` asks for.
    content = json_lines(ROWS)
    frame += (len(content) << 3 | 1).to_bytes(3, "little") + content  # The last block, stored as it is.
    with pytest.raises(zstd.ZstdError):
        zstd.decompress(frame)
    (tmp_path / "a.jsonl.zst").write_bytes(frame)
    assert list(records(tmp_path / "a.jsonl.zst")) == ROWS
    (tmp_path / "a.jsonl.zst").write_bytes(frame[:-30])
    with pytest.raises(DataError, match="cut short"):
        list(records(tmp_path / "a.jsonl.zst"))


def test_remote_parquet_costs_about_its_own_bytes(monkeypatch):
    draw, fetched = random.Random(0), []
    content = columns([{"a": draw.randbytes(500), "b": draw.randbytes(500)} for _ in range(12_000)])

    class Store(fsspec.AbstractFileSystem):
        protocol, cachable = "counted", False

        def info(self, path):
            return {"name": path, "size": len(content), "type": "file"}

        def cat_file(self, path, start, end):
            fetched.append(len(content[start:end]))
            return content[start:end]

        def _open(self, path, mode, cache_type="readahead", **options):
            # A block is smaller than a column, so each turn to the other column would fetch a new one.
            return AbstractBufferedFile(self, path, mode, block_size=3 * 2**20, cache_type=cache_type)

    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "counted", Store)
    assert sum(1 for _ in records("counted://a.parquet")) == 12_000
    assert sum(fetched) < 1.1 * len(content)


def test_a_position_in_a_file_that_was_read_in_another_format_is_refused(tmp_path):
    (tmp_path / "a.csv").write_bytes(table(ROWS))
    lines = records(tmp_path / "a.csv", format="text")
    next(iter(lines))
    with pytest.raises(ConfigError):
        records(tmp_path / "a.csv").load_state_dict(lines.state_dict())


@pytest.mark.parametrize("texts", [["a; b", "c; d"], ["x = 1;", "y = 2;"], ["a;b", "c"], ["a;b"]])
def test_one_column_may_have_semicolons(tmp_path, texts):
    rows = [{"text": text} for text in texts]
    (tmp_path / "a.csv").write_bytes(table(rows))
    assert list(records(tmp_path / "a.csv")) == rows


def test_a_long_field_leaves_the_limit_of_csv_alone(tmp_path):
    (tmp_path / "a.csv").write_text("text\n" + "a" * 200_000)
    before = csv.field_size_limit(100)
    try:
        assert list(records(tmp_path / "a.csv")) == [{"text": "a" * 200_000}]
        assert csv.field_size_limit() == 100
    finally:
        csv.field_size_limit(before)


def test_a_sample_may_have_gzipped_json(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar([("1.json.gz", b"x"), ("1.txt", b"y")]))
    assert list(records(tmp_path / "a.tar")) == [{"__key__": "1", "json.gz": b"x", "txt": b"y"}]


def test_arrow_is_mapped_from_where_its_file_system_has_it(tmp_path):
    (tmp_path / "a.arrow").write_bytes(ipc(ROWS))
    assert list(records(f"dir://a.arrow::file://{tmp_path}")) == ROWS


def test_errors_leave_out_a_links_secrets(tmp_path):
    pytest.importorskip("aiohttp")
    (tmp_path / "bad.jsonl").write_text("{")
    (tmp_path / "gone.jsonl").write_text("{}")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        link = f"http://me:hush@127.0.0.1:{server.server_port}/{{}}.jsonl?sig=hush".format
        try:
            gone = records(link("gone"))
            (tmp_path / "gone.jsonl").unlink()
            for name, build in [("gone", lambda: gone), *((n, partial(records, link(n))) for n in ("bad", "absent"))]:
                with pytest.raises((ConfigError, DataError), match=f"{name}.jsonl") as raised:
                    list(build())
                assert "hush" not in "".join(traceback.format_exception(raised.value))
        finally:
            server.shutdown()
