"""Runs contenders in turn, each in a child process on a terminal of its own, and collects what they measure."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import pty
import select
import socket
import struct
import subprocess
import sys
import tempfile
import termios
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
_LONGEST_RUN_SECONDS = 900


class Failed(Exception):
    """A child process gave no result. The text ends with the last that it printed."""


@dataclass(frozen=True)
class Host:
    """A kind of child process. Contenders with equal hosts share one, unless it is `fresh` for each run."""

    name: str = ""
    python: str = sys.executable
    environment: tuple[tuple[str, str], ...] = ()
    processes: int = 1
    fresh: bool = False


@dataclass(frozen=True)
class Contender:
    """`function` is `module:name` in this package. It returns a dict of figures, with at least "seconds"."""

    name: str
    function: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    host: Host = field(default_factory=Host)
    warm_up: Mapping[str, Any] | None = None
    """The arguments that differ in an untimed first run, which pays for lazy imports. None: there is no such run."""


@dataclass(frozen=True)
class Runs:
    """All that one contender measured."""

    name: str
    results: list[dict[str, float]]

    def values(self, figure: str = "seconds") -> list[float]:
        return [result[figure] for result in self.results]

    def median(self, figure: str = "seconds") -> float:
        return median(self.values(figure))


def race(contenders: Sequence[Contender], repeats: int) -> list[Runs]:
    """Run all, `repeats` times over. Each round starts one contender later, so that none always follows another."""
    runs = [Runs(contender.name, []) for contender in contenders]
    with contextlib.ExitStack() as stack:
        shared = {
            host: stack.enter_context(contextlib.closing(_Children(host)))
            for host in dict.fromkeys(contender.host for contender in contenders if not contender.host.fresh)
        }
        for contender in contenders:
            if contender.warm_up is not None:
                shared[contender.host].call(contender, **contender.warm_up)
        for repeat in range(repeats):
            for place in range(len(contenders)):
                index = (place + repeat) % len(contenders)
                contender = contenders[index]
                if contender.host.fresh:
                    with contextlib.closing(_Children(contender.host)) as children:
                        runs[index].results.append(children.call(contender))
                else:
                    runs[index].results.append(shared[contender.host].call(contender))
    return runs


class _Children:
    """A host's processes. They print to a pseudo-terminal, so that progress bars cost what they cost a user."""

    def __init__(self, host: Host) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="xltrain-bench-")
        self._printed: deque[bytes] = deque(maxlen=200)
        self._screen, terminal = pty.openpty()
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
        self._reader = threading.Thread(target=self._read_screen, daemon=True)
        self._reader.start()
        port = _free_port()
        self._members = [self._start(host, rank, port, terminal) for rank in range(host.processes)]
        os.close(terminal)

    def call(self, contender: Contender, **changes: Any) -> dict[str, float]:
        """Rank 0's result, once all ranks have answered."""
        request = json.dumps([contender.function, {**contender.arguments, **changes}])
        replies: dict[socket.socket, Any] = {line: None for _, line in self._members}
        with contextlib.suppress(ConnectionError):
            for line in replies:
                line.sendall(request.encode() + b"\n")
            while waiting := [line for line, reply in replies.items() if reply is None]:
                ready = select.select(waiting, [], [], _LONGEST_RUN_SECONDS)[0]
                if not ready or not (reply := ready[0].makefile("rb").readline()):
                    break
                replies[ready[0]] = json.loads(reply)
        if None in replies.values():
            self._reader.join(2)
            printed = b"".join(self._printed).decode(errors="replace").replace("\r\n", "\n")
            raise Failed(f"{contender.name} gave no result, after printing:\n{printed[-4000:]}")
        return next(iter(replies.values()))

    def close(self) -> None:
        for _, line in self._members:
            line.close()
        for process, _ in self._members:
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        self._reader.join(2)
        os.close(self._screen)
        self._scratch.cleanup()

    def _start(self, host: Host, rank: int, port: int, terminal: int) -> tuple[subprocess.Popen[bytes], socket.socket]:
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", **dict(host.environment)}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        if host.processes > 1:
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": host.processes, "LOCAL_WORLD_SIZE": host.processes}
            environment |= {key: str(value) for key, value in place.items()}
            environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [host.python, "-m", "benchmarks.child", str(theirs.fileno())],
                cwd=self._scratch.name,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=terminal,
                stderr=terminal,
                pass_fds=[theirs.fileno()],
            )
        return process, ours

    def _read_screen(self) -> None:
        with contextlib.suppress(OSError):
            while chunk := os.read(self._screen, 65536):
                self._printed.append(chunk)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
