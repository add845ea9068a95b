"""What `self.log` is given, and its reduction over an epoch's batches and over the processes.

A value on a device stays there until somebody reads it, so that logging costs no sync in each step.
"""

from __future__ import annotations

import importlib
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from xltrain import ConfigError
from xltrain._compat import lightning as compat
from xltrain.accel import Accelerator, Scalar
from xltrain.lightning import processes

_MAX_PENDING = 1024
_REDUCTIONS: dict[Any, str] = {
    **{name: name for name in ("mean", "sum", "min", "max")},
    **{function: function.__name__ for function in (torch.mean, torch.sum, torch.min, torch.max, sum, min, max)},
    "avg": "mean",
}

Key = tuple[str, str, int | None]
"""The hook that logs a value, its name, and the loader's index if there are several."""


@dataclass(slots=True)
class Entry:
    """One name that one hook logs."""

    name: str
    on_step: bool
    on_epoch: bool
    reduction: str
    logger: bool
    prog_bar: bool
    sync_dist: bool
    in_batch: bool
    """Whether it is logged with each batch, so that every process has a part of the epoch's value."""
    loader: int | None
    suffix: str
    metric: str | None = None
    """For a torchmetrics metric, its name in the module."""
    last: Scalar | None = None
    total: float = 0.0
    weight: float = 0.0
    pending: list[tuple[Scalar, Scalar]] = field(default_factory=list)
    is_reduced: bool = False
    is_new: bool = False
    """Whether the engine has yet to be given `last`."""

    def full_name(self, level: str) -> str:
        forked = f"_{level}" if self.on_step and self.on_epoch else ""
        return self.name + forked + self.suffix

    def accumulate(self, value: float, weight: float) -> None:
        if self.reduction == "mean":
            self.total += value * weight
        elif self.reduction == "sum" or not self.weight:
            self.total += value
        elif math.isnan(value) or (value < self.total if self.reduction == "min" else value > self.total):
            self.total = value
        self.weight += weight

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def value(self) -> float:
        if self.reduction != "mean":
            return self.total
        return self.total / self.weight if self.weight else math.nan


def reduction_name(reduce_fx: Any) -> str:
    name = _REDUCTIONS.get(reduce_fx.lower() if isinstance(reduce_fx, str) else reduce_fx)
    if name is None:
        raise ConfigError(
            f"reduce_fx={reduce_fx!r} must be mean, sum, min or max. For another, log a torchmetrics metric."
        )
    return name


def batch_size(batch: Any) -> int | None:
    """The rows of the batch's first tensor, which is Lightning's rule; None if it has no tensor."""
    if isinstance(batch, Tensor):
        return batch.shape[0] if batch.ndim else 1
    if isinstance(batch, Mapping):
        batch = batch.values()
    elif hasattr(batch, "__dataclass_fields__"):
        batch = [getattr(batch, name) for name in batch.__dataclass_fields__]
    if isinstance(batch, str) or not isinstance(batch, Iterable):
        return None
    return next((size for size in map(batch_size, batch) if size is not None), None)


class Values:
    """The latest values by name, as the trainer's three dicts of metrics have them."""

    def __init__(self) -> None:
        self.callback: dict[str, Tensor] = {}
        self.logged: dict[str, Tensor] = {}
        self.progress_bar: dict[str, float] = {}

    def put(self, entry: Entry, level: str, value: float, for_callbacks: bool = True) -> None:
        name, tensor = entry.full_name(level), torch.tensor(value)
        if for_callbacks:
            self.callback[name] = self.callback[entry.name + entry.suffix] = tensor
        if entry.logger:
            self.logged[name] = tensor
        if entry.prog_bar:
            self.progress_bar[name] = value


class Results:
    """The entries of one training epoch, or of one evaluation."""

    def __init__(self, module: nn.Module, accel: Accelerator, values: Values, training: bool) -> None:
        self.entries: dict[Key, Entry] = {}
        self.epoch: dict[Key, tuple[Entry, float]] = {}
        """What `reduce` has found."""
        self.has_new_steps = False
        self._module, self._accel, self._values, self._training = module, accel, values, training
        # Under XLA's SPMD, each process's step has seen the batches of all.
        self._is_distributed = processes.world_size() > 1 and not accel.one_program

    def add(self, entry: Entry, value: Any, weight: Scalar) -> None:
        entry.is_reduced = False
        if entry.metric is not None:
            value = compat.batch_value(value) if entry.on_step else None
            if not isinstance(value, Tensor):
                return
        scalar = self._scalar(entry.name, value)
        if entry.on_step:
            entry.last, entry.is_new, self.has_new_steps = scalar, True, True
        if not entry.on_epoch or entry.metric is not None:
            return
        if isinstance(weight, Tensor):
            weight = self._accel.keep(weight)
        if isinstance(scalar, Tensor) or isinstance(weight, Tensor):
            entry.pending.append((scalar, weight))
            if len(entry.pending) >= _MAX_PENDING:
                self._read_pending()
        else:
            entry.accumulate(scalar, weight)

    def forget_batch_values(self) -> None:
        """This process has had no batch in the step, so its last one's values must not count again."""
        for entry in self.entries.values():
            if entry.in_batch:
                entry.last = None

    def latest_steps(self, loader: int | None = None) -> list[tuple[Entry, Scalar]]:
        """The latest value of each entry with `on_step`, unread."""
        entries = self.entries.values()
        return [(each, each.last) for each in entries if each.last is not None and each.loader == loader]

    def publish_steps(self, steps: list[tuple[Entry, Scalar]], together: bool = False) -> list[tuple[Entry, float]]:
        """Read step values, and make them the trainer's. If all processes call this `together`, `sync_dist` applies."""
        self.has_new_steps = False
        read = list(zip([entry for entry, _ in steps], self._read([value for _, value in steps]), strict=True))
        if together and self._is_distributed:
            parts = {entry.full_name("step"): _with_value(entry, value) for entry, value in read}
            read = [(entry, entry.value()) for entry in _merge(processes.all_gather(parts), in_batch=False).values()]
        for entry, value in read:
            self._values.put(entry, "step", value, for_callbacks=self._training)
        return read

    def refresh(self) -> None:
        """Bring the trainer's dicts up to date with what this process has logged, with no collective."""
        if self.has_new_steps and self._training:
            self.publish_steps(self.latest_steps())
        for entry in self.entries.values():
            if not (entry.is_reduced or entry.in_batch or entry.metric):
                self._read_pending()
                self._values.put(entry, "epoch", entry.value())

    def reduce(self) -> None:
        """Compute the epoch's value of each entry that has been logged since the last call. This is a collective."""
        self._read_pending()
        new = {key: entry for key, entry in self.entries.items() if entry.on_epoch and not entry.is_reduced}
        for entry in new.values():
            entry.is_reduced = True
        if self._is_distributed:
            parts = {key: _with_value(entry) for key, entry in new.items()}
            new = _merge(processes.all_gather(parts), in_batch=True)
        for key, entry in new.items():
            value = entry.value() if entry.metric is None else self._compute(entry.name, entry.metric)
            self.epoch[key] = entry, value
            self._values.put(entry, "epoch", value)

    def reset(self) -> None:
        """Forget all entries, and reset the torchmetrics metrics among them."""
        for entry in [*self.entries.values(), *(entry for entry, _ in self.epoch.values())]:
            if entry.metric is not None:
                self._module.get_submodule(entry.metric).reset()  # type: ignore[operator]
        self.entries.clear()
        self.epoch.clear()

    def state_dict(self) -> list[Any]:
        self._read_pending()
        return [(key, entry.state_dict()) for key, entry in self.entries.items()]

    def load_state_dict(self, state: list[Any]) -> None:
        self.entries = {key: Entry(**fields) for key, fields in state}

    def _compute(self, name: str, metric: str) -> float:
        value = self._module.get_submodule(metric).compute()  # type: ignore[operator]
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise ConfigError(f"The metric logged as {name} computes more than one number. Log each part by itself.")
        return self._read([self._accel.keep(value)])[0]

    def _scalar(self, name: str, value: Any) -> Scalar:
        if isinstance(value, Tensor) and value.numel() == 1:
            return self._accel.keep(value)
        if isinstance(value, numbers.Real):
            return float(value)
        found = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise ConfigError(
            f"self.log({name!r}) was given {found}, but it takes one number or a torchmetrics metric. Reduce it with "
            ".mean(), or use log_dict for several."
        )

    def _read(self, scalars: list[Scalar]) -> list[float]:
        tensors = [each for each in scalars if isinstance(each, Tensor)]
        read: Iterator[float] = iter(self._accel.read(tensors) if tensors else ())
        return [float(next(read) if isinstance(each, Tensor) else each) for each in scalars]

    def _read_pending(self) -> None:
        entries = [entry for entry in self.entries.values() if entry.pending]
        read = iter(self._read([each for entry in entries for pair in entry.pending for each in pair]))
        for entry in entries:
            for _ in entry.pending:
                entry.accumulate(next(read), next(read))
            entry.pending.clear()


def _with_value(entry: Entry, value: float | None = None) -> Entry:
    """A copy to send to other processes, of the epoch's sums or of one `value`."""
    entry = replace(entry, last=None, pending=[])
    return entry if value is None else replace(entry, total=value, weight=1.0)


def _merge(by_rank: list[dict[Any, Entry]], in_batch: bool) -> dict[Any, Entry]:
    """Reduce the entries with `sync_dist`, and if `in_batch` those of batches. Others are the first process's."""
    merged: dict[Any, Entry] = {}
    for entries in by_rank:
        for key, entry in entries.items():
            if key not in merged:
                merged[key] = entry
            elif entry.weight and (entry.sync_dist or (in_batch and entry.in_batch)):
                merged[key].accumulate(entry.value(), entry.weight)
    return merged


def merge_results(states: list[list[Any]]) -> list[Any]:
    """One `Results.state_dict` from those of all ranks."""
    merged = _merge([{key: Entry(**fields) for key, fields in state} for state in states], in_batch=True)
    return [(key, entry.state_dict()) for key, entry in merged.items()]


def merge_metric_states(name: str, metric: nn.Module, states: list[dict[str, Any]]) -> dict[str, Any]:
    """One state of a torchmetrics metric from those of all ranks, which the metric can go on updating."""
    data = importlib.import_module("torchmetrics.utilities.data")
    used = [state for state in states if state[compat.UPDATE_COUNT]] or states[:1]
    merged = {**used[0], compat.UPDATE_COUNT: sum(state[compat.UPDATE_COUNT] for state in used)}
    for key, reduce in compat.metric_reductions(metric).items() if used[1:] else ():  # type: ignore[arg-type]
        values = [state[key] for state in used]
        if isinstance(values[0], list):
            merged[key] = [item for value in values for item in value]
        elif reduce in (data.dim_zero_sum, data.dim_zero_min, data.dim_zero_max):
            merged[key] = reduce(torch.stack(values))  # type: ignore[misc]
        else:
            raise ConfigError(
                f"The checkpoint has the metric {name} in parts on {len(states)} processes, and its state {key} cannot "
                "be joined. Resume on as many, or from a checkpoint at an epoch's end."
            )
    return merged


def gather_metric_states(tensor: Tensor, group: object = None) -> list[Tensor]:
    """A `dist_sync_fn` for torchmetrics. Its own hangs if a process has had no batch, and so has no rows to send."""
    parts = processes.all_gather(tensor.cpu())
    return [part.to(tensor.device) for part in [part for part in parts if part.numel()] or parts]


def own_metric_state(tensor: Tensor, group: object = None) -> list[Tensor]:
    """The `dist_sync_fn` under SPMD, where each process's metric has seen the batches of all."""
    return [tensor]


def without_prefix(name: str, stage: str) -> str:
    """`val_loss` as `loss`, to which the engine adds its own `val/`."""
    return name.removeprefix(f"{stage}_").removeprefix(f"{stage}/")
