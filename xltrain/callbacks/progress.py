"""The `Progress` callback: a progress bar on a terminal or in a notebook, and plain lines anywhere else."""

from __future__ import annotations

import contextlib
import math
import shutil
import sys
from collections.abc import Mapping
from time import monotonic

from xltrain._utils.console import CLEAR_LINE, counted, in_notebook, logger, show_in_notebook
from xltrain.hooks import Callback, Run
from xltrain.settings import format_duration

_BAR_SECONDS = 0.1
_LINE_SECONDS = 30.0
_BAR_WIDTH = 20
_NOTEBOOK_COLUMNS = 120
_SHOWN_METRICS = 6
_MAX_METRICS = 16


class Progress(Callback):
    """Shows the epoch in progress, with its total and the time left once they are known."""

    def __init__(self) -> None:
        self._next_update = math.inf
        self._has_bar = False
        self._in_epoch = False
        self._epoch_start = 0.0, 0
        """The time and the step at which the epoch began."""
        self._validated: dict[str, float] = {}

    def on_start(self, run: Run) -> None:
        if run.stage == "train":
            self._has_bar = sys.stdout.isatty() or in_notebook()
            self.on_epoch_start(run)

    def on_epoch_start(self, run: Run) -> None:
        self._in_epoch, self._epoch_start = True, (monotonic(), run.step)
        if run.rank:
            self._next_update = math.inf
        elif self._has_bar:
            self._next_update = monotonic()
        else:
            self._next_update = monotonic() + _LINE_SECONDS

    def on_step_end(self, run: Run) -> None:
        if monotonic() >= self._next_update:
            self._next_update = monotonic() + (_BAR_SECONDS if self._has_bar else _LINE_SECONDS)
            self._show(self._status(run))

    def on_eval_end(self, run: Run, metrics: dict[str, float]) -> None:
        if run.stage != "val" or run.rank:
            return
        if self._in_epoch and run.epoch_progress().ended_by is not None:
            self._validated = metrics  # The epoch's own line follows.
        else:
            logger.info(f"step {run.step:,}:{_format_metrics(metrics, '')}")

    def on_epoch_end(self, run: Run, ended_by: str) -> None:
        self._in_epoch = False
        if run.rank:
            return
        epoch = run.epoch_progress()
        took = format_duration(monotonic() - self._epoch_start[0])
        shown, self._validated = _format_metrics(run.metrics, "train/") + _format_metrics(self._validated, ""), {}
        title = self._title(run, run.epoch + (ended_by == "stopped"))
        logger.info(f"{title}: {counted(epoch.steps, 'step')} in {took} ({ended_by}){shown}")

    def on_end(self, run: Run, error: BaseException | None) -> None:
        if self._has_bar and run.stage == "train" and not run.rank:
            self._show("")

    def _title(self, run: Run, number: int) -> str:
        if run.max_epochs is None:
            return f"epoch {number}"
        return f"epoch {number}/{run.max_epochs}"

    def _status(self, run: Run) -> str:
        epoch = run.epoch_progress()
        done, total = epoch.steps, epoch.expected_steps
        speed = (run.step - self._epoch_start[1]) / max(monotonic() - self._epoch_start[0], 1e-9)
        position = counted(done, "step")
        if total and done <= total:
            filled = _BAR_WIDTH * done // total
            bar = f"[{'#' * filled}{'.' * (_BAR_WIDTH - filled)}] " if self._has_bar else ""
            position = f"{bar}{done:,}/{total:,}, {format_duration((total - done) / speed)} left"
        shown = _format_metrics(run.metrics, "train/")
        return f"{self._title(run, run.epoch + 1)}: {position}, {speed:,.1f} steps/s{shown}"

    def _show(self, line: str) -> None:
        if not self._has_bar:
            logger.info(line)
            return
        with contextlib.suppress(OSError):
            if in_notebook():
                show_in_notebook(line[:_NOTEBOOK_COLUMNS])
            else:
                sys.stdout.write(CLEAR_LINE + line[: shutil.get_terminal_size().columns - 1])
                sys.stdout.flush()


def _format_metrics(metrics: Mapping[str, float], prefix: str) -> str:
    """The metrics under `prefix` that fit on a line. Losses have priority; learning rates and norms are left out."""
    norms = "/grad_norm", "/grad_norm_max"
    names = [name for name in metrics if name.startswith(prefix) and not name.endswith(norms) and "/lr" not in name]
    # Each loader's first metric comes before any loader's second.
    firsts = {name.rpartition("/")[0]: name for name in reversed(names)}
    chosen = set(firsts.values()) | {name for name in names if name.endswith("/loss")}
    chosen.update([name for name in names if name not in chosen][: max(_SHOWN_METRICS - len(chosen), 0)])
    if len(chosen) > _MAX_METRICS:
        chosen = set([name for name in names if name in chosen][:_MAX_METRICS])
    shown = "".join(f"  {name} {metrics[name]:.4g}" for name in names if name in chosen)
    if len(chosen) < len(names):
        shown += f"  (and {len(names) - len(chosen)} more)"
    return shown
