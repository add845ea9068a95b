"""A run that keeps a copy on S3 against one that does not. The server is moto's, on loopback."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from functools import partial
from time import monotonic, perf_counter, sleep
from unittest import mock

import fsspec.config
import torch
from torch import nn

import xltrain as xt
from benchmarks.loops import Classifier
from xltrain.storage.mirror import Mirror

_CHECKPOINTS = 5
_WIDTH = 1024


class _Start(xt.Callback):
    began = 0.0

    def on_epoch_start(self, run: xt.Run) -> None:
        self.began = self.began or perf_counter()


def run(epoch_steps: int, uploads: bool) -> dict[str, float]:
    """The time from the first step until `fit` returns, and the share of it in which something was being sent."""
    start, sending, upload = _Start(), [], Mirror.upload

    def timed_upload(mirror: Mirror, keep: int) -> None:
        began = perf_counter()
        upload(mirror, keep)
        sending.append(perf_counter() - began)

    task = Classifier(nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, 4)))
    batches = [(torch.randn(128, _WIDTH), torch.randint(4, (128,)))] * epoch_steps
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Mirror, "upload", timed_upload))
        remote = None
        if uploads:
            remote = stack.enter_context(_bucket())
        optimizer = partial(torch.optim.SGD, lr=0.01)
        engine = xt.Engine(
            accel="cpu", optimizer=optimizer, max_epochs=_CHECKPOINTS, callbacks=[start], run_dir="run", remote=remote
        )
        result = engine.fit(task, batches)
        seconds = perf_counter() - start.began
    assert not [text for text in result.warnings if "upload" in text], result.warnings
    return {"seconds": seconds, "sending": sum(sending) / seconds}


@contextlib.contextmanager
def _bucket() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    endpoint = f"http://127.0.0.1:{port}"
    environment = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.dict(fsspec.config.conf, s3={"endpoint_url": endpoint}),
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
    ):
        try:
            _make(f"{endpoint}/runs")
            yield "s3://runs/run"
        finally:
            server.kill()


def _make(bucket: str) -> None:
    deadline = monotonic() + 60
    while True:
        try:
            urllib.request.urlopen(urllib.request.Request(bucket, method="PUT"), timeout=60).close()
            return
        except OSError:
            if monotonic() > deadline:
                raise
            sleep(0.1)
