"""Keeps users' text as text on its way through Hydra's grammar and OmegaConf's interpolation."""

from __future__ import annotations

import re
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from xltrain._utils.tree import map_leaves

_KEYWORDS = ("true", "false", "null", "inf", "nan")


def literal(text: str) -> str:
    """`text` as a config value in which nothing is interpolated."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def escaped(value: Any) -> Any:
    """Resolved values, safe from being interpolated a second time."""
    return map_leaves(_literal_if_text, value)


def _literal_if_text(leaf: Any) -> Any:
    if isinstance(leaf, str):
        return literal(leaf)
    return leaf


def quoted(text: str) -> str:
    """`text` as an override's value that Hydra reads back unchanged."""
    if re.fullmatch(r"([A-Za-z_/]|\.+/)[\w./+@-]*", text, re.ASCII) and text.lower() not in _KEYWORDS:
        return text
    return QuotedString(literal(text), Quote.single).with_quotes()
