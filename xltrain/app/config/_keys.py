"""A config's plain values by the dotted keys that the command line uses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from xltrain._utils.tree import branches


def as_written(cfg: DictConfig) -> dict[str, Any]:
    """A composed config as plain values, with its interpolations kept and without Hydra's own node."""
    values: Any = OmegaConf.to_container(cfg)
    values.pop("hydra", None)
    return values


def flatten(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """`{"optim": {"lr": 0.1}}` becomes `{"optim.lr": 0.1}`. Lists stay whole."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def walk(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """All that lies under `node`, each with its dotted key, a parent before its children."""
    for key, child in (branches(node) or {}).items():
        yield f"{prefix}{key}", child
        yield from walk(child, f"{prefix}{key}.")
