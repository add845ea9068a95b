"""Reads the command line's overrides, more forgivingly than Hydra and with better remedies."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from xltrain.app._help import GROUPS
from xltrain.app._nearest import nearest, remedy
from xltrain.app._quoting import quoted
from xltrain.app._schema import KEYS, SPLITS
from xltrain.errors import ConfigError

ALL_GROUPS = (*GROUPS, "experiment")
# No schema knows the keys under these, so a new one is a typo unless it comes with `+`.
_OPEN = ("model", "dataset", "vars")
_PATHS = ("resume", "init", "checkpoint", "hydra.run.dir", "hydra.sweep.dir")


def parse(line: str) -> Override:
    try:
        return OverridesParser.create().parse_override(line)
    except HydraException as error:
        if "=" not in line:
            raise ConfigError(
                f"The argument {line!r} must have the form key=value, with no space around the =, "
                "as in experiment=mnist. --help lists the experiments."
            ) from None
        reason = str(error).partition("\n")[0]
        raise ConfigError(
            f"The override {line!r} cannot be read: {reason}. Close its brackets, or quote each value: "
            "key=\"'text'\", key=\"'one','other'\"."
        ) from None


def as_typed(line: str, sweep: bool) -> str:
    """Quote a value that is plain text to its author and not to Hydra's grammar, such as `runs/lr=0.1 (new)`."""
    key, equals, value = line.partition("=")
    if not equals or re.fullmatch(r"[\w./+-]*", value, re.ASCII) or value[0] in "{'\"" or "${" in value:
        return line
    if value[0] == "[":
        return f"{key}={_with_items_quoted(value)}"
    if key in _PATHS and (not sweep or key.startswith("hydra.")):
        return f"{key}={quoted(value)}"
    try:
        parse(line)
    except ConfigError:
        return f"{key}={_with_items_quoted(value) if sweep else quoted(value)}"
    return line


def _with_items_quoted(items: str) -> str:
    """Hydra reads no letter beyond ASCII outside quotes, in a list or among a sweep's values."""
    if re.search(r"['\"{}()]", items):
        return items
    return re.sub(r"[^\[\],]+", lambda item: item[0] if item[0].isascii() else quoted(item[0].strip()), items)


def settle_group(override: Override) -> None:
    """Let `+experiment=x` and `schedule=null` mean what they seem to."""
    if override.key_or_group not in ALL_GROUPS or override.package or override.is_sweep_override():
        return
    if override.is_delete() or isinstance(override.value(), dict):
        return
    if override.value() is None:
        override.type = OverrideType.DEL
    elif override.key_or_group == "callbacks" and override.is_add():
        raise ConfigError(
            f"{override.input_line} cannot add to the choice. List all: 'callbacks=[ema,early_stopping]'."
        )
    else:
        override.type = OverrideType.CHANGE


def settle_value(override: Override, others: Sequence[Override], cfg: DictConfig, lenient: bool) -> bool:
    """Let a key be set without `+` wherever a typo is caught later. Returns whether it can be set."""
    key = override.key_or_group
    if override.is_delete():
        return True
    if lenient or override.is_add() or override.is_force_add() or _may_create(key, others, cfg):
        override.type = OverrideType.FORCE_ADD
    return override.is_force_add() or _exists(cfg, key)


def _may_create(key: str, others: Sequence[Override], cfg: DictConfig) -> bool:
    top, _, rest = key.partition(".")
    if top not in _OPEN:
        return top in KEYS
    if top == "vars":
        return nearest(rest, _dotted(cfg.get("vars")), cutoff=0.75) in (None, rest)
    nodes = [
        other.key_or_group.removesuffix("_target_") for other in others if other.key_or_group.endswith("._target_")
    ]
    return not rest or key.startswith(tuple(nodes)) or (top == "dataset" and rest in SPLITS)


def _exists(cfg: DictConfig, key: str) -> bool:
    """Also true of `???`, and of an interpolation that cannot be resolved yet."""
    parent_key, _, name = key.rpartition(".")
    try:
        parent = OmegaConf.select(cfg, parent_key)
    except OmegaConfBaseException:
        return False
    if isinstance(parent, DictConfig):
        return name in map(str, parent) or "[" in name
    return OmegaConf.is_list(parent)


def _dotted(node: Any) -> Iterator[str]:
    if isinstance(node, DictConfig) and not node._is_none() and not node._is_missing():
        for name, child in node.items_ex(resolve=False):
            yield str(name)
            yield from (f"{name!s}.{below}" for below in _dotted(child))


def remedy_for(key: str, cfg: DictConfig) -> str:
    top = key.partition(".")[0]
    keys = [each for each in _dotted(cfg) if (top == "hydra") == each.startswith("hydra")]
    if top in _OPEN and top not in cfg:
        return f"Choose a {top} first, with experiment=NAME or {top}=NAME."
    if top in (*_OPEN, "hydra"):
        under = [each.removeprefix(f"{top}.") for each in keys if each.startswith(f"{top}.")]
        if top == "hydra" or not under:
            match = nearest(key, keys)
            return (f"Did you mean {match}? " if match else "") + f"To add it, write +{key}=..."
        return f"{remedy(key.removeprefix(f'{top}.'), under, f'{top}.')} To add a key, write +{key}=..."
    name = key.rpartition(".")[2]
    namesakes = [each for each in keys if each.rpartition(".")[2] == name]
    match = nearest(key, namesakes, cutoff=0) or nearest(key, [*keys, *ALL_GROUPS])
    return f"Did you mean {match}?" if match else f"--cfg job shows the keys. Your own go under vars: vars.{key}=..."
