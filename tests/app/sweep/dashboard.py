"""A real TensorBoard server on loopback, and what its HParams tab is sent."""

import contextlib
import json
import re
import subprocess
import sys
import time
import urllib.request

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def serving(logdir, log_file):
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", logdir, "--host", "127.0.0.1", "--port", "0"]
    with open(log_file, "w") as log, subprocess.Popen([*command, "--load_fast", "false"], stderr=log) as server:
        try:
            yield eventually(lambda: re.search(r"http://127\.0\.0\.1:\d+", log_file.read_text()))[0]
        finally:
            server.kill()


def eventually(look, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


def hparams_rows(url):
    """For each row: its settings, its metrics and the status of its sessions."""
    statuses = ["STATUS_UNKNOWN", "STATUS_SUCCESS", "STATUS_FAILURE", "STATUS_RUNNING"]
    query = json.dumps({"allowedStatuses": statuses, "sliceSize": 100}).encode()
    request = urllib.request.Request(f"{url}/data/plugin/hparams/session_groups", query, {"Content-Type": "text/plain"})
    with _DIRECT.open(request, timeout=30) as answer:
        groups = json.load(answer).get("sessionGroups", [])
    return {
        group["name"]: (
            group["hparams"],
            {each["name"]["tag"]: each["value"] for each in group["metricValues"]},
            [session["status"] for session in group["sessions"]],
        )
        for group in groups
    }
