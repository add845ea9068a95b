"""From a sweep's overrides to checked jobs: which to check before any runs, and how each is composed."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep
from hydra.core.utils import filter_overrides
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, read_write

from xltrain._utils.redaction import as_folder_name
from xltrain.app.config.identity import job_settings
from xltrain.app.config.interpolation import literal, resolving
from xltrain.app.config.job import Job
from xltrain.app.config.keys import unresolved_values
from xltrain.app.config.limits import JOBS
from xltrain.app.config.schema import FINDERS
from xltrain.errors import ConfigError


class JobComposer:
    """Composes and checks a job from its overrides. Composing is slow, so each result is cached."""

    def __init__(self, loader: ConfigLoader, sweep_config: DictConfig) -> None:
        self._loader = loader
        self._sweep_config = sweep_config
        self._cache: dict[tuple[str, ...], ProposedJob] = {}

    def compose(self, overrides: Sequence[str]) -> ProposedJob:
        key = tuple(overrides)
        if key not in self._cache:
            try:
                config = set_job_number(self._loader.load_sweep_config(self._sweep_config, list(overrides)), 0)
                with resolving():
                    folder = Path(self._sweep_config.hydra.sweep.dir, "0")
                job = Job.from_config(config, folder)
                _refuse_finder(job)
                _refuse_resume_without_training(job)
            except ConfigError as error:
                raise ConfigError(f"{error}\nIn the sweep's job: {' '.join(filter_overrides(overrides))}") from None
            self._cache[key] = ProposedJob(config, job)
        return self._cache[key]


@dataclass(frozen=True)
class ProposedJob:
    """A job that the sweeper has proposed, before it has a number and a folder."""

    config: DictConfig
    job: Job

    def settings(self) -> dict[str, Any]:
        """What identifies the job in the `JobIndex`."""
        return job_settings(unresolved_values(self.config))

    def subdir(self, number: int) -> str:
        """What `hydra.sweep.subdir` resolves to if this job gets that `number`."""
        with resolving():
            return as_folder_name(str(set_job_number(self.config, number).hydra.sweep.subdir))

    def config_in_folder(self, number: int, sweep_dir: Path, subdir: str) -> DictConfig:
        """A copy of the config, with the job's number and folder set."""
        config = set_job_number(copy.deepcopy(self.config), number)
        with read_write(config.hydra):
            config.hydra.sweep.update(dir=literal(str(sweep_dir)), subdir=literal(subdir))
        return config


def overrides_to_check(config: DictConfig, loader: ConfigLoader) -> list[list[str]]:
    """The jobs to check before any runs. Of a grid, all; of a search, each choice once and each range's middle."""
    overrides = _parse_overrides(config, loader)
    _refuse_too_many(config, overrides)
    grid = is_grid(config)
    axes = [[f"{each.get_key_element()}={value}" for value in _values_to_check(each, grid)] for each in overrides]
    if grid:
        return [list(job) for job in itertools.product(*axes)]
    base = [axis[0] for axis in axes]
    return [base, *([*base[:n], other, *base[n + 1 :]] for n, axis in enumerate(axes) for other in axis[1:])]


def is_grid(config: DictConfig) -> bool:
    return str(config.hydra.sweeper._target_).endswith(".BasicSweeper")


def has_grid_sampler(config: DictConfig) -> bool:
    """Whether it is an Optuna search that visits a grid."""
    return str(OmegaConf.select(config, "hydra.sweeper.sampler._target_")).endswith(".GridSampler")


def task_overrides(config: DictConfig) -> list[str]:
    return cast(list[str], OmegaConf.to_container(config.hydra.overrides.task))


def set_job_number(config: DictConfig, number: int) -> DictConfig:
    with read_write(config.hydra):
        config.hydra.job.id = config.hydra.job.num = number
    return config


def _parse_overrides(config: DictConfig, loader: ConfigLoader) -> list[Override]:
    """The last override of each key, among the sweeper's own and the command line's."""
    params = OmegaConf.select(config, "hydra.sweeper.params") or {}
    lines = [*(f"{key}={value}" for key, value in params.items()), *task_overrides(config)]
    try:
        parsed = OverridesParser.create(config_loader=loader).parse_overrides(lines)
    except HydraException as error:
        raise ConfigError(f"hydra.sweeper.params must hold overrides, as on the command line, but: {error}") from None
    return list({override.get_key_element(): override for override in parsed}.values())


def _refuse_too_many(config: DictConfig, overrides: list[Override]) -> None:
    trials = OmegaConf.select(config, "hydra.sweeper.n_trials")
    if isinstance(trials, int) and trials > JOBS:
        raise ConfigError(f"hydra.sweeper.n_trials={trials} is past the limit of {JOBS:,} jobs in a sweep. Lower it.")
    # A search draws from a range. A grid lists every combination, and so does any shuffle.
    listed = [each for each in overrides if each.is_sweep_override() and not each.is_interval_sweep()]
    if not is_grid(config) and not has_grid_sampler(config):
        listed = [each for each in listed if each.is_range_sweep() and cast(RangeSweep, each.value()).shuffle]
    counts = {each.get_key_element(): _value_count(each) for each in listed}
    jobs = math.prod(counts.values())
    if max([jobs, *counts.values()]) > JOBS:
        sizes = ", ".join(f"{count:,} of {key}" for key, count in counts.items())
        raise ConfigError(
            f"The grid has {jobs:,} jobs ({sizes}), which is past the limit of {JOBS:,} in a sweep. "
            "List fewer values, or draw from them with hydra/sweeper=optuna."
        )


def _value_count(override: Override) -> int:
    """How many values it has, without listing a range."""
    sweep: Any = override.value()
    if not isinstance(sweep, RangeSweep):
        return len(list(override.sweep_string_iterator()))
    try:
        return max(math.ceil((sweep.stop - sweep.start) / sweep.step), 0)  # type: ignore[operator]
    except (ArithmeticError, ValueError):
        raise ConfigError(
            f"{override.input_line} never ends. Give it finite bounds and a step that is not 0."
        ) from None


def _values_to_check(override: Override, grid: bool) -> list[Any]:
    """The override's values that `overrides_to_check` combines."""
    if not override.is_sweep_override():
        return [override.get_value_element_as_str()]
    sweep: Any = override.value()
    if override.is_interval_sweep() and grid:
        raise ConfigError(
            f"{override.input_line} has endless values, and a grid runs every one. "
            "List them, use range(), or search with hydra/sweeper=optuna."
        )
    if override.is_interval_sweep():
        return [_middle(sweep)]
    if _value_count(override) == 0:
        raise ConfigError(f"{override.input_line} has no values, so the sweep has no jobs. Give at least one.")
    if override.is_range_sweep() and not grid:
        return [sweep.start + _value_count(override) // 2 * sweep.step]
    return list(override.sweep_string_iterator())


def _middle(interval: IntervalSweep) -> float:
    assert interval.start is not None and interval.end is not None
    total = interval.start + interval.end
    if isinstance(total, int):
        return total // 2
    return total / 2


def _refuse_finder(job: Job) -> None:
    if job.config.mode in FINDERS:
        raise ConfigError(f"mode={job.config.mode} makes no run for a sweep to rank. Run it without -m.")


def _refuse_resume_without_training(job: Job) -> None:
    if job.config.resume not in (None, "auto") and job.config.mode != "fit":
        raise ConfigError(
            f"resume={job.config.resume} has each job of a sweep train on from that run, but mode={job.config.mode} "
            "trains nothing. To use the run's weights, give its experiment, and init= or checkpoint=."
        )
