"""Finds and reads config files, however an editor saved them.

`--help` uses this module, so importing it loads neither Hydra nor OmegaConf.
"""

from __future__ import annotations

import glob
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import yaml
from yaml.reader import Reader, ReaderError

from xltrain._utils.bundled import bundled_root
from xltrain.app.config import limits
from xltrain.errors import ConfigError

if TYPE_CHECKING:
    from omegaconf import DictConfig, ListConfig

SUFFIXES = (".yaml", ".yml")
GROUPS = (
    "dataset",
    "model",
    "loader",
    "accel",
    "parallel",
    "epoch",
    "optim",
    "schedule",
    "callbacks",
    "tracker",
    "debug",
)
"""The config groups, apart from `experiment`."""

_INDENT_AND_KEY = re.compile(r"(?<![^\r\n])[ \xa0-]*([\w/@. ]+:[ \xa0]+)?")
_LINE = re.compile(r"\S[^\r\n]*")


def config_folders(project: Path) -> list[Path]:
    """The folders that are searched for configs, in order of precedence."""
    own, bundled = project / "conf", bundled_root() / "conf"
    if own.is_dir() and not own.samefile(bundled):
        return [own, bundled]
    return [bundled]


def find_yaml(folder: str, name: str) -> Path | None:
    """The file of the config `name`, such as `optim/sgd`. Its suffix may have capitals."""
    path = Path(folder, name)
    files = [path]
    if not name.lower().endswith(SUFFIXES):
        same_stem = sorted(path.parent.glob(f"{glob.escape(path.name)}.*"), reverse=True)
        files = [file for suffix in SUFFIXES for file in same_stem if file.name[len(path.name) :].lower() == suffix]
    return next(filter(Path.is_file, files), None)


def read_yaml_text(file: Path) -> str:
    """The file's text, decoded from UTF-8 or UTF-16 by PyYAML, without the byte order mark."""
    try:
        with open(file, "rb") as stream:
            data = stream.read(limits.CHARACTERS + 1)
    except OSError as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror}.") from None
    if len(data) > limits.CHARACTERS:
        raise ConfigError(
            f"{file} is larger than the limit of {limits.CHARACTERS:,} bytes for a config file. "
            f"{limits.BULK_DATA_REMEDY}"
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


def parse_yaml(text: str, origin: str) -> DictConfig | ListConfig:
    """The config in `text`, which is checked against the limits before it is built. `origin` names it in errors."""
    from omegaconf import OmegaConf

    try:
        if "\xa0" in text and _has_no_break_layout(text):
            text = _with_plain_spaces(text)
        limits.SizeCounter(origin).add_yaml(text)
        config = OmegaConf.create(text)
    except ConfigError:
        raise
    except yaml.MarkedYAMLError as error:
        raise ConfigError(f"{origin}, {_describe_syntax_error(error, text)}") from None
    except RecursionError:
        raise limits.too_deep(origin) from None
    except Exception as error:  # PyYAML lets the errors of a tag's constructor through, as for `!!bool maybe`.
        reason = str(error).partition("\n")[0] or "it must hold keys and values"
        raise ConfigError(f"{origin} is not a valid config: {reason}.") from None
    limits.SizeCounter(origin).add_tree(OmegaConf.to_container(config))  # Aliases add to the nesting too.
    return config


def _has_no_break_layout(text: str) -> bool:
    """Text copied from a web page is laid out with no-break spaces, which YAML reads as part of the keys."""
    try:
        tokens = list(yaml.scan(text, yaml.SafeLoader))
    except yaml.MarkedYAMLError:
        return True
    keys = [after for token, after in itertools.pairwise(tokens) if isinstance(token, yaml.KeyToken)]
    unquoted = [key.value for key in keys if isinstance(key, yaml.ScalarToken) and key.plain]
    return not keys or any(re.search(r"^\xa0|:\xa0", key) for key in unquoted)


def _with_plain_spaces(text: str) -> str:
    """Replace the no-break spaces in indentation and after keys. Those inside a quoted or block value stay."""
    changed = list(_INDENT_AND_KEY.sub(lambda match: match[0].replace("\xa0", " "), text))
    for token in yaml.scan("".join(changed), yaml.SafeLoader):
        if isinstance(token, yaml.ScalarToken) and not token.plain:
            for line in _LINE.finditer(text, token.start_mark.index, token.end_mark.index):
                changed[line.start() : line.end()] = line[0]
    return "".join(changed)


def _describe_syntax_error(error: yaml.MarkedYAMLError, text: str) -> str:
    mark = error.problem_mark or error.context_mark
    number = 0 if mark is None else mark.line
    line = "".join(text.splitlines()[number : number + 1])
    advice = "Use spaces, not tabs." if "\t" in line else "Correct the YAML there."
    return f"line {number + 1}: {error.problem}, in {line.strip()[:200]!r}. {advice}"
