"""Lightning's training loop, as a callback of the engine's.

The engine calls a step for each batch, but its hooks once for each update. So the hooks that follow a batch's backward
pass run when the next batch of that update begins, and those of the last batch in `on_gradients` and `on_step_end`.
"""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from xltrain import Callback, ConfigError, Out, Run
from xltrain._compat import lightning as compat
from xltrain.lightning import processes, schedulers
from xltrain.lightning.hooks import is_a, overrides
from xltrain.lightning.metrics import (
    Entry,
    Results,
    batch_size,
    merge_metric_states,
    merge_results,
    without_prefix,
)
from xltrain.lightning.state import TrainerState
from xltrain.lightning.steps import ModuleSteps

_FIXED = (
    *("max_epochs", "max_steps", "accumulate_grad_batches", "limit_train_batches", "limit_val_batches"),
    *("optimizers", "callbacks"),
)
"""The trainer's attributes whose change during a fit would have no effect."""


class LightningTraining(Callback):
    """Calls the hooks of one fit. Under a `Trainer`, it also decides when to validate and to stop."""

    def __init__(self, trainer: TrainerState, steps: ModuleSteps, sanity_check: Callable[[], object] | None) -> None:
        self.trainer, self._steps, self._module = trainer, steps, trainer.lightning_module
        self._sanity_check = sanity_check
        self._fixed: dict[str, Any] = {}
        self._has_clipping_hook = overrides(self._module, "configure_gradient_clipping")
        # These hold collectives, so they run once for each update, also on a process that has had no batch.
        batch_ends = trainer.hooks("on_train_batch_end")
        self._step_ends = [pair for pair in batch_ends if is_a(pair[0], "Checkpoint", "Timer")]
        self._batch_ends = [pair for pair in batch_ends if not is_a(pair[0], "Checkpoint", "Timer")]
        self._unfinished: tuple[dict[str, Any], Any, int] | None = None
        """The arguments of an `on_train_batch_end` that is still to be called."""
        self._losses = 0
        """How many batches of this update have had a loss."""
        self._has_gradients = self._is_validation_due = False
        self._validation_batches: int | float = math.inf
        self._validated_at = 0.0
        self._batches = self._total_batches = 0
        """The batches of one process in this epoch and in the run, the same on all."""
        self._resumed: dict[str, Any] = {}

    def on_start(self, run: Run) -> None:
        trainer = self.trainer
        trainer.set_stage("train")
        trainer.optimizers = run.optimizers
        trainer.training_results = Results(self._module, run.accel, trainer.values, training=True)
        trainer.global_step, trainer.current_epoch, trainer.should_stop = run.step, run.epoch, False
        self._fixed = {name: copy.copy(getattr(trainer, name)) for name in _FIXED}
        trainer.call("on_fit_start")
        if run.resumed_from is None:
            self._begin_training(run)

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
        if trainer.leads:
            self._plan_validation()
        if self._sanity_check is not None and run.resumed_from is None:
            trainer.set_stage("sanity_check")
            trainer.call("on_sanity_check_start")
            self._sanity_check()
            trainer.call("on_sanity_check_end")
            for values in vars(trainer.values).values():
                values.clear()
            trainer.set_stage("train")
        trainer.results = trainer.training_results
        trainer.call("on_train_start")

    def on_epoch_start(self, run: Run) -> None:
        trainer = self.trainer
        trainer.current_epoch, trainer.epoch_batches, trainer.has_stepped = run.epoch, 0, False
        trainer.call("on_train_epoch_start")
        self._refuse_changes()

    def _refuse_changes(self) -> None:
        for name, value in self._fixed.items():
            if getattr(self.trainer, name) != value:
                raise ConfigError(f"A hook has changed trainer.{name}, but it is fixed once fit begins. Set it before.")

    def training_step(self, batch: Any) -> Out:
        trainer = self.trainer
        is_repeat = self._has_gradients  # An optimizer such as LBFGS evaluates the loss several times in a step.
        if self._unfinished is not None and not is_repeat:
            if self._unfinished[0]:
                trainer.call("on_after_backward")
            self._end_batch()
        if self._steps.transfers:
            batch = self._steps.transferred(batch, 0)
        trainer.batch, trainer.has_stepped, trainer.writer.run_state = batch, False, None
        trainer.epoch_batches += not is_repeat
        index = trainer.epoch_batches - 1
        if not is_repeat and trainer.call("on_train_batch_start", batch, index) == -1:
            raise ConfigError(
                "on_train_batch_start returned -1, but xltrain cannot skip the rest of an epoch. Use "
                "limit_train_batches, or end the data there."
            )
        result = self._steps.call("training_step", batch, index, None)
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
        return Out(loss, 1 if trainer.leads else batch_size(batch) or 1)

    def _end_batch(self) -> None:
        assert self._unfinished is not None
        arguments, self._unfinished = self._unfinished, None
        self.trainer.call_each("on_train_batch_end", self._batch_ends, *arguments)

    def _end_uneven_step(self) -> None:
        """Only some processes have had a batch. The checkpoints that their hooks ask for are then saved by all."""
        writer = self.trainer.writer
        requests: list[tuple[str, bool]] = []
        writer.postponed = requests
        if self._unfinished is not None:
            with processes.some_absent():
                self._end_batch()
        writer.postponed = None
        for request in next(filter(None, processes.all_gather(requests)), ()):
            writer.save(*request)

    def on_gradients(self, run: Run, phase: str) -> None:
        trainer, optimizer = self.trainer, run.optimizers[0]
        losses, self._losses, self._has_gradients = self._losses, 0, True
        if trainer.leads and run.world_size == 1 and losses < trainer.accumulate_grad_batches:
            # Lightning divides by the full number of batches also where an update has fewer.
            for param in self._module.parameters():
                if param.grad is not None:
                    param.grad.mul_(losses / trainer.accumulate_grad_batches)
        if run.world_size > 1 or (self._unfinished is not None and self._unfinished[0]):
            trainer.call("on_after_backward")
        trainer.call("on_before_optimizer_step", optimizer)
        if trainer.gradient_clip_val or self._has_clipping_hook:
            trainer.hook = "configure_gradient_clipping"
            self._module.configure_gradient_clipping(
                optimizer,
                gradient_clip_val=trainer.gradient_clip_val,
                gradient_clip_algorithm=trainer.gradient_clip_algorithm,
            )

    def on_step_end(self, run: Run) -> None:
        trainer, progress = self.trainer, run.epoch_progress()
        trainer.global_step, trainer.has_stepped, trainer.writer.defers = run.step, True, trainer.leads
        self._losses, self._has_gradients, trainer.writer.run_state = 0, False, None
        is_last = progress.ended_by is not None
        if progress.steps == 1 and trainer.leads:  # A loader that has been reloaded may have another length.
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
            schedulers.advance(trainer, "step", batches, plateau=False)
            if is_last:
                schedulers.advance(trainer, "epoch", trainer.current_epoch + 1, plateau=False)
        if self._unfinished is None and trainer.training_results is not None:
            trainer.training_results.forget_batch_values()
        arguments = self._unfinished or ({}, None, batches - 1)
        if self._batch_ends and run.world_size > 1 and not processes.on_all(self._unfinished is not None):
            self._end_uneven_step()
        elif self._unfinished is not None:
            self._end_batch()
        trainer.call_each("on_train_batch_end", self._step_ends, *arguments)
        trainer.batch = None
        if trainer.is_logging_step or not trainer.leads:
            self._log_step(run)
        if trainer.leads and self._should_validate(run, batches, added, is_last):
            self._is_validation_due = True
            run.request_validation()
        elif trainer.lr_scheduler_configs:
            schedulers.advance(trainer, "step", batches, plateau=True)
        self._batches = batches
        if trainer.should_stop:
            self._stop_if_asked(run)
        trainer.writer.defers = False

    def _log_step(self, run: Run) -> None:
        trainer, results = self.trainer, self.trainer.training_results
        assert results is not None
        if not trainer.leads:  # The engine reads the values when it logs, and averages them.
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
        if self.trainer.leads:
            name = f"train/{without_prefix(name, 'train')}" if entry.prog_bar else "train/loss"
        if name != "train/loss" and (entry.logger or entry.prog_bar):  # The engine logs that name by itself.
            run.log(name, value)

    def _can_stop(self) -> bool:
        trainer = self.trainer
        return trainer.current_epoch >= (trainer.min_epochs or 0) and trainer.global_step >= (trainer.min_steps or 0)

    def _stop_if_asked(self, run: Run) -> None:
        if self.trainer.should_stop and self._can_stop():
            run.request_stop("should_stop")

    def on_epoch_end(self, run: Run, ended_by: str) -> None:
        trainer, results = self.trainer, self.trainer.training_results
        assert results is not None
        self._refuse_changes()
        trainer.has_stepped = True
        results.publish_steps(results.latest_steps(), together=True)
        hooks = trainer.hooks("on_train_epoch_end")
        for monitoring in (False, True):  # Checkpoints and early stopping come last, to see what the others log.
            results.reduce()
            with trainer.writer.deferring(trainer.leads and trainer.has_stepped):
                chosen = [pair for pair in hooks if is_a(pair[0], "Checkpoint", "EarlyStopping") == monitoring]
                trainer.call_each("on_train_epoch_end", chosen)
        results.reduce()
        if ended_by != "stopped":
            schedulers.advance(trainer, "epoch", trainer.current_epoch + 1, plateau=True)
        trainer.log_metrics(
            {entry.full_name("epoch"): value for entry, value in results.epoch.values() if entry.logger}
        )
        if not trainer.leads:  # The progress bar has closed this epoch, and would show them as the next one's.
            for entry, value in results.epoch.values():
                self._forward(run, entry, "epoch", value)
        results.reset()
        trainer.current_epoch += 1
        trainer.has_stepped = False
        self._stop_if_asked(run)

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

    def on_eval_end(self, run: Run, metrics: dict[str, float]) -> None:
        self._validated_at = time.monotonic()
        if self._is_validation_due:
            self._is_validation_due = False
            schedulers.advance(self.trainer, "step", self._batches, plateau=True)
        self._stop_if_asked(run)

    def state_dict(self) -> dict[str, Any]:
        trainer, results = self.trainer, self.trainer.training_results
        return {
            "batches": (trainer.epoch_batches, self._batches, self._total_batches),
            "flags": (trainer.has_stepped, self._is_validation_due),
            "values": vars(trainer.values),
            "results": [] if results is None else results.state_dict(),
            "metrics": compat.metric_states(self._module),
            **schedulers.state_dict(trainer),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer, self._resumed = self.trainer, state
        trainer.epoch_batches, self._batches, self._total_batches = state["batches"]
        trainer.has_stepped, self._is_validation_due = state["flags"]
        vars(trainer.values).update(state["values"])
        schedulers.load_state_dict(trainer, state)

    def merge_state_dicts(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        """Rank 0 takes over the sums of all earlier ranks, so that they count once."""
        assert self.trainer.run is not None
        if self.trainer.run.accel.one_program:  # Each host's step sees the batches of all.
            return states[0]
        results = merge_results([state["results"] for state in states])
        metrics = {
            name: merge_metric_states(
                name, self._module.get_submodule(name), [each["metrics"][name] for each in states]
            )
            for name in states[0]["metrics"]
        }
        if processes.rank():
            results, metrics = [], {}
        return {**states[0], "results": results, "metrics": metrics}

    def _restore_metrics(self, state: dict[str, Any]) -> None:
        trainer, results = self.trainer, self.trainer.training_results
        assert results is not None
        results.load_state_dict(state["results"])
        for name, saved in state["metrics"].items():
            moved = trainer.package.utilities.move_data_to_device(saved, trainer.device)
            compat.set_metric_state(self._module.get_submodule(name), moved)
