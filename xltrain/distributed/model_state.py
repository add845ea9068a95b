"""Reads, loads and temporarily swaps a task's parameters and buffers, whether they are whole or sharded.

Each `Strategy` has a `Weights`, so the engine's code for checkpoints and evaluation is the same under all of them.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from xltrain._compat.state_dict import module_versions, set_module_versions
from xltrain._utils import serialization
from xltrain._utils.console import counted, first_few
from xltrain._utils.shards import ShardedTensor, map_state, to_full_tensors
from xltrain._utils.weight_names import match_names, uncompiled_name
from xltrain.accel import Accelerator
from xltrain.distributed.tensor_plan import TensorPlan
from xltrain.errors import ConfigError


class Weights:
    """The parameters and buffers of a task that is whole on this process, by their names in its `state_dict`."""

    def __init__(self, task: nn.Module, accel: Accelerator) -> None:
        self._task = task
        self._accel = accel

    def state_dict(self) -> dict[str, Any]:
        """The weights themselves, not copies."""
        return self._task.state_dict(keep_vars=True)

    def buffers(self) -> dict[str, Tensor]:
        """The persistent buffers."""
        ids = set(map(id, self._task.buffers()))
        if not ids:
            return {}
        return {name: value for name, value in self.state_dict().items() if id(value) in ids}

    def local_items(self) -> Iterator[tuple[str, Any]]:
        """The `state_dict`'s items. A sharded weight is replaced by one item for each shard that this process holds."""
        return iter(self.state_dict().items())

    def on_host(self) -> dict[str, Any]:
        """A copy of the `state_dict` in host memory, packed as for a checkpoint."""
        return serialization.pack(self.state_dict(), self._accel.to_host)

    def snapshot(self, tensors: Sequence[Tensor]) -> list[Any]:
        """Copies of `tensors` in host memory, for a checkpoint. A sharded one becomes a `ShardedTensor`."""
        return self._accel.snapshot(tensors)

    def load(self, weights: Mapping[str, Any], origin: object) -> None:
        """Load a whole `state_dict`, or refuse one that does not fit. `origin` names its source in the error."""
        current = self.state_dict()
        weights = _with_names_of(weights, current)
        mismatch = _describe_mismatch(weights, current)
        if not mismatch:
            try:
                self._load_state_dict(weights)
            except RuntimeError as error:
                mismatch = " ".join(str(error).split())
        if mismatch:
            raise ConfigError(
                f"{origin} is from another model than this {type(self._task).__name__}: {mismatch}. "
                "Build the model as that run did, or leave the checkpoint out. With init, init_rename=[OLD:NEW] loads "
                "weights under other names, as into a wrapper or a reference copy, and init_skip leaves some as they "
                "were built."
            )
        self._accel.flush()

    @torch.no_grad()
    def assign(self, weights: Mapping[str, Tensor]) -> None:
        """Overwrite some of the weights in place."""
        if not weights:
            return
        current = self.state_dict()
        for name, value in match_names(weights, current).items():
            if name in current:
                self._copy_into(current[name], value)
        self._accel.flush()

    @contextlib.contextmanager
    def swapped(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """A context in which some of the weights have other values, such as an EMA's."""
        before = {}
        if weights:
            current = self.state_dict()
            before = {name: current[name].detach().clone() for name in weights}
        self.assign(weights)
        try:
            yield
        finally:
            self.assign(before)

    def reshard_state(self, saved: Any, current_state: Callable[[], Any]) -> Any:
        """Callbacks' `saved` state, with each tensor sharded if its counterpart in `current_state()` is."""
        return saved

    def reshard_optimizer_state(self, optimizer: Optimizer) -> None:
        """After `optimizer.load_state_dict`, read this process's part of each `ShardedTensor` in its state."""

    def _load_state_dict(self, weights: Mapping[str, Any]) -> None:
        self._task.load_state_dict(weights)

    def _copy_into(self, weight: Tensor, value: Any) -> None:
        weight.copy_(value)


class ShardedWeights(Weights):
    """Weights under `parallel=fsdp`. Subclasses say which tensors are sharded; here none is, as on a single device.

    A checkpoint's tensors arrive as `ShardedTensor`s or memory-mapped, and are read one at a time, so that the whole
    model is never in memory.
    """

    def is_sharded(self, tensor: object) -> bool:
        """Whether `tensor` is sharded over the devices."""
        return False

    def shard_like(self, saved: ShardedTensor, like: Tensor) -> Tensor:
        """Read `saved` onto the device, sharded as `like` is."""
        raise NotImplementedError

    def read_as_saved(self, saved: Tensor | ShardedTensor, path: tuple[Any, ...]) -> Tensor:
        """Read the tensor at that `path` of the callbacks' state, which has no counterpart in the current state."""
        return to_full_tensors(saved)

    def reshard_state(self, saved: Any, current_state: Callable[[], Any]) -> Any:
        current = None
        with contextlib.suppress(AttributeError):  # Some of a callback's state may not exist before the first step.
            current = current_state()

        def reshard(value: Tensor | ShardedTensor, path: tuple[Any, ...]) -> Tensor:
            like: Any = None
            with contextlib.suppress(LookupError, TypeError):
                like = functools.reduce(operator.getitem, path, current)  # type: ignore[arg-type]
            if not isinstance(like, Tensor) or like.shape != value.shape:
                return self.read_as_saved(value, path)
            if self.is_sharded(like):
                return self.shard_like(ShardedTensor.of(value), like)
            return to_full_tensors(value)

        return map_state(reshard, saved)

    def reshard_optimizer_state(self, optimizer: Optimizer) -> None:
        for param, state in optimizer.state.items():
            if isinstance(param, Tensor):
                optimizer.state[param] = map_state(functools.partial(self._read_state_of, param), state)
            else:
                optimizer.state[param] = to_full_tensors(state)

    def _read_state_of(self, param: Tensor, value: Tensor | ShardedTensor, path: object) -> Tensor:
        if isinstance(value, Tensor):
            return value
        if value.dtype.is_floating_point and param.is_floating_point():
            value = value.to(param.dtype)  # As `Optimizer.load_state_dict` does.
        if self.is_sharded(param) and value.shape == param.shape:
            return self.shard_like(value, param)
        return value.read_full().to(param.device)

    def _load_state_dict(self, weights: Mapping[str, Any]) -> None:
        current, remaining = self.state_dict(), dict(weights)
        with torch.no_grad():
            for name in weights:
                if isinstance(current[name], nn.Parameter):
                    self._copy_into(current[name], remaining.pop(name))
        buffers: Any = copy.copy(weights)  # A copy keeps the modules' versions.
        buffers.clear()
        buffers.update(to_full_tensors(remaining))
        self._task.load_state_dict(buffers, strict=False)

    def _copy_into(self, weight: Tensor, value: Any) -> None:
        if self.is_sharded(weight) and not self.is_sharded(value):
            value = self.shard_like(ShardedTensor.of(value), weight)
        weight.copy_(to_full_tensors(value))


def describe_sharding(
    shards: int, devices: int, blocks: int | None, local_bytes: int, total_bytes: int, plan: TensorPlan | None = None
) -> str:
    """The line that a run under `parallel=fsdp` logs at its start."""
    layout = f"weights sharded over {counted(shards, 'device')}"
    if plan is not None:
        layout = f"tensor parallel, {counted(len(plan.split_dims), 'weight')} split over {plan.size} devices; {layout}"
        devices //= plan.size
    if devices > shards:
        layout += f", in {devices // shards} replicas"
    if blocks is not None:
        layout += f"; {counted(blocks, 'block')}"
    return (
        f"parallel: fsdp, {layout}; a device holds {local_bytes:,} of their {total_bytes:,} bytes, and the same share "
        "of the gradients and the optimizer's state"
    )


def _with_names_of(saved: Mapping[str, Any], current: Mapping[str, Any]) -> Mapping[str, Any]:
    """`saved` under the names of `current`. They differ where `torch.compile` has wrapped a module in only one."""
    if saved.keys() == current.keys():
        return saved
    renamed = OrderedDict(match_names(saved, current))
    # A compiled module comes after its wrapper, so its own version wins.
    versions = {uncompiled_name(module): version for module, version in (module_versions(saved) or {}).items()}
    modules = [module for module in module_versions(current) or () if uncompiled_name(module) in versions]
    set_module_versions(renamed, {module: versions[uncompiled_name(module)] for module in modules})
    return renamed


def _describe_mismatch(saved: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    """The missing, unexpected and reshaped weights in words; empty if there are none."""
    reshaped = [
        f"{name} is {list(saved[name].shape)} there and {list(value.shape)} here"
        for name, value in current.items()
        if isinstance(value, nn.Parameter) and not nn.parameter.is_lazy(value)
        if name in saved and saved[name].shape != value.shape
    ]
    differences = {
        "it lacks ": [name for name in current if name not in saved],
        "the task lacks ": [name for name in saved if name not in current],
        "": reshaped,
    }
    return "; ".join(prefix + first_few(names) for prefix, names in differences.items() if names)
