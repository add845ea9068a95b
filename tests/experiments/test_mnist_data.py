import contextlib
import gzip
import hashlib
import http.server
import threading

import pytest
import torch

import xltrain as xt
from xltrain.experiments import mnist_data, mnist_files

RAW = {file.stem: gzip.decompress(file.read_bytes()) for file in mnist_data.SAMPLE.glob("t10k-*.gz")}
IMAGES, LABELS = "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"


def assert_is_the_sample(dataset):
    images, labels = dataset.tensors
    pixels = torch.tensor(list(RAW[IMAGES][-784:])).reshape(1, 28, 28)
    torch.testing.assert_close(images[-1], (pixels / 255 - 0.1307) / 0.3081)
    assert labels.tolist() == list(RAW[LABELS][8:])


def test_the_sample_is_a_standardised_tenth():
    splits = {split: mnist_data.sample(split) for split in ("train", "val", "test")}
    assert [len(each) for each in splits.values()] == [5500, 500, 1000]
    images = splits["train"].tensors[0]
    assert (images.mean().item(), images.std().item()) == pytest.approx((0, 1), abs=0.02)
    assert len(torch.cat([images, splits["val"].tensors[0]]).unique(dim=0)) == 6000
    assert_is_the_sample(splits["test"])


def test_the_stream_has_no_length_and_reshuffles_each_pass():
    stream = mnist_data.sample("train", stream=True)
    assert not hasattr(stream, "__len__")
    first, second = ([label for _, label in stream] for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == sorted(mnist_data.sample("train").tensors[1].tolist())


@pytest.mark.parametrize("layout", ["{}", "{}.gz", "MNIST/raw/{}", "raw/{}.gz", "{0}/{0}"])
def test_files_are_found_in_the_usual_layouts(tmp_path, layout):
    for name, data in RAW.items():
        file = tmp_path / layout.format(name)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(gzip.compress(data, 1) if layout.endswith(".gz") else data)
    assert_is_the_sample(mnist_data.whole("test", str(tmp_path)))


@pytest.mark.parametrize(
    "broken",
    [b"", b"<html>", RAW[IMAGES][:10], RAW[IMAGES][:-1], gzip.compress(RAW[IMAGES], 1)[:999], RAW[LABELS]],
    ids=["empty", "page", "cut-header", "cut-data", "cut-gzip", "swapped"],
)
def test_a_broken_file_is_named_and_kept(tmp_path, broken):
    (tmp_path / IMAGES).write_bytes(broken)
    (tmp_path / LABELS).write_bytes(RAW[LABELS])
    with pytest.raises(xt.DataError, match=f"{IMAGES}.*Delete"):
        mnist_data.whole("test", str(tmp_path))
    assert (tmp_path / IMAGES).read_bytes() == broken


class Mirror(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        _, kind, name = self.path.split("/")
        if kind == "missing":
            return self.send_error(404)
        body = gzip.compress(RAW[name.removesuffix(".gz")] + (b"x" if kind == "altered" else b""), 1)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(body[: len(body) // 2] if kind == "cut" else body)

    def log_message(self, *args):
        pass


@pytest.fixture
def mirrors(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(mnist_files, "SHA256", {name: hashlib.sha256(data).hexdigest() for name, data in RAW.items()})
    with http.server.HTTPServer(("127.0.0.1", 0), Mirror) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield [f"http://127.0.0.1:{server.server_port}/{kind}/" for kind in ("missing", "cut", "altered", "good")]
        server.shutdown()
        thread.join()


def test_a_download_moves_on_to_the_mirror_that_has_it_right(tmp_path, mirrors, capsys):
    assert_is_the_sample(mnist_data.whole("test", str(tmp_path / "new"), mirrors=mirrors))
    assert " kB" in capsys.readouterr().err
    assert sorted(file.name for file in (tmp_path / "new").iterdir()) == [f"{IMAGES}.gz", f"{LABELS}.gz"]
    assert_is_the_sample(mnist_data.whole("test", str(tmp_path / "new"), mirrors=[]))


def test_a_failed_download_leaves_no_file(tmp_path, mirrors):
    with pytest.raises(xt.DataError, match=r"(?s)404.*cut.*checksum.*dataset=mnist_sample"):
        mnist_data.whole("test", str(tmp_path), mirrors=mirrors[:-1])
    assert not list(tmp_path.iterdir())
