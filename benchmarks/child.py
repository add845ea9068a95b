"""The harness's child process: calls the functions that it is sent, each in an empty working folder."""

from __future__ import annotations

import gc
import importlib
import json
import os
import socket
import sys
from itertools import count
from pathlib import Path


def serve(line: socket.socket) -> None:
    scratch = Path.cwd()
    for number, request in zip(count(), line.makefile("rb")):
        function, arguments = json.loads(request)
        module, name = function.split(":")
        # The ranks of one host arrive at the same folder.
        folder = scratch / str(number)
        folder.mkdir(exist_ok=True)
        os.chdir(folder)
        gc.collect()
        result = getattr(importlib.import_module(f"benchmarks.{module}"), name)(**arguments)
        line.sendall(json.dumps(result).encode() + b"\n")


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
