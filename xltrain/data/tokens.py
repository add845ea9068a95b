"""How many tokens batches hold."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from xltrain._utils.tree import branches
from xltrain.data.stages.stream import last_stage
from xltrain.errors import ConfigError

_FIELDS = ("num_tokens", "attention_mask")
_WITHOUT_FIELDS = (list, tuple, torch.Tensor)


def count_tokens_if_cheap(batches: list[Any]) -> int:
    """For a run that only logs the count. It neither searches a batch nor waits for a device."""
    total = 0
    for batch in batches:
        if type(batch) not in _WITHOUT_FIELDS:
            stated = _stated(batch)
            if getattr(stated, "is_cpu", True):
                total += _summed(stated) or 0
    return total


def count_tokens(batches: list[Any]) -> int:
    """For a run with a budget of tokens. The field may also be one level down, as in `(encoding, labels)`."""
    total = 0
    for batch in batches:
        places = [batch, *(branches(batch) or {}).values()]
        counts = (_summed(_stated(place)) for place in places)
        tokens = next((each for each in counts if each is not None), None)
        if tokens is None:
            raise ConfigError(
                f"max_tokens counts each batch's num_tokens, or else the ones in its attention_mask, but this "
                f"{type(batch).__name__} has neither. Add one of them, or end the run by max_steps."
            )
        total += tokens
    return total


def tokens_per_full_batch(source: Any) -> int | None:
    """What each batch has room for, if `source` is a chain that packs or a DataLoader over one."""
    last = last_stage(source)
    if last is None or last.tokens_per_item is None:
        return None
    return last.tokens_per_item * (getattr(source, "batch_size", None) or 1)


def _stated(batch: Any) -> Any:
    for name in _FIELDS:
        if isinstance(batch, Mapping):
            if name in batch:
                return batch[name]
            continue
        with contextlib.suppress(AttributeError, KeyError):  # Some classes look attributes up in a dict.
            return getattr(batch, name)
    return None


def _summed(stated: Any) -> int | None:
    """None for what counts no tokens, such as a mask of pairs or one that is added to the scores."""
    if stated is None or type(stated) is int:
        return stated
    try:
        numbers = torch.as_tensor(stated)
    except (TypeError, ValueError, RuntimeError):
        return None
    if numbers.ndim > 2 or numbers.layout != torch.strided or numbers.is_nested:
        return None
    if numbers.is_floating_point() and not bool(((numbers >= 0) & numbers.isfinite()).all()):
        return None
    return int(numbers.sum(dtype=torch.int64))
