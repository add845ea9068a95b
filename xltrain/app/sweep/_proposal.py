"""From the overrides that a sweeper proposes to a checked job."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.utils import filter_overrides
from omegaconf import DictConfig, read_write

from xltrain._utils.redaction import as_folder_name
from xltrain.app.config import _identity
from xltrain.app.config._job import Job
from xltrain.app.config._keys import as_written
from xltrain.app.config._quoting import literal
from xltrain.app.config._refusals import resolving
from xltrain.errors import ConfigError


@dataclass(frozen=True)
class Proposal:
    config: DictConfig
    job: Job

    def settings(self) -> dict[str, Any]:
        return _identity.settings(as_written(self.config))

    def subdir(self, number: int) -> str:
        """`hydra.sweep.subdir`, were this job number `number`."""
        with resolving():
            return as_folder_name(str(numbered(self.config, number).hydra.sweep.subdir))

    def placed(self, number: int, sweep_dir: Path, subdir: str) -> DictConfig:
        """The config of job `number`, in that folder."""
        config = numbered(copy.deepcopy(self.config), number)
        with read_write(config.hydra):
            config.hydra.sweep.update(dir=literal(str(sweep_dir)), subdir=literal(subdir))
        return config


class Composer:
    """Composes and checks each list of overrides once."""

    def __init__(self, loader: ConfigLoader, sweep_config: DictConfig) -> None:
        self._loader = loader
        self._sweep_config = sweep_config
        self._known: dict[tuple[str, ...], Proposal] = {}

    def compose(self, overrides: Sequence[str]) -> Proposal:
        key = tuple(overrides)
        if key not in self._known:
            try:
                config = numbered(self._loader.load_sweep_config(self._sweep_config, list(overrides)), 0)
                _refuse_resume(config)
                with resolving():
                    folder = Path(self._sweep_config.hydra.sweep.dir, "0")
                job = Job.from_config(config, folder)
            except ConfigError as error:
                raise ConfigError(f"{error}\nIn the sweep's job: {' '.join(filter_overrides(overrides))}") from None
            self._known[key] = Proposal(config, job)
        return self._known[key]


def _refuse_resume(config: DictConfig) -> None:
    resume = dict(config.items_ex(resolve=False)).get("resume")
    if resume not in (None, "auto"):
        raise ConfigError(
            f"resume={resume} names one run, but each job of a sweep is a run of its own. To carry a sweep on, repeat "
            "its command with hydra.sweep.dir=FOLDER. To use a run's weights, give init= or checkpoint=."
        )


def numbered(config: DictConfig, number: int) -> DictConfig:
    with read_write(config.hydra):
        config.hydra.job.id = config.hydra.job.num = number
    return config
