"""Takes a step's result apart into numbers. It adds nothing up, and reads nothing from a device."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import numbers
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from xltrain._utils import serialization
from xltrain._utils.batch_size import GuessedSize
from xltrain._utils.batches import map_tensors
from xltrain.accel import Accelerator, Scalar
from xltrain.distributed.comm import Communicator
from xltrain.errors import ConfigError
from xltrain.metrics import Cat, Mean, Sum
from xltrain.storage.records import MetricsFile
from xltrain.task import Out

ROWS: Any = "rows"
"""Stands for the weight of a `Cat`'s tensor."""


class StepMetrics:
    """What steps have returned since a `MetricAccumulator` last took it."""

    def __init__(self, keep: Callable[[Tensor], Scalar], names: Names, with_rows: bool = False) -> None:
        self.values: list[tuple[str, Scalar, Scalar | None]] = []
        """Each figure's name, value and weight. The weight of a `Sum` is None, and that of a `Cat` is `ROWS`."""
        self.objects: dict[str, Any] = {}
        """torchmetrics' metrics, which keep their own sums."""
        self._keep = keep
        self._names = names
        self._with_rows = with_rows

    def add_step(self, prefix: str, out: Any, size: int | None) -> tuple[Any, Scalar, Scalar]:
        """Add what a step returned for a batch of `size`. Gives the loss, its value and its weight."""
        loss = out
        weight: Scalar | None = size
        metrics = None
        if isinstance(out, Out):
            loss, metrics = out.loss, out.metrics
            if out.weight is not None:
                weight = self._stated_weight(out.weight)
        value: Scalar = 0.0
        if loss is not None:
            value = self._scalar("The loss", loss)
            if weight is None or type(weight) is GuessedSize:
                self._judge_size(weight)
            self.values.append((prefix + "loss", value, weight))
        if metrics:
            self._add_metrics(prefix, metrics, weight, has_loss=loss is not None)
        if weight is None:
            return loss, value, 0
        return loss, value, weight

    def add_metric(self, name: str, metric: Any, weight: Scalar | None) -> None:
        """Add what a task gave as a metric. A bare number is a mean over `weight` items."""
        if isinstance(metric, Sum):
            self.values.append((name, self._scalar(name, metric.value), None))
        elif isinstance(metric, Mean):
            own_weight = self._scalar(f"The weight of {name}", metric.weight)
            self.values.append((name, self._scalar(name, metric.value), own_weight))
        elif not isinstance(metric, (Tensor, float)) and is_metric(metric):
            self.objects[name] = metric
        else:
            value = self._scalar(name, metric)
            self._judge_size(weight)
            self.values.append((name, value, weight))

    def _add_metrics(self, prefix: str, metrics: Mapping[str, Any], weight: Scalar | None, has_loss: bool) -> None:
        for key, metric in metrics.items():
            check_metric_name(key)
            name = prefix + key
            if type(metric) is Cat:
                if self._with_rows:
                    self.values.append((name, _rows(name, metric.value), ROWS))
                continue
            if key != "loss":
                name = self._names.free(name)
            elif has_loss:
                name = self._names.apart(name)
            self.add_metric(name, metric, weight)

    def _scalar(self, what: str, value: Any) -> Scalar:
        if isinstance(value, Tensor):
            if value.numel() == 1:
                return self._keep(value)
        elif isinstance(value, numbers.Real):
            return float(value)
        elif isinstance(value, (np.ndarray, np.generic)) and value.size == 1:
            return float(value.item())
        found = f"has shape {list(value.shape)}" if hasattr(value, "shape") else f"is a {type(value).__name__}"
        raise ConfigError(
            f"{what} {found}, but it must be a single number. Reduce it with .mean(), and return it by itself or in "
            "Out(loss, weight, metrics). For a matrix, put the torchmetrics metric itself in `metrics`."
        )

    def _stated_weight(self, given: Any) -> Scalar:
        weight = self._scalar("The weight", given)
        if not isinstance(weight, Tensor) and not 0 <= weight < math.inf:
            raise ConfigError(f"The weight is {weight}, but it counts items. Give a number of 0 or more.")
        return weight

    def _judge_size(self, weight: Scalar | None) -> None:
        """A batch's size is about to serve as a weight."""
        if weight is None:
            raise ConfigError(
                "The batch has no tensor, array or list whose length could tell its size, and a mean needs a weight. "
                "Return Out(loss, weight=number_of_items) from the step."
            )
        if type(weight) is GuessedSize:
            raise ConfigError(
                f"A batch's parts disagree about its size, which may be {int(weight)}, and a mean over batches needs "
                "the true one. Return Out(loss, weight=number_of_items) from the step, or give the batch a num_samples "
                "attribute."
            )


def _rows(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise ConfigError(f"{name} is a Cat of a {type(value).__name__}, but Cat joins tensors. Use torch.as_tensor.")
    # A copy, as the step may refill its tensor for the next batch.
    return value.detach().reshape(value.shape or 1).clone()


MOST_PENDING = 4096
"""How many values may wait on a device, so that a rare log costs no memory."""

Sums = dict[str, list[Any]]
"""For each name, the total and its weight; the weight of a `Sum` is None."""


def _add(sums: Sums, name: str, total: float, weight: float | None) -> None:
    entry = sums.get(name)
    if entry is None:
        sums[name] = [total, weight]
    elif weight is None or entry[1] is None:
        sums[name] = [entry[0] + total, None]
    else:
        entry[0] += total
        entry[1] += weight


def _figure(total: float, weight: float | None) -> float:
    if weight is None:
        return total
    return total / weight


def _combine(states: list[dict[str, Any]]) -> tuple[Sums, dict[str, list[Any]]]:
    sums: Sums = {}
    objects: dict[str, list[Any]] = {}
    for state in states:
        for name, (total, weight) in state["sums"].items():
            _add(sums, name, total, weight)
        for name, parts in state["objects"].items():
            objects.setdefault(name, []).extend(parts)
    return sums, objects


class MetricAccumulator:
    """The metrics of one stage and loader on this process, since they were last collected."""

    def __init__(self, accel: Accelerator, finite_only: bool = False) -> None:
        self.objects: dict[str, Any] = {}
        """The torchmetrics metrics that steps have returned."""
        self._accel = accel
        self._finite_only = finite_only
        self._sums: Sums = {}
        self._pending: list[tuple[str, Scalar, Scalar | None, bool]] = []
        self._saved_objects: dict[str, list[Any]] = {}
        self._rows: dict[str, list[Tensor]] = {}

    def take(self, figures: StepMetrics) -> None:
        """Add `figures`, which are then empty."""
        for name, value, weight in figures.values:
            if weight is ROWS:
                self._rows.setdefault(name, []).extend(self._accel.to_host([value]))  # type: ignore[list-item]
            else:
                self.add(name, value, weight)
        figures.values.clear()
        if figures.objects:
            self.objects.update(figures.objects)
            figures.objects.clear()

    def add(self, name: str, value: Scalar, weight: Scalar | None, finite_only: bool = False) -> None:
        if isinstance(value, Tensor) or isinstance(weight, Tensor):
            self._pending.append((name, value, weight, finite_only))
            if len(self._pending) >= MOST_PENDING:
                self._fetch()
        elif (finite_only or self._finite_only) and not math.isfinite(value):
            return
        elif weight is None:
            _add(self._sums, name, value, None)
        elif weight:
            _add(self._sums, name, value * weight, weight + 0)  # A plain number, whatever class a size has.

    def collect(self, comm: Communicator, resets: contextlib.ExitStack | None = None) -> dict[str, Any]:
        """The figures over all of `comm`: numbers, and tensors for matrices. The tally starts again.

        torchmetrics' metrics are reset at once, or else when `resets` closes.
        """
        own, objects = self.state_dict(), self.objects
        self._sums, self.objects, self._saved_objects = {}, {}, {}
        sums, states = _combine(comm.all_gather(own))
        figures: dict[str, Any] = {name: _figure(total, weight) for name, (total, weight) in sums.items()}
        if states:
            # A process that had no batch has not met the metrics, so those that have compute them.
            with contextlib.ExitStack() as now:
                enter = (resets or now).enter_context
                met = [name for name in states if name in objects]
                results = {name: enter(computed(name, objects[name], states[name])) for name in met}
            for view in reversed(comm.all_gather(results)):
                for values in view.values():
                    figures.update(values)
        return figures

    def collect_rows(self, comm: Communicator) -> dict[str, Tensor]:
        """The rows of each `Cat` over all of `comm`, whose batches take turns as they do in the loader."""
        views, self._rows = comm.all_gather(self._rows), {}
        joined = {}
        for name in dict.fromkeys(itertools.chain(*views)):
            turns = itertools.zip_longest(*(view.get(name, ()) for view in views))
            parts = [part for turn in turns for part in turn if part is not None]
            shapes = list(dict.fromkeys(tuple(part.shape[1:]) for part in parts))
            if len(shapes) > 1:
                raise ConfigError(
                    f"The rows of the Cat {name} have the shape {list(shapes[0])} in one batch and {list(shapes[1])} "
                    "in another, so they can't be joined. Pad them to one shape, or flatten them."
                )
            joined[name] = torch.cat(parts)
        return joined

    def has_weight(self, names: list[str]) -> bool:
        """Whether a value of one of these names has had a weight above 0."""
        self._fetch()
        return any(name in self._sums for name in names)

    def state_dict(self) -> dict[str, Any]:
        self._fetch()
        objects = {name: list(states) for name, states in self._saved_objects.items()}
        for name, metric in self.objects.items():
            objects.setdefault(name, []).append(state_of(metric, self._accel.to_host))
        return {"sums": self._sums, "objects": objects}

    def load_share(self, states: list[dict[str, Any]], comm: Communicator) -> None:
        """Take over this process's share of the figures of any number of saved processes."""
        self._sums, self._saved_objects = _combine(states[comm.rank :: comm.world_size])

    def _fetch(self) -> None:
        pending, self._pending = self._pending, []
        if pending:
            values = iter(on_host(self._accel, [each for _, value, weight, _ in pending for each in (value, weight)]))
            for name, _, _, finite_only in pending:
                self.add(name, next(values), next(values), finite_only)


def on_host(accel: Accelerator, values: list[Any]) -> list[Any]:
    """`values`, with its tensors turned into numbers in one transfer."""
    tensors = {id(value): value for value in values if isinstance(value, Tensor)}
    fetched = dict(zip(tensors, accel.read(list(tensors.values())), strict=True))
    return [fetched.get(id(value), value) for value in values]


TIMINGS = ("perf/samples_per_second", "perf/data_wait_share", "perf/peak_memory_mb", "perf/compiles")
REPLAYED_SHARE = "perf/replayed_share"
EPOCH_SIZES = ("epoch/steps", "epoch/samples", "epoch/number")


def check_metric_name(name: object) -> None:
    if not isinstance(name, str):
        raise ConfigError(
            f"A metric is named {name!r}, which is of type {type(name).__name__}, but names must be strings. "
            f"Use {str(name)!r}."
        )


class Names:
    """The names that are taken in one run."""

    def __init__(self, warn: Callable[[str, str], None]) -> None:
        self.taken = {*MetricsFile.OWN_KEYS, *TIMINGS, REPLAYED_SHARE, *EPOCH_SIZES}
        self._warn = warn

    def free(self, name: str) -> str:
        """The name that a user's metric is logged under."""
        if name in self.taken:
            return self.apart(name)
        return name

    def apart(self, name: str) -> str:
        """Another name for a user's metric, whose own the engine is using."""
        self._warn(
            f"name {name}",
            f"xltrain logs {name} itself, so your metric of that name is logged as {name}_user. Give it another name.",
        )
        return f"{name}_user"


LONGEST_VECTOR = 100
"""Up to this length, a vector such as the accuracy of each class is logged as one scalar for each element."""


def is_metric(value: object) -> bool:
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(value, (library.Metric, library.MetricCollection))


def _members(holder: nn.Module) -> list[Any]:
    """The metrics that keep state in `holder`, which may be a wrapper, a collection or a task."""
    library = sys.modules.get("torchmetrics")
    if library is None:
        return []
    return [module for module in holder.modules() if isinstance(module, library.Metric)]


def _state(member: Any) -> dict[str, Any]:
    return {name: getattr(member, name) for name in (*member._defaults, "_update_count")}


def _load(member: Any, state: Mapping[str, Any]) -> None:
    for name, value in state.items():
        setattr(member, name, value)
    member._computed = None


def state_of(metric: nn.Module, to_host: Callable[[Sequence[Tensor]], list[Tensor]]) -> list[dict[str, Any]]:
    return serialization.pack([_state(member) for member in _members(metric)], to_host)


def _merged(member: Any, states: list[dict[str, Any]]) -> dict[str, Any]:
    merged = {"_update_count": max(sum(state["_update_count"] for state in states), 1)}
    for name, reduce in member._reductions.items():
        parts = [state[name] for state in states]
        if len(parts) == 1:
            merged[name] = parts[0]
        elif isinstance(parts[0], list):
            merged[name] = [item for part in parts for item in part]
        elif reduce is None:
            merged[name] = torch.stack(parts)
        else:
            merged[name] = reduce(torch.stack(parts))
    return _on_its_device(member, merged)


def _on_its_device(member: Any, state: dict[str, Any]) -> dict[str, Any]:
    return map_tensors(lambda tensor: tensor.to(member.device), state)


def _computes_on_the_host(member: Any) -> bool:
    """A metric that keeps its inputs sorts and selects them, and XLA would compile for each shape that this gives."""
    keeps_inputs = any(isinstance(default, list) for default in member._defaults.values())
    return keeps_inputs and member.device.type == "xla" and not [*member.parameters(), *member.buffers()]


def _flat(name: str, value: Any, longest: int = LONGEST_VECTOR) -> dict[str, float | Tensor]:
    if isinstance(value, Mapping):
        parts = [_flat(f"{name}/{key}", each, longest) for key, each in value.items()]
    elif isinstance(value, list) and value and all(isinstance(each, Tensor) and each.ndim == 1 for each in value):
        return {name: pad_sequence([each.detach().cpu().double() for each in value], True, math.nan)}
    elif isinstance(value, (list, tuple)):
        # The vectors of a tuple are a curve's coordinates, and its n-th point means nothing from one epoch to the next.
        parts = [_flat(f"{name}/{at}", each, longest=1) for at, each in enumerate(value)]
    elif not isinstance(value, Tensor) or value.numel() == 1:
        return {name: float(value)}
    elif value.ndim == 1 and len(value) <= longest:
        return {f"{name}/{at}": float(each) for at, each in enumerate(value.tolist())}
    else:
        return {name: value.detach().to("cpu", copy=True)}
    return {key: each for part in parts for key, each in part.items()}


@contextlib.contextmanager
def computed(name: str, metric: Any, states: list[list[dict[str, Any]]]) -> Iterator[dict[str, float | Tensor]]:
    """The metric's values over the states of all processes, which it holds until the context resets it.

    Matrices, long vectors and curves stay whole, as CPU tensors. A curve for each class is a row, padded with NaN.
    """
    members = _members(metric)
    settings = [(member._to_sync, member.device) for member in members]
    try:
        for at, member in enumerate(members):
            if _computes_on_the_host(member):
                member._device = torch.device("cpu")
            _load(member, _merged(member, [state[at] for state in states]))
            member._to_sync = False
        yield _flat(name, metric.compute())
    finally:
        metric.reset()
        for member, (sync, device) in zip(members, settings, strict=True):
            member._to_sync = sync
            if member.device != device:
                member._device = device
                _load(member, _on_its_device(member, _state(member)))


@contextlib.contextmanager
def set_aside(holders: Iterable[nn.Module]) -> Iterator[None]:
    """Start the metrics in `holders` afresh, and give them their state back afterwards."""
    members = {id(member): member for holder in holders for member in _members(holder)}.values()
    saved = [map_tensors(torch.clone, _state(member)) for member in members]
    for member in members:
        member.reset()
    try:
        yield
    finally:
        for member, state in zip(members, saved, strict=True):
            _load(member, state)


IGNORED = -100
_TOKEN_INPUTS = ("input_ids", "attention_mask", "decoder_input_ids")


def _transformers_models(module: Any) -> list[Any]:
    """The outermost ones."""
    if hasattr(type(module), "can_generate"):
        return [module]
    return [model for child in module.children() for model in _transformers_models(child)]


def _targets(batch: Mapping[Any, Any], has_transformers: bool, is_causal: bool) -> Tensor | None:
    """The token labels that the loss is a mean over, ignored ones included."""
    name = "shift_labels" if "shift_labels" in batch else "labels"
    labels = batch.get(name)
    if not isinstance(labels, Tensor) or labels.ndim < 2 or labels.is_floating_point() or not labels.dtype.is_signed:
        return None
    others = [value.shape[:2] for key, value in batch.items() if key != name and isinstance(value, Tensor)]
    # Rows of labels that go with no tokens may be an image's boxes, padded in some other way.
    if not (has_transformers or labels.shape[:2] in others or any(key in batch for key in _TOKEN_INPUTS)):
        return None
    # A causal language model predicts each label from the tokens before it, and so not the first.
    if is_causal and name == "labels" and getattr(batch.get("input_ids"), "shape", labels.shape) == labels.shape:
        return labels[..., 1:]
    return labels


def weighted_by_labels(step: Callable[[Any], Any], task: nn.Module, say: Callable[[str], None]) -> Callable[[Any], Any]:
    """`step`, with the count of such a batch's labels as the weight, unless it gives one itself."""
    models = _transformers_models(task)
    is_causal = any(model.can_generate() and not model.config.is_encoder_decoder for model in models)
    line = f"weights: a batch counts by its labels other than {IGNORED}"
    if is_causal:
        line += ", less the first of each row, which a causal language model does not predict"

    def weighted(batch: Any) -> Any:
        if type(batch) in (list, tuple, Tensor) or not isinstance(batch, Mapping):
            return step(batch)
        targets = _targets(batch, bool(models), is_causal)  # Before the step, which may pop them.
        out = step(batch)
        if targets is None or out is None or (isinstance(out, Out) and (out.loss is None or out.weight is not None)):
            return out
        say(line)
        count = (targets != IGNORED).sum()
        return dataclasses.replace(out, weight=count) if isinstance(out, Out) else Out(out, count)

    return weighted
