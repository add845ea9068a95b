"""Names callbacks and trackers by their class, so that adding one leaves the others what was saved for them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def by_class(items: Iterable[T]) -> dict[str, T]:
    """The second of a class is `Name 2`."""
    seen: Counter[str] = Counter()
    named = {}
    for item in items:
        name = type(item).__name__
        seen[name] += 1
        if seen[name] > 1:
            name = f"{name} {seen[name]}"
        named[name] = item
    return named
