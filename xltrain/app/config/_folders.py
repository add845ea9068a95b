"""Where config files lie, and the groups that they form."""

from __future__ import annotations

from pathlib import Path

from xltrain._utils.bundled import bundled_root

SUFFIXES = (".yaml", ".yml")
GROUPS = (
    "dataset",
    "model",
    "loader",
    "accel",
    "parallel",
    "epoch",
    "optim",
    "schedule",
    "callbacks",
    "tracker",
    "debug",
)


def config_folders(project: Path) -> list[Path]:
    """Where configs are looked for. The first that has a name wins."""
    own, bundled = project / "conf", bundled_root() / "conf"
    if own.is_dir() and not own.samefile(bundled):
        return [own, bundled]
    return [bundled]
