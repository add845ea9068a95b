"""moto's S3-speaking server on loopback, behind a gate that tests can shut, or have swallow the end of an upload."""

import contextlib
import math
import socket
import socketserver
import subprocess
import sys
import threading
import urllib.request

from tests import ranks

BUCKET = "runs"
SECRET = "dummy-secret-of-the-tests"


class _Gate(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True


class Server:
    """`environment` points s3fs at it. What it holds outlasts an outage."""

    def __init__(self):
        self.is_down = self.cuts_checkpoints = False
        self.has_cut = threading.Event()
        """Set when the server has a part of a checkpoint, and will not get the rest."""
        self.uploading = threading.Event()
        """Set when a checkpoint begins to arrive."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port = listener.getsockname()[1]
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self._port)]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self._gate = _Gate(("127.0.0.1", 0), self._serve)
        threading.Thread(target=self._gate.serve_forever, daemon=True).start()
        self.environment = {
            "FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{self._gate.server_address[1]}",
            "AWS_ACCESS_KEY_ID": "dummy-key",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "2",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def __enter__(self):
        try:
            ranks.wait_for(self._make_bucket, 120)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._gate.shutdown()
        self._gate.server_close()
        self._process.kill()
        self._process.wait()

    def restore(self):
        self.is_down = self.cuts_checkpoints = False
        self.has_cut.clear()

    def _make_bucket(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        request = urllib.request.Request(f"http://127.0.0.1:{self._port}/{BUCKET}", method="PUT")
        with contextlib.suppress(OSError), opener.open(request, timeout=60):
            return True

    def _serve(self, client, *_):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as server:
            threading.Thread(target=self._pass_on, args=(server, client), daemon=True).start()
            self._pass_on(client, server)

    def _pass_on(self, source, target):
        left = math.inf
        with contextlib.suppress(OSError):
            while (piece := source.recv(4096)) and not self.is_down:
                if piece.startswith(b"PUT") and b"/checkpoints/" in piece[:200] and b"copy-source" not in piece.lower():
                    self.uploading.set()
                    left = 6000 if self.cuts_checkpoints else math.inf
                if left > 0:
                    target.sendall(piece)
                else:
                    self.has_cut.set()
                left -= len(piece)
        for each in (source, target):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
