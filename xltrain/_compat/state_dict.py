"""The two private names that appear in a `state_dict`. Checkpoints store both, so torch is unlikely to change them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

COMPILED_CHILD = "_orig_mod"
"""`torch.compile` wraps a module as a child of this name, which so becomes a part of each weight's name.

Under any other name, compiled and plain weights would not match, and loading would refuse them.
"""

_METADATA = "_metadata"


def module_versions(state_dict: Mapping[str, Any]) -> dict[str, Any] | None:
    """Each module's version by its name, from which `load_state_dict` tells old layouts; None for other mappings."""
    versions: dict[str, Any] | None = getattr(state_dict, _METADATA, None)
    return versions


def set_module_versions(state_dict: OrderedDict[str, Any], versions: dict[str, Any]) -> None:
    setattr(state_dict, _METADATA, versions)
