"""Leaves weights that never trained out of a checkpoint, and knows them again by their digests."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from xltrain._patterns import some
from xltrain._pieces import Pieces
from xltrain._weight_names import match_names
from xltrain.errors import ConfigError
from xltrain.hooks import Run


class FrozenWeightsChanged(ConfigError):
    """The task's own weights are not those that a checkpoint left out."""


def _digest(weight: Tensor) -> str:
    """Of every byte, unlike a batch's."""
    values = weight.detach().cpu().contiguous().reshape(-1)
    content = hashlib.sha256(f"{weight.dtype}{tuple(weight.shape)}".encode())
    content.update(values.view(torch.uint8).numpy().data)
    return content.hexdigest()


def _is_plain(weight: object) -> bool:
    return type(weight) in (Tensor, nn.Parameter) and weight.layout == torch.strided and not weight.is_quantized  # type: ignore[attr-defined]


class FrozenWeights:
    """The frozen parameters that building the task gives again. Make it on all processes, in `on_start`.

    Args:
        run: A fit. What it took from `init` or `resume` is not among them, as that file may be gone next time.
    """

    def __init__(self, run: Run) -> None:
        self._warn = run.warn
        self._digests = {
            name: _digest(run.accel.to_host([weight])[0])
            for name, weight in run.task.state_dict(keep_vars=True).items()
            if isinstance(weight, nn.Parameter) and _is_plain(weight)
            if not weight.requires_grad and name not in run.loaded_weights
        }

    def left_out_of(self, state: dict[str, Any]) -> dict[str, Any]:
        """The state without those that are still as they were built. A teacher that follows its student is not.

        Args:
            state: A `Snapshot`'s state, which is left as it is.
        """
        if any(isinstance(value, Pieces) for value in state["model"].values()):
            self._warn("A model that is split over devices saves its frozen weights too.", "save_frozen")
            return state
        model = copy.copy(state["model"])
        frozen = {
            name: digest
            for name, digest in self._digests.items()
            if _is_plain(model.get(name)) and _digest(model[name]) == digest
        }
        for name in frozen:
            del model[name]
        return {**state, "model": model, "frozen": frozen}


def _has_digest(weight: Any, digest: str) -> bool:
    if hasattr(weight, "full_tensor"):  # It is split over the processes, which all ask in the same order.
        weight = weight.detach().full_tensor()
    return _is_plain(weight) and _digest(weight) == digest


def require_same(frozen: Mapping[str, str], own: Mapping[str, Any], origin: str) -> list[str]:
    """The names in `own` of the weights that a checkpoint left out, once they are known to be the same."""
    digests = match_names(frozen, own)
    changed = [name for name in digests if not _has_digest(own.get(name), digests[name])]
    if changed:
        raise FrozenWeightsChanged(
            f"{origin} leaves out the weights that were frozen (save_frozen=false), but the task's are not the ones "
            f"that it was trained on: {some(changed)}. Build the task from the same base model, with the same seed."
        )
    return list(digests)
