"""A config that is fit to leave the run: for trackers, and for tables."""

from __future__ import annotations

import re
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from xltrain._tree import map_leaves
from xltrain.app.config._quoting import literal

# A reference to another key has no colon. Any resolver may fetch a secret, as `${oc.env:TOKEN}` does.
_CALL = re.compile(r"\$\{.*:", re.DOTALL)


def without_secrets(written: dict[str, Any]) -> dict[str, Any]:
    """The config with its references to other keys resolved, and its calls of resolvers as they were written."""
    try:
        return cast(dict[str, Any], OmegaConf.to_container(OmegaConf.create(map_leaves(_inert, written)), resolve=True))
    except OmegaConfBaseException:  # A reference leads into what a resolver gives.
        return written


def _inert(leaf: Any) -> Any:
    if isinstance(leaf, str) and _CALL.search(leaf):
        return literal(leaf)
    return leaf
