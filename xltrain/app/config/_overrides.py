"""Reads the command line's overrides, more forgivingly than Hydra and with better remedies."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from xltrain._utils.console import nearest
from xltrain.app.config import _limits
from xltrain.app.config._folders import GROUPS
from xltrain.app.config._keys import walk
from xltrain.app.config._quoting import quoted
from xltrain.app.config._remedy import SYNONYMS, remedy
from xltrain.app.config._schema import KEYS, SPLITS
from xltrain.errors import ConfigError

ALL_GROUPS = (*GROUPS, "experiment")
# No schema knows the keys under these, so a new one is a typo unless it comes with `+`.
_OPEN = ("model", "dataset", "vars")
_PATHS = ("resume", "init", "checkpoint", "hydra.run.dir", "hydra.sweep.dir")


def parse(line: str) -> Override:
    if line.partition("=")[0].count(".") >= _limits.LEVELS or _nesting(line) > _limits.LEVELS:
        raise ConfigError(
            f"The override {line[:40]}... nests deeper than the limit of {_limits.LEVELS} levels. Flatten it."
        )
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


def _nesting(line: str) -> int:
    """How deep the brackets go. Hydra's parser would take minutes to find that out."""
    unquoted = re.sub(r"'[^']*'|\"[^\"]*\"", "", line)
    steps = [(mark in "[{(") - (mark in "]})") for mark in unquoted]
    return max(itertools.accumulate(steps), default=0)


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
        if sweep:
            return f"{key}={_with_items_quoted(value)}"
        return f"{key}={quoted(value)}"
    return line


def _with_items_quoted(items: str) -> str:
    """Hydra reads no letter beyond ASCII outside quotes, in a list or among a sweep's values."""
    if re.search(r"['\"{}()]", items):
        return items
    return re.sub(r"[^\[\],]+", _quoted_unless_ascii, items)


def _quoted_unless_ascii(item: re.Match[str]) -> str:
    if item[0].isascii():
        return item[0]
    return quoted(item[0].strip())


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
        return nearest(rest, _keys_under("vars", cfg), cutoff=0.75) in (None, rest)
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


def _keys(cfg: DictConfig) -> list[str]:
    """Every dotted key, but for the places in lists."""
    keys = [key for key, _ in walk(OmegaConf.to_container(cfg))]
    return [key for key in keys if not any(part.isdigit() for part in key.split("."))]


def _keys_under(top: str, cfg: DictConfig) -> list[str]:
    return [key.removeprefix(f"{top}.") for key in _keys(cfg) if key.startswith(f"{top}.")]


def remedy_for(key: str, cfg: DictConfig) -> str:
    """What to do about an override's `key` that `cfg` lacks."""
    top, _, rest = key.partition(".")
    if top in _OPEN and top not in cfg:
        return f"Choose a {top} first, with experiment=NAME or {top}=NAME."
    if top in _OPEN and _keys_under(top, cfg):
        return f"{remedy(rest, _keys_under(top, cfg), f'{top}.')} To add a key, write +{key}=..."

    keys = [each for each in _keys(cfg) if (top == "hydra") == each.startswith("hydra")]
    if top in (*_OPEN, "hydra"):
        match = nearest(key, keys)
        if match:
            return f"Did you mean {match}? To add it, write +{key}=..."
        return f"To add it, write +{key}=..."
    name = key.rpartition(".")[2]
    namesakes = [each for each in keys if each.rpartition(".")[2] == name]
    match = nearest(key, namesakes, cutoff=0) or nearest(key, [*keys, *ALL_GROUPS], synonyms=SYNONYMS)
    if match:
        return f"Did you mean {match}?"
    return f"--cfg job shows the keys. Your own go under vars: vars.{key}=..."
