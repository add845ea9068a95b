"""Which of a task's weights a checkpoint replaces, and which stay as they are."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from xltrain._utils.weight_names import matching, plain
from xltrain.checkpoint._finding import Saved
from xltrain.checkpoint._frozen import require_same


@dataclass(frozen=True)
class Loading:
    weights: Mapping[str, Any]
    """A whole `state_dict`, with the task's own where those stay."""
    replaced: frozenset[str]
    skipped: list[str]


def loading(saved: Saved, own: Mapping[str, Any], skip: Sequence[str] = ()) -> Loading:
    """`own` is the task's `state_dict`, of the weights themselves, and `skip` has the patterns of `init_skip`."""
    model = copy.copy(saved.state["model"])
    frozen = saved.state.get("frozen") or {}
    chosen = matching("init_skip", skip, [*own, *model])
    # Loading a weight under another of its names would overwrite it all the same.
    tied = {id(own[name]) for name in own if name in chosen and isinstance(own[name], Tensor)}
    skipped = [name for name in own if name in chosen or id(own[name]) in tied]
    dropped = set(map(plain, [*chosen, *skipped]))
    for name in [name for name in model if plain(name) in dropped]:
        del model[name]
    needed = {name: digest for name, digest in frozen.items() if plain(name) not in dropped}
    staying = [*skipped, *require_same(needed, own, saved.origin)]
    model.update({name: own[name] for name in staying})
    return Loading(model, frozenset(own).difference(staying), skipped)
