"""The overrides that a sweep ranges over: how many jobs they make, and which to check before any runs."""

from __future__ import annotations

import itertools
import math
from typing import Any, cast

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from xltrain.app.config._limits import JOBS
from xltrain.errors import ConfigError


def is_grid(config: DictConfig) -> bool:
    return str(config.hydra.sweeper._target_).endswith(".BasicSweeper")


def has_grid_sampler(config: DictConfig) -> bool:
    """Whether it is an Optuna search that visits a grid."""
    return str(OmegaConf.select(config, "hydra.sweeper.sampler._target_")).endswith(".GridSampler")


def task_overrides(config: DictConfig) -> list[str]:
    return cast(list[str], OmegaConf.to_container(config.hydra.overrides.task))


def probes(config: DictConfig, loader: ConfigLoader) -> list[list[str]]:
    """The jobs to check before any runs: all of a grid; of a search, each choice once and the middle of each range."""
    overrides = _parsed(config, loader)
    _refuse_too_many(config, overrides)
    grid = is_grid(config)
    axes = [[f"{each.get_key_element()}={value}" for value in _values(each, grid)] for each in overrides]
    if grid:
        return [list(job) for job in itertools.product(*axes)]
    base = [axis[0] for axis in axes]
    return [base, *([*base[:n], other, *base[n + 1 :]] for n, axis in enumerate(axes) for other in axis[1:])]


def _parsed(config: DictConfig, loader: ConfigLoader) -> list[Override]:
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
    counts = {each.get_key_element(): _count(each) for each in listed}
    jobs = math.prod(counts.values())
    if max([jobs, *counts.values()]) > JOBS:
        sizes = ", ".join(f"{count:,} of {key}" for key, count in counts.items())
        raise ConfigError(
            f"The grid has {jobs:,} jobs ({sizes}), which is past the limit of {JOBS:,} in a sweep. "
            "List fewer values, or draw from them with hydra/sweeper=optuna."
        )


def _count(override: Override) -> int:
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


def _values(override: Override, grid: bool) -> list[Any]:
    """The values of it that are checked."""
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
    if _count(override) == 0:
        raise ConfigError(f"{override.input_line} has no values, so the sweep has no jobs. Give at least one.")
    if override.is_range_sweep() and not grid:
        return [sweep.start + _count(override) // 2 * sweep.step]
    return list(override.sweep_string_iterator())


def _middle(interval: IntervalSweep) -> float:
    assert interval.start is not None and interval.end is not None
    total = interval.start + interval.end
    if isinstance(total, int):
        return total // 2
    return total / 2
