"""What a sweep looks for and where: the objective, the space of overrides, and the sweeper's settings."""

from __future__ import annotations

import itertools
import logging
from dataclasses import dataclass

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from xltrain._direction import higher_is_better
from xltrain.app._job import Job
from xltrain.app.sweep._ledger import Entry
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
        name = job.config.objective or ""
        loaders = job.config.dataset.get("val")
        if name == "val/loss" and loaders and "_target_" not in loaders:
            name = f"val/{next(iter(loaders))}/loss"
        if not name and not is_grid(config):
            raise ConfigError("objective=null, but a search needs a metric to go by. Set objective=val/loss, say.")
        # The sweeper's default is an enum, and what a user writes is text.
        given = OmegaConf.select(config, "hydra.sweeper.direction")
        if OmegaConf.is_list(given):
            if len(given) != 1:
                raise ConfigError(
                    f"hydra.sweeper.direction={list(given)}, but a job has one objective. Combine the metrics in the "
                    "task's finalize(), and name the result in objective."
                )
            given = given[0]
        direction = job.config.direction or (given if isinstance(given, str) else None)
        if direction not in (None, "minimize", "maximize"):
            raise ConfigError(f"hydra.sweeper.direction={direction}, but it must be minimize or maximize.")
        return cls(name, direction == "maximize" if direction else higher_is_better(name))

    def value(self, entry: Entry) -> float | None:
        """The job's result. A job that did not complete has none, whatever it logged on the way."""
        return entry.summary.get("metrics", {}).get(self.name) if entry.status == "completed" else None

    def complaint(self, entries: list[Entry]) -> str | None:
        """What to tell the user if jobs have completed and none of them has this metric."""
        names = {name for entry in entries if entry.status == "completed" for name in entry.summary.get("metrics", {})}
        if not names or not self.name or self.name in names:
            return None
        return f"objective={self.name} must be one of the jobs' metrics: {', '.join(sorted(names))}."


def is_grid(config: DictConfig) -> bool:
    return str(config.hydra.sweeper._target_).endswith(".BasicSweeper")


def task_overrides(config: DictConfig) -> list[str]:
    overrides = OmegaConf.to_container(config.hydra.overrides.task, resolve=False)
    assert isinstance(overrides, list)
    return overrides


def probes(config: DictConfig, loader: ConfigLoader) -> list[list[str]]:
    """The jobs to check before any runs: all of a grid; of a search, each choice once and the middle of each range."""
    params = OmegaConf.select(config, "hydra.sweeper.params") or {}
    lines = [*(f"{key}={value}" for key, value in params.items()), *task_overrides(config)]
    try:
        parsed = OverridesParser.create(config_loader=loader).parse_overrides(lines)
    except HydraException as error:
        raise ConfigError(f"hydra.sweeper.params must hold overrides, as on the command line, but: {error}") from None
    grid = is_grid(config)
    axes = list({override.get_key_element(): _axis(override, grid) for override in parsed}.values())
    if grid:
        return [list(job) for job in itertools.product(*axes)]
    base = [axis[0] for axis in axes]
    return [base, *([*base[:n], other, *base[n + 1 :]] for n, axis in enumerate(axes) for other in axis[1:])]


def _axis(override: Override, grid: bool) -> list[str]:
    key = override.get_key_element()
    if not override.is_sweep_override():
        return [f"{key}={override.get_value_element_as_str()}"]
    if isinstance(interval := override.value(), IntervalSweep):
        if grid:
            raise ConfigError(
                f"{override.input_line} has endless values, and a grid runs every one. "
                "List them, use range(), or search with hydra/sweeper=optuna."
            )
        assert interval.start is not None and interval.end is not None
        total = interval.start + interval.end
        return [f"{key}={total // 2 if isinstance(total, int) else total / 2}"]
    values = list(override.sweep_string_iterator())
    if not values:
        raise ConfigError(f"{override.input_line} has no values, so the sweep has no jobs. Give at least one.")
    if override.is_range_sweep() and not grid:
        values = [values[len(values) // 2]]
    return [f"{key}={value}" for value in values]


def tune(config: DictConfig, objective: Objective, seed: int) -> None:
    """Give Optuna the direction, and defaults under which a search outlives a failure and can be run again."""
    sweeper = config.hydra.sweeper
    if not str(sweeper._target_).endswith(".OptunaSweeper"):
        return
    logging.getLogger("alembic").setLevel(logging.WARNING)  # Optuna imports it, and it logs every step of that.
    if str(OmegaConf.select(sweeper, "sampler._target_")).endswith(".GridSampler"):
        from optuna.samplers import GridSampler

        # After its last trial the sampler stops the study, which raises if that trial failed. The sweeper counts
        # the grid's trials itself.
        GridSampler.after_trial = lambda *args, **kwargs: None  # type: ignore[method-assign]
    sweeper.direction = "maximize" if objective.maximize else "minimize"
    typed = any("hydra.sweeper.max_failure_rate=" in line for line in config.hydra.overrides.hydra)
    if not sweeper.max_failure_rate and not typed:
        sweeper.max_failure_rate = 1.0
    # With the same seed and the same results the sampler proposes the same trials, so a second run finds them done.
    # A stored study goes on from its trials, where a fixed seed would only repeat them.
    if sweeper.storage is None and OmegaConf.select(sweeper, "sampler.seed", default=0) is None:
        sweeper.sampler.seed = seed
