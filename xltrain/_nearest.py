"""The valid name that a mistyped one most likely stands for."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping


def nearest(
    name: str, names: Iterable[str], cutoff: float = 0.6, synonyms: Mapping[str, str] | None = None
) -> str | None:
    """The nearest of `names`, whatever the case, or None if none is as alike as `cutoff`, which is from 0 to 1.

    `synonyms` maps what others call a thing to what it is called here.
    """
    by_folded = {each.casefold(): each for each in names}
    if synonyms and synonyms.get(name) in by_folded:
        return synonyms[name]
    matches = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=cutoff)
    if not matches and len(name) > 1:
        matches = [each for each in by_folded if name.casefold() in each]
    if not matches:
        return None
    return by_folded[matches[0]]
