"""Walks a config's plain values. torch's pytrees would serve, but a config is checked before torch is imported."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf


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
    if isinstance(node, list):
        node = dict(enumerate(node))
    if isinstance(node, dict):
        for key, child in node.items():
            yield f"{prefix}{key}", child
            yield from walk(child, f"{prefix}{key}.")


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`tree`, with each leaf replaced by `function` of it and of what `others` hold in its place."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, child, *(each[key] for each in others)) for key, child in tree.items()}
    if isinstance(tree, list):
        return [map_leaves(function, *children) for children in zip(tree, *others, strict=True)]
    return function(tree, *others)
