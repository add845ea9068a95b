"""Matches the names in a `state_dict`: between compiled and plain modules, and against users' patterns."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

from xltrain._compat.state_dict import COMPILED_CHILD
from xltrain._utils.console import nearest
from xltrain.errors import ConfigError

T = TypeVar("T")


def uncompiled_name(name: str) -> str:
    """The name that a weight or a module has without the parts that `torch.compile` adds to it."""
    return ".".join(part for part in name.split(".") if part != COMPILED_CHILD)


def match_names(saved: Mapping[str, T], own_names: Iterable[str]) -> dict[str, T]:
    """`saved`, under the names that its entries have here, whichever modules were or are compiled.

    Args:
        saved: Values by the names that a task's weights had.
        own_names: The names that they have now. An entry that matches none keeps its name.
    """
    by_uncompiled_name = {uncompiled_name(name): name for name in own_names}
    return {by_uncompiled_name.get(uncompiled_name(name), name): value for name, value in saved.items()}


def as_patterns(setting: str, given: object) -> list[str]:
    """The value of a `setting` that takes one pattern, a list of them or None, as a list."""
    if given is None:
        return []
    if isinstance(given, str):
        return [given]
    if not isinstance(given, (list, tuple)) or not all(isinstance(each, str) for each in given):
        raise ConfigError(f"{setting}={given!r} must be a list of patterns as text, such as ['head', 'blocks.*.bias'].")
    return list(given)


def _matches(pattern: str, name: str) -> bool:
    """A pattern matches whole components of a name: `head` matches `net.head.bias`, and not `net.header.bias`."""
    return fnmatchcase(f".{uncompiled_name(name)}.", f"*.{uncompiled_name(pattern)}.*")


def names_matching(setting: str, patterns: Iterable[str], names: Collection[str]) -> set[str]:
    """The names that any of the `setting`'s patterns matches. A pattern that matches none is refused."""
    chosen: set[str] = set()
    for pattern in patterns:
        found = {name for name in names if _matches(pattern, name)}
        if not found:
            parts = [part for name in names for part in (uncompiled_name(name), *uncompiled_name(name).split("."))]
            raise ConfigError(
                f"{setting} has the pattern {pattern!r}, which matches no weight. A pattern is some whole parts of a "
                f"dotted name, with * for anything. The nearest is {nearest(pattern, parts, 0)!r}."
            )
        chosen |= found
    return chosen
