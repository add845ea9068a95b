"""Durations as users write them: `90s`, `20m`, `1h30m`."""

from __future__ import annotations

import re

from xltrain.errors import ConfigError

_UNITS = {"d": 86400.0, "h": 3600.0, "ms": 0.001, "m": 60.0, "s": 1.0}
_PART = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*(ms|[dhms])\s*")


def parse(name: str, text: object) -> float:
    """The seconds in `text`, which is the value of the setting `name`."""
    if isinstance(text, str) and not _PART.sub("", text):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(text))
        if seconds > 0:
            return seconds
    raise ConfigError(
        f'{name}={text!r} must be a duration above zero, with units. Write it like "90s", "20m" or "1h30m".'
    )


def show(seconds: float) -> str:
    """`seconds`, rounded, in the form that `parse` reads."""
    if seconds < 59.5:
        return f"{seconds:.2g}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{rest:02}s"
