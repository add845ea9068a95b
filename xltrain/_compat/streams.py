"""What the stream stages need of torch's and Python's private modules, and the shuffle order of the first release."""

from __future__ import annotations

import functools
import importlib.util
import random
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeVar

from xltrain._compat.private import optional, required

T = TypeVar("T")

# `default_collate` documents this table as the way to teach it a type, but it lies in a private module.
_COLLATE_REGISTRY = "torch.utils.data._utils.collate:default_collate_fn_map"


def register_collate_fn(kind: type, collate_fn: Callable[..., Any]) -> None:
    """Teach `default_collate` one of xltrain's own types. Whatever yields that type must `require_collate_registry`."""
    registry = optional(_COLLATE_REGISTRY)
    if registry is not None:
        registry[kind] = collate_fn


def require_collate_registry(feature: str) -> None:
    """Refuse `feature` if the table is gone, since `default_collate` would then batch its items in another way."""
    required(_COLLATE_REGISTRY, feature)


@functools.cache
def csv_with_field_limit(limit: int) -> ModuleType:
    """A second instance of the C module behind `csv`, whose `field_size_limit` would change the whole process's."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None and spec.loader is not None  # The standard library's `csv` imports it too.
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(limit)
    return module


def first_release_shuffle(items: Iterator[T], buffer: int, seed: int) -> Iterator[T]:
    """The order of `shuffle` in a chain that is replayed. A stored run resumes correctly only while it stays the same.

    A seekable chain can't use it: it would have to save the RNG state, and an item could wait for any length of time.
    """
    rng = random.Random(seed)
    buffered: list[T] = []
    for item in items:
        buffered.append(item)
        if len(buffered) == buffer:
            chosen = rng.randrange(buffer)
            buffered[chosen], buffered[-1] = buffered[-1], buffered[chosen]
            yield buffered.pop()
    rng.shuffle(buffered)
    while buffered:
        yield buffered.pop()
