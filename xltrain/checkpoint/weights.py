"""The weights in a checkpoint: which to load (`init_skip`, `init_rename`), which to leave out, and their average.

Under `save_frozen=False`, a checkpoint has a SHA-256 digest in the place of each frozen parameter that building the
task gives again. Loading takes those parameters from the task, and checks them against the digests.
"""

from __future__ import annotations

import copy
import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from xltrain._utils.console import first_few
from xltrain._utils.shards import ShardedTensor, TensorShard, to_full_tensors
from xltrain._utils.weight_names import match_names, names_matching, source_names, uncompiled_name
from xltrain.checkpoint.state import LoadedCheckpoint, ranking_criterion
from xltrain.errors import ConfigError
from xltrain.hooks import Run

MODULE_HOOKS = "LightningHooks"
"""The callback whose state has what a LightningModule's `on_save_checkpoint` adds."""

_INITIAL_DIGESTS = "_xltrain_as_built"
"""An attribute of each module that has been in a fit: by name, the digests of its parameters that were frozen before.

It is stored on the module, so that it follows the module into a copy, or into another task.
"""


class FrozenWeightsChanged(ConfigError):
    """The task's frozen weights differ from those that a checkpoint left out."""


@dataclass(frozen=True)
class WeightsToLoad:
    """The result of `weights_to_load`."""

    weights: Mapping[str, Any]
    """A complete `state_dict`: the checkpoint's weights, and the task's own where those stay."""
    replaced: frozenset[str]
    """The names of the task's weights that come from the checkpoint."""
    skipped: list[str]
    """The names of those that `init_skip` has kept from being loaded."""


def weights_to_load(
    checkpoint: LoadedCheckpoint,
    own: Mapping[str, Any],
    skip: Sequence[str] = (),
    renames: Sequence[tuple[str, str]] = (),
) -> WeightsToLoad:
    """Combine a checkpoint's weights with the task's own skipped and frozen ones.

    Args:
        own: The task's `state_dict(keep_vars=True)`, in which tied weights are one object.
        skip: The patterns of `init_skip`, which see the new names.
        renames: The rules of `init_rename`.
    """
    model = copy.copy(checkpoint.state["model"])
    frozen = checkpoint.state.get("frozen") or {}
    if renames:
        sources, frozen = source_names(renames, own), dict(frozen)
        _rename(model, sources)
        _rename(frozen, sources)
        if not any(name in model or name in frozen for name in own if sources[name] != uncompiled_name(name)):
            raise ConfigError(
                f"init_rename looks for {first_few([old for new, old in sources.items() if old != new])}, but "
                f"{checkpoint.origin} has {first_few(list(checkpoint.state['model']))}. Put its names first."
            )
    matched = names_matching("init_skip", skip, [*own, *model])
    # Loading a tied weight under another of its names would overwrite it all the same.
    tied = {id(own[name]) for name in own if name in matched and isinstance(own[name], Tensor)}
    skipped = [name for name in own if name in matched or id(own[name]) in tied]
    dropped = set(map(uncompiled_name, [*matched, *skipped]))
    for name in [name for name in model if uncompiled_name(name) in dropped]:
        del model[name]
    digests = match_names({name: each for name, each in frozen.items() if uncompiled_name(name) not in dropped}, own)
    changed = [name for name in digests if not _has_digest(own.get(name), digests[name])]
    if changed:
        raise FrozenWeightsChanged(
            f"{checkpoint.origin} leaves out the weights that were frozen (save_frozen=false), but the task's are not "
            f"the ones that it was trained on: {first_few(changed)}. Build the task from the same base model, with "
            "the same seed."
        )
    kept = [*skipped, *digests]
    model.update({name: own[name] for name in kept})
    return WeightsToLoad(model, frozenset(own).difference(kept), skipped)


def _rename(saved: dict[str, Any], sources: Mapping[str, str]) -> None:
    """Move each entry to the names whose source it is. Any other keeps its name, unless the task has that name."""
    names = {uncompiled_name(name): name for name in saved}
    renamed = {new: saved[names[old]] for new, old in sources.items() if old in names}
    for name in {*sources.values(), *map(uncompiled_name, sources)} & names.keys():
        del saved[names[name]]
    saved.update(renamed)


class FrozenWeights:
    """Leaves out of checkpoints the frozen parameters that building the task gives again.

    Make it on all processes, in `on_start`.

    Args:
        run: A fit. The weights that it loaded from `init` or `resume` are always saved, as that file may be gone next
            time. So are those that an earlier fit of the same modules may have changed.
    """

    def __init__(self, run: Run) -> None:
        self._warn = run.warn
        weights = run.task.state_dict(keep_vars=True)
        loaded = {id(weights[name]) for name in run.loaded_weights if name in weights}
        frozen = {id(each) for each in weights.values() if _is_frozen_parameter(each)} - loaded
        digests: dict[int, str] = {}
        maybe_trained: set[int] = set()
        for module, parameters in _parameters_by_module(run.task):
            candidates = {name: weight for name, weight in parameters.items() if id(weight) in frozen}
            if _INITIAL_DIGESTS not in vars(module):
                vars(module)[_INITIAL_DIGESTS] = {
                    name: _digest(run.accel.to_host([weight])[0]) for name, weight in candidates.items()
                }
            initial = vars(module)[_INITIAL_DIGESTS]
            digests |= {id(weight): initial[name] for name, weight in candidates.items() if name in initial}
            maybe_trained |= {id(weight) for name, weight in candidates.items() if name not in initial}
        # A tied weight can be left out only if each of its modules has a digest of it.
        omittable = digests.keys() - maybe_trained
        self._digests = {name: digests[id(weight)] for name, weight in weights.items() if id(weight) in omittable}
        if maybe_trained:
            names = [name for name, weight in weights.items() if id(weight) in maybe_trained]
            run.say(f"checkpoints: an earlier fit may have changed {first_few(names)}, which are saved although frozen")

    def left_out_of(self, state: dict[str, Any]) -> dict[str, Any]:
        """The state without the frozen parameters that still have their initial values, unlike an EMA teacher's.

        Args:
            state: A `Snapshot`'s state, which is left as it is.
        """
        if any(isinstance(value, ShardedTensor) for value in state["model"].values()):
            self._warn("A model that is sharded over devices saves its frozen weights too.", "save_frozen")
            return state
        model = copy.copy(state["model"])
        frozen = {
            name: digest
            for name, digest in self._digests.items()
            if _is_plain_tensor(model.get(name)) and _digest(model[name]) == digest
        }
        for name in frozen:
            del model[name]
        return {**state, "model": model, "frozen": frozen}


def mark_as_fitted(task: nn.Module) -> None:
    """Keep `FrozenWeights` from taking new digests of these modules, as a fit may change any of their weights."""
    for module, _ in _parameters_by_module(task):
        vars(module).setdefault(_INITIAL_DIGESTS, {})


def omittable_weights(task: nn.Module) -> Iterator[Tensor]:
    """The weights that `FrozenWeights` has a digest of, and so may leave out."""
    for module, parameters in _parameters_by_module(task):
        yield from (weight for name, weight in parameters.items() if name in vars(module).get(_INITIAL_DIGESTS, ()))


def average_checkpoints(best: dict[str, Any], others: Iterator[dict[str, Any]]) -> dict[str, Any]:
    """`checkpoint=average`: a state of weights alone, the mean of `best` and the `others` that the same metric chose.

    Entries that are not floating-point, such as counters, are the best's. The states may be lazy, and the result is: a
    weight's mean is computed when it is read.
    """
    model = copy.copy(best["model"])
    terms = {
        name: [value]
        for name, value in model.items()
        if isinstance(value, (Tensor, ShardedTensor)) and (value.dtype.is_floating_point or value.dtype.is_complex)
    }
    steps = [best.get("step")]
    for state in others:
        if state.get("step") in steps or ranking_criterion(state.get("best")) != ranking_criterion(best.get("best")):
            continue
        weights = match_names(state["model"], model)
        if weights.keys() != model.keys() or any(weights[name].shape != model[name].shape for name in terms):
            raise ConfigError(
                f"The checkpoints of steps {steps[0]} and {state.get('step')} hold different weights, as they do under "
                "save_frozen=false once a layer is unfrozen, so they have no average. Use checkpoint=best."
            )
        for name, values in terms.items():
            values.append(weights[name])
        steps.append(state.get("step"))
    mean = functools.cache(_lazy_mean)  # Tied weights stay one object.
    model.update({name: mean(*values) for name, values in terms.items()})
    kept: dict[str, Any] = {key: best[key] for key in ("format", "step", "epoch", "frozen") if key in best}
    # What a LightningModule saves beside its weights is part of the model. Other callbacks' state may be large.
    if MODULE_HOOKS in (best.get("callbacks") or {}):
        kept["callbacks"] = {MODULE_HOOKS: to_full_tensors(best["callbacks"][MODULE_HOOKS])}
    return {**kept, "model": model, "averaged": steps}


def _lazy_mean(first: Tensor | ShardedTensor, *others: Tensor | ShardedTensor) -> Tensor | ShardedTensor:
    def read() -> Tensor:
        total = to_full_tensors(first).to(torch.promote_types(first.dtype, torch.float64), copy=True)
        for each in others:
            total += to_full_tensors(each)
        return total.div_(1 + len(others)).to(first.dtype)

    if isinstance(first, Tensor):  # A scalar, or a sparse tensor.
        return read()
    return ShardedTensor(first.shape, first.dtype, [TensorShard((0,) * len(first.shape), tuple(first.shape), read)])


def _parameters_by_module(task: nn.Module) -> Iterator[tuple[nn.Module, dict[str, nn.Parameter]]]:
    """Each module that has parameters of its own, with those."""
    for module in task.modules():
        if parameters := dict(module.named_parameters(recurse=False, remove_duplicate=False)):
            yield module, parameters


def _is_plain_tensor(weight: object) -> TypeGuard[Tensor]:
    """Whether its bytes are its values: it is of no subclass, and neither sparse nor quantized."""
    if not isinstance(weight, Tensor) or type(weight) not in (Tensor, nn.Parameter):
        return False
    return weight.layout == torch.strided and not weight.is_quantized


def _is_frozen_parameter(weight: object) -> bool:
    return isinstance(weight, nn.Parameter) and _is_plain_tensor(weight) and not weight.requires_grad


def _digest(weight: Tensor) -> str:
    """A hash of the dtype, the shape and every byte."""
    values = weight.detach().cpu().contiguous().reshape(-1)
    content = hashlib.sha256(f"{weight.dtype}{tuple(weight.shape)}".encode())
    content.update(values.view(torch.uint8).numpy().data)
    return content.hexdigest()


def _has_digest(weight: Any, digest: str) -> bool:
    if hasattr(weight, "full_tensor"):  # A DTensor. This is a collective, and all ranks ask in the same order.
        weight = weight.detach().full_tensor()
    return _is_plain_tensor(weight) and _digest(weight) == digest
