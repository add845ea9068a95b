"""A YAML file's text, and the comments at its top."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from yaml.reader import Reader, ReaderError

from xltrain.app.config import _limits
from xltrain.errors import ConfigError


def read(file: Path) -> str:
    """The text as PyYAML decodes it, which is from UTF-8 or UTF-16, without the byte order mark."""
    try:
        with open(file, "rb") as stream:
            data = stream.read(_limits.CHARACTERS + 1)
    except OSError as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror}.") from None
    if len(data) > _limits.CHARACTERS:
        raise ConfigError(
            f"{file} is larger than the limit of {_limits.CHARACTERS:,} bytes for a config file. "
            "Keep bulk data in a file of its own, and give its path."
        )
    try:
        return Reader(data).prefix(len(data)).strip("\ufeff\0")
    except ReaderError as error:
        if error.encoding == "unicode":
            raise ConfigError(
                f"{file} has the control character {error.character:#04x} at position {error.position}, which YAML "
                "forbids. Remove it, or save the file as UTF-8."
            ) from None
        line = data.count(b"\n", 0, error.position) + 1
        raise ConfigError(f"{file}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None


def leading_comments(text: str) -> Iterator[str]:
    """The comments before the first key, without their `#`."""
    for line in map(str.strip, text.splitlines()):
        if line.startswith("#"):
            yield line[1:].strip()
        elif line not in ("", "---"):
            return
