"""The metric that a sweep ranks its jobs by."""

from __future__ import annotations

from dataclasses import dataclass

from omegaconf import DictConfig, OmegaConf

from xltrain._direction import higher_is_better
from xltrain.app.config._job import Job
from xltrain.app.sweep._ledger import Entry
from xltrain.app.sweep._space import is_grid
from xltrain.errors import ConfigError, XltrainError


class NoResultError(XltrainError):
    """A trial, or a whole search, gave no value for the objective."""


@dataclass(frozen=True)
class Objective:
    name: str
    maximize: bool

    @classmethod
    def of(cls, config: DictConfig, job: Job) -> Objective:
        """The direction is `direction`, else one that the user gave the sweeper, else what the name suggests."""
        name = _with_first_loader(job.config.objective or "", job)
        if not name and not is_grid(config):
            raise ConfigError("objective=null, but a search needs a metric to go by. Set objective=val/loss, say.")
        sweepers = _sweepers_direction(config)
        direction = job.config.direction or sweepers
        if direction is None:
            return cls(name, higher_is_better(name))
        if direction not in ("minimize", "maximize"):
            raise ConfigError(f"hydra.sweeper.direction={direction}, but it must be minimize or maximize.")
        return cls(name, direction == "maximize")

    def named(self, name: str, job: Job) -> Objective:
        """The same direction, by another metric."""
        return Objective(_with_first_loader(name, job), self.maximize)

    @property
    def direction(self) -> str:
        if self.maximize:
            return "maximize"
        return "minimize"

    def value(self, entry: Entry) -> float | None:
        """The job's result. A job that did not complete has none, whatever it logged on the way."""
        if entry.status != "completed":
            return None
        return entry.metrics.get(self.name)

    def complaint(self, entries: list[Entry]) -> str | None:
        """What to tell the user if jobs have completed and none of them has this metric."""
        names = {name for entry in entries if entry.status == "completed" for name in entry.metrics}
        if not names or not self.name or self.name in names:
            return None
        own = sorted(name for name in names if not name.startswith("best/"))
        return (
            f"objective={self.name} must be one of the jobs' metrics: {', '.join(own)}. Each may have best/ in front."
        )


def _with_first_loader(name: str, job: Job) -> str:
    loaders = job.config.dataset.get("val")
    if name in ("val/loss", "best/val/loss") and loaders and "_target_" not in loaders:
        return f"{name.removesuffix('loss')}{next(iter(loaders))}/loss"
    return name


def _sweepers_direction(config: DictConfig) -> str | None:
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
