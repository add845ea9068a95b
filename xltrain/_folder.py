"""The names that app/ still imports from here. They live in `xltrain.run_folder`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from xltrain.run_folder import adopt, held, lock, make_unused, occupy, read_json, replacing, to_json, write_json

__all__ = ["adopt", "held", "lock", "make_unused", "occupy", "read_summary", "replacing", "to_json", "write_summary"]


def read_summary(folder: Path, name: str = "summary.json") -> dict[str, Any] | None:
    return read_json(folder / name)


def write_summary(folder: Path, summary: dict[str, Any], name: str = "summary.json") -> None:
    write_json(folder / name, summary)
