"""Saves a run's config, once the run has shown that it works."""

from __future__ import annotations

import textwrap

import xltrain as xt
from xltrain.app.config import _record
from xltrain.app.config._job import Job
from xltrain.storage.run_folder import RunFolder


class Recorder(xt.Callback):
    """Waits until the engine has accepted the config, so that a refused override leaves the run as it was.

    A resumed run must also have made a step or ended well, as a wrong path shows only when the data is read.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._due = False
        self.started = False

    def on_start(self, run: xt.Run) -> None:
        # A try-out in a real run's folder leaves that run's record alone.
        trying = self._job.config.engine.get("fast_dev_run") and RunFolder(self._job.folder).checkpoints.path.exists()
        if run.rank or self.started or trying:
            return
        self.started = True
        if self._job.config.mode == "fit":
            self._due = True
            if not run.step:
                self._write()
            # Indented, it is a code block, in which nothing is read as Markdown or HTML.
            run.writer.add_text("config", textwrap.indent(_record.as_yaml(self._job), "    "), run.step)

    def on_step_end(self, run: xt.Run) -> None:
        self._write()

    def on_end(self, run: xt.Run, error: BaseException | None) -> None:
        if not isinstance(error, Exception):
            self._write()

    def _write(self) -> None:
        if self._due:
            self._due = False
            _record.write(self._job, continues=self._job.config.resume is not None)
