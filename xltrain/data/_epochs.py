"""Takes `set_epoch` to every dataset, sampler and loader inside a source."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset, Sampler


def set_epoch(source: Any, index: int) -> None:
    """Tell the pass to everything in `source` that listens. A wrapper has the last word."""
    for member in listeners(source):
        member.set_epoch(index)


def listeners(source: Any) -> list[Any]:
    found = []
    for member in _family(source, set()):
        with contextlib.suppress(KeyError):  # Some datasets look attributes up in a dict.
            if callable(getattr(member, "set_epoch", None)):
                found.append(member)
    return found


def _is_part(value: object) -> bool:
    return isinstance(value, (Dataset, Sampler, DataLoader)) or hasattr(type(value), "set_epoch")


def _family(source: Any, seen: set[int]) -> Iterator[Any]:
    """`source` and the datasets, samplers and loaders inside it, innermost first."""
    seen.add(id(source))
    for name, value in list(getattr(source, "__dict__", {}).items()):
        # A list is looked through only if it begins like a list of datasets, for it may hold millions of samples.
        several = isinstance(value, (list, tuple)) and bool(value) and (name == "pipeline" or _is_part(value[0]))
        for member in value if several else [value]:
            if id(member) not in seen and (_is_part(member) or name in ("dataset", "sampler", "batch_sampler")):
                yield from _family(member, seen)
    yield source
