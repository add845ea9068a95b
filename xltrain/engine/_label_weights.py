"""Weights a batch that has token `labels` by their number, as Hugging Face's Trainer does."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from xltrain.task import Out

IGNORED = -100


def _is_causal_lm(task: nn.Module) -> bool:
    """Whether the task has a transformers model that predicts each label from those before it, and so not the first."""
    for module in task.modules():
        if hasattr(type(module), "can_generate"):
            model: Any = module
            return model.can_generate() and not model.config.is_encoder_decoder
    return False


def _targets(batch: Mapping[Any, Any], shifted: bool) -> Tensor | None:
    """The labels that the loss is a mean over, ignored ones included."""
    name = "shift_labels" if "shift_labels" in batch else "labels"
    labels = batch.get(name)
    if not isinstance(labels, Tensor) or labels.is_floating_point() or not labels.dtype.is_signed or not labels.ndim:
        return None
    if labels.ndim > 1:
        return labels[..., 1:] if shifted and name == "labels" else labels
    # One flat list may hold the boxes or characters of all samples, and tells nothing about the loss.
    others = [value for value in batch.values() if isinstance(value, Tensor) and value.ndim]
    return labels if len(others) > 1 and all(len(other) == len(labels) for other in others) else None


def weighted_by_labels(step: Callable[[Any], Any], task: nn.Module, say: Callable[[str], None]) -> Callable[[Any], Any]:
    """`step`, with the count of such a batch's labels as the weight, unless it gives one itself."""
    shifted = _is_causal_lm(task)
    line = f"weights: a batch counts by its labels other than {IGNORED}"
    if shifted:
        line += ", less the first of each row, which a causal language model does not predict"

    def weighted(batch: Any) -> Any:
        if type(batch) in (list, tuple, Tensor) or not isinstance(batch, Mapping):
            return step(batch)
        targets = _targets(batch, shifted)  # Before the step, which may pop them.
        out = step(batch)
        if targets is None or out is None or (isinstance(out, Out) and out.weight is not None):
            return out
        say(line)
        count = (targets != IGNORED).sum()
        return dataclasses.replace(out, weight=count) if isinstance(out, Out) else Out(out, count)

    return weighted
