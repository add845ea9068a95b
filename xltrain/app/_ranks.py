"""Starts a job's local ranks with torchrun's process launcher, and sees them all to their end."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SubprocessContext, start_processes

from xltrain import _stop_signals
from xltrain._folder import read_summary
from xltrain.app._job import Job
from xltrain.app._outcome import FAILED, INTERRUPTED, REFUSED, complain, mark_failed
from xltrain.app._startup import threads_each

_LOOPBACK = "127.0.0.1"
# Seconds that the others get to end by themselves after a rank has failed or was interrupted, and after SIGTERM.
_AFTER_FAILURE, _AFTER_INTERRUPTION, _AFTER_SIGTERM = 3, 60, 10


def launch(job: Job, command: list[str], processes: int) -> int:
    """Run `command` as each of the ranks, and return the run's exit status."""
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.ERROR)
    before = read_summary(job.folder)
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server((_LOOPBACK, 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    store = dist.TCPStore(_LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    with _started(command, processes, store.port) as ranks:
        ended = _first_failures([handler.proc for handler in ranks.subprocess_handlers.values()])

    for rank, code in ended.items():
        if code not in (FAILED, REFUSED, *INTERRUPTED, -signal.SIGINT, -signal.SIGTERM):
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            complain(f"Error: rank {rank} {how}, so all ranks were stopped.")
            if job.config.mode == "fit":
                mark_failed(job.folder, f"Rank {rank} {how}.")
            return FAILED
    statuses = [code if code > 0 else 128 - code for code in ended.values()]
    if FAILED in statuses and job.config.mode == "fit" and read_summary(job.folder) == before:
        mark_failed(job.folder, f"Rank {next(iter(ended))} failed.")
    # The peers of a rank that refuses or is interrupted may fail for want of it.
    return REFUSED if REFUSED in statuses else next(iter(statuses), 0)


@contextlib.contextmanager
def _started(command: list[str], processes: int, port: int) -> Iterator[SubprocessContext]:
    """Each rank leads a process group of its own, so a signal reaches it once, from here, however it was sent."""
    # Read first: start_processes installs torch's own handlers, which `_stop_signals.handled` would put back.
    handlers = {number: signal.getsignal(number) for number in (*_stop_signals.heeded(), signal.SIGQUIT)}
    ranks = cast(
        SubprocessContext,
        start_processes(
            name="xltrain",
            entrypoint=command[0],
            args=dict.fromkeys(range(processes), tuple(command[1:])),
            envs={rank: _environment(rank, processes, port) for rank in range(processes)},
            logs_specs=DefaultLogsSpecs(log_dir=str(Path(command[-1]).parent)),
        ),
    )

    def forward(number: int, frame: object) -> None:
        for handler in ranks.subprocess_handlers.values():
            handler.proc.send_signal(signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)

    try:
        for number in handlers:
            signal.signal(number, forward)
        yield ranks
    finally:
        ranks.close(signal.SIGTERM, timeout=_AFTER_SIGTERM)
        for leader in ranks.pids().values():
            with contextlib.suppress(OSError):
                os.killpg(leader, signal.SIGKILL)  # The loader workers of a rank that died.
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _environment(rank: int, processes: int, port: int) -> dict[str, str]:
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
    defaults = {"OMP_NUM_THREADS": threads_each(processes), "GLOO_SOCKET_IFNAME": loopback}
    values = {
        **{name: value for name, value in defaults.items() if value and name not in os.environ},
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": processes,
        "LOCAL_WORLD_SIZE": processes,
        "GROUP_RANK": 0,
        "GROUP_WORLD_SIZE": 1,
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    return {name: str(value) for name, value in values.items()}


def _first_failures(processes: list[subprocess.Popen[bytes]]) -> dict[int, int]:
    """Wait for the ranks. Returns the exit codes of those that failed by themselves, in the order that they did."""
    failures: dict[int, int] = {}
    deadline = float("inf")
    while time.monotonic() < deadline:
        codes = [process.poll() for process in processes]
        for rank, code in enumerate(codes):
            if code and rank not in failures:
                failures[rank] = code
                grace = _AFTER_INTERRUPTION if code in INTERRUPTED else _AFTER_FAILURE
                deadline = min(deadline, time.monotonic() + grace)
        if None not in codes:
            break
        time.sleep(0.05)
    return failures
