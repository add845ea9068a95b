"""One try at a job, in a child process, so that even a hard crash costs that job alone."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping

from omegaconf import DictConfig

from xltrain import _folder, _stop_signals
from xltrain._console import logger
from xltrain.app import _hparams, _launch
from xltrain.app._job import Job
from xltrain.app._outcome import INTERRUPTED, mark_failed
from xltrain.app.sweep import _signals
from xltrain.app.sweep._ledger import RESULT
from xltrain.errors import ConfigError

OUTPUT = "output.log"
_STOPPED = (*INTERRUPTED, *(-number for number in _stop_signals.ALL))


class Attempt:
    """Starts the job at once, from its newest checkpoint if it has one. Call `finish` to let go of it."""

    def __init__(self, job: Job, env: Mapping[str, str] | None = None, quiet: bool = False) -> None:
        self.job = job
        with contextlib.ExitStack() as stack:
            stack.enter_context(_folder.lock(job.folder))
            # How the last attempt ended must not be taken for how this one did.
            for name in (RESULT, "summary.json"):
                (job.folder / name).unlink(missing_ok=True)
            _hparams.withdraw(job.folder)
            output = stack.enter_context(open(job.folder / OUTPUT, "ab")) if quiet else None
            command = stack.enter_context(_launch.command(_resuming(job)))
            self._process = subprocess.Popen(
                command,
                env={**os.environ, **(env or {})},
                stdin=subprocess.DEVNULL if quiet else None,
                stdout=output,
                stderr=output,
                # A terminal's Ctrl-C would otherwise arrive twice, directly and passed on, which means "don't save".
                start_new_session=True,
            )
            self._resources = stack.pop_all()

    def send(self, number: int) -> None:
        self._process.send_signal(number)

    def is_over(self) -> bool:
        return self._process.poll() is not None

    def wait(self) -> None:
        self._process.wait()

    def finish(self) -> str:
        """Stop the job if it still runs, record what it could not record itself, and return its status."""
        with self._resources:
            self.send(signal.SIGTERM)
            code = self._process.wait()
            # After a hard crash the job's workers and ranks may live on, holding its GPU.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            return self._record(code)

    def _record(self, code: int) -> str:
        folder = self.job.folder
        summary = _folder.read_summary(folder) or {}
        said = summary.get("status")
        # User code can call os._exit(0), so a job that trains or tests must also have said that it is done.
        if code == 0 and (said == "completed" or self.job.config.mode not in ("fit", "test")):
            _folder.write_summary(folder, {**summary, "status": "completed"}, RESULT)
            return "completed"
        if code in _STOPPED and said != "failed":
            return "interrupted"
        if said != "failed":
            mark_failed(folder, _describe(code))
        _hparams.write(self.job, _folder.read_summary(folder) or {})
        return "failed"


def run_to_the_end(config: DictConfig) -> None:
    """The task function for other launchers than our own. The result is read from the job's folder."""
    try:
        attempt = Attempt(Job.from_config(config))
    except ConfigError as error:
        logger.error(f"The job cannot start: {error}")
        return
    received: list[int] = []

    def pass_on(number: int) -> None:
        received.append(number)
        attempt.send(number)

    try:
        with _signals.handled(pass_on):
            attempt.wait()
    except Exception as error:
        # At the time limit submitit raises from its signal handler. Let through, that would end the whole sweep.
        if not is_from_submitit(error):
            raise
        logger.error(str(error))
    finally:
        # When submitit requeues the job it exits, and the job saves here.
        attempt.finish()
    if received:
        signal.raise_signal(received[0])  # It was meant for the launcher too.


def is_from_submitit(error: Exception) -> bool:
    """Told by name, since submitit is optional."""
    return type(error).__module__.startswith("submitit.")


def _resuming(job: Job) -> Job:
    has_checkpoint = any((job.folder / "checkpoints").glob("*.pt"))
    return job.resuming() if job.config.mode == "fit" and has_checkpoint else job


def _describe(code: int) -> str:
    if code == -signal.SIGKILL:
        return "The job's process was killed by SIGKILL, which often means that memory ran out."
    if code < 0:
        return f"The job's process was killed by signal {-code} ({signal.strsignal(-code)})."
    return f"The job's process exited with status {code} before the run was over."
