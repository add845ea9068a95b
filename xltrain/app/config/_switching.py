"""What is left of an experiment's settings for a group, when the command line chooses another of its options."""

from __future__ import annotations

from typing import Any

from omegaconf import DictConfig


def keep_what_applies(parent: DictConfig, name: Any, option: Any) -> None:
    """Drop those of an experiment's settings under `name` that were meant for another option than `option`."""
    node = dict(parent.items_ex(resolve=False))[name]
    if not isinstance(node, DictConfig) or not isinstance(option, DictConfig):
        return
    if name == "loader":
        _drop_batch_sizes_that_clash(node, option)
    elif "_target_" in node and name not in ("optim", "schedule"):
        del parent[name]
    else:
        offered = dict(option.items_ex(resolve=False))
        for key in list(node):
            # No file lists these, as a target of the user's would be handed them too.
            if (name, key) == ("optim", "no_decay") or (key == "warmup_ratio" and "warmup_steps" in offered):
                continue
            names_the_option = key == "_target_" or (key == "name" and name in ("accel", "parallel", "epoch"))
            if names_the_option or key not in offered:
                del node[key]
            else:
                keep_what_applies(node, key, offered[key])


def _drop_batch_sizes_that_clash(loader: DictConfig, option: DictConfig) -> None:
    """A size says nothing to a loader of whole batches, and the other way round."""
    if loader.get("batch_size", 1) is not None and option.get("batch_size", 1) is not None:
        return
    for stage in (loader, loader.get("val"), loader.get("test"), loader.get("predict")):
        if stage:
            stage.pop("batch_size", None)
