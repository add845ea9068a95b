"""A progress bar on a terminal; plain lines anywhere else."""

from __future__ import annotations

import contextlib
import shutil
import sys
from time import monotonic

from xltrain import _durations
from xltrain._console import CLEAR_LINE, counted, logger
from xltrain.engine._session import Builtin, session_of
from xltrain.epochs import Length, Steps
from xltrain.hooks import Run

_BAR_SECONDS = 0.1
_LINE_SECONDS = 30.0
_BAR_WIDTH = 20
_SHOWN_METRICS = 6


def _figures(metrics: dict[str, float], prefix: str) -> str:
    names = [
        name for name in metrics if name.startswith(prefix) and not name.endswith("/grad_norm") and "/lr" not in name
    ]
    return "".join(f"  {name} {metrics[name]:.4g}" for name in names[:_SHOWN_METRICS])


class Progress(Builtin):
    """Shows the epoch in progress, with its total and the time left once they are known."""

    def __init__(self) -> None:
        self._due = float("inf")
        self._terminal = False
        self._began = 0.0, 0
        self._validated: dict[str, float] = {}

    def on_start(self, run: Run) -> None:
        if run.stage == "train":
            self._terminal = sys.stdout.isatty()
            self.on_epoch_start(run)

    def on_epoch_start(self, run: Run) -> None:
        self._began = monotonic(), run.step
        self._due = float("inf") if run.rank else self._began[0] + (0 if self._terminal else _LINE_SECONDS)

    def on_step_end(self, run: Run) -> None:
        if monotonic() >= self._due:
            self._due = monotonic() + (_BAR_SECONDS if self._terminal else _LINE_SECONDS)
            self._show(self._status(run))

    def on_eval_end(self, run: Run, metrics: dict[str, float]) -> None:
        if run.stage != "val" or run.rank:
            return
        epoch = session_of(run).training.controller.current
        if epoch is not None and epoch.ended_by is not None:
            self._validated = metrics  # The epoch's own line follows.
        else:
            logger.info(f"step {run.step:,}:{_figures(metrics, '')}")

    def on_epoch_end(self, run: Run, ended_by: str) -> None:
        if run.rank:
            return
        session = session_of(run)
        epoch = session.training.controller.latest
        took = _durations.show(monotonic() - self._began[0])
        figures, self._validated = _figures(session.metrics, "train/") + _figures(self._validated, ""), {}
        title = self._title(run, run.epoch + (ended_by == "stopped"))
        logger.info(f"{title}: {counted(epoch.steps, 'step')} in {took} ({ended_by}){figures}")

    def on_end(self, run: Run, error: BaseException | None) -> None:
        if self._terminal and run.stage == "train" and not run.rank:
            self._show("")

    def _title(self, run: Run, number: int) -> str:
        most = session_of(run).settings.max_epochs
        return f"epoch {number}" + (f"/{most}" if most is not None else "")

    def _status(self, run: Run) -> str:
        session = session_of(run)
        controller, feed = session.training.controller, session.training.feed
        done, policy = controller.latest.steps, controller.policy
        guess = feed.extent if isinstance(policy, Length) else feed.length.last_pass or feed.extent
        total = policy.steps if isinstance(policy, Steps) else guess.steps if guess else None
        rate = (run.step - self._began[1]) / max(monotonic() - self._began[0], 1e-9)
        place = counted(done, "step")
        if total and done <= total:
            filled = _BAR_WIDTH * done // total
            bar = f"[{'#' * filled}{'.' * (_BAR_WIDTH - filled)}] " if self._terminal else ""
            place = f"{bar}{done:,}/{total:,}, {_durations.show((total - done) / rate)} left"
        return f"{self._title(run, run.epoch + 1)}: {place}, {rate:,.1f} steps/s{_figures(session.metrics, 'train/')}"

    def _show(self, line: str) -> None:
        if not self._terminal:
            logger.info(line)
            return
        with contextlib.suppress(OSError):
            sys.stdout.write(CLEAR_LINE + line[: shutil.get_terminal_size().columns - 1])
            sys.stdout.flush()
