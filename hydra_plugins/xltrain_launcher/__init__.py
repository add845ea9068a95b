"""xltrain's launcher, under the name that Hydra requires. Every Hydra program imports this, so it loads nothing."""

from typing import Any


def __getattr__(name: str) -> Any:
    if name.endswith("Launcher"):
        from xltrain.app import sweep

        return getattr(sweep, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
