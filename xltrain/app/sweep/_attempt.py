"""One try at a job, in a child process, so that even a hard crash costs that job alone."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping
from typing import Any

from xltrain._utils import stop_signals
from xltrain.app.config._job import Job
from xltrain.app.launch import _start
from xltrain.app.process import INTERRUPTED
from xltrain.app.run import _hparams, _summary
from xltrain.storage.files import write_json
from xltrain.storage.records import read_summary
from xltrain.storage.run_folder import RunFolder, lock

_STOPPED = (*INTERRUPTED, *(-number for number in stop_signals.ALL))


class Attempt:
    """Starts the job at once, from its newest checkpoint if it has one. Call `finish` to let go of it."""

    def __init__(self, job: Job, env: Mapping[str, str] | None = None, quiet: bool = False) -> None:
        self.job = job
        with contextlib.ExitStack() as stack:
            stack.enter_context(lock(job.folder))
            files = RunFolder(job.folder)
            # How the last attempt ended must not be taken for how this one did.
            files.job_result.unlink(missing_ok=True)
            files.summary.unlink(missing_ok=True)
            _hparams.withdraw(job.folder)
            streams: dict[str, Any] = {}
            if quiet:
                output = stack.enter_context(open(files.job_output, "ab"))
                streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            command = stack.enter_context(_start.command(_resuming(job)))
            self._process = subprocess.Popen(
                command,
                env={**os.environ, **(env or {})},
                # A terminal's Ctrl-C would otherwise arrive twice, directly and passed on, which means "don't save".
                start_new_session=True,
                **streams,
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
        summary = read_summary(folder) or {}
        said = summary.get("status")
        # User code can call os._exit(0), so a job that trains or tests must also have said that it is done.
        if code == 0 and (said == "completed" or self.job.config.mode not in ("fit", "validate", "test")):
            write_json(RunFolder(folder).job_result, {**summary, "status": "completed"})
            return "completed"
        if code in _STOPPED and said != "failed":
            return "interrupted"
        if said != "failed":
            _summary.mark_failed(folder, _describe(code))
        _hparams.write(self.job)
        return "failed"


def _resuming(job: Job) -> Job:
    if job.config.mode == "fit" and RunFolder(job.folder).has_checkpoint():
        return job.resuming()
    return job


def _describe(code: int) -> str:
    if code == -signal.SIGKILL:
        return "The job's process was killed by SIGKILL, which often means that memory ran out."
    if code < 0:
        return f"The job's process was killed by signal {-code} ({signal.strsignal(-code)})."
    return f"The job's process exited with status {code} before the run was over."
