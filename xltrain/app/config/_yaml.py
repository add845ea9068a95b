"""Parses a config's YAML, once it is known to be within the limits."""

from __future__ import annotations

import itertools
import re

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf

from xltrain.app.config._limits import LEVELS, Size
from xltrain.errors import ConfigError

_INDENT_AND_KEY = re.compile(r"(?<![^\r\n])[ \xa0-]*([\w/@. ]+:[ \xa0]+)?")
_LINE = re.compile(r"\S[^\r\n]*")


def parse(text: str, origin: str) -> DictConfig | ListConfig:
    """The config in `text`. `origin` names it in a refusal."""
    try:
        if "\xa0" in text and not _is_well_formed(text):
            text = _with_plain_spaces(text)
        _measure(text, origin)
        config = OmegaConf.create(text)
    except ConfigError:
        raise
    except yaml.MarkedYAMLError as error:
        raise ConfigError(f"{origin}, {_located(error, text)}") from None
    except RecursionError:
        raise ConfigError(f"{origin} nests deeper than the limit of {LEVELS} levels. Flatten it.") from None
    except Exception as error:  # Besides its own errors, PyYAML lets a tag's through, as for `!!bool maybe`.
        reason = str(error).partition("\n")[0] or "it must hold keys and values"
        raise ConfigError(f"{origin} is not a valid config: {reason}.") from None
    Size(origin).add_tree(OmegaConf.to_container(config))  # Aliases add to the nesting too.
    return config


def _is_well_formed(text: str) -> bool:
    """Text copied from a web page is laid out with no-break spaces, which YAML reads as letters of its keys."""
    try:
        tokens = list(yaml.scan(text, yaml.SafeLoader))
    except yaml.MarkedYAMLError:
        return False
    keys = [after for token, after in itertools.pairwise(tokens) if isinstance(token, yaml.KeyToken)]
    unquoted = [key.value for key in keys if isinstance(key, yaml.ScalarToken) and key.plain]
    return bool(keys) and not any(re.search(r"^\xa0|:\xa0", key) for key in unquoted)


def _with_plain_spaces(text: str) -> str:
    """Only in the layout. A quoted or a block value keeps all that follows its lines' indentation."""
    changed = list(_INDENT_AND_KEY.sub(lambda match: match[0].replace("\xa0", " "), text))
    for token in yaml.scan("".join(changed), yaml.SafeLoader):
        if isinstance(token, yaml.ScalarToken) and not token.plain:
            for line in _LINE.finditer(text, token.start_mark.index, token.end_mark.index):
                changed[line.start() : line.end()] = line[0]
    return "".join(changed)


def _located(error: yaml.MarkedYAMLError, text: str) -> str:
    mark = error.problem_mark or error.context_mark
    number = 0
    if mark is not None:
        number = mark.line
    line = "".join(text.splitlines()[number : number + 1])
    advice = "Correct the YAML there."
    if "\t" in line:
        advice = "Use spaces, not tabs."
    return f"line {number + 1}: {error.problem}, in {line.strip()[:200]!r}. {advice}"


def _measure(text: str, origin: str) -> None:
    """Count from the parser's events, which build nothing, with each alias as large as what it stands for."""
    size = Size(origin)
    # For each list or mapping that is open: its anchor, and the values and characters that came before it.
    opened: list[tuple[str | None, int, int]] = []
    anchors: dict[str | None, tuple[int, int]] = {}
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = 1, len(event.value)
            size.add(1, len(event.value))
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, size.values, size.characters))
            size.add(1, level=len(opened))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values, characters = opened.pop()
            anchors[anchor] = size.values - values, size.characters - characters
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _, _ in opened):
                raise ConfigError(
                    f"{origin}: the alias *{event.anchor} lies inside &{event.anchor}, so it loops and never ends. "
                    "Move it out."
                )
            size.add(*anchors.get(event.anchor, (1, 0)))
