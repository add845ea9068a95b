"""Where a project has the code of a config's model."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xltrain.app.config._keys import walk


def modules_of_model(config: Mapping[str, Any]) -> list[str]:
    """The names that may be modules: `a` and `a.b` for `_target_: a.b.C`."""
    targets = [
        str(value).split(".") for key, value in walk({"model": config.get("model")}) if key.endswith("._target_")
    ]
    return [".".join(parts[:end]) for parts in targets for end in range(1, len(parts))]


def has_module(place: Path, name: str) -> bool:
    path = place.joinpath(*name.split("."))
    return os.path.isfile(f"{path}.py") or os.path.isfile(path / "__init__.py")


def source_of(place: Path, name: str) -> Path:
    """A module's file, or a package's folder."""
    path = place.joinpath(*name.split("."))
    if os.path.isfile(f"{path}.py") and not os.path.isfile(path / "__init__.py"):
        return Path(f"{path}.py")
    return path


def digest(place: Path, names: list[str]) -> str:
    """Of the source of those modules that `place` has. xltrain's own are left out."""
    sources = [source_of(place, name) for name in names if has_module(place, name) and not name.startswith("xltrain")]
    files = {file for source in sources for file in (source, *source.rglob("*.py")) if file.is_file()}
    total = hashlib.sha256()
    for file in sorted(files):
        total.update(os.fsencode(file.relative_to(place)) + file.read_bytes())
    return total.hexdigest()
