"""`JobParts`: a job's task and data. They are built apart, unless a Lightning DataModule ties them together."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import xltrain as xt
from xltrain.app.config.job import Job
from xltrain.app.run.build import as_task, build_model
from xltrain.app.run.loaders import build_split
from xltrain.errors import ConfigError

if TYPE_CHECKING:
    from xltrain.app.run.lightning import DataModuleJob

Split = xt.Data | dict[str, xt.Data]


class JobParts:
    """Builds each part when it is first asked for. On several processes, make the `Engine` first, which joins them."""

    def __init__(self, job: Job) -> None:
        self._job = job

    @functools.cached_property
    def task(self) -> xt.Task:
        return self._datamodule.task if self._job.has_datamodule else self.new_task()

    def new_task(self) -> xt.Task:
        """Another task, with its initial weights."""
        model = build_model(self._job.config)
        return self._datamodule.task_for(model) if self._job.has_datamodule else as_task(model)

    def has(self, split: str) -> bool:
        return self._datamodule.has(split) if self._job.has_datamodule else split in self._job.config.dataset

    def data(self, split: str, loader: str | None = None) -> Split | None:
        """A split's data, or None if it is absent. `loader` names the split whose `loader` keys apply, if another."""
        if not self._job.has_datamodule:
            return build_split(self._job, split, loader)
        return self._datamodule.split(split, loader or split) if self.has(split) else None

    def required_data(self, *splits: str) -> Split:
        """The data of the first of `splits` that there is. Only a DataModule can lack all, in a validated config."""
        config = self._job.config
        for split in splits:
            if (found := self.data(split, splits[0])) is not None:
                return found
        raise ConfigError(
            f"mode={config.mode} needs {splits[0]} data, but {config.dataset['train']['_target_']} gives none. "
            f"Return a loader from its {splits[0]}_dataloader."
        )

    @functools.cached_property
    def _datamodule(self) -> DataModuleJob:
        from xltrain.app.run.lightning import DataModuleJob

        config = self._job.config
        needs_model = config.mode != "check" or config.dataset["train"] == config.model
        return DataModuleJob(config, build_model(config) if needs_model else None)
