"""Reads a folder of YAML files for Hydra, however an editor saved them."""

from __future__ import annotations

import codecs
import re
from pathlib import Path
from typing import Any

import yaml
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from xltrain.app._help import SUFFIXES
from xltrain.errors import ConfigError

# These groups set keys all over the config, so a forgotten header can only have meant one thing.
_GLOBAL_GROUPS = ("experiment/", "debug/")


class FolderSource(ConfigSource):
    """Hydra's own source loses the `@package` header after a byte order mark or a comment, in silence."""

    @staticmethod
    def scheme() -> str:
        return "folder"

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._file(config_path)
        if file is None:
            raise ConfigLoadError(f"Config not found: {Path(self.path, config_path)}")
        text = _read(file)
        package = _package(text) or ("_global_" if config_path.startswith(_GLOBAL_GROUPS) else None)
        return ConfigResult(self.provider, self.full_path(), _parse(text, file), {"package": package})

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        entries = [entry for entry in Path(self.path, config_path).iterdir() if not entry.name.startswith((".", "__"))]
        groups = {entry.name for entry in entries if entry.is_dir()}
        configs = {entry.stem for entry in entries if entry.suffix in SUFFIXES}
        return sorted({ObjectType.GROUP: groups, ObjectType.CONFIG: configs, None: groups | configs}[results_filter])

    def _file(self, config_path: str) -> Path | None:
        suffixes = ("",) if config_path.endswith(SUFFIXES) else SUFFIXES
        return next(filter(Path.is_file, (Path(self.path, config_path + suffix) for suffix in suffixes)), None)


def _read(file: Path) -> str:
    try:
        data = file.read_bytes()
    except OSError as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror}.") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{file}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None
    text = re.sub(r"\r\n?", "\n", text)
    # Text copied from a web page has no-break spaces, which YAML reads as letters. Those in values are left alone.
    return re.sub(r"(?m)^[ \xa0-]*([\w/@. ]+:[ \xa0]+)?", lambda match: match[0].replace("\xa0", " "), text)


def _package(text: str) -> str | None:
    for line in map(str.strip, text.splitlines()):
        if match := re.match(r"#\s*@package\s+(\S+)", line):
            return match[1]
        if line and line != "---" and not line.startswith("#"):
            break
    return None


def _parse(text: str, file: Path) -> Any:
    try:
        return OmegaConf.create(text)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        number = mark.line if mark else 0
        line = text.split("\n")[number]
        advice = "Use spaces, not tabs." if "\t" in line else "Correct the YAML there."
        raise ConfigError(f"{file}, line {number + 1}: {error.problem}, in {line.strip()!r}. {advice}") from None
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError) as error:
        reason = str(error).partition("\n")[0] or "it must hold keys and values"
        raise ConfigError(f"{file} is not a valid config: {reason}.") from None
