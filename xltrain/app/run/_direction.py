"""What a sweep's job can tell of the objective's direction: a torchmetrics metric shows only once the task runs."""

from __future__ import annotations

from pathlib import Path

import xltrain as xt
from xltrain._utils.metric_direction import of_name
from xltrain.app.config._job import Job


class Direction(xt.Callback):
    """Answers a job that only asks. In any other job, it checks that the sweep was right to go by the name."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def on_epoch_start(self, run: xt.Run) -> None:
        objective = str(self._job.config.objective)
        found, by_name = run.direction(objective.removeprefix("best/")), of_name(objective)
        if self._job.direction_file is not None:
            Path(self._job.direction_file).write_text(found or "")
            raise xt.XltrainError("This job has only looked up the objective's direction.")
        if self._job.config.direction is None and None not in (found, by_name) and found != by_name:
            raise xt.ConfigError(
                f"objective={objective} has a name that is {by_name}imized, but its metric's higher_is_better says "
                f"otherwise. Add direction={found}imize."
            )

    def on_eval_end(self, run: xt.Run, metrics: dict[str, float]) -> None:
        self.on_epoch_start(run)  # For a job that has no sanity validation, or no epochs.
