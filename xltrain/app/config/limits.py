"""Limits on the size of a config and a sweep. Past them, a mistake would cost minutes or all memory before it showed.

The counters here enforce those on size and includes. `interpolation.py` counts interpolations.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import yaml

from xltrain.errors import ConfigError

CHARACTERS = 10_000_000
"""In a config's text, and bytes in a config file."""
VALUES = 100_000
"""Keys, values, lists and mappings."""
LEVELS = 40
"""Of nesting. OmegaConf copies a config recursively, and overflows Python's stack not far beyond this."""
FILES = 1_000
"""Included by defaults lists, counting repeats."""
INTERPOLATIONS = 10_000
JOBS = 10_000
RECORD_BYTES = 200_000_000
"""In `run.json` and `jobs.json`."""

BULK_DATA_REMEDY = "Keep bulk data in a file of its own, and give its path."

# One composition reads each included file up to seven times.
_MAX_READS = 8 * FILES
# A cycle overflows Python's stack after some 450 includes, each of which reads twice.
_READS_IN_A_CYCLE = 10


def too_deep(subject: str) -> ConfigError:
    return ConfigError(f"{subject} nests deeper than the limit of {LEVELS} levels. Flatten it.")


class SizeCounter:
    """Adds up the size of a config, and raises once it is past a limit. `subject` begins the message."""

    def __init__(self, subject: str) -> None:
        self._values = 0
        self._characters = 0
        self._subject = subject

    def add_tree(self, node: Any, level: int = 0) -> None:
        """Add plain values: a scalar, or nested dicts and lists."""
        if isinstance(node, str):
            self._add(1, len(node))
        elif isinstance(node, dict):
            self.add_tree([*node, *node.values()], level)
        elif isinstance(node, list | tuple):
            self._add(1, level=level + 1)
            for child in node:
                self.add_tree(child, level + 1)
        else:
            self._add(1)

    def add_yaml(self, text: str) -> None:
        """Add a YAML document without building it. Each alias counts as much as what it stands for."""
        # For each open list or mapping: its anchor, and the values and characters that came before it.
        opened: list[tuple[str | None, int, int]] = []
        anchors: dict[str | None, tuple[int, int]] = {}
        for event in yaml.parse(text, yaml.SafeLoader):
            if isinstance(event, yaml.ScalarEvent):
                anchors[event.anchor] = 1, len(event.value)
                self._add(1, len(event.value))
            elif isinstance(event, yaml.CollectionStartEvent):
                opened.append((event.anchor, self._values, self._characters))
                self._add(1, level=len(opened))
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, values, characters = opened.pop()
                anchors[anchor] = self._values - values, self._characters - characters
            elif isinstance(event, yaml.AliasEvent):
                if any(anchor == event.anchor for anchor, _, _ in opened):
                    raise ConfigError(
                        f"{self._subject}: the alias *{event.anchor} lies inside &{event.anchor}, so it loops and "
                        "never ends. Move it out."
                    )
                self._add(*anchors.get(event.anchor, (1, 0)))

    def _add(self, values: int, characters: int = 0, level: int = 0) -> None:
        self._values += values
        self._characters += characters
        if level > LEVELS:
            raise too_deep(self._subject)
        if self._values > VALUES:
            raise self._too_large(f"{VALUES:,} keys and values")
        if self._characters > CHARACTERS:
            raise self._too_large(f"{CHARACTERS:,} characters")

    def _too_large(self, limit: str) -> ConfigError:
        return ConfigError(f"{self._subject} expands past the limit of {limit}. {BULK_DATA_REMEDY}")


class IncludeCounter:
    """Counts the files that Hydra reads as it expands the defaults lists of one config. Hydra detects no cycle."""

    def __init__(self) -> None:
        self._reads: Counter[str] = Counter()
        self._total = 0

    def add_read(self, name: str) -> bool:
        """Count one read of a file, and return whether it is the first."""
        self._reads[name] += 1
        self._total += 1
        if self._total > _MAX_READS:
            raise self.too_many()
        return self._reads[name] == 1

    def too_many(self) -> ConfigError:
        [(commonest, _)] = self._reads.most_common(1)
        return ConfigError(
            f"The defaults lists include more than the limit of {FILES:,} files, counting repeats, "
            f"and {commonest} most often. Include fewer."
        )

    @contextlib.contextmanager
    def explaining_cycles(self) -> Iterator[None]:
        """Turn a stack overflow in the block into an error that names the files that include each other."""
        try:
            yield
        except RecursionError:
            cycle = [name for name, reads in self._reads.items() if reads >= _READS_IN_A_CYCLE]
            if not cycle:
                raise ConfigError(
                    "The defaults lists nest too deeply: each file includes yet another. Flatten them."
                ) from None
            raise ConfigError(
                f"{cycle[0]} includes itself, so its defaults list never ends: {' -> '.join([*cycle, cycle[0]])}. "
                "Take one of these out of the defaults."
            ) from None
