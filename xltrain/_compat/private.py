"""Looks up other libraries' private names, which are written as `module:attribute`. Needs no torch."""

from __future__ import annotations

import pkgutil
from typing import Any

from xltrain.errors import ConfigError

TESTED_TORCH_RELEASES = ("2.9", "2.13", "2.14")

_DISTRIBUTIONS = {"hydra": "hydra-core"}


def optional(name: str) -> Any:
    """The name's value, or None if it is gone. For names without which the result is the same."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def shortcut(name: str) -> Any:
    """As `optional`, but None on an untested torch release too. For names that only buy speed."""
    import torch

    return optional(name) if ".".join(torch.__version__.split(".")[:2]) in TESTED_TORCH_RELEASES else None


def required(name: str, feature: str) -> Any:
    """The name's value. Call it when `feature` is used, not on import, so that only that feature is lost."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise unsupported(name, feature) from error


def unsupported(name: str, feature: str) -> ConfigError:
    """The error for a `feature` whose private name is gone. `name` begins with the library's module."""
    import importlib.metadata  # It would cost every command 20 ms.

    package = name.replace(":", ".").partition(".")[0]
    library = _DISTRIBUTIONS.get(package, package)
    return ConfigError(
        f"{feature} relies on {name.replace(':', '.')}, which {library} {importlib.metadata.version(library)} does "
        f"not have. Do without it, install an earlier {library}, or upgrade xltrain."
    )
