"""What finding and retention need of a format. Neither looks inside a checkpoint itself."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Protocol


class Unreadable(Exception):
    """A checkpoint is damaged, or is none. The message says how, as in "it fails its checksum"."""


class Store(Protocol):
    """One format. Each checkpoint takes the place of what was at its path only once it is whole."""

    def write(self, state: dict[str, Any], path: Path) -> None: ...

    def read(self, path: Path) -> dict[str, Any]:
        """The state, checked against its checksums; else `Unreadable`."""

    def peek(self, path: Path, key: str) -> Any:
        """One small entry of the state, or None, without reading the rest."""

    def link(self, source: Path, target: Path) -> None:
        """Give a checkpoint a second name in its folder."""

    def copy(self, source: Path, target: Path) -> None: ...

    def remove(self, path: Path) -> None: ...
