"""Turns what steps return into weighted means over batches and processes.

`StepMetrics` splits each step's output into named values and their weights. `MetricAccumulator` sums those until they
are logged, and then reduces the sums over the processes. `logger.py` takes the results from there.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from xltrain._utils.batch_size import GuessedSize
from xltrain._utils.batches import map_tensors
from xltrain._utils.console import Console
from xltrain.accel import Accelerator, Scalar
from xltrain.distributed.comm import Communicator
from xltrain.engine.torchmetrics import TorchmetricState, computed_torchmetric, is_torchmetric, torchmetric_state
from xltrain.errors import ConfigError
from xltrain.metrics import Cat, Mean, Sum
from xltrain.storage.records import MetricsFile
from xltrain.task import Out

REPLAYED_SHARE = "perf/replayed_share"
EPOCH_SIZES = ("epoch/steps", "epoch/samples", "epoch/number")
_TIMINGS = ("perf/samples_per_second", "perf/data_wait_share", "perf/peak_memory_mb", "perf/compiles")

MAX_PENDING = 4096
"""How many values may wait on a device before they are read, so that logging rarely costs no memory."""

_CAT: Any = "rows"
"""Takes the place of the weight for the tensor of a `Cat`."""

_IGNORE_INDEX = -100
_TOKEN_INPUTS = ("input_ids", "attention_mask", "decoder_input_ids")

_Sums = dict[str, list[Any]]
"""For each name, the weighted total and the total weight. The weight of a `Sum` is None."""


class StepMetrics:
    """The values that steps have returned, until a `MetricAccumulator` takes them.

    It neither adds them up nor reads them from the device, so a captured step can be replayed into it.
    """

    def __init__(self, accel: Accelerator, names: ReservedNames, with_cats: bool = False) -> None:
        self.values: list[tuple[str, Scalar, Scalar | None]] = []
        """Each metric's name, value and weight. The weight of a `Sum` is None, and that of a `Cat` is `_CAT`."""
        self.objects: dict[str, Any] = {}
        """torchmetrics' metrics, which keep their own sums."""
        self._keep = accel.keep
        self._names = names
        self._with_cats = with_cats

    def add_step(self, prefix: str, out: Any, size: int | None) -> tuple[Any, Scalar, Scalar]:
        """Add what a step returned for a batch of `size`. Returns the loss, its detached value and its weight."""
        loss = out
        weight: Scalar | None = size
        metrics = None
        if isinstance(out, Out):
            loss, metrics = out.loss, out.metrics
            if out.weight is not None:
                weight = self._explicit_weight(out.weight)
        value: Scalar = 0.0
        if loss is not None:
            value = self._scalar("The loss", loss)
            if weight is None or type(weight) is GuessedSize:
                _require_known_size(weight)
            self.values.append((prefix + "loss", value, weight))
        if metrics:
            self._add_metrics(prefix, metrics, weight, has_loss=loss is not None)
        if weight is None:
            return loss, value, 0
        return loss, value, weight

    def add_metric(self, name: str, metric: Any, weight: Scalar | None) -> None:
        """Add one metric. A bare number is a mean over `weight` items."""
        if isinstance(metric, Sum):
            self.values.append((name, self._scalar(name, metric.value), None))
        elif isinstance(metric, Mean):
            own_weight = self._scalar(f"The weight of {name}", metric.weight)
            self.values.append((name, self._scalar(name, metric.value), own_weight))
        elif not isinstance(metric, (Tensor, float)) and is_torchmetric(metric):
            self.objects[name] = metric
        else:
            value = self._scalar(name, metric)
            _require_known_size(weight)
            self.values.append((name, value, weight))

    def _add_metrics(self, prefix: str, metrics: Mapping[str, Any], weight: Scalar | None, has_loss: bool) -> None:
        for key, metric in metrics.items():
            check_metric_name(key)
            name = prefix + key
            if type(metric) is Cat:
                if self._with_cats:
                    self.values.append((name, _cat_rows(name, metric.value), _CAT))
                continue
            if key != "loss":
                name = self._names.for_user(name)
            elif has_loss:
                name = self._names.renamed(name)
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

    def _explicit_weight(self, given: Any) -> Scalar:
        weight = self._scalar("The weight", given)
        if not isinstance(weight, Tensor) and not 0 <= weight < math.inf:
            raise ConfigError(f"The weight is {weight}, but it counts items. Give a number of 0 or more.")
        return weight


def detached_out(out: Any, weight: Scalar) -> Out:
    """What a step returned, for `on_batch_end`. Its tensors are copies, as the update may change a metric in place."""
    loss, metrics = (out.loss, dict(out.metrics or {})) if isinstance(out, Out) else (out, {})
    loss, metrics = map_tensors(lambda tensor: tensor.detach().clone(), (loss, metrics))
    return Out(loss, weight, metrics)


def _require_known_size(weight: Scalar | None) -> None:
    """Refuse to weight a mean by a batch size that is unknown or only guessed."""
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


def _cat_rows(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise ConfigError(f"{name} is a Cat of a {type(value).__name__}, but Cat joins tensors. Use torch.as_tensor.")
    # A copy, as the step may reuse its tensor for the next batch.
    return value.detach().reshape(value.shape or 1).clone()


class MetricAccumulator:
    """This process's weighted sums since the last `reduce`. Values on a device stay there until they are needed.

    With `finite_only`, NaN and infinite values are left out.
    """

    def __init__(self, accel: Accelerator, finite_only: bool = False) -> None:
        self.objects: dict[str, Any] = {}
        """The torchmetrics metrics that steps have returned."""
        self._accel = accel
        self._finite_only = finite_only
        self._sums: _Sums = {}
        self._maxima: dict[str, float] = {}
        self._pending: list[tuple[str, Scalar, Scalar | None, bool]] = []
        self._resumed_objects: dict[str, list[TorchmetricState]] = {}
        self._cats: dict[str, list[Tensor]] = {}

    def take(self, step_metrics: StepMetrics) -> None:
        """Add all of `step_metrics`, and empty it."""
        for name, value, weight in step_metrics.values:
            if weight is _CAT:
                self._cats.setdefault(name, []).extend(self._accel.to_host([value]))  # type: ignore[list-item]
            else:
                self.add(name, value, weight)
        step_metrics.values.clear()
        if step_metrics.objects:
            self.objects.update(step_metrics.objects)
            step_metrics.objects.clear()

    def add(self, name: str, value: Scalar, weight: Scalar | None, is_norm: bool = False) -> None:
        """Add a mean over `weight` items, or with no `weight`, a term of a sum.

        Of a gradient norm only finite values count, and the largest is also logged, as `NAME_max`.
        """
        if isinstance(value, Tensor) or isinstance(weight, Tensor):
            self._pending.append((name, value, weight, is_norm))
            if len(self._pending) >= MAX_PENDING:
                self._read_pending()
        elif (is_norm or self._finite_only) and not math.isfinite(value):
            return
        elif weight is None:
            _add(self._sums, name, value, None)
        elif weight:
            _add(self._sums, name, value * weight, weight + 0)  # `+ 0` turns a subclass of int into a plain one.
            if is_norm and (name not in self._maxima or value > self._maxima[name]):
                self._maxima[name] = value

    def reduce(self, comm: Communicator, resets: contextlib.ExitStack | None = None) -> dict[str, Any]:
        """The metrics over all processes: numbers, and tensors for matrices. This collective resets the sums.

        torchmetrics' metrics are reset at once, or else when `resets` closes.
        """
        local, objects = self.state_dict(), self.objects
        self._sums, self._maxima, self.objects, self._resumed_objects = {}, {}, {}, {}
        sums, maxima, states = _merge(comm.all_gather(local))
        metrics = {name: total if weight is None else total / weight for name, (total, weight) in sums.items()}
        metrics |= {f"{name}_max": value for name, value in maxima.items()}
        if states:
            # A process that has had no batch has never seen the metric objects, so it gets the others' results.
            with contextlib.ExitStack() as now:
                enter = (resets or now).enter_context
                seen = [name for name in states if name in objects]
                results = {name: enter(computed_torchmetric(name, objects[name], states[name])) for name in seen}
            for of_rank in reversed(comm.all_gather(results)):
                for values in of_rank.values():
                    metrics.update(values)
        return metrics

    def gather_cats(self, comm: Communicator) -> dict[str, Tensor]:
        """The rows of each `Cat` from all processes, with their batches interleaved as they are in the loader."""
        by_rank, self._cats = comm.all_gather(self._cats), {}
        joined = {}
        for name in dict.fromkeys(itertools.chain(*by_rank)):
            steps = itertools.zip_longest(*(cats.get(name, ()) for cats in by_rank))
            parts = [part for step in steps for part in step if part is not None]
            shapes = list(dict.fromkeys(tuple(part.shape[1:]) for part in parts))
            if len(shapes) > 1:
                raise ConfigError(
                    f"The rows of the Cat {name} have the shape {list(shapes[0])} in one batch and {list(shapes[1])} "
                    "in another, so they can't be joined. Pad them to one shape, or flatten them."
                )
            joined[name] = torch.cat(parts)
        return joined

    def has_weight(self, names: list[str]) -> bool:
        """Whether a value of one of these metrics has had a weight above 0."""
        self._read_pending()
        return any(name in self._sums for name in names)

    def state_dict(self) -> dict[str, Any]:
        self._read_pending()
        objects = {name: list(states) for name, states in self._resumed_objects.items()}
        for name, metric in self.objects.items():
            objects.setdefault(name, []).append(torchmetric_state(metric, self._accel.to_host))
        return {"sums": self._sums, "maxima": self._maxima, "objects": objects}

    def load_rank_states(self, states: list[dict[str, Any]], comm: Communicator) -> None:
        """Divide the saved processes' states among the present ones, of which there may be more or fewer."""
        self._sums, self._maxima, self._resumed_objects = _merge(states[comm.rank :: comm.world_size])

    def _read_pending(self) -> None:
        pending, self._pending = self._pending, []
        if pending:
            scalars = [each for _, value, weight, _ in pending for each in (value, weight)]
            values = iter(to_numbers(self._accel, scalars))
            for name, _, _, is_norm in pending:
                self.add(name, next(values), next(values), is_norm)


def to_numbers(accel: Accelerator, values: list[Any]) -> list[Any]:
    """`values`, with its tensors read from the device in one transfer."""
    tensors = {id(value): value for value in values if isinstance(value, Tensor)}
    read = dict(zip(tensors, accel.read(list(tensors.values())), strict=True))
    return [read.get(id(value), value) for value in values]


def _add(sums: _Sums, name: str, total: float, weight: float | None) -> None:
    entry = sums.get(name)
    if entry is None:
        sums[name] = [total, weight]
    elif weight is None or entry[1] is None:
        sums[name] = [entry[0] + total, None]
    else:
        entry[0] += total
        entry[1] += weight


def _merge(states: list[dict[str, Any]]) -> tuple[_Sums, dict[str, float], dict[str, list[TorchmetricState]]]:
    """Several accumulators' `state_dict`s as one."""
    sums: _Sums = {}
    maxima: dict[str, float] = {}
    objects: dict[str, list[TorchmetricState]] = {}
    for state in states:
        for name, (total, weight) in state["sums"].items():
            _add(sums, name, total, weight)
        if "maxima" not in state:  # An older checkpoint has only the mean, which the largest norm is not below.
            norms = {name: entry for name, entry in state["sums"].items() if name.endswith("/grad_norm")}
            state = {**state, "maxima": {name: total / weight for name, (total, weight) in norms.items() if weight}}
        for name, value in state["maxima"].items():
            maxima[name] = max(value, maxima.get(name, value))
        for name, parts in state["objects"].items():
            objects.setdefault(name, []).extend(parts)
    return sums, maxima, objects


class ReservedNames:
    """The metric names that the engine logs itself in one run. A user's metric of such a name is renamed."""

    def __init__(self, console: Console) -> None:
        self.taken = {*MetricsFile.OWN_KEYS, *_TIMINGS, REPLAYED_SHARE, *EPOCH_SIZES}
        self.running_totals: set[str] = set()
        """The sums among them that are logged as totals over the whole run."""
        self._console = console

    def for_user(self, name: str) -> str:
        """The name under which a user's metric is logged."""
        if name in self.taken:
            return self.renamed(name)
        return name

    def renamed(self, name: str) -> str:
        self._console.warn(
            f"xltrain logs {name} itself, so your metric of that name is logged as {name}_user. Give it another name.",
            cause=f"name {name}",
        )
        return f"{name}_user"


def check_metric_name(name: object) -> None:
    if not isinstance(name, str):
        raise ConfigError(
            f"A metric is named {name!r}, which is of type {type(name).__name__}, but names must be strings. "
            f"Use {str(name)!r}."
        )


def weighted_by_labels(step: Callable[[Any], Any], task: nn.Module, say: Callable[[str], None]) -> Callable[[Any], Any]:
    """Wrap `step` so that a batch with token `labels` is weighted by their number, as in Hugging Face's Trainer.

    A weight that the step gives itself is left as it is.
    """
    models = _transformers_models(task)
    is_causal = any(model.can_generate() and not model.config.is_encoder_decoder for model in models)
    line = f"weights: a batch counts by its labels other than {_IGNORE_INDEX}"
    if is_causal:
        line += ", less the first of each row, which a causal language model does not predict"

    def weighted(batch: Any) -> Any:
        if type(batch) in (list, tuple, Tensor) or not isinstance(batch, Mapping):
            return step(batch)
        labels = _token_labels(batch, bool(models), is_causal)  # Before the step, which may pop them.
        out = step(batch)
        if labels is None or out is None or (isinstance(out, Out) and (out.loss is None or out.weight is not None)):
            return out
        say(line)
        count = (labels != _IGNORE_INDEX).sum()
        return dataclasses.replace(out, weight=count) if isinstance(out, Out) else Out(out, count)

    return weighted


def _transformers_models(module: nn.Module) -> list[Any]:
    """The outermost Hugging Face models in `module`, found without importing transformers."""
    if hasattr(type(module), "can_generate"):
        return [module]
    return [model for child in module.children() for model in _transformers_models(child)]


def _token_labels(batch: Mapping[Any, Any], has_transformers: bool, is_causal: bool) -> Tensor | None:
    """The token labels that the loss is a mean over, ignored ones included. None if the batch has no such labels."""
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
