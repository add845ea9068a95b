"""`LightningTask`: a `LightningModule` as a `Task`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from xltrain import Callback, ConfigError, Out, Run, Task
from xltrain._compat import lightning as compat
from xltrain.lightning.hooks import check_module, is_datamodule, overrides, package_of
from xltrain.lightning.loop import LightningHooks
from xltrain.lightning.state import TrainerState


class LightningTask(Task):
    """A `LightningModule` for an `Engine`, with its hooks, `self.log` and `self.trainer`. Weights keep their names.

    Args:
        module: The module. If it has no `configure_optimizers`, the engine's optimizer and schedule serve.
        datamodule: The DataModule that the batches come from, for its hooks and its state.
        trainer: The `Trainer` that makes this task. Leave it out.
    """

    isolates_torchmetrics = False
    lightning_module: Any

    def __init__(self, module: Any, datamodule: Any = None, *, trainer: TrainerState | None = None) -> None:
        super().__init__()
        check_module(module)
        if datamodule is not None and not is_datamodule(datamodule):
            raise ConfigError(
                f"datamodule is a {type(datamodule).__name__}, but it must be a LightningDataModule. Leave it out."
            )
        # The module is no child, as its weights would get a prefix. Its attributes are here for the sanity run to undo.
        vars(self).update(lightning_module=module, _module_attributes=vars(module))
        compat.share_members(self, module)
        state = trainer or TrainerState(package_of([module]))
        state.attach(module, datamodule)
        self.lightning_hooks = LightningHooks(state)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a new task on a copy of the module."""
        return type(self), (self.lightning_module, self.lightning_hooks.trainer.datamodule)

    def setup(self, stage: str) -> None:
        """Call `prepare_data`, `setup` and `configure_model`, which may build layers. An engine does so by itself.

        Args:
            stage: `fit`, `validate`, `test` or `predict`.
        """
        self.lightning_hooks.set_up(stage)

    def callbacks(self, run: Run) -> Sequence[Callback]:
        """The callbacks that call the module's hooks."""
        if run.data_world_size < run.world_size:
            raise ConfigError(
                "A LightningModule shards its data and syncs its logs over all processes, so it cannot run under "
                "parallel.tensor. Use parallel.tensor=1, or wrap its model in an xltrain.Task."
            )
        if run.stage != "predict":
            self._require({"train": "training_step", "val": "validation_step", "test": "test_step"}[run.stage])
        self.training = self.lightning_module.training
        return self.lightning_hooks.begin(run)

    def optimizers(self, make: Callable[..., Optimizer]) -> Optimizer:
        """What `configure_optimizers` gives. The module's schedulers advance as they do in Lightning."""
        module, trainer = self.lightning_module, self.lightning_hooks.trainer
        if self.run.validates:
            self._require("validation_step")
        if not overrides(module, "configure_optimizers"):
            return make(self.parameters())
        (optimizer,), trainer.lr_scheduler_configs = compat.configure_optimizers(trainer.package.__name__, module)
        compat.silence_step_order_warning(optimizer)
        return optimizer  # type: ignore[no-any-return]

    def step(self, batch: Any) -> Out:
        """`training_step`, with its hooks."""
        return self.lightning_hooks.training.training_step(batch)

    def eval_step(self, batch: Any) -> Out:
        """`validation_step` or `test_step`, with its hooks. Its metrics are those that it logs."""
        self.lightning_hooks.evaluation.evaluation_step(batch, self.run)
        return Out(None, 1)

    def predict_step(self, batch: Any) -> Any:
        """The module's `predict_step`, with its hooks."""
        hooks = self.lightning_hooks
        return hooks.evaluation.predict_step(batch, hooks.predict_loader)

    def finalize(self, metrics: dict[str, Any]) -> Mapping[str, Any]:
        """What the loader's batches have logged, with `val_loss` as `loss`."""
        return self.lightning_hooks.evaluation.finish_loader(self.run)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The module's `forward`."""
        return self.lightning_module(*args, **kwargs)

    def train(self, mode: bool = True) -> LightningTask:
        """The module's `train`."""
        self.training, steps = mode, self.lightning_hooks.steps
        if not mode:
            steps.modes_before_eval = steps.modes()
        self.lightning_module.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The module's `state_dict`."""
        return self.lightning_module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The module's `load_state_dict`."""
        return self.lightning_module.load_state_dict(*args, **kwargs)

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write `model.ckpt`, which the module's `load_from_checkpoint` opens.

        Args:
            folder: Where to.
        """
        self.lightning_hooks.trainer.writer.export(str(Path(folder, "model.ckpt")))

    def _require(self, name: str) -> None:
        if not overrides(self.lightning_module, name):
            raise ConfigError(
                f"{type(self.lightning_module).__name__} has no {name}, which this run needs. Define it, or leave that "
                "stage's data out."
            )
