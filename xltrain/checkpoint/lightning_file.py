"""Reads the weights in a Lightning `.ckpt`, without Lightning and without running pickled code.

Beside its `state_dict`, such a file holds any objects that the user has: hyperparameters, callbacks' state, whole
modules. `weights_only=True` refuses those, and `safe_globals` can't stand in for them all: not for a subclass of dict
or list, nor for a function of `os`. So the pickle is read with an inert record in the place of each class and function
that it names. Nothing is imported. Then only the tensors in `state_dict` are built from their records.
"""

from __future__ import annotations

import types
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from xltrain._compat.pickled_tensors import WITH_ATTRIBUTES, UnpicklerWithoutExtensions, tensor_builders
from xltrain._utils.serialization import mapping_like
from xltrain.checkpoint.state import UnreadableCheckpoint


def is_lightning_state(state: dict[str, Any]) -> bool:
    """Whether a file's contents are laid out as Lightning's. A module may have added a `"model"` of its own."""
    is_ours = "model" in state and "pytorch-lightning_version" not in state
    return isinstance(state.get("state_dict"), dict) and not is_ours


def as_weights(state: dict[str, Any]) -> dict[str, Any]:
    """Lightning's state as one of ours that has weights, and the step and epoch that they are from, but no run."""
    counters = {"step": state.get("global_step"), "epoch": state.get("epoch")}
    return {"model": state["state_dict"], **{key: value for key, value in counters.items() if type(value) is int}}


def read_past_objects(path: Path, mmap: bool) -> dict[str, Any] | None:
    """`as_weights` of a file whose pickle `weights_only=True` has refused; None if it is not Lightning's.

    That refusal must come first: it shows that the file is no TorchScript archive, which `torch.load` would run.
    """
    inert = types.ModuleType(__name__)
    vars(inert)["Unpickler"] = _InertUnpickler
    # Mapped, the optimizers' state is never read; and torch takes only a zip file, which it reads with our unpickler.
    state = torch.load(path, map_location="cpu", pickle_module=inert, weights_only=False, mmap=True)
    if not isinstance(state, dict) or not is_lightning_state(state):
        return None
    builders = tensor_builders() | {"torch.Size": torch.Size, "torch.device": torch.device}
    weights = {}
    for name, record in state["state_dict"].items():
        value = _build(record, builders, name)
        weights[name] = value.clone() if isinstance(value, torch.Tensor) and not mmap else value
    return as_weights({**state, "state_dict": mapping_like(state["state_dict"], weights)})


class _Record:
    """Stands for an object in a pickle. It keeps its constructor's arguments, and drops its attributes and items."""

    name = "object"
    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any, **keywords: Any) -> _Record:
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __call__(self, *arguments: Any) -> _Record:
        return self

    def _drop(self, *contents: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = _drop


def _record_class(name: str) -> type[_Record]:
    """A new class each time, as a pickle can set the attributes of whatever it is given."""
    return type("Record", (_Record,), {"name": name})


class _InertUnpickler(UnpicklerWithoutExtensions):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch" and isinstance(vars(torch).get(name), (torch.dtype, torch.qscheme)):
            return vars(torch)[name]
        if (module, name) == ("torch.storage", "UntypedStorage"):  # torch looks up the typed storages itself.
            return types.SimpleNamespace(dtype=torch.uint8)
        if module in ("builtins", "__builtin__") and name == "getattr":  # So a nested class is named.
            return lambda owner, attribute: _record_class(str(attribute))
        return _record_class(f"{module}.{name}")


def _build(value: Any, builders: dict[str, Callable[..., Any]], entry: str) -> Any:
    """`value`, from the `state_dict`'s `entry`, with tensors in the place of their records."""
    if type(value) in (list, tuple):
        return type(value)(_build(each, builders, entry) for each in value)
    if isinstance(value, dict):
        return {_build(key, builders, entry): _build(each, builders, entry) for key, each in value.items()}
    if isinstance(value, _Record) and value.name == WITH_ATTRIBUTES:
        function, _, arguments, _ = value.arguments
        return _build(function(*arguments), builders, entry)
    if isinstance(value, _Record) and value.name in builders:
        return builders[value.name](*_build(value.arguments, builders, entry))
    if isinstance(value, _Record) or (isinstance(value, type) and issubclass(value, _Record)):
        raise UnreadableCheckpoint(f"its weight {entry} holds a {value.name}, which only pickled code could restore")
    return value
