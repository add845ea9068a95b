"""Reads, loads and swaps the weights of a task that is whole on this process."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from xltrain._utils import serialization
from xltrain._utils.console import first_few
from xltrain._utils.weight_names import match_names, uncompiled_name
from xltrain.accel import Accelerator
from xltrain.errors import ConfigError


def _differences(saved: Mapping[str, Any], own: Mapping[str, Any]) -> str:
    reshaped = [
        f"{name} is {list(saved[name].shape)} there and {list(value.shape)} here"
        for name, value in own.items()
        if isinstance(value, nn.Parameter) and not nn.parameter.is_lazy(value)
        if name in saved and saved[name].shape != value.shape
    ]
    differences = {
        "it lacks ": [name for name in own if name not in saved],
        "the task lacks ": [name for name in saved if name not in own],
        "": reshaped,
    }
    return "; ".join(lead + first_few(names) for lead, names in differences.items() if names)


def _renamed(saved: Mapping[str, Any], own: Mapping[str, Any]) -> Mapping[str, Any]:
    """`saved`, as it would be if its task had been compiled where this one is."""
    if saved.keys() == own.keys():
        return saved
    renamed = OrderedDict(match_names(saved, own))
    # torch keeps each module's version in this private attribute. A compiled module's own comes after its wrapper's.
    versions = {uncompiled_name(module): version for module, version in getattr(saved, "_metadata", {}).items()}
    modules = [module for module in getattr(own, "_metadata", {}) if uncompiled_name(module) in versions]
    vars(renamed)["_metadata"] = {module: versions[uncompiled_name(module)] for module in modules}
    return renamed


class Weights:
    """A task's parameters and buffers, by their names in its `state_dict`."""

    def __init__(self, task: nn.Module, accel: Accelerator) -> None:
        self._task = task
        self._accel = accel

    def state_dict(self) -> dict[str, Any]:
        """The weights themselves, not copies."""
        return self._task.state_dict(keep_vars=True)

    def on_host(self) -> dict[str, Any]:
        return serialization.pack(self.state_dict(), self._accel.to_host)

    def parts(self) -> Iterator[tuple[str, Any]]:
        """The `state_dict`'s items, with each part that this process has in place of a weight that is split."""
        return iter(self.state_dict().items())

    def snapshot(self, tensors: Sequence[Tensor]) -> list[Any]:
        """Copies on the host for a checkpoint, with `Pieces` for those that are split."""
        return self._accel.snapshot(tensors)

    def fitted(self, saved: Any, own: Callable[[], Any]) -> Any:
        """A `saved` state, with each tensor split if the one in its place in the present state, `own()`, is."""
        return saved

    def read_state(self, optimizer: Optimizer) -> None:
        """Finish loading an optimizer's state, where that has `Pieces` in it."""

    def buffers(self) -> dict[str, Tensor]:
        """The buffers that belong to the `state_dict`."""
        ids = set(map(id, self._task.buffers()))
        if not ids:
            return {}
        return {name: value for name, value in self.state_dict().items() if id(value) in ids}

    def load(self, weights: Mapping[str, Any], origin: object) -> None:
        """Put `weights` into the task, all of them or none."""
        own = self.state_dict()
        weights = _renamed(weights, own)
        found = _differences(weights, own)
        if not found:
            try:
                self._load_state_dict(weights)
            except RuntimeError as error:
                found = " ".join(str(error).split())
        if found:
            raise ConfigError(
                f"{origin} is from another model than this {type(self._task).__name__}: {found}. "
                "Build the model as that run did, or leave the checkpoint out. With init, init_skip passes over some "
                "weights."
            )
        self._accel.flush()

    @torch.no_grad()
    def assign(self, weights: Mapping[str, Tensor]) -> None:
        """Overwrite some of the weights."""
        if not weights:
            return
        own = self.state_dict()
        for name, value in match_names(weights, own).items():
            if name in own:
                self._put(own[name], value)
        self._accel.flush()

    @contextlib.contextmanager
    def swapped(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Lend the task some other weights for a while."""
        before = {}
        if weights:
            own = self.state_dict()
            before = {name: own[name].detach().clone() for name in weights}
        self.assign(weights)
        try:
            yield
        finally:
            self.assign(before)

    def _load_state_dict(self, weights: Mapping[str, Any]) -> None:
        self._task.load_state_dict(weights)

    def _put(self, weight: Tensor, value: Any) -> None:
        weight.copy_(value)
