"""The hooks that come before and after any of Lightning's loops, from `prepare_data` to `teardown`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from xltrain import Callback, ConfigError, Run
from xltrain._compat import lightning as compat
from xltrain.lightning import data
from xltrain.lightning.evaluation import LightningEvaluation
from xltrain.lightning.metrics import (
    Values,
    gather_metric_states,
    own_metric_state,
)
from xltrain.lightning.state import TrainerState
from xltrain.lightning.steps import Modes, ModuleSteps, set_modes
from xltrain.lightning.training import LightningTraining

_FUNCTIONS = {"train": "fit", "val": "validate", "test": "test", "predict": "predict"}


class LightningHooks(Callback):
    """A task's first callback. Under a plain `Engine` it also keeps what a `Trainer` would have in its `.ckpt`."""

    def __init__(self, trainer: TrainerState) -> None:
        self.trainer, self._module = trainer, trainer.lightning_module
        self.sanity_check: Callable[[], object] | None = None
        self.predict_loader: str | None = None
        self.last_predict_loader: str | None = None
        """The engine predicts with one loader at a time. These are the indices of this one and the last, if several."""
        self.steps = ModuleSteps(trainer)
        self.evaluation = LightningEvaluation(trainer, self.steps)
        self.training = LightningTraining(trainer, self.steps, None)
        self._predict_modes: Modes = {}
        """As the first hooks of a prediction have left them. The engine sets the modes anew for each loader."""
        self._stage: str | None = None
        """The stage that has been set up, until its teardown."""
        self._outer_run: Run | None = None
        """The run that was begun first. A callback may start an evaluation in the middle of it."""

    def set_up(self, stage: str) -> None:
        """Call the hooks that come before the weights are loaded, unless they have been called for this stage."""
        trainer, module = self.trainer, self._module
        trainer.state.fn = stage = trainer.package.trainer.states.TrainerFn(stage)
        trainer.attach(module, trainer.datamodule)
        compat.set_device(module, trainer.device)
        if self._stage != stage or not data.is_set_up(module, stage):
            trainer.package.utilities.parsing.clean_namespace(module.hparams)
            trainer.attach_callbacks()
            if not trainer.leads and trainer.checkpoint_callbacks:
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
            self._stage = stage

    def tear_down(self) -> None:
        trainer = self.trainer
        stage, self._stage = trainer.state.fn, None
        data.tear_down(trainer.datamodule, stage)
        for callback in trainer.callbacks:
            callback.teardown(trainer, self._module, stage=stage)
        data.tear_down(self._module, stage)

    def report_failure(self, error: BaseException) -> None:
        trainer = self.trainer
        trainer.state.status = trainer.package.trainer.states.TrainerStatus.INTERRUPTED
        trainer.writer.abandon()
        self._stage = None
        for owner in (trainer.datamodule, self._module):
            data.forget(owner, trainer.state.fn)
        trainer.call("on_exception", error)
        if trainer.datamodule is not None:
            trainer.datamodule.on_exception(error)

    def begin(self, run: Run) -> list[Callback]:
        """The callbacks for a call of the engine. The weights are not on the device yet."""
        trainer = self.trainer
        trainer.run, trainer.device = run, run.device
        if not trainer.leads and self._outer_run is None:
            self._adopt_settings(run)
            self.set_up(_FUNCTIONS[run.stage])
        self.steps.check_device(run.device)
        if run.stage != "train":
            return [self, self.evaluation]
        self.training = LightningTraining(trainer, self.steps, self.sanity_check)
        return [self, self.evaluation, self.training]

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
        if run.stage == "predict":
            self._begin_predicting()

    @torch.no_grad()
    def _begin_predicting(self) -> None:
        self.trainer.set_stage("predict")
        if self.predict_loader in (None, "0"):
            self.steps.call_model_eval("predict")
            self.trainer.call("on_predict_start")
            self.trainer.call("on_predict_epoch_start")
            self._predict_modes = self.steps.modes()
        set_modes(self._predict_modes)

    @torch.no_grad()
    def _end_predicting(self) -> None:
        restored = self.steps.modes()
        set_modes(self._predict_modes)
        self.trainer.call("on_predict_epoch_end")
        self.trainer.call("on_predict_end")
        set_modes(restored)

    def on_end(self, run: Run, error: BaseException | None) -> None:
        trainer = self.trainer
        if run is not self._outer_run:
            trainer.run = self._outer_run or run
            return
        self._outer_run = trainer.batch = trainer.loader_index = trainer.results = None
        trainer.in_step = trainer.has_stepped = False
        if error is None and run.stage == "train":
            trainer.writer.flush()
            trainer.call("on_train_end")
            trainer.call("on_fit_end")
        elif error is None and run.stage == "predict" and self.predict_loader == self.last_predict_loader:
            self._end_predicting()
        trainer.set_stage(None)
        if not trainer.leads:
            if error is None:
                self.tear_down()
            else:
                self.report_failure(error)

    def state_dict(self) -> dict[str, Any]:
        trainer = self.trainer
        if trainer.leads:
            return {}
        extras = {"callbacks": trainer.writer.callback_states(), **trainer.writer.datamodule_state()}
        extras |= {"state_dict": self._module.state_dict(), "epoch": trainer.current_epoch}
        extras["global_step"] = trainer.global_step
        trainer.call("on_save_checkpoint", extras)
        return {"extras": {key: value for key, value in extras.items() if key != "state_dict"}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer, extras = self.trainer, state["extras"]
        trainer.call("on_load_checkpoint", {**extras, "state_dict": self._module.state_dict()})
        trainer.writer.load_callback_states(extras["callbacks"])
        trainer.writer.load_datamodule_state(extras)

    def load_evaluation_state(self, state: dict[str, Any]) -> None:
        self._module.on_load_checkpoint({**state["extras"], "state_dict": self._module.state_dict()})
