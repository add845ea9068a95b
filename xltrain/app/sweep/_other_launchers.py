"""A job under another launcher than our own, such as submitit: when told to stop, it saves, and then is requeued."""

from __future__ import annotations

import os
import signal
import sys

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from xltrain._utils import stop_signals
from xltrain._utils.console import logger
from xltrain.app.config._job import Job
from xltrain.app.launch import _slurm
from xltrain.app.sweep._attempt import Attempt
from xltrain.errors import ConfigError


def run_to_the_end(config: DictConfig) -> None:
    """The launcher's task function. The result is read from the job's folder."""
    try:
        attempt = Attempt(Job.from_config(config).in_sweep(str(HydraConfig.get().sweep.subdir)))
    except ConfigError as error:
        logger.error(f"The job cannot start: {error}")
        return
    submitits = list(filter(stop_signals.is_handled_by_submitit, stop_signals.TIME_LIMIT_WARNINGS))
    received: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        received.append(number)
        if number in submitits:
            number = signal.SIGTERM
        attempt.send(number)

    with stop_signals.handled(dict.fromkeys(stop_signals.to_handle(), pass_on)):
        try:
            attempt.wait()
        finally:
            status = attempt.finish()
    if received and not submitits:
        signal.raise_signal(received[0])  # It was meant for the launcher too.
    elif received and status == "interrupted":
        _hand_back_to_submitit(received, submitits[0])


def is_from_submitit(error: Exception) -> bool:
    """Told by name, since submitit is optional."""
    return type(error).__module__.startswith("submitit.")


def _hand_back_to_submitit(received: list[int], warning: signal.Signals) -> None:
    """To submitit a job that returns has ended, so one that is to carry on must exit instead."""
    # Requeueing sends SIGTERM to all of the job's processes, the `scontrol` that asks for it included.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    job = {}
    if os.environ.get("SUBMITIT_EXECUTOR") == "slurm":
        job = _slurm.job()
    if int(job.get("Restarts", 0)) > int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        sys.exit("The job has saved, and Slurm has requeued it.")
    running = job.get("JobState") == "RUNNING"
    # Unlike a time limit, a pre-emption does not count against `max_num_timeout`.
    preempted = running and (received[0] == signal.SIGTERM or job.get("PreemptTime", "None") != "None")
    if preempted and _slurm.requeue():
        sys.exit("The job has saved, and is requeued.")
    cancelled = bool(job) and not running and job.get("Reason") != "TimeLimit"
    if cancelled:
        return
    number = received[0]
    if warning in received or job.get("Reason") == "TimeLimit":
        number = warning
    try:
        signal.raise_signal(number)
    except Exception as error:
        # After too many time limits submitit raises from its handler. Let through, that would end the whole sweep.
        if not is_from_submitit(error):
            raise
        logger.error(str(error))
