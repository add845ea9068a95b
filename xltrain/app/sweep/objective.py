"""The metric that a sweep ranks its jobs by, and whether lower or higher is better."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from xltrain._utils.console import logger
from xltrain._utils.metric_direction import of_name
from xltrain.app.config.job import Job
from xltrain.app.run.summary import error_line, run_result
from xltrain.app.sweep.job_index import SweepJob
from xltrain.app.sweep.job_process import JobProcess
from xltrain.app.sweep.search_space import ProposedJob, is_grid
from xltrain.errors import ConfigError, XltrainError

_LOSSES = ("val/loss", "best/val/loss")


@dataclass(frozen=True)
class Objective:
    """The metric and its direction. An empty name means that the jobs are not ranked."""

    names: tuple[str, ...]
    """The metric; or for the loss of several validation loaders, each one's. The first that jobs have counts."""
    maximize: bool

    @classmethod
    def of(cls, config: DictConfig, first: ProposedJob, can_run_jobs: bool) -> Objective:
        """The direction comes from `direction`, else the sweeper, else the metric's name, else a trial of the task."""
        name = first.job.config.objective or ""
        if not name and not is_grid(config):
            raise ConfigError("objective=null, but a search needs a metric to go by. Set objective=val/loss, say.")
        direction = first.job.config.direction or _direction_from_sweeper(config)
        if direction not in (None, "minimize", "maximize"):
            raise ConfigError(f"hydra.sweeper.direction={direction}, but it must be minimize or maximize.")
        if direction is None and name:
            direction = of_name(name) or (_direction_from_task(first) if can_run_jobs else None)
            if direction is None:
                raise ConfigError(
                    f"objective={name} does not tell whether lower or higher is better, by its name or by a "
                    "torchmetrics metric. Check the name, and add direction=minimize or direction=maximize."
                )
        return cls(_candidate_names(name, first.job), direction in ("max", "maximize"))

    def with_name(self, name: str, job: Job) -> Objective:
        """The same direction, by another metric."""
        return Objective(_candidate_names(name, job), self.maximize)

    def resolved_for(self, jobs: list[SweepJob]) -> Objective:
        """The same objective with just one name: the first of `names` that these jobs have."""
        if len(self.names) == 1:
            return self
        known = {name for job in jobs if job.status == "completed" for name in job.metrics}
        return replace(self, names=(next((name for name in self.names if name in known), self.name),))

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def direction(self) -> str:
        if self.maximize:
            return "maximize"
        return "minimize"

    def value(self, job: SweepJob) -> float | None:
        """The job's result. A job that did not complete has none, whatever it logged on the way."""
        if job.status != "completed":
            return None
        return job.metrics.get(self.name)

    def missing_metric_message(self, jobs: list[SweepJob]) -> str | None:
        """What to tell the user if jobs have completed and none of them has this metric."""
        names = {name for job in jobs if job.status == "completed" for name in job.metrics}
        if not names or not self.name or self.name in names:
            return None
        own = sorted(name for name in names if not name.startswith("best/"))
        return (
            f"objective={self.name} must be one of the jobs' metrics: {', '.join(own)}. Each may have best/ in front."
        )


class NoResultError(XltrainError):
    """A trial, or a whole search, gave no value for the objective."""


def require_objective_data(jobs: list[Job]) -> None:
    """Refuse an objective of the user's that no job has the data for."""
    name = jobs[0].config.objective or ""
    split = name.removeprefix("best/").partition("/")[0]
    if split in ("val", "test") and not any(split in job.config.dataset for job in jobs):
        raise ConfigError(
            f"objective={name} needs a dataset.{split}, and there is none. Add one, or name a train/ metric; "
            "objective=null ranks nothing."
        )


def _direction_from_task(first: ProposedJob) -> str | None:
    """Start the first job in a scratch folder, where it writes down the direction and ends before its first step."""
    logger.info(f"Asking the task whether a higher {first.job.config.objective} is better.")
    with tempfile.TemporaryDirectory(prefix="xltrain-") as scratch:
        job, answer = Job.from_config(first.config, Path(scratch, "job")), Path(scratch, "direction")
        engine = replace(job.config.engine, remote=None, num_sanity_val_steps=2, limit_test_batches=1)
        config = replace(job.config, engine=engine, tracker={})
        process = JobProcess(replace(job, config=config, is_in_sweep=True, direction_file=answer), quiet=True)
        try:
            process.wait()
        finally:
            status = process.finish()
        if answer.exists():
            return answer.read_text() or None
        if status == "failed":
            logger.error(f"The task could not be asked: {error_line(run_result(job.folder))}")
        return None


def _candidate_names(name: str, job: Job) -> tuple[str, ...]:
    loaders = job.config.dataset.get("val")
    if name in _LOSSES and loaders and "_target_" not in loaders:
        return tuple(f"{name.removesuffix('loss')}{loader}/loss" for loader in loaders)
    return (name,)


def _direction_from_sweeper(config: DictConfig) -> str | None:
    given = OmegaConf.select(config, "hydra.sweeper.direction")
    if OmegaConf.is_list(given):
        if len(given) != 1:
            raise ConfigError(
                f"hydra.sweeper.direction={list(given)}, but a job has one objective. Combine the metrics in the "
                "task's finalize(), and name the result in objective."
            )
        given = given[0]
    # The sweeper's default is an enum, and what a user writes is text.
    if isinstance(given, str):
        return given
    return None
