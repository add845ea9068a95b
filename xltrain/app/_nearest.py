"""The remedy for a mistyped name."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

# What other trainers call these.
_SYNONYMS = {
    "accelerator": "accel",
    "cuda": "gpu",
    "data": "dataset",
    "dev": "val",
    "eval": "test",
    "learning_rate": "lr",
    "optimizer": "optim",
    "scheduler": "schedule",
    "train": "fit",
    "trainer": "engine",
    "validation": "val",
}


def nearest(name: str, names: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The valid name that `name` most likely stands for."""
    by_folded = {each.casefold(): each for each in names}
    if _SYNONYMS.get(name) in by_folded:
        return _SYNONYMS[name]
    matches = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=cutoff)
    if not matches and len(name) > 1:
        matches = [each for each in by_folded if name.casefold() in each]
    return by_folded[matches[0]] if matches else None


def remedy(name: str, names: Iterable[str], prefix: str = "") -> str:
    """Name the nearest of `names`, if one is near, and then all of them."""
    names = list(names)
    match = nearest(name, names)
    guess = f"Did you mean {prefix}{match}? " if match else ""
    names = [each for each in names if not each.startswith("_")]
    if match and len(names) > 10:
        return guess.rstrip()
    return f"{guess}Choose from: {', '.join(names)}." if names else "There is none to choose from."
