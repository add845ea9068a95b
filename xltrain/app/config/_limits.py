"""How large a config and a sweep may be. Past these, a slip would cost minutes or all memory before it showed."""

from __future__ import annotations

from typing import Any

from xltrain.errors import ConfigError

CHARACTERS = 10_000_000
"""Of a config's text, and a config file's bytes."""
VALUES = 100_000
"""Keys, values, lists and mappings."""
LEVELS = 40
"""OmegaConf copies a config by recursion, which Python's stack ends not far beyond this."""
FILES = 1_000
INTERPOLATIONS = 10_000
JOBS = 10_000
RECORD_BYTES = 200_000_000
"""Of `run.json` and `jobs.json`."""

_REMEDY = "Keep bulk data in a file of its own, and give its path."


class Size:
    """Adds up the size of a config, and refuses it once that is past a limit. `subject` begins the message."""

    def __init__(self, subject: str) -> None:
        self.values = 0
        self.characters = 0
        self._subject = subject

    def add(self, values: int, characters: int = 0, level: int = 0) -> None:
        self.values += values
        self.characters += characters
        if level > LEVELS:
            raise ConfigError(f"{self._subject} nests deeper than the limit of {LEVELS} levels. Flatten it.")
        if self.values > VALUES:
            raise ConfigError(f"{self._subject} expands past the limit of {VALUES:,} keys and values. {_REMEDY}")
        if self.characters > CHARACTERS:
            raise ConfigError(f"{self._subject} expands past the limit of {CHARACTERS:,} characters. {_REMEDY}")

    def add_tree(self, node: Any, level: int = 0) -> None:
        """Add plain values: a scalar, or dicts and lists of them."""
        if isinstance(node, str):
            self.add(1, len(node))
        elif isinstance(node, dict):
            self.add_tree([*node, *node.values()], level)
        elif isinstance(node, list | tuple):
            self.add(1, level=level + 1)
            for child in node:
                self.add_tree(child, level + 1)
        else:
            self.add(1)
