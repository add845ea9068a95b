"""The remedy for a mistyped name."""

from __future__ import annotations

from collections.abc import Iterable

from xltrain._utils.console import nearest

# What other trainers call these.
SYNONYMS = {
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


def remedy(name: str, names: Iterable[str], prefix: str = "") -> str:
    """Name the nearest of `names`, if one is near, and then all of them."""
    names = list(names)
    match = nearest(name, names, synonyms=SYNONYMS)
    public = [each for each in names if not each.startswith("_")]
    if not public:
        return "There is none to choose from."
    choices = f"Choose from: {', '.join(public)}."
    if match is None:
        return choices
    if len(public) > 10:
        return f"Did you mean {prefix}{match}?"
    return f"Did you mean {prefix}{match}? {choices}"
