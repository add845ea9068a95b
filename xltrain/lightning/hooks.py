"""Recognizes Lightning's classes under both of its names, and refuses, before a run, the hooks that aren't served."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterable
from typing import Any

from xltrain import ConfigError

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")

REFUSED_HOOKS = {
    "backward": "The engine runs the backward pass. Use on_before_backward or on_after_backward.",
    "optimizer_step": "The engine steps the optimizer. Warm up with a scheduler, and do other work in "
    "on_before_optimizer_step or on_train_batch_end.",
    "optimizer_zero_grad": "The engine sets the gradients to None after each step. Remove it.",
    "on_validation_model_train": "The engine gives each layer its mode back after a validation. Remove it.",
    "on_test_model_train": "The engine gives each layer its mode back after a test. Remove it.",
    "configure_sharded_model": "Rename it to configure_model.",
    "log": "Give your method another name, and call self.log from it.",
    "training_epoch_end": "Lightning 2 has removed it too. Use on_train_epoch_end.",
    "validation_epoch_end": "Lightning 2 has removed it too. Use on_validation_epoch_end.",
    "test_epoch_end": "Lightning 2 has removed it too. Use on_test_epoch_end.",
}

REFUSED_CALLBACKS = {
    "BasePredictionWriter": "Write what trainer.predict returns, or use a callback's on_predict_batch_end.",
    "BatchSizeFinder": "Use xltrain's mode=find_batch_size.",
    "LearningRateFinder": "Use xltrain's mode=find_lr.",
    "DeviceStatsMonitor": "Leave it out, or use xltrain's Engine, which logs perf/peak_memory_mb.",
    "ThroughputMonitor": "Leave it out, or use xltrain's Engine, which logs perf/samples_per_second.",
    "GradientAccumulationScheduler": "Use a fixed accumulate_grad_batches.",
    "ModelPruning": "Prune after the fit, with torch.nn.utils.prune.",
    "SpikeDetection": "Use xltrain.callbacks.SpikeGuard.",
    "StochasticWeightAveraging": "Use xltrain's Engine with xltrain.callbacks.EMA.",
    "WeightAveraging": "Use xltrain's Engine with xltrain.callbacks.EMA.",
}

STEPS = ("training_step", "validation_step", "test_step", "predict_step")


def package_of(objects: Iterable[object]) -> Any:
    """`lightning.pytorch` or `pytorch_lightning`: the one that `objects` come from, else the one that is in use."""
    for each in objects:
        for kind in type(each).__mro__:
            for name in _PACKAGES:
                if kind.__module__.startswith(name + "."):
                    return sys.modules[name]
    for name in sorted(_PACKAGES, key=lambda name: name not in sys.modules):
        if importlib.util.find_spec(name.partition(".")[0]):
            return importlib.import_module(name)
    raise ConfigError(
        'xltrain.lightning needs Lightning, which is not installed. Run pip install "xltrain[lightning]".'
    )


def is_a(value: object, *names: str) -> bool:
    """Whether `value` is an instance of one of Lightning's classes of these names."""
    return any(kind.__name__ in names and kind.__module__.startswith(_PACKAGES) for kind in type(value).__mro__)


def is_lightning_module(value: object) -> bool:
    """Whether `value` is a `LightningModule`, of `lightning` or `pytorch_lightning`.

    Args:
        value: Any object.
    """
    return is_a(value, "LightningModule")


def is_datamodule(value: object) -> bool:
    """Whether `value` is a `LightningDataModule`, of `lightning` or `pytorch_lightning`.

    Args:
        value: Any object.
    """
    return is_a(value, "LightningDataModule")


def overrides(owner: object, name: str) -> bool:
    """Whether a module, DataModule or callback has a method `name` other than the default of Lightning's base class."""
    if owner is None:
        return False
    bases = ("core.", "callbacks.callback")
    defaults = tuple(f"{package}.{base}" for package in _PACKAGES for base in bases)
    if name in vars(owner):
        return callable(vars(owner)[name])
    definer = next((kind for kind in type(owner).__mro__ if name in vars(kind)), None)
    return definer is not None and not definer.__module__.startswith(defaults) and callable(getattr(owner, name))


def check_module(module: Any) -> None:
    """Refuse a module that asks for what the adapter doesn't do."""
    kind = type(module).__name__
    if not is_lightning_module(module):
        raise ConfigError(f"The model is a {kind}, but it must be a LightningModule. Train a Task with xltrain.Engine.")
    if not module.automatic_optimization:
        raise ConfigError(
            f"{kind} sets automatic_optimization = False, and xltrain doesn't serve manual optimization. For several "
            "optimizers, write an xltrain.Task whose optimizers() returns a Phase for each."
        )
    for name, remedy in REFUSED_HOOKS.items():
        # An earlier task has put its own `log` on the instance.
        if type(module).log.__module__.startswith(_PACKAGES) if name == "log" else not overrides(module, name):
            continue
        raise ConfigError(f"{kind} defines {name}, which xltrain would never call. {remedy}")
    for name in STEPS:
        if "dataloader_iter" in inspect.signature(getattr(module, name)).parameters:
            raise ConfigError(f"{kind}.{name} takes dataloader_iter, but the engine reads the data. Take a batch.")


def check_callback(callback: object) -> None:
    """Refuse what is no callback, and those of Lightning's that work on its loops or strategies."""
    kind = type(callback).__name__
    if not is_a(callback, "Callback"):
        raise ConfigError(f"A callback is a {kind}, but it must be an instance of Lightning's Callback, or xltrain's.")
    for name, remedy in REFUSED_CALLBACKS.items():
        if is_a(callback, name):
            raise ConfigError(f"xltrain doesn't serve the callback {name}. {remedy}")
