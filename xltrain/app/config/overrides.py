"""Parses and checks command-line overrides.

They are Hydra's, but need fewer quotes and fewer `+` signs, and their errors name a remedy.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from xltrain._utils.console import nearest
from xltrain.app.config import limits
from xltrain.app.config.interpolation import literal
from xltrain.app.config.keys import SYNONYMS, did_you_mean, walk
from xltrain.app.config.schema import SPLITS, TOP_LEVEL_KEYS
from xltrain.app.config.yaml_files import GROUPS
from xltrain.errors import ConfigError

_ALL_GROUPS = (*GROUPS, "experiment")
# No schema knows the keys under these, so a new one is a typo unless it comes with `+`.
_SCHEMALESS = ("model", "dataset", "vars")
_PATH_KEYS = ("resume", "init", "checkpoint", "hydra.run.dir", "hydra.sweep.dir")
_KEYWORDS = ("true", "false", "null", "inf", "nan")


def parse_override(line: str) -> Override:
    if line.partition("=")[0].count(".") >= limits.LEVELS or _bracket_depth(line) > limits.LEVELS:
        raise limits.too_deep(f"The override {line[:40]}...")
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


def _bracket_depth(line: str) -> int:
    """Measured before parsing, as Hydra's parser takes minutes on deeply nested brackets."""
    unquoted = re.sub(r"'[^']*'|\"[^\"]*\"", "", line)
    steps = [(mark in "[{(") - (mark in "]})") for mark in unquoted]
    return max(itertools.accumulate(steps), default=0)


def quoted(text: str) -> str:
    """`text` as an override's value that Hydra reads back unchanged."""
    if re.fullmatch(r"([A-Za-z_/]|\.+/)[\w./+@-]*", text, re.ASCII) and text.lower() not in _KEYWORDS:
        return text
    return QuotedString(literal(text), Quote.single).with_quotes()


def quote_if_needed(line: str, sweep: bool) -> str:
    """Quote a value that the user meant as text but Hydra's grammar would not read so, such as `runs/lr=0.1 (new)`."""
    key, equals, value = line.partition("=")
    if not equals or re.fullmatch(r"[\w./+-]*", value, re.ASCII) or value[0] in "{'\"" or "${" in value:
        return line
    if value[0] == "[":
        return f"{key}={_quote_non_ascii_items(value)}"
    if key in _PATH_KEYS and (not sweep or key.startswith("hydra.")):
        return f"{key}={quoted(value)}"
    try:
        parse_override(line)
    except ConfigError:
        return f"{key}={_quote_non_ascii_items(value) if sweep else quoted(value)}"
    return line


def _quote_non_ascii_items(items: str) -> str:
    """In a list or among a sweep's values, Hydra reads only ASCII outside quotes."""
    if re.search(r"['\"{}()]", items):
        return items
    return re.sub(r"[^\[\],]+", lambda item: item[0] if item[0].isascii() else quoted(item[0].strip()), items)


def normalize_group_choice(override: Override) -> None:
    """Make `+experiment=x` mean `experiment=x`, and `schedule=null` mean `~schedule`."""
    if override.key_or_group not in _ALL_GROUPS or override.package or override.is_sweep_override():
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


def allow_new_keys(overrides: Sequence[Override], cfg: DictConfig, allow_all: bool) -> list[str]:
    """Make `key=x` mean `++key=x` wherever a later check catches a typo. Returns the other keys that `cfg` lacks.

    `overrides` are those that set values, and `cfg` is the config that they are about to be applied to.
    """
    unknown = []
    for override in overrides:
        key = override.key_or_group
        if override.is_delete():
            continue
        if allow_all or override.is_add() or override.is_force_add() or _may_be_new(key, overrides, cfg):
            override.type = OverrideType.FORCE_ADD
        elif not _has_key(cfg, key):
            unknown.append(key)
    return unknown


def _may_be_new(key: str, overrides: Sequence[Override], cfg: DictConfig) -> bool:
    top, _, rest = key.partition(".")
    if top not in _SCHEMALESS:
        return top in TOP_LEVEL_KEYS
    if top == "vars":
        return nearest(rest, _keys_under("vars", cfg), cutoff=0.75) in (None, rest)
    # The keys of a new `_target_` are checked against its signature.
    retargeted = [
        each.key_or_group.removesuffix("_target_") for each in overrides if each.key_or_group.endswith("._target_")
    ]
    return not rest or key.startswith(tuple(retargeted)) or (top == "dataset" and rest in SPLITS)


def _has_key(cfg: DictConfig, key: str) -> bool:
    """Also true for a value of `???`, and for an interpolation that cannot be resolved yet."""
    parent_key, _, name = key.rpartition(".")
    try:
        parent = OmegaConf.select(cfg, parent_key)
    except OmegaConfBaseException:
        return False
    if isinstance(parent, DictConfig):
        return name in map(str, parent) or "[" in name
    return OmegaConf.is_list(parent)


def unknown_key_remedy(key: str, cfg: DictConfig) -> str:
    """What to do about an override of a `key` that `cfg` lacks."""
    top, _, rest = key.partition(".")
    if top in _SCHEMALESS and top not in cfg:
        return f"Choose a {top} first, with experiment=NAME or {top}=NAME."
    if top in _SCHEMALESS and _keys_under(top, cfg):
        return f"{did_you_mean(rest, _keys_under(top, cfg), f'{top}.')} To add a key, write +{key}=..."

    keys = [each for each in _all_keys(cfg) if (top == "hydra") == each.startswith("hydra")]
    if top in (*_SCHEMALESS, "hydra"):
        match = nearest(key, keys)
        if match:
            return f"Did you mean {match}? To add it, write +{key}=..."
        return f"To add it, write +{key}=..."
    name = key.rpartition(".")[2]
    same_name = [each for each in keys if each.rpartition(".")[2] == name]
    match = nearest(key, same_name, cutoff=0) or nearest(key, [*keys, *_ALL_GROUPS], synonyms=SYNONYMS)
    if match:
        return f"Did you mean {match}?"
    return f"--cfg job shows the keys. Your own go under vars: vars.{key}=..."


def _all_keys(cfg: DictConfig) -> list[str]:
    """Every dotted key, except for those with a list index."""
    keys = [key for key, _ in walk(OmegaConf.to_container(cfg))]
    return [key for key in keys if not any(part.isdigit() for part in key.split("."))]


def _keys_under(top: str, cfg: DictConfig) -> list[str]:
    return [key.removeprefix(f"{top}.") for key in _all_keys(cfg) if key.startswith(f"{top}.")]
