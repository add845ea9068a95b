"""`LightningHooks`, the callback that calls Lightning's hooks in Lightning's order, and runs the module's steps.

The engine calls a step for each batch, but its hooks once for each update. So the hooks that follow a batch's backward
pass run when the next batch of that update begins, and those of the last batch in `on_gradients` and `on_step_end`.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from xltrain import Callback, ConfigError, Out, Run, Snapshot
from xltrain._compat import lightning as compat
from xltrain.lightning import data, processes
from xltrain.lightning.hooks import STEPS, is_a, overrides
from xltrain.lightning.metrics import Entry, Results, Values, batch_size, gather_metric_states, own_metric_state
from xltrain.lightning.state import TrainerState

_FUNCTIONS = {"train": "fit", "val": "validate", "test": "test", "predict": "predict"}
_INPUT_TYPES = {"bf16-true": torch.bfloat16, "64-true": torch.float64}
_FIXED_SETTINGS = ("max_epochs", "max_steps", "accumulate_grad_batches", "limit_train_batches", "limit_val_batches")
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class LightningHooks(Callback):
    """One task's side of Lightning's loops.

    `as_lightning` is true under a `Trainer`. Then this decides when to validate, and weights batches as Lightning does.
    Under a plain `Engine` those are the engine's, whose logs then get all that `self.log` is given.
    """

    def __init__(self, trainer: TrainerState, as_lightning: bool) -> None:
        self.trainer = trainer
        self.outputs: list[dict[str, float]] = []
        """The latest evaluation's logged values, for each loader."""
        self.sanity_check: Callable[[], object] | None = None
        self.predict_loader: str | None = None
        self.last_predict_loader: str | None = None
        """The engine predicts with one loader at a time. These are the indices of this one and the last, if several."""
        self._as_lightning = as_lightning
        self._module = trainer.lightning_module
        self._outer_run: Run | None = None
        """The run that was begun first. A callback may start an evaluation in the middle of it."""
        self._loop = ""
        """`validation` or `test`, between the engine's `on_eval_start` and `on_eval_end`."""
        self._stage_before: Any = None
        self._unfinished: tuple[dict[str, Any], Any, int] | None = None
        """The arguments of an `on_train_batch_end` that is still to be called."""
        self._resumed: dict[str, Any] = {}
        self._losses = 0
        self._has_gradients = self._is_validation_due = False
        self._validation_batches: int | float = math.inf
        self._validated_at = 0.0
        self._batches = self._total_batches = 0
        """The batches of one process in this epoch and in the run, the same on all."""
        self._loader_indices: dict[str | None, int | None] = {}
        self._eval_batches = 0
        self._eval_steps: list[tuple[int, list[Any]]] = []
        self._eval_counts: Counter[tuple[str, int | None]] = Counter()
        self._plan_hooks()

    # Setting up

    def set_up(self, stage: str) -> None:
        """Call the hooks that come before the weights are loaded, unless they have been called for this stage."""
        trainer, module = self.trainer, self._module
        trainer.state.fn = stage = trainer.package.trainer.states.TrainerFn(stage)
        trainer.attach(module, trainer.datamodule)
        compat.set_device(module, trainer.device)
        if not data.is_set_up(module, stage):
            trainer.package.utilities.parsing.clean_namespace(module.hparams)
            trainer.attach_callbacks()
            if not self._as_lightning and trainer.checkpoint_callbacks:
                raise ConfigError(
                    "configure_callbacks gives a ModelCheckpoint, but an Engine saves by itself. Use "
                    "xltrain.callbacks.Checkpoint, or xltrain.lightning.Trainer."
                )
            data.prepare_data(trainer.datamodule)
            data.prepare_data(module)
            data.set_up(trainer.datamodule, stage)
            for callback in trainer.callbacks:
                callback.setup(trainer, module, stage=stage)
            data.set_up(module, stage)
            module.configure_model()
        self._plan_hooks()

    def tear_down(self) -> None:
        trainer = self.trainer
        stage = trainer.state.fn
        data.tear_down(trainer.datamodule, stage)
        for callback in trainer.callbacks:
            callback.teardown(trainer, self._module, stage=stage)
        data.tear_down(self._module, stage)

    def report_failure(self, error: BaseException) -> None:
        trainer = self.trainer
        trainer.state.status = trainer.package.trainer.states.TrainerStatus.INTERRUPTED
        trainer.writer.abandon()
        for owner in (trainer.datamodule, self._module):
            data.forget(owner, trainer.state.fn)
        trainer.call("on_exception", error)
        if trainer.datamodule is not None:
            trainer.datamodule.on_exception(error)

    def begin(self, run: Run) -> None:
        """A call of the engine has begun. The weights are not on the device yet."""
        trainer = self.trainer
        trainer.run, trainer.device = run, run.device
        self._loader_indices = {}
        if not self._as_lightning and self._outer_run is None:
            self._adopt_settings(run)
            self.set_up(_FUNCTIONS[run.stage])
        if run.device.type != "cpu" and overrides(trainer.batch_hook_owner(_TRANSFER_HOOKS[0]), _TRANSFER_HOOKS[0]):
            raise ConfigError(
                "xltrain serves on_before_batch_transfer on the CPU only, as the engine moves each batch to the device "
                "before any hook. Do that work in the loader's collate_fn, or in on_after_batch_transfer."
            )

    def _adopt_settings(self, run: Run) -> None:
        trainer, settings = self.trainer, run.settings
        assert settings is not None
        if settings.capture and run.device.type in (("xla",) if settings.capture == "xla" else ("xla", "cuda")):
            raise ConfigError(
                "capture replays a step without its Python, and so without a LightningModule's hooks and self.log. "
                "Use capture=false, or write an xltrain.Task."
            )
        trainer.max_epochs, trainer.max_steps = settings.max_epochs, settings.max_steps or -1
        trainer.accumulate_grad_batches = settings.accumulate_grad_batches
        trainer.log_every_n_steps, trainer.fast_dev_run = settings.log_every_n_steps, settings.fast_dev_run
        trainer.default_root_dir = str(run.run_dir or trainer.default_root_dir)
        trainer.num_devices = run.accel.local_devices * run.world_size // trainer.num_nodes

    def _plan_hooks(self) -> None:
        """Look up, once, what each step would."""
        trainer, module = self.trainer, self._module
        self._takes_index = {name: _takes_index(getattr(module, name)) for name in STEPS}
        self._input_type = _INPUT_TYPES.get(trainer.precision)
        self._transfers = any(overrides(trainer.batch_hook_owner(name), name) for name in _TRANSFER_HOOKS)
        self._clips = bool(trainer.gradient_clip_val) or overrides(module, "configure_gradient_clipping")
        # These hold collectives, so they run once for each update, also on a process that has had no batch.
        batch_ends = trainer.hooks("on_train_batch_end")
        self._step_ends = [pair for pair in batch_ends if is_a(pair[0], "Checkpoint", "Timer")]
        self._batch_ends = [pair for pair in batch_ends if not is_a(pair[0], "Checkpoint", "Timer")]

    def on_start(self, run: Run) -> None:
        trainer = self.trainer
        compat.set_device(self._module, run.device)
        if self._outer_run is not None:
            return
        self._outer_run = run
        trainer.state.status = trainer.package.trainer.states.TrainerStatus.RUNNING
        trainer.values, trainer.results, trainer.training_results = Values(), None, None
        if run.world_size > 1:
            for metric in compat.metrics_in(self._module):
                if metric.dist_sync_fn is None:
                    metric.dist_sync_fn = own_metric_state if run.accel.one_program else gather_metric_states
        if run.stage == "train":
            trainer.set_stage("train")
            trainer.optimizers = run.optimizers
            trainer.training_results = Results(self._module, run.accel, trainer.values, training=True)
            trainer.global_step, trainer.current_epoch, trainer.should_stop = run.step, run.epoch, False
            self._fixed_settings = {name: getattr(trainer, name) for name in _FIXED_SETTINGS}
            trainer.call("on_fit_start")
            if run.resumed_from is None:
                self._begin_training(run)
        elif run.stage == "predict":
            trainer.set_stage("predict")
            if self.predict_loader in (None, "0"):
                for name in ("on_predict_model_eval", "on_predict_start", "on_predict_epoch_start"):
                    trainer.call(name)

    def on_resume(self, run: Run) -> None:
        self._begin_training(run)
        if self._resumed:  # Only now, as many modules reset their metrics in `on_train_start`.
            self._restore_metrics(self._resumed)
            self._resumed = {}
        if self._is_validation_due:
            run.request_validation()
        self._stop_if_asked(run)

    def _begin_training(self, run: Run) -> None:
        trainer = self.trainer
        self._validated_at = time.monotonic()
        if self._as_lightning:
            self._plan_validation()
        if self.sanity_check is not None and run.resumed_from is None:
            trainer.set_stage("sanity_check")
            trainer.call("on_sanity_check_start")
            self.sanity_check()
            trainer.call("on_sanity_check_end")
            for values in vars(trainer.values).values():
                values.clear()
            trainer.set_stage("train")
        trainer.results = trainer.training_results
        trainer.call("on_train_start")

    def on_end(self, run: Run, error: BaseException | None) -> None:
        trainer = self.trainer
        if run is not self._outer_run:
            trainer.run = self._outer_run or run
            return
        self._outer_run, self._loop, trainer.batch, trainer.in_step, trainer.writer.defers = (
            None,
            "",
            None,
            False,
            False,
        )
        self._unfinished, trainer.results, trainer.has_stepped = None, None, False
        if error is None and run.stage == "train":
            trainer.writer.flush()
            trainer.call("on_train_end")
            trainer.call("on_fit_end")
        elif error is None and run.stage == "predict" and self.predict_loader == self.last_predict_loader:
            trainer.call("on_predict_epoch_end")
            trainer.call("on_predict_end")
        trainer.set_stage(None)
        if not self._as_lightning:
            if error is None:
                self.tear_down()
            else:
                self.report_failure(error)

    # Training

    def on_epoch_start(self, run: Run) -> None:
        trainer = self.trainer
        trainer.current_epoch, trainer.epoch_batches, trainer.has_stepped = run.epoch, 0, False
        trainer.call("on_train_epoch_start")
        for name, value in self._fixed_settings.items():
            if getattr(trainer, name) != value:
                raise ConfigError(f"A hook has changed trainer.{name}, but it is fixed once fit begins. Set it before.")

    def training_step(self, batch: Any) -> Out:
        trainer = self.trainer
        is_repeat = self._has_gradients  # An optimizer such as LBFGS evaluates the loss several times in a step.
        if self._unfinished is not None and not is_repeat:
            if self._unfinished[0]:
                trainer.call("on_after_backward")
            self._end_batch()
        if self._transfers or self._input_type:
            batch = self._transferred(batch, 0)
        trainer.batch, trainer.has_stepped, trainer.writer.run_state = batch, False, None
        trainer.epoch_batches += not is_repeat
        index = trainer.epoch_batches - 1
        if not is_repeat and trainer.call("on_train_batch_start", batch, index) == -1:
            raise ConfigError(
                "on_train_batch_start returned -1, but xltrain cannot skip the rest of an epoch. Use "
                "limit_train_batches, or end the data there."
            )
        result = self._step("training_step", batch, index, None)
        outputs = dict(result) if isinstance(result, Mapping) else {"loss": result}
        loss = outputs.get("loss")
        if result is not None and not isinstance(loss, Tensor):
            raise ConfigError(
                f"training_step returned a {type(result).__name__}, but it must return the loss tensor, a dict that "
                'has it under "loss", or None.'
            )
        if index % trainer.accumulate_grad_batches == 0 and trainer.optimizers:
            trainer.call("on_before_zero_grad", trainer.optimizers[0])
        if loss is None:
            self._unfinished = {}, batch, index
            return Out(None, 0)
        shown = loss if trainer.accumulate_grad_batches == 1 else loss / trainer.accumulate_grad_batches
        trainer.call("on_before_backward", shown)
        outputs["loss"] = shown.detach()
        self._unfinished = outputs, batch, index
        self._losses += 1
        return Out(loss, 1 if self._as_lightning else batch_size(batch) or 1)

    def _step(self, name: str, batch: Any, index: int, loader: int | None) -> Any:
        trainer = self.trainer
        arguments = [batch, index] if self._takes_index[name] else [batch]
        if loader is not None:
            arguments.append(loader)
        trainer.hook, trainer.in_step = name, trainer.run is not None
        result = getattr(self._module, name)(*arguments)
        trainer.hook, trainer.in_step = "", False
        return result

    def _transferred(self, batch: Any, loader: int) -> Any:
        trainer, dtype = self.trainer, self._input_type
        if dtype is not None:
            batch = trainer.package.core.module.apply_to_collection(
                batch, Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor
            )
        before, transfer, after = (getattr(trainer.batch_hook_owner(name), name) for name in _TRANSFER_HOOKS)
        return after(transfer(before(batch, loader), trainer.device, loader), loader)

    def _end_batch(self) -> None:
        assert self._unfinished is not None
        arguments, self._unfinished = self._unfinished, None
        self.trainer.call_each("on_train_batch_end", self._batch_ends, *arguments)

    def _end_uneven_step(self) -> None:
        """Only some processes have had a batch. The checkpoints that their hooks ask for are then saved by all."""
        writer = self.trainer.writer
        writer.postponed = requests = []
        if self._unfinished is not None:
            with processes.some_absent():
                self._end_batch()
        writer.postponed = None
        for request in next(filter(None, processes.all_gather(requests)), ()):
            writer.save(*request)

    def on_gradients(self, run: Run, phase: str) -> None:
        trainer, optimizer = self.trainer, run.optimizers[0]
        losses, self._losses, self._has_gradients = self._losses, 0, True
        if self._as_lightning and run.world_size == 1 and losses < trainer.accumulate_grad_batches:
            # Lightning divides by the full number of batches also where an update has fewer.
            for param in self._module.parameters():
                if param.grad is not None:
                    param.grad.mul_(losses / trainer.accumulate_grad_batches)
        if run.world_size > 1 or (self._unfinished is not None and self._unfinished[0]):
            trainer.call("on_after_backward")
        trainer.call("on_before_optimizer_step", optimizer)
        if self._clips:
            trainer.hook = "configure_gradient_clipping"
            self._module.configure_gradient_clipping(
                optimizer,
                gradient_clip_val=trainer.gradient_clip_val,
                gradient_clip_algorithm=trainer.gradient_clip_algorithm,
            )

    def on_step_end(self, run: Run) -> None:
        trainer, progress = self.trainer, run.epoch_progress()
        trainer.global_step, trainer.has_stepped, trainer.writer.defers = run.step, True, self._as_lightning
        self._losses, self._has_gradients, trainer.writer.run_state = 0, False, None
        is_last = progress.ended_by is not None
        if progress.steps == 1 and self._as_lightning:  # A loader that has been reloaded may have another length.
            self._plan_validation()
        # Counted from the steps, so that processes with fewer batches decide alike.
        batches = progress.steps * trainer.accumulate_grad_batches
        added = trainer.accumulate_grad_batches
        if is_last and added > 1:
            most = max(processes.all_gather(trainer.epoch_batches))
            if batches - added < most < batches:
                batches, added = most, added - (batches - most)
        self._total_batches += added
        if trainer.lr_scheduler_configs:
            self._step_schedulers("step", batches, plateau=False)
            if is_last:
                self._step_schedulers("epoch", trainer.current_epoch + 1, plateau=False)
        arguments = self._unfinished or ({}, None, batches - 1)
        if self._batch_ends and run.world_size > 1 and not processes.on_all(self._unfinished is not None):
            self._end_uneven_step()
        elif self._unfinished is not None:
            self._end_batch()
        trainer.call_each("on_train_batch_end", self._step_ends, *arguments)
        trainer.batch = None
        if trainer.is_logging_step or not self._as_lightning:
            self._log_step(run)
        if self._as_lightning and self._should_validate(run, batches, added, is_last):
            self._is_validation_due = True
            run.request_validation()
        elif trainer.lr_scheduler_configs:
            self._step_schedulers("step", batches, plateau=True)
        self._batches = batches
        if trainer.should_stop:
            self._stop_if_asked(run)
        trainer.writer.defers = False

    def _log_step(self, run: Run) -> None:
        trainer, results = self.trainer, self.trainer.training_results
        assert results is not None
        if not self._as_lightning:  # The engine reads the values when it logs, and averages them.
            for entry, value in results.latest_steps():
                if entry.is_new:
                    entry.is_new = False
                    self._forward(run, entry, "step", value)
            return
        values = results.publish_steps(results.latest_steps(), together=True)
        trainer.log_metrics({entry.full_name("step"): value for entry, value in values if entry.logger})
        for entry, number in values:
            self._forward(run, entry, "step", number)

    def _forward(self, run: Run, entry: Entry, level: str, value: Tensor | float) -> None:
        """Give a value to the engine: for its logs, or under a `Trainer` for its progress bar."""
        name = entry.full_name(level)
        if self._as_lightning:
            name = f"train/{_without_prefix(name, 'train')}" if entry.prog_bar else "train/loss"
        if name != "train/loss" and (entry.logger or entry.prog_bar):  # The engine logs that name by itself.
            run.log(name, value)

    def _step_schedulers(self, interval: str, count: int, plateau: bool) -> None:
        trainer = self.trainer
        for config in trainer.lr_scheduler_configs:
            if config.interval != interval or config.reduce_on_plateau != plateau or count % config.frequency:
                continue
            value = None
            if plateau:
                value = processes.broadcast(trainer.callback_metrics.get(config.monitor))
                if value is None:
                    text = f"The plateau scheduler monitors {config.monitor!r}, which has not been logged yet."
                    if config.strict:
                        known = ", ".join(trainer.callback_metrics) or "none"
                        raise ConfigError(f"{text} Log it, or monitor one of those that have been: {known}.")
                    assert trainer.run is not None
                    trainer.run.warn(f"{text} It is left as it is until then.")
                    continue
            self._module.lr_scheduler_step(config.scheduler, value)

    def _can_stop(self) -> bool:
        trainer = self.trainer
        return trainer.current_epoch >= (trainer.min_epochs or 0) and trainer.global_step >= (trainer.min_steps or 0)

    def _stop_if_asked(self, run: Run) -> None:
        if self.trainer.should_stop and self._can_stop():
            run.request_stop("should_stop")

    def on_epoch_end(self, run: Run, ended_by: str) -> None:
        trainer, results = self.trainer, self.trainer.training_results
        assert results is not None
        trainer.has_stepped = True
        results.publish_steps(results.latest_steps(), together=True)
        hooks = trainer.hooks("on_train_epoch_end")
        for monitoring in (False, True):  # Checkpoints and early stopping come last, to see what the others log.
            results.reduce()
            with self._deferring_saves():
                chosen = [pair for pair in hooks if is_a(pair[0], "Checkpoint", "EarlyStopping") == monitoring]
                trainer.call_each("on_train_epoch_end", chosen)
        results.reduce()
        if ended_by != "stopped":
            self._step_schedulers("epoch", trainer.current_epoch + 1, plateau=True)
        trainer.log_metrics(
            {entry.full_name("epoch"): value for entry, value in results.epoch.values() if entry.logger}
        )
        for entry, value in results.epoch.values():
            self._forward(run, entry, "epoch", value)
        results.reset()
        trainer.current_epoch += 1
        trainer.has_stepped = False
        self._stop_if_asked(run)

    @contextlib.contextmanager
    def _deferring_saves(self) -> Iterator[None]:
        trainer = self.trainer
        trainer.writer.defers = self._as_lightning and trainer.has_stepped
        yield
        trainer.writer.defers = False

    # Evaluation

    def _plan_validation(self) -> None:
        trainer = self.trainer
        interval, batches = trainer.val_check_interval, trainer.num_training_batches
        if not trainer.enable_validation or trainer.val_check_seconds is not None:
            return
        if isinstance(interval, int):
            self._validation_batches = interval
            if interval > batches and trainer.check_val_every_n_epoch is not None:
                raise ConfigError(
                    f"val_check_interval={interval} is more than an epoch's {batches} batches, so it would never "
                    "validate. Lower it, or count across epochs with check_val_every_n_epoch=None."
                )
        elif interval < 1:
            if batches == math.inf:
                raise ConfigError(
                    f"val_check_interval={interval} is a fraction of an epoch, but the training data has no length. "
                    "Give a number of batches, such as val_check_interval=100."
                )
            self._validation_batches = max(int(batches * interval), 1)

    def _should_validate(self, run: Run, batches: int, added: int, is_last: bool) -> bool:
        """Whether to validate after a step of `added` batches, with which the epoch has had `batches`."""
        trainer, every = self.trainer, self._validation_batches
        if not run.validates or (trainer.current_epoch + 1) % (trainer.check_val_every_n_epoch or 1):
            return False
        if trainer.should_stop and run.world_size == 1 and self._can_stop():
            return True
        if trainer.val_check_seconds is not None:
            return processes.broadcast(time.monotonic() - self._validated_at >= trainer.val_check_seconds)
        if every == math.inf:
            return is_last
        count = self._total_batches if trainer.check_val_every_n_epoch is None else batches
        return count % every < added

    def on_eval_start(self, run: Run) -> None:
        trainer = self.trainer
        self._loop = loop = "test" if run.stage == "test" else "validation"
        self._stage_before = trainer.state.stage
        if not trainer.sanity_checking:
            trainer.set_stage(_FUNCTIONS[run.stage])
        self._loader_indices, self._eval_steps = {}, []
        self._eval_batches = 0
        if trainer.has_stepped:
            trainer.call("on_validation_model_zero_grad")
        trainer.call(f"on_{loop}_model_eval")
        trainer.results = Results(self._module, run.accel, trainer.values, training=False)
        with torch.no_grad():
            trainer.call(f"on_{loop}_start")
            trainer.call(f"on_{loop}_epoch_start")

    def _next_batch(self, loader: str | None) -> tuple[int, int | None]:
        """The index of the batch that begins, and that of its loader if there are several."""
        if loader not in self._loader_indices:
            self._eval_batches = 0
            self._loader_indices[loader] = len(self._loader_indices)
            if loader is None or loader.isdecimal():
                self._loader_indices[loader] = None if loader is None else int(loader)
        self._eval_batches += 1
        return self._eval_batches - 1, self._loader_indices[loader]

    def evaluation_step(self, batch: Any, run: Run) -> None:
        trainer = self.trainer
        index, loader = self._next_batch(run.loader)
        if self._loop:
            self._run_batch(self._loop, batch, index, loader)
            results = trainer.results
            if results is not None and results.has_new_steps and not trainer.sanity_checking:
                self._eval_steps.append((self._eval_counts[self._loop, loader], results.latest_steps(loader)))
            self._eval_counts[self._loop, loader] += not trainer.sanity_checking
            return
        # The engine's own sanity run, which calls no hooks, and undoes what this does to the module.
        stage, outer = trainer.state.stage, trainer.results
        trainer.set_stage("sanity_check")
        trainer.results = Results(self._module, run.accel, Values(), training=False)
        if index == 0:
            self._module.on_validation_start()
            self._module.on_validation_epoch_start()
        self._step("validation_step", self._transferred(batch, loader or 0), index, loader)
        trainer.state.stage, trainer.results = stage, outer

    def _run_batch(self, loop: str, batch: Any, index: int, loader: int | None) -> Any:
        trainer = self.trainer
        if self._transfers or self._input_type:
            batch = self._transferred(batch, loader or 0)
        arguments = (batch, index) if loader is None else (batch, index, loader)
        trainer.batch, trainer.loader_index = batch, loader
        trainer.call(f"on_{loop}_batch_start", *arguments)
        outputs = self._step(f"{loop}_step", batch, index, loader)
        trainer.call(f"on_{loop}_batch_end", outputs, *arguments)
        trainer.batch = trainer.loader_index = None
        return outputs

    def finish_loader(self, run: Run) -> dict[str, float]:
        """Reduce what the loader's batches have logged. Returns it under the names that the engine's tools expect."""
        results = self.trainer.results
        if not self._loop or results is None:
            return {}
        if run.loader not in self._loader_indices:  # This process has had none of its batches.
            self._next_batch(run.loader)
        known = set(results.epoch)
        results.reduce()
        new = [pair for key, pair in results.epoch.items() if key not in known]
        shown = [(entry, value) for entry, value in new if entry.prog_bar or not self._as_lightning]
        return {_without_prefix(entry.name, run.stage): value for entry, value in shown}

    def on_eval_end(self, run: Run, metrics: dict[str, float]) -> None:
        trainer, results, loop = self.trainer, self.trainer.results, self._loop
        assert results is not None
        for step, values in self._eval_steps:
            read = results.publish_steps(values)
            trainer.log_metrics({entry.full_name("step"): value for entry, value in read if entry.logger}, step)
        with torch.no_grad(), self._deferring_saves():
            trainer.call(f"on_{loop}_epoch_end")
            results.reduce()
            logged = [(entry, value) for entry, value in results.epoch.values() if entry.logger]
            self.outputs = [
                {entry.full_name("epoch"): value for entry, value in logged if entry.loader in (None, loader)}
                for loader in self._loader_indices.values()
            ]
            if not trainer.sanity_checking:
                trainer.has_validated = True
                trainer.log_metrics({entry.full_name("epoch"): value for entry, value in logged})
            if not self._as_lightning:
                for entry, value in logged:
                    if entry.full_name("epoch") not in metrics:
                        run.log(entry.full_name("epoch"), value)
                        metrics[entry.full_name("epoch")] = value
            trainer.call(f"on_{loop}_end")
        results.reset()
        self._loop, trainer.results, trainer.state.stage = "", trainer.training_results, self._stage_before
        self._validated_at = time.monotonic()
        if self._is_validation_due:
            self._is_validation_due = False
            self._step_schedulers("step", self._batches, plateau=True)
        if run is self._outer_run and trainer.training:
            self._stop_if_asked(run)

    def predict_step(self, batch: Any) -> Any:
        return self._run_batch("predict", batch, *self._next_batch(self.predict_loader))

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        trainer, results = self.trainer, self.trainer.training_results
        metrics = {id(each) for each in compat.metrics_in(self._module)}
        state = {
            "processes": processes.world_size(),
            "batches": (trainer.epoch_batches, self._batches, self._total_batches, dict(self._eval_counts)),
            "flags": (trainer.has_stepped, trainer.has_validated, self._is_validation_due),
            "values": vars(trainer.values),
            "results": [] if results is None else results.state_dict(),
            "metrics": {name: compat.metric_state(m) for name, m in self._module.named_modules() if id(m) in metrics},  # type: ignore[arg-type]
            "schedulers": [_plain(each.scheduler.state_dict()) for each in trainer.lr_scheduler_configs],
            "learning_rates": [group["lr"] for each in trainer.optimizers for group in each.param_groups],
        }
        if not self._as_lightning:  # A `Trainer` has these in its `.ckpt`.
            extras = {"callbacks": trainer.writer.callback_states(), **trainer.writer.datamodule_state()}
            extras |= {"state_dict": self._module.state_dict(), "epoch": trainer.current_epoch}
            extras["global_step"] = trainer.global_step
            trainer.call("on_save_checkpoint", extras)
            state["extras"] = {key: value for key, value in extras.items() if key != "state_dict"}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self.trainer
        trainer.epoch_batches, self._batches, self._total_batches, counts = state["batches"]
        self._eval_counts = Counter(counts)
        trainer.has_stepped, trainer.has_validated, self._is_validation_due = state["flags"]
        vars(trainer.values).update(state["values"])
        self._resumed = state
        if len(state["schedulers"]) != len(trainer.lr_scheduler_configs):
            raise ConfigError(
                f"The checkpoint has {len(state['schedulers'])} schedulers, but configure_optimizers gives "
                f"{len(trainer.lr_scheduler_configs)}. Go back to those, or take the weights alone."
            )
        for config, saved in zip(trainer.lr_scheduler_configs, state["schedulers"], strict=True):
            config.scheduler.load_state_dict(_merged(config.scheduler.state_dict(), saved))
        groups = [group for each in trainer.optimizers for group in each.param_groups]
        if state["schedulers"] and [group["lr"] for group in groups] != state["learning_rates"]:
            assert trainer.run is not None
            trainer.run.warn("The module's scheduler carries on with the checkpoint's learning rates, as in Lightning.")
            for group, rate in zip(groups, state["learning_rates"], strict=True):
                group["lr"] = rate
        if "extras" in state:
            trainer.call("on_load_checkpoint", {**state["extras"], "state_dict": self._module.state_dict()})
            trainer.writer.load_callback_states(state["extras"]["callbacks"])
            trainer.writer.load_datamodule_state(state["extras"])

    def _restore_metrics(self, state: dict[str, Any]) -> None:
        trainer, results = self.trainer, self.trainer.training_results
        assert results is not None
        # On another number of processes, each is given the state of rank 0, whose sums must count only once.
        if state["processes"] == processes.world_size() or processes.rank() == 0:
            results.load_state_dict(state["results"])
            for name, saved in state["metrics"].items():
                moved = trainer.package.utilities.move_data_to_device(saved, trainer.device)
                compat.set_metric_state(self._module.get_submodule(name), moved)


class SnapshotTaker(Callback):
    """Hands the engine's snapshots to a trainer's `CheckpointWriter`."""

    needs_run_dir = False

    def __init__(self, trainer: TrainerState) -> None:
        self._writer = trainer.writer

    def on_save(self, run: Run, snapshot: Snapshot) -> None:
        self._writer.take(snapshot)


def _takes_index(step: Callable[..., Any]) -> bool:
    parameters = inspect.signature(step).parameters.values()
    return len(parameters) > 1 or any(each.kind is each.VAR_POSITIONAL for each in parameters)


def _without_prefix(name: str, stage: str) -> str:
    """`val_loss` as `loss`, to which the engine adds its own `val/`."""
    return name.removeprefix(f"{stage}_").removeprefix(f"{stage}/")


def _plain(state: Any) -> Any:
    """A scheduler's state with None for its functions and other objects, which `configure_optimizers` makes again."""
    if isinstance(state, (Counter, int, float, str, Tensor)):
        return state
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return type(state)(map(_plain, state)) if type(state) in (list, tuple) else None


def _merged(built: Any, saved: Any) -> Any:
    """Undo `_plain`, from the state of a scheduler that has just been built."""
    if type(saved) is dict and isinstance(built, dict):
        return {key: _merged(built.get(key), value) for key, value in saved.items()}
    if type(saved) is list and isinstance(built, list) and len(built) == len(saved):
        return list(map(_merged, built, saved))
    return built if saved is None else saved
