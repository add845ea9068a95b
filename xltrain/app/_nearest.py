"""The remedy for a mistyped name."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


def nearest(name: str, names: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The valid name that `name` most likely stands for."""
    by_folded = {each.casefold(): each for each in names}
    matches = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=cutoff)
    if not matches and len(name) > 1:
        matches = [each for each in by_folded if name.casefold() in each]
    return by_folded[matches[0]] if matches else None


def remedy(name: str, names: Iterable[str], prefix: str = "") -> str:
    """Name the nearest of `names`, if one is near, and then all of them."""
    names = list(names)
    match = nearest(name, names)
    guess = f"Did you mean {prefix}{match}? " if match else ""
    return f"{guess}Choose from: {', '.join(names)}." if names else "There is none to choose from."
