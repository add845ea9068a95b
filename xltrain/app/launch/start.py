"""Starts a checked `Job`: in this process, on local ranks launched from it, or in a child process.

This is where the command line first imports torch.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from xltrain._utils import redaction, stop_signals
from xltrain.app.config.job import Job
from xltrain.app.config.run_lookup import fresh_if_remote_differs, with_checkpoint_chosen
from xltrain.app.config.schema import FINDERS
from xltrain.app.launch.find_batch_size import find_batch_size
from xltrain.app.launch.local_ranks import run_local_ranks
from xltrain.app.launch.rendezvous import env_rank, is_launched
from xltrain.app.launch.slurm import warn_of_idle_devices
from xltrain.app.process import exit_status, gc_paused, print_error
from xltrain.app.run.summary import mark_failed
from xltrain.errors import Interrupted
from xltrain.storage.records import read_summary
from xltrain.storage.run_folder import holds_lock, lock


@dataclass(frozen=True)
class ChildArguments:
    """What `child_command` pickles for `child.py`."""

    job: Job
    parent_pid: int
    parent_holds_lock: bool
    secrets: dict[str, str]


def start_job(job: Job, report: Callable[[str], None] = print_error) -> int:
    """Run `job` to its end, and return the exit status. An error is passed to `report` as text."""
    return exit_status(lambda: _run(job), report)


@contextlib.contextmanager
def child_command(job: Job) -> Iterator[list[str]]:
    """The command that runs `job` in a child process, which exits when this one does. Valid inside the `with`."""
    with tempfile.TemporaryDirectory(prefix="xltrain-") as scratch:
        file = Path(scratch, "arguments")
        arguments = ChildArguments(job, os.getpid(), holds_lock(job.folder), redaction.registered_secrets())
        file.write_bytes(pickle.dumps(arguments))
        yield [sys.executable, "-m", "xltrain.app.launch.child", str(file)]


def _run(job: Job) -> int:
    with contextlib.ExitStack() as stack:
        stack.enter_context(raising_on_signals())
        if job.config.mode == "find_batch_size" and job.trial_folder is None:
            return find_batch_size(job, child_command)
        if env_rank() == 0 and job.config.mode not in ("check", *FINDERS):
            stack.enter_context(lock(job.folder))
            stack.enter_context(_recording_failure(job.folder))
            job = fresh_if_remote_differs(with_checkpoint_chosen(job))
        with gc_paused():
            from xltrain.app.run.build import build_accelerator
            from xltrain.app.run.modes import run_check, run_engine_mode, run_export
        if job.config.mode == "check":
            return run_check(job)
        if job.config.mode == "export":
            return run_export(job, env_rank())

        with gc_paused():
            accel = build_accelerator(job.config.accel)
        if accel.processes > 1 and not is_launched():
            accel.before_launch()
            return run_local_ranks(job, stack.enter_context(child_command(job)), accel.processes)
        if env_rank() == 0:
            warn_of_idle_devices(accel.processes)
        if job.doctor_paths:
            from xltrain.app.run.device_checks import run_device_checks

            return run_device_checks(job, accel, env_rank())
        if job.trial_folder is not None:
            from xltrain.app.run.batch_size_trial import try_batch_size

            return try_batch_size(job, accel, env_rank(), job.trial_folder)
        if job.config.mode == "find_lr":
            from xltrain.app.run.find_lr import find_lr

            return find_lr(job, accel, env_rank())
        run_engine_mode(job, accel, env_rank())
        return 0


@contextlib.contextmanager
def _recording_failure(folder: Path) -> Iterator[None]:
    """Record an exception in `summary.json`, unless the engine or an earlier run has written one, which says more."""
    try:
        yield
    except Exception as error:
        if read_summary(folder) is None:
            mark_failed(folder, f"{type(error).__name__}: {error}")
        raise


def raising_on_signals() -> contextlib.AbstractContextManager[None]:
    """Make the other stop signals raise, as Ctrl-C does. While the engine trains, its own handlers take over."""
    owner = os.getpid()

    def interrupt(number: int, frame: object) -> None:
        if os.getpid() != owner:
            os._exit(128 + number)  # A forked process inherits the handler.
        raise Interrupted(number)

    return stop_signals.handled({number: interrupt for number in stop_signals.to_handle() if number != signal.SIGINT})
