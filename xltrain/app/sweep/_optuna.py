"""The settings that Hydra's Optuna sweeper is given."""

from __future__ import annotations

import logging

from omegaconf import DictConfig, OmegaConf

from xltrain.app.sweep._objective import Objective
from xltrain.app.sweep._space import has_grid_sampler


def tune(config: DictConfig, objective: Objective, seed: int) -> None:
    """Give Optuna the direction, and defaults under which a search outlives a failure and can be run again."""
    sweeper = config.hydra.sweeper
    if not str(sweeper._target_).endswith(".OptunaSweeper"):
        return
    logging.getLogger("alembic").setLevel(logging.WARNING)  # Optuna imports it, and it logs every step of that.
    if has_grid_sampler(config):
        from optuna.samplers import GridSampler

        # After its last trial the sampler stops the study, which raises if that trial failed. The sweeper counts
        # the grid's trials itself.
        GridSampler.after_trial = lambda *args, **kwargs: None  # type: ignore[method-assign]
    sweeper.direction = objective.direction
    typed = any("hydra.sweeper.max_failure_rate=" in line for line in config.hydra.overrides.hydra)
    if not sweeper.max_failure_rate and not typed:
        sweeper.max_failure_rate = 1.0
    # With the same seed and the same results the sampler proposes the same trials, so a second run finds them done.
    # A stored study goes on from its trials, where a fixed seed would only repeat them.
    if sweeper.storage is None and OmegaConf.select(sweeper, "sampler.seed", default=0) is None:
        sweeper.sampler.seed = seed
