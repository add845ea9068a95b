"""The private names that `xltrain.lightning` needs: Lightning's, and through this package torch's and torchmetrics'.

Lightning's own callbacks read some private attributes of their trainer, which `TrainerInternals` provides.
"""

from __future__ import annotations

import importlib
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from xltrain._compat import torchmetrics_state, updates
from xltrain._compat.modules import MODULE_TABLES, require_module_internals
from xltrain._compat.private import unsupported

STRATEGY_OPTIMIZERS = "_lightning_optimizers"
"""The attribute of `trainer.strategy` that `self.optimizers()` returns."""

UPDATE_COUNT = torchmetrics_state.UPDATE_COUNT
metric_reductions = torchmetrics_state.reductions
metrics_in = torchmetrics_state.metrics_in
set_metric_state = torchmetrics_state.set_state
silence_step_order_warning = updates.silence_step_order_warning


def _lookup(package: str, module: str, name: str) -> Any:
    """A name of `lightning.pytorch` or `pytorch_lightning`, whichever `package` is."""
    try:
        return getattr(importlib.import_module(f"{package}.{module}"), name)
    except (ImportError, AttributeError) as error:
        raise unsupported(f"{package}.{module}.{name}", "xltrain.lightning") from error


def configure_optimizers(package: str, module: Any) -> tuple[list[Any], list[Any]]:
    """The module's optimizers and `LRSchedulerConfig`s, parsed and checked by Lightning."""
    return _lookup(package, "core.optimizer", "_init_optimizers_and_lr_schedulers")(module)  # type: ignore[no-any-return]


def log_hyperparameters(package: str, trainer: Any) -> None:
    """Give the module's and the DataModule's `hparams` to the loggers."""
    _lookup(package, "loggers.utilities", "_log_hyperparams")(trainer)


def logging_levels(package: str, hook: str, on_step: bool | None, on_epoch: bool | None) -> tuple[bool, bool]:
    """`on_step` and `on_epoch` of a `self.log` in `hook`. It raises where Lightning allows no such call."""
    validator = _lookup(package, "trainer.connectors.logger_connector.fx_validator", "_FxValidator")
    return validator.check_logging_and_get_default_levels(hook, on_step, on_epoch)  # type: ignore[no-any-return]


def last_checkpoints(callback: Any, trainer: Any) -> set[str]:
    """The `last.ckpt` files in a `ModelCheckpoint`'s folder."""
    return callback._find_last_checkpoints(trainer)  # type: ignore[no-any-return]


def combination_mode(combined: Any) -> str:
    """The `mode` of a `CombinedLoader`."""
    return combined._mode  # type: ignore[no-any-return]


def hparams_name(owner: Any) -> str | None:
    """The argument of `__init__` that holds all hyperparameters, if one does."""
    return vars(owner).get("_hparams_name")


def uncompiled(model: object) -> object:
    """The module that `torch.compile` has wrapped, or else `model`."""
    return getattr(model, "_orig_mod", model)


def trainer_of(module: Any) -> Any:
    """`module.trainer`, or None where that would raise."""
    return module._trainer


def set_device(module: nn.Module, device: Any) -> None:
    """Set `self.device` of each `LightningModule` in `module`, without moving anything."""
    for each in module.modules():
        if "_trainer" in vars(each):
            each._device = device


def metric_states(module: nn.Module) -> dict[str, dict[str, Any]]:
    """The state of each torchmetrics metric in `module`, by its name there."""
    metrics = {id(each): each for each in metrics_in(module)}
    named = [(name, metrics[id(each)]) for name, each in module.named_modules() if id(each) in metrics]
    return {name: torchmetrics_state.get_state(metric) for name, metric in named}


def batch_value(metric: Any) -> Tensor | None:
    """What a torchmetrics metric's latest call returned."""
    return metric._forward_cache  # type: ignore[no-any-return]


def share_members(owner: nn.Module, module: nn.Module) -> None:
    """Make `module`'s children, parameters and buffers those of `owner` too, under the same names."""
    require_module_internals("xltrain.lightning")
    for name in (*MODULE_TABLES, "_non_persistent_buffers_set"):
        vars(owner)[name] = vars(module)[name]


class _LoopView:
    """`trainer.fit_loop` and what hangs off it, as far as Lightning's callbacks read it."""

    def __init__(self, trainer: Any) -> None:
        vars(self).update(trainer=trainer, epoch_loop=self, val_loop=self, batch_progress=self)

    def __getattr__(self, name: str) -> Any:
        names = {
            "_batches_that_stepped": "logger_step",
            "_has_run": "has_validated",
            "is_last_batch": "is_last_batch",
            "should_update_logs": "is_logging_step",
            "max_epochs": "max_epochs",
            "max_steps": "max_steps",
        }
        if name not in names:
            raise AttributeError(
                f"xltrain's Trainer has none of Lightning's loops, and so no {name} in trainer.fit_loop."
            )
        return getattr(self.trainer, names[name])

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"xltrain's Trainer has none of Lightning's loops to set {name} in. Make a new Trainer.")

    def _should_check_val_epoch(self) -> bool:
        return bool(self.trainer.is_validation_epoch)


class TrainerInternals:
    """A base of the trainer."""

    _results = None
    """Makes Lightning's own `self.log` raise, as it does outside a loop."""

    def __init__(self) -> None:
        self.fit_loop = self._logger_connector = _LoopView(self)

    @property
    def _val_check_time_interval(self: Any) -> float | None:
        return self.val_check_seconds  # type: ignore[no-any-return]

    @property
    def _data_connector(self: Any) -> Any:
        return SimpleNamespace(_datahook_selector=SimpleNamespace(get_instance=self.data_hook_owner))
