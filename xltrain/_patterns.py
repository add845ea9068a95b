"""Chooses weights by patterns, for `no_decay` and `init_skip`."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from xltrain._nearest import nearest
from xltrain._weight_names import plain
from xltrain.errors import ConfigError


def as_patterns(setting: str, given: object) -> list[str]:
    """One pattern, several or None, as a list."""
    if given is None:
        return []
    if isinstance(given, str):
        return [given]
    if not isinstance(given, (list, tuple)) or not all(isinstance(each, str) for each in given):
        raise ConfigError(f"{setting}={given!r} must be a list of patterns as text, such as ['head', 'blocks.*.bias'].")
    return list(given)


def _matches(pattern: str, name: str) -> bool:
    """Whether it fits some whole parts of the name: `head` fits `net.head.bias`, and not `net.header.bias`."""
    return fnmatchcase(f".{plain(name)}.", f"*.{plain(pattern)}.*")


def matching(setting: str, patterns: Iterable[str], names: Collection[str]) -> set[str]:
    """The names that one of the patterns fits. A pattern that fits none is refused."""
    chosen: set[str] = set()
    for pattern in patterns:
        found = {name for name in names if _matches(pattern, name)}
        if not found:
            parts = [part for name in names for part in (plain(name), *plain(name).split("."))]
            raise ConfigError(
                f"{setting} has the pattern {pattern!r}, which matches no weight. A pattern is some whole parts of a "
                f"dotted name, with * for anything. The nearest is {nearest(pattern, parts, 0)!r}."
            )
        chosen |= found
    return chosen


def some(names: list[str], most: int = 3) -> str:
    """The first few names, and how many more there are."""
    if len(names) <= most:
        return ", ".join(names)
    return f"{', '.join(names[:most])} and {len(names) - most} more"
