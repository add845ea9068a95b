"""Starts the contenders' processes, gives them their turns, and ends them."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import pty
import select
import signal
import socket
import struct
import subprocess
import tempfile
import termios
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.contenders import Contender, Figures, Host

ROOT = Path(__file__).resolve().parent.parent
_LONGEST_TURN_SECONDS = 900


class Failed(Exception):
    """A contender gave no result. The text ends with the last that was printed."""


class Screen:
    """A pseudo-terminal to print to, so that progress bars cost what they cost a user."""

    def __init__(self) -> None:
        self._printed: deque[bytes] = deque(maxlen=200)
        self._screen, self.terminal = pty.openpty()
        fcntl.ioctl(self.terminal, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def last_printed(self) -> str:
        self._reader.join(1)  # A dying process may still be printing its traceback.
        return b"".join(list(self._printed)).decode(errors="replace").replace("\r\n", "\n")[-4000:]

    def close(self) -> None:
        os.close(self.terminal)
        self._reader.join(2)
        os.close(self._screen)

    def _read(self) -> None:
        with contextlib.suppress(OSError):
            while chunk := os.read(self._screen, 65536):
                self._printed.append(chunk)


class Player:
    """A contender whose processes are running, with a line to each rank."""

    def __init__(self, contender: Contender, screen: Screen) -> None:
        self.contender = contender
        self.lines: list[socket.socket] = []
        self._screen = screen

    def turn(self) -> Figures:
        with contextlib.suppress(ConnectionError):  # `report` says what happened.
            for line in self.lines:
                line.sendall(b".")
        return self.report()

    def report(self) -> Figures:
        """Rank 0's figures, once all ranks have ended their turn."""
        replies: dict[socket.socket, Figures] = {}
        with contextlib.suppress(ConnectionError, EOFError):
            while len(replies) < len(self.lines):
                line, reply = _next_reply([line for line in self.lines if line not in replies])
                replies[line] = reply
            return replies[self.lines[0]]
        raise Failed(f"{self.contender.name} gave no result. The last output:\n{self._screen.last_printed()}")


def _next_reply(lines: list[socket.socket]) -> tuple[socket.socket, Figures]:
    for line in select.select(lines, [], [], _LONGEST_TURN_SECONDS)[0]:
        with line.makefile("rb") as file:
            reply = file.readline()
        if reply:
            return line, json.loads(reply)
    raise EOFError


@contextlib.contextmanager
def started(contenders: Sequence[Contender]) -> Iterator[list[Player]]:
    """The contenders, each busy with its first turn."""
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="xltrain-bench-", ignore_cleanup_errors=True))
        screen = stack.enter_context(contextlib.closing(Screen()))
        players = [Player(contender, screen) for contender in contenders]
        for host in dict.fromkeys(contender.host for contender in contenders):
            guests = [player for player in players if player.contender.host == host]
            stack.enter_context(_hosted(host, guests, scratch, screen))
        yield players


@contextlib.contextmanager
def _hosted(host: Host, players: list[Player], scratch: str, screen: Screen) -> Iterator[None]:
    seats = [seat for player in players for seat in _seats(player, tempfile.mkdtemp(dir=scratch))]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", **dict(host.environment)}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    process = subprocess.Popen(
        [host.python, "-m", "benchmarks.child", json.dumps(seats)],
        cwd=scratch,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=screen.terminal,
        stderr=screen.terminal,
        pass_fds=[seat["line"] for seat in seats],
        start_new_session=True,
    )
    try:
        for seat in seats:
            os.close(seat["line"])
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        for player in players:
            for line in player.lines:
                line.close()


def _seats(player: Player, folder: str) -> Iterator[dict[str, Any]]:
    """Open a line for each rank, and yield what `child` must know of that rank."""
    contender, port = player.contender, _free_port()
    work = {name: getattr(contender, name) for name in ("function", "arguments", "steps", "warm_up_steps")}
    for rank in range(contender.processes):
        ours, theirs = socket.socketpair()
        player.lines.append(ours)
        environment = _as_under_torchrun(rank, contender.processes, port)
        yield {**work, "folder": folder, "rank": rank, "line": theirs.detach(), "environment": environment}


def _as_under_torchrun(rank: int, processes: int, port: int) -> dict[str, str]:
    if processes == 1:
        return {}
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": processes}
    return {key: str(value) for key, value in {**place, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}.items()}


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
