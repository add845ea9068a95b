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

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SubprocessContext, start_processes

from xltrain._utils import stop_signals
from xltrain.app.config._job import Job
from xltrain.app.launch.rendezvous import LOOPBACK, gloo_on_loopback, hosted_store
from xltrain.app.process import FAILED, INTERRUPTED, REFUSED, print_error, threads_per_process
from xltrain.app.run.summary import mark_failed
from xltrain.storage.records import read_summary

# Seconds that the others get to end by themselves after a rank has failed or was interrupted, and after SIGTERM.
_AFTER_FAILURE, _AFTER_INTERRUPTION, _AFTER_SIGTERM = 3, 60, 10
# A rank that is still starting has no handlers yet.
_STOPPED_EARLY = tuple(-number for number in stop_signals.ALL)


def run_local_ranks(job: Job, command: list[str], processes: int) -> int:
    """Run `command` as each of the ranks, and return the run's exit status."""
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.ERROR)
    before = read_summary(job.folder)
    listener = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
    with hosted_store(listener) as port, _started_ranks(command, processes, port) as ranks:
        ended = _wait_for_ranks([handler.proc for handler in ranks.subprocess_handlers.values()])

    for rank, code in ended.items():
        if code not in (FAILED, REFUSED, *INTERRUPTED, *_STOPPED_EARLY):
            print_error(f"Error: rank {rank} {_describe_exit(code)}, so all ranks were stopped.")
            if job.config.mode == "fit":
                mark_failed(job.folder, f"Rank {rank} {_describe_exit(code)}.")
            return FAILED
    if FAILED in ended.values() and job.config.mode == "fit" and read_summary(job.folder) == before:
        mark_failed(job.folder, f"Rank {next(iter(ended))} failed.")
    # The peers of a rank that refuses or is interrupted may fail for want of it.
    if REFUSED in ended.values():
        return REFUSED
    first = next(iter(ended.values()), 0)
    if first < 0:
        return 128 - first
    return first


def _describe_exit(code: int) -> str:
    if code < 0:
        return f"was killed by {signal.Signals(-code).name}"
    return f"exited with status {code}"


@contextlib.contextmanager
def _started_ranks(command: list[str], processes: int, port: int) -> Iterator[SubprocessContext]:
    """Each rank leads a process group of its own, so a signal reaches it once, from here, however it was sent."""
    # Read first: start_processes installs torch's own handlers, which `stop_signals.handled` would put back.
    handlers = {number: signal.getsignal(number) for number in (*stop_signals.to_handle(), signal.SIGQUIT)}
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
        if number in (signal.SIGHUP, signal.SIGQUIT):
            number = signal.SIGTERM
        for handler in ranks.subprocess_handlers.values():
            handler.proc.send_signal(number)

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
    values = {
        **gloo_on_loopback(),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", threads_per_process(processes)),
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": processes,
        "LOCAL_WORLD_SIZE": processes,
        "GROUP_RANK": 0,
        "GROUP_WORLD_SIZE": 1,
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    return {name: str(value) for name, value in values.items()}


def _wait_for_ranks(processes: list[subprocess.Popen[bytes]]) -> dict[int, int]:
    """Wait for the ranks. Returns the exit codes of those that failed by themselves, in the order that they did."""
    failures: dict[int, int] = {}
    deadline = float("inf")
    while time.monotonic() < deadline:
        codes = [process.poll() for process in processes]
        for rank, code in enumerate(codes):
            if code and rank not in failures:
                failures[rank] = code
                grace = _AFTER_FAILURE
                if code in INTERRUPTED:
                    grace = _AFTER_INTERRUPTION
                deadline = min(deadline, time.monotonic() + grace)
        if None not in codes:
            break
        time.sleep(0.05)
    return failures
