"""`TrainerState`: what a module and its callbacks see as `trainer`. It calls their hooks.

`Trainer` is a subclass. Under a plain `Engine`, a `LightningTask` makes one of its own.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import torch

from xltrain import ConfigError, Run
from xltrain._compat import lightning as compat
from xltrain.lightning import processes
from xltrain.lightning.checkpoints import CheckpointWriter
from xltrain.lightning.data import as_loaders, count_batches
from xltrain.lightning.hooks import check_callback, is_a, overrides
from xltrain.lightning.log import Log
from xltrain.lightning.metrics import Results, Values
from xltrain.lightning.strategy import Strategy

Count = int | float
"""A number of batches, which is infinite for data without a length."""


class TrainerState(compat.TrainerInternals):
    """The attributes that Lightning's `Trainer` has too mean what they mean there."""

    leads = False
    """True for a `Trainer`, under which Lightning's rules time validations, weight batches and save. Otherwise the
    engine's do, and its logs get all that `self.log` is given."""

    def __init__(self, package: Any) -> None:
        super().__init__()
        self.package = package
        """`lightning.pytorch` or `pytorch_lightning`."""
        self.state = package.trainer.states.TrainerState()
        self.strategy = Strategy(self)
        self.precision_plugin = package.plugins.Precision()
        self.profiler = package.profilers.PassThroughProfiler()
        self.lightning_module: Any = None
        self.datamodule: Any = None
        self.callbacks: list[Any] = []
        self.loggers: list[Any] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self.lr_scheduler_configs: list[Any] = []
        self.train_dataloader: Any = None
        self.val_dataloaders: Any = None
        self.test_dataloaders: Any = None
        self.predict_dataloaders: Any = None
        self.ckpt_path: str | None = None
        self.default_root_dir = os.getcwd()
        self.precision = "32-true"
        self.max_epochs: int | None = None
        self.min_epochs: int | None = None
        self.max_steps = -1
        self.min_steps: int | None = None
        self.accumulate_grad_batches = 1
        self.gradient_clip_val: float | None = None
        self.gradient_clip_algorithm: str | None = None
        self.limit_train_batches: Count = 1.0
        self.limit_val_batches: Count = 1.0
        self.limit_test_batches: Count = 1.0
        self.limit_predict_batches: Count = 1.0
        self.val_check_interval: Any = 1.0
        self.val_check_seconds: float | None = None
        self.check_val_every_n_epoch: int | None = 1
        self.num_sanity_val_steps: Count = 0
        self.log_every_n_steps = 50
        self.fast_dev_run: bool | int = False
        self.barebones = False
        self.num_devices = 1
        self.should_stop = False
        self.global_step = 0
        self.current_epoch = 0
        # The rest is the adapter's own.
        self.run: Run | None = None
        self.uses_datamodule = True
        """False if `datamodule` is an earlier call's. As in Lightning, its loaders and batch hooks then don't apply."""
        self.device = torch.device("cpu")
        self.writer = CheckpointWriter(self)
        self.values = Values()
        self.results: Results | None = None
        """Where `self.log` goes now."""
        self.training_results: Results | None = None
        self.hook = ""
        self.batch: Any = None
        """The batch whose hooks are running."""
        self.loader_index: int | None = None
        self.in_step = False
        self.epoch_batches = 0
        """How many batches this process has begun in this epoch."""
        self.has_stepped = False
        """True from a step's update until the next step begins."""
        self.has_validated = False
        self._hooks: dict[str, list[tuple[Any, Callable[..., Any]]]] = {}

    def __getattr__(self, name: str) -> Any:
        if hasattr(type(self), name):  # A property has raised, and must say why.
            return object.__getattribute__(self, name)
        raise AttributeError(
            f"xltrain doesn't serve trainer.{name}. Do without it, or use trainer.run, the xltrain.Run in progress."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of what refers to the trainer, as a DataModule sent to a worker does, has None for it."""
        return type(None), ()

    def attach(self, module: Any, datamodule: Any) -> None:
        """Become the trainer of `module` and `datamodule`."""
        self.lightning_module, self.datamodule, module.trainer = module, datamodule, self
        if datamodule is not None:
            datamodule.trainer = self
        vars(module)["log"] = Log(module, self)

    def attach_callbacks(self) -> None:
        """Add the module's `configure_callbacks`, which replace the trainer's of the same class."""
        module, kept = self.lightning_module, self.callbacks
        own = module.configure_callbacks() or []
        own = list(own) if isinstance(own, (list, tuple)) else [own]
        kept = [each for each in kept if not any(isinstance(new, type(each)) for new in own)]
        self.callbacks = sorted([*kept, *own], key=lambda each: is_a(each, "Checkpoint"))
        for callback in self.callbacks:
            check_callback(callback)
            callback.log, callback.log_dict = module.log, module.log_dict
        self._hooks.clear()

    def hooks(self, name: str) -> list[tuple[Any, Callable[..., Any]]]:
        """The callbacks that define this hook and then the module, each with its hook as a function."""
        if name not in self._hooks:
            module = self.lightning_module
            owners = [each for each in self.callbacks if overrides(each, name)]
            hooks: list[Any] = [(each, functools.partial(getattr(each, name), self, module)) for each in owners]
            self._hooks[name] = hooks + ([(module, getattr(module, name))] if overrides(module, name) else [])
        return self._hooks[name]

    def call(self, name: str, *args: Any) -> Any:
        """Call a hook on all that define it, and return what the last returns."""
        hooks = self.hooks(name)
        return self.call_each(name, hooks, *args) if hooks else None

    def call_each(self, name: str, hooks: list[tuple[Any, Callable[..., Any]]], *args: Any) -> Any:
        result, outer, self.hook = None, self.hook, name
        for _, hook in hooks:
            result = hook(*args)
        self.hook = outer
        return result

    def data_hook_owner(self, name: str) -> Any:
        """Whose loader or batch transfer hook applies: the DataModule's wins."""
        return self.datamodule if self.uses_datamodule and overrides(self.datamodule, name) else self.lightning_module

    def set_stage(self, stage: str | None) -> None:
        self.state.stage = stage and self.package.trainer.states.RunningStage(stage)

    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        """Send values to the loggers. As in Lightning, a value named `step` chooses the step."""
        if not metrics:
            return
        if step is None and "step" in metrics:
            step = int(metrics.pop("step"))
        elif step is None:
            step, metrics = self.logger_step, {**metrics, "epoch": metrics.get("epoch", self.current_epoch)}
        for logger in self.loggers:
            logger.log_metrics(metrics=metrics, step=step)
            logger.save()

    def save_checkpoint(
        self, filepath: str | os.PathLike[str], weights_only: bool | None = None, storage_options: Any = None
    ) -> None:
        """Write a `.ckpt` that `load_from_checkpoint` opens. All processes must call it together.

        Args:
            filepath: A path or a URL.
            weights_only: Whether to leave out what only a resume needs.
            storage_options: Must be None, as for Lightning's own writer.
        """
        if storage_options is not None:
            raise ConfigError("save_checkpoint has no use for storage_options. Leave it out.")
        if self.lightning_module is None:
            raise ConfigError("The trainer has no model to save yet. Call fit, validate, test or predict first.")
        self.writer.save(os.fspath(filepath), bool(weights_only))

    def print(self, *args: Any, **kwargs: Any) -> None:
        """`print`, on one process of each host.

        Args:
            args: As for `print`.
            kwargs: As for `print`.
        """
        if self.local_rank == 0:
            print(*args, **kwargs)

    def loaders(self, split: str) -> list[Any]:
        given = self.train_dataloader if split == "train" else getattr(self, f"{split}_dataloaders")
        return as_loaders(given, split)

    def _counts(self, split: str) -> list[Count]:
        limit = getattr(self, f"limit_{split}_batches")
        return [count_batches(each, limit, self.world_size) for each in self.loaders(split)]

    def _current_values(self) -> Values:
        for results in (self.training_results, self.results):
            if results is not None:
                results.refresh()
        return self.values

    @property
    def num_training_batches(self) -> Count:
        if self.train_dataloader is None and self.run is not None and self.run.stage == "train":
            steps = self.run.epoch_progress().expected_steps
            return math.inf if steps is None else steps * self.accumulate_grad_batches
        return next(iter(self._counts("train")), math.inf)

    @property
    def estimated_stepping_batches(self) -> Count:
        if self.run is not None and self.run.total_steps and (self.max_steps != -1 or self.max_epochs != -1):
            return self.run.total_steps
        batches = self.num_training_batches
        if self.max_epochs in (None, -1) or batches == math.inf:
            if self.max_steps == -1 and self.max_epochs != -1:
                raise ConfigError(
                    "estimated_stepping_batches is unknown, as the training data has no length. Set max_steps, or give "
                    "limit_train_batches a number of batches."
                )
            return math.inf if self.max_steps == -1 else self.max_steps
        steps = math.ceil(batches / self.accumulate_grad_batches) * max(self.max_epochs or 0, 1)
        return steps if self.max_steps == -1 else min(steps, self.max_steps)

    @property
    def is_last_batch(self) -> bool:
        if self.has_stepped and self.run is not None:
            return self.run.epoch_progress().ended_by is not None
        return self.epoch_batches == self.num_training_batches

    @property
    def enable_validation(self) -> bool:
        has_data = bool(self.loaders("val")) or (self.run is not None and self.run.validates)
        return has_data and overrides(self.lightning_module, "validation_step") and self.limit_val_batches > 0

    @property
    def is_validation_epoch(self) -> bool:
        return self.enable_validation and (self.current_epoch + 1) % (self.check_val_every_n_epoch or 1) == 0

    @property
    def logger_step(self) -> int:
        """The step that loggers get. Lightning counts one only after its logs and its validation."""
        return self.global_step - self.has_stepped

    @property
    def is_logging_step(self) -> bool:
        every = self.log_every_n_steps
        # Logging is a collective, and `should_stop` may differ between processes.
        return bool(every) and ((self.logger_step + 1) % every == 0 or (self.should_stop and self.world_size == 1))

    @property
    def log_dir(self) -> str | None:
        if self.logger is None:
            return self.default_root_dir
        folder = self.logger.log_dir if is_a(self.logger, "TensorBoardLogger", "CSVLogger") else self.logger.save_dir
        return processes.broadcast(folder)  # type: ignore[no-any-return]

    @property
    def logger(self) -> Any:
        return next(iter(self.loggers), None)

    @logger.setter
    def logger(self, logger: Any) -> None:
        self.loggers = [logger] if logger else []

    def _of_class(self, name: str) -> list[Any]:
        return [each for each in self.callbacks if is_a(each, name)]

    model = property(lambda self: self.lightning_module)
    callback_metrics = property(lambda self: self._current_values().callback)
    logged_metrics = property(lambda self: self._current_values().logged)
    progress_bar_metrics = property(lambda self: self._current_values().progress_bar)
    num_val_batches = property(lambda self: self._counts("val") if self.enable_validation else [])
    num_test_batches = property(lambda self: self._counts("test"))
    num_predict_batches = property(lambda self: self._counts("predict"))
    num_sanity_val_batches = property(lambda self: [min(self.num_sanity_val_steps, n) for n in self.num_val_batches])
    checkpoint_callbacks = property(lambda self: self._of_class("Checkpoint"))
    checkpoint_callback = property(lambda self: next(iter(self._of_class("Checkpoint")), None))
    early_stopping_callbacks = property(lambda self: self._of_class("EarlyStopping"))
    early_stopping_callback = property(lambda self: next(iter(self._of_class("EarlyStopping")), None))
    progress_bar_callback = property(lambda self: next(iter(self._of_class("ProgressBar")), None))
    training = property(lambda self: self.state.stage == "train")
    sanity_checking = property(lambda self: self.state.stage == "sanity_check")
    validating = property(lambda self: self.state.stage == "validate")
    testing = property(lambda self: self.state.stage == "test")
    predicting = property(lambda self: self.state.stage == "predict")
    evaluating = property(lambda self: self.sanity_checking or self.validating or self.testing)
    interrupted = property(lambda self: self.state.status == "interrupted")
    world_size = property(lambda self: processes.world_size())
    global_rank = property(lambda self: processes.rank())
    local_rank = property(lambda self: processes.local_rank())
    is_global_zero = property(lambda self: processes.rank() == 0)
    num_nodes = property(lambda self: self.world_size // int(os.environ.get("LOCAL_WORLD_SIZE", self.world_size)))
    node_rank = property(lambda self: self.global_rank // (self.world_size // self.num_nodes))
