"""Which of a task's weights a checkpoint replaces, and which stay as they are."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from xltrain._utils.console import first_few
from xltrain._utils.shards import ShardedTensor
from xltrain._utils.weight_names import match_names, names_matching, uncompiled_name
from xltrain.checkpoint._finding import LoadedCheckpoint
from xltrain.errors import ConfigError
from xltrain.hooks import Run


@dataclass(frozen=True)
class WeightsToLoad:
    weights: Mapping[str, Any]
    """A whole `state_dict`, with the task's own where those stay."""
    replaced: frozenset[str]
    skipped: list[str]


def weights_to_load(saved: LoadedCheckpoint, own: Mapping[str, Any], skip: Sequence[str] = ()) -> WeightsToLoad:
    """`own` is the task's `state_dict`, of the weights themselves, and `skip` has the patterns of `init_skip`."""
    model = copy.copy(saved.state["model"])
    frozen = saved.state.get("frozen") or {}
    chosen = names_matching("init_skip", skip, [*own, *model])
    # Loading a weight under another of its names would overwrite it all the same.
    tied = {id(own[name]) for name in own if name in chosen and isinstance(own[name], Tensor)}
    skipped = [name for name in own if name in chosen or id(own[name]) in tied]
    dropped = set(map(uncompiled_name, [*chosen, *skipped]))
    for name in [name for name in model if uncompiled_name(name) in dropped]:
        del model[name]
    needed = {name: digest for name, digest in frozen.items() if uncompiled_name(name) not in dropped}
    staying = [*skipped, *require_same(needed, own, saved.origin)]
    model.update({name: own[name] for name in staying})
    return WeightsToLoad(model, frozenset(own).difference(staying), skipped)


_AS_BUILT = "_xltrain_as_built"
"""The attribute of a module that has been in a fit: the digests, by name, of parameters that were frozen before it.

It is the module's own, so that it goes along into a copy, or into another task.
"""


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


def _owners(task: nn.Module) -> Iterator[nn.Module]:
    return (module for module in task.modules() if next(module.parameters(recurse=False), None) is not None)


def mark_as_fitted(task: nn.Module) -> None:
    """A fit may change any weight, so from here on only a digest taken before it shows that one is as built."""
    for module in _owners(task):
        vars(module).setdefault(_AS_BUILT, {})


def _may_be_left_out(weight: object) -> bool:
    return isinstance(weight, nn.Parameter) and _is_plain(weight) and not weight.requires_grad


def as_built(task: nn.Module) -> Iterator[Tensor]:
    """The weights that `FrozenWeights` has taken a digest of, and so may leave out."""
    for module in _owners(task):
        own = module.named_parameters(recurse=False, remove_duplicate=False)
        yield from (weight for name, weight in own if name in vars(module).get(_AS_BUILT, ()))


class FrozenWeights:
    """The frozen parameters that building the task gives again. Make it on all processes, in `on_start`.

    Args:
        run: A fit. What it took from `init` or `resume` is not among them, as that file may be gone next time. Nor is
            what an earlier fit of the same modules may have changed.
    """

    def __init__(self, run: Run) -> None:
        self._warn = run.warn
        weights = run.task.state_dict(keep_vars=True)
        loaded = {id(weights[name]) for name in run.loaded_weights if name in weights}
        frozen = {id(each) for each in weights.values() if _may_be_left_out(each)} - loaded
        known: dict[int, str] = {}
        unknown: set[int] = set()
        for module in _owners(run.task):
            own = module.named_parameters(recurse=False, remove_duplicate=False)
            candidates = {name: weight for name, weight in own if id(weight) in frozen}
            if _AS_BUILT not in vars(module):
                vars(module)[_AS_BUILT] = {
                    name: _digest(run.accel.to_host([weight])[0]) for name, weight in candidates.items()
                }
            as_built = vars(module)[_AS_BUILT]
            known |= {id(weight): as_built[name] for name, weight in candidates.items() if name in as_built}
            unknown |= {id(weight) for name, weight in candidates.items() if name not in as_built}
        # A tied weight is as built only if each of its modules says so.
        lean = known.keys() - unknown
        self._digests = {name: known[id(weight)] for name, weight in weights.items() if id(weight) in lean}
        if unknown:
            names = [name for name, weight in weights.items() if id(weight) in unknown]
            run.say(f"checkpoints: an earlier fit may have changed {first_few(names)}, which are saved although frozen")

    def left_out_of(self, state: dict[str, Any]) -> dict[str, Any]:
        """The state without those that are still as they were built. A teacher that follows its student is not.

        Args:
            state: A `Snapshot`'s state, which is left as it is.
        """
        if any(isinstance(value, ShardedTensor) for value in state["model"].values()):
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
            f"that it was trained on: {first_few(changed)}. Build the task from the same base model, "
            "with the same seed."
        )
    return list(digests)
