"""Weights a batch that has token `labels` by their number, as Hugging Face's Trainer does."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from xltrain.task import Out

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
