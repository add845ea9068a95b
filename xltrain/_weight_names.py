"""Matches the names of weights across `torch.compile`, which puts a part of its own into each."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")

_COMPILED = "_orig_mod"


def plain(name: str) -> str:
    """The name that a weight or a module has when nothing is compiled."""
    return ".".join(part for part in name.split(".") if part != _COMPILED)


def match_names(saved: Mapping[str, T], own_names: Iterable[str]) -> dict[str, T]:
    """`saved`, under the names that its entries have here, whichever modules were or are compiled.

    Args:
        saved: Values by the names that a task's weights had.
        own_names: The names that they have now. An entry that matches none keeps its name.
    """
    by_plain = {plain(name): name for name in own_names}
    return {by_plain.get(plain(name), name): value for name, value in saved.items()}
