"""Calls a module's four steps with the arguments that they take, after its batch transfer hooks."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from xltrain import ConfigError
from xltrain.lightning.hooks import STEPS, overrides
from xltrain.lightning.state import TrainerState

Modes = dict[nn.Module, bool]
"""Each layer's `training` flag."""

_INPUT_TYPES = {"bf16-true": torch.bfloat16, "64-true": torch.float64}
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class ModuleSteps:
    """Looks up, once, what each batch would."""

    def __init__(self, trainer: TrainerState) -> None:
        self.trainer, self._module = trainer, trainer.lightning_module
        self._takes_index = {name: _takes_index(getattr(self._module, name)) for name in STEPS}
        self._input_type = _INPUT_TYPES.get(trainer.precision)
        self._transfer_hooks = [name for name in _TRANSFER_HOOKS if overrides(trainer.data_hook_owner(name), name)]
        self.transfers = bool(self._transfer_hooks or self._input_type)
        """Whether `transferred` has anything to do."""
        self.modes_before_eval: Modes = {}

    def modes(self) -> Modes:
        return {layer: layer.training for layer in self._module.modules()}

    def call_model_eval(self, loop: str) -> None:
        """The engine has called `eval()` already. A module's own hook takes the place of that call, so it is undone."""
        hook = f"on_{loop}_model_eval"
        if overrides(self._module, hook):
            set_modes(self.modes_before_eval)
        self.trainer.call(hook)

    def check_device(self, device: torch.device) -> None:
        if device.type != "cpu" and "on_before_batch_transfer" in self._transfer_hooks:
            raise ConfigError(
                "xltrain serves on_before_batch_transfer on the CPU only, as the engine moves each batch to the device "
                "before any hook. Do that work in the loader's collate_fn, or in on_after_batch_transfer."
            )

    def call(self, name: str, batch: Any, index: int, loader: int | None) -> Any:
        trainer = self.trainer
        arguments = [batch, index] if self._takes_index[name] else [batch]
        if loader is not None:
            arguments.append(loader)
        trainer.hook, trainer.in_step = name, trainer.run is not None
        result = getattr(self._module, name)(*arguments)
        trainer.hook, trainer.in_step = "", False
        return result

    def transferred(self, batch: Any, loader: int) -> Any:
        trainer, dtype = self.trainer, self._input_type
        if dtype is not None:
            batch = trainer.package.core.module.apply_to_collection(
                batch, Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor
            )
        before, transfer, after = (getattr(trainer.data_hook_owner(name), name) for name in _TRANSFER_HOOKS)
        return after(transfer(before(batch, loader), trainer.device, loader), loader)

    def evaluate(self, loop: str, batch: Any, index: int, loader: int | None) -> Any:
        """One batch of the `loop` named `validation`, `test` or `predict`, with its hooks."""
        trainer = self.trainer
        if self.transfers:
            batch = self.transferred(batch, loader or 0)
        arguments = (batch, index) if loader is None else (batch, index, loader)
        trainer.batch, trainer.loader_index = batch, loader
        trainer.call(f"on_{loop}_batch_start", *arguments)
        outputs = self.call(f"{loop}_step", batch, index, loader)
        trainer.call(f"on_{loop}_batch_end", outputs, *arguments)
        trainer.batch = trainer.loader_index = None
        return outputs


def set_modes(modes: Modes) -> None:
    for layer, training in modes.items():
        layer.training = training


def _takes_index(step: Callable[..., Any]) -> bool:
    parameters = inspect.signature(step).parameters.values()
    return len(parameters) > 1 or any(each.kind is each.VAR_POSITIONAL for each in parameters)
