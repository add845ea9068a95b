"""Builds and sets up a config's Lightning DataModule. This is imported only for a config with Lightning's objects."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import xltrain as xt
from xltrain._utils import random_state
from xltrain._utils.console import logger
from xltrain.app.config.schema import READING_KEYS, Config, Node
from xltrain.app.run.instantiate import build_node
from xltrain.errors import ConfigError
from xltrain.lightning import LightningTask, data, is_datamodule, is_lightning_module, processes
from xltrain.lightning.hooks import overrides, package_of
from xltrain.lightning.state import TrainerState

_HOOKS_FOR_MODULES = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
    "state_dict",
    "teardown",
)
"""A DataModule's hooks that only a `LightningTask` calls."""
_STEPS = {"val": "validation_step", "test": "test_step"}


def _build_datamodule(node: Node, seed: int) -> Any:
    with _seeded(seed):
        built = build_node(node, "dataset")
    if not is_datamodule(built):
        raise ConfigError(
            f"dataset._target_={node['_target_']} must make a LightningDataModule, and made a {type(built).__name__}. "
            "Move it to dataset.train, as each split needs a _target_ of its own."
        )
    return built


def set_up_without_engine(model: Any, dataset: Node | None, config: Config) -> None:
    """Have `setup("fit")` build a module's layers. It may ask the DataModule, if the `dataset` node is one."""
    datamodule = None
    if dataset and dataset.get("_target_") and dataset != config.model:
        datamodule = _build_datamodule(dataset, config.engine.seed)
    task = model if isinstance(model, LightningTask) else LightningTask(model, datamodule)
    with _seeded(config.engine.seed):
        task.setup("fit")
    data.forget(task.lightning_module, "fit")
    if task is not model:  # Leave it free for any trainer.
        model.trainer = None
        vars(model).pop("log", None)


class DataModuleJob:
    """The task, and the loaders of the DataModule. Under `dataset: ${model}`, those are the module's own."""

    def __init__(self, config: Config, model: Any) -> None:
        """`model` is the built `model` node, or None if the mode needs none."""
        self._config = config
        node = config.dataset["train"]
        self._is_model = node == config.model and is_lightning_module(model)
        self._source = model if self._is_model else _build_datamodule(node, config.engine.seed)
        self._name = type(self._source).__name__
        self.task = self.task_for(model)

    def task_for(self, model: Any) -> Any:
        """`model` as a task that the DataModule is attached to."""
        if is_lightning_module(model):
            return LightningTask(model, None if self._is_model else self._source)
        for hook in _HOOKS_FOR_MODULES if model is not None else ():
            if overrides(self._source, hook):
                raise ConfigError(
                    f"{self._name} defines {hook}, which is called only beside a LightningModule, and the model is a "
                    f"{type(model).__name__}. Move that work to the task, or to a callback."
                )
        self._source.trainer = TrainerState(package_of([self._source]))
        return model

    def has(self, split: str) -> bool:
        """Whether there is such a loader. As in Lightning, a fit passes over one that the module has no step for."""
        if not overrides(self._source, f"{split}_dataloader"):
            return False
        is_optional = self._config.mode == "fit" and split in _STEPS and isinstance(self.task, LightningTask)
        if is_optional and not overrides(self.task.lightning_module, _STEPS[split]):
            if processes.rank() == 0:
                logger.info(f"{self._name}.{split}_dataloader is not read, as the model has no {_STEPS[split]}.")
            return False
        return True

    def split(self, split: str, loader: str) -> xt.Data | dict[str, xt.Data] | None:
        """Set the DataModule up, and return a split's data. `loader` names the split whose `loader` keys apply."""
        mode = self._config.mode
        stage = mode if mode == "validate" else data.STAGES[split]
        keys = {name: value for name, value in self._config.loader[loader].items() if name in READING_KEYS}
        if mode == "predict":  # Also if the test data stands in, or the engine would do it later, and unseeded.
            self._set_up(mode)
        self._set_up(stage)
        with _seeded(self._config.engine.seed):
            found = data.dataloaders(self._source, split, stage)
        if found is None:
            return None
        if isinstance(found, dict):
            return {name: xt.Data(functools.partial(self._again, split, stage, name), **keys) for name in found}
        unread = [found]
        return xt.Data(lambda: unread.pop() if unread else self._again(split, stage, None), **keys)

    def _again(self, split: str, stage: str, name: str | None) -> Any:
        """Call the hook anew: for `loader.reload`, for a generator that is spent, or after a teardown."""
        self._set_up(stage)
        found = data.dataloaders(self._source, split, stage)
        return found if name is None else found[name]

    def _set_up(self, stage: str) -> None:
        """Seeded, so that a `random_split` is the same on each process, in each stage and in each later command."""
        if data.is_set_up(self._source, stage):
            return
        with _seeded(self._config.engine.seed):
            data.prepare_data(self._source)  # Only one process draws here.
        with _seeded(self._config.engine.seed):
            if self._is_model:
                self.task.setup(stage)
            else:
                data.set_up(self._source, stage)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    before = random_state.capture()
    random_state.seed(seed)
    try:
        yield
    finally:
        random_state.restore(before)
