"""The Python code that a config names: imports a `_target_`, and finds and fingerprints the model's source files."""

from __future__ import annotations

import hashlib
import importlib
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from xltrain._utils.console import nearest
from xltrain.app.config.keys import walk
from xltrain.errors import ConfigError


def locate(name: object, key: str) -> Callable[..., Any]:
    """Import the class or function with the dotted `name`, which is the value of `key`.

    Unlike `hydra.utils.get_object`, this tells a wrong name, which is a `ConfigError`, from an error in the module.
    """
    parts = str(name).split(".")
    if not all(part.isidentifier() for part in parts):
        raise ConfigError(f"{key}={name} must be a dotted name, such as module.Class, with no slash or .py.")
    found: Any = None
    for index, part in enumerate(parts):
        module = ".".join(parts[: index + 1])
        if index and hasattr(found, part):
            found = getattr(found, part)
        elif index and not hasattr(found, "__path__"):
            raise ConfigError(f"{key}={name} cannot be imported: {_no_member(found, parts, index)}")
        else:
            try:
                found = importlib.import_module(module)
            except ModuleNotFoundError as error:
                if error.name != module:
                    raise  # The module exists, and one of its own imports has failed.
                reason = _no_member(found, parts, index) if index else _no_module(parts)
                raise ConfigError(f"{key}={name} cannot be imported: {reason}") from None
    if not callable(found):
        raise ConfigError(f"{key}={name} must be a class or a function, and is a {type(found).__name__}.")
    return found


def _no_module(parts: list[str]) -> str:
    guess = _suggestion(parts, 0, [module.name for module in pkgutil.iter_modules(sys.path)])
    return f"there is no module {parts[0]}.{guess} Run from the folder that holds the module, or install its package."


def _no_member(parent: object, parts: list[str], index: int) -> str:
    names = [name for name in dir(parent) if not inspect.ismodule(inspect.getattr_static(parent, name, None))]
    names += [module.name for module in pkgutil.iter_modules(getattr(parent, "__path__", []))]
    return f"{'.'.join(parts[:index])} has no {parts[index]}.{_suggestion(parts, index, names) or ' Check the name.'}"


def _suggestion(parts: list[str], index: int, names: list[str]) -> str:
    match = nearest(parts[index], [name for name in names if not name.startswith("_")], cutoff=0.7)
    if match is None:
        return ""
    return f" Did you mean {'.'.join([*parts[:index], match, *parts[index + 1 :]])}?"


def is_bundled_code(node: Any) -> bool:
    """Whether every `_target_` under `node` belongs to the bundled experiments."""
    return all(target.startswith("xltrain.experiments.") for target in _targets_under(node))


def modules_of_model(config: Mapping[str, Any]) -> list[str]:
    """The names that may be the model's modules: `a` and `a.b` for `_target_: a.b.C`."""
    targets = [target.split(".") for target in _targets_under(config.get("model"))]
    return [".".join(parts[:end]) for parts in targets for end in range(1, len(parts))]


def _targets_under(node: Any) -> list[str]:
    return [str(value) for key, value in walk({"": node}) if key.endswith("._target_")]


def has_module(folder: Path, name: str) -> bool:
    path = folder.joinpath(*name.split("."))
    return os.path.isfile(f"{path}.py") or os.path.isfile(path / "__init__.py")


def source_of(folder: Path, name: str) -> Path:
    """A module's file, or a package's folder."""
    path = folder.joinpath(*name.split("."))
    if os.path.isfile(f"{path}.py") and not os.path.isfile(path / "__init__.py"):
        return Path(f"{path}.py")
    return path


def source_digest(folder: Path, names: list[str]) -> str:
    """A hash of the source of those of the named modules that are in `folder`, except for xltrain's own."""
    names = [name for name in names if has_module(folder, name) and not name.startswith("xltrain")]
    sources = [source_of(folder, name) for name in names]
    files = {file for source in sources for file in (source, *source.rglob("*.py")) if file.is_file()}
    digest = hashlib.sha256()
    for file in sorted(files):
        digest.update(os.fsencode(file.relative_to(folder)) + file.read_bytes())
    return digest.hexdigest()
