"""Guesses from a metric's name which way is better."""

from __future__ import annotations

import re

_HIGHER = re.compile(
    r"acc(uracy)?\d*|auc|auroc|bleu|dice|f1|m?iou|map|precision|psnr|r2|recall|reward|rouge\w*|score|ssim"
)
_LOWER = re.compile(r"err(or)?|loss")


def _has(words: re.Pattern[str], name: str) -> bool:
    return any(map(words.fullmatch, re.split(r"[^a-z0-9]+", name.lower())))


def lower_is_better(name: str) -> bool:
    return _has(_LOWER, name)


def higher_is_better(name: str) -> bool:
    return _has(_HIGHER, name) and not lower_is_better(name)


def doubt_about_mode(name: str, mode: str, user: str) -> str | None:
    """A warning, if the metric's name suggests that `user` would take its worst value for the best."""
    last_part = name.rpartition("/")[2]
    if mode == "min" and higher_is_better(last_part):
        extreme, other = "lowest", "max"
    elif mode == "max" and lower_is_better(last_part):
        extreme, other = "highest", "min"
    else:
        return None
    return (
        f"{user} has mode={mode}, so it takes the {extreme} {name} for the best. If that isn't meant, give it "
        f"mode={other}."
    )
