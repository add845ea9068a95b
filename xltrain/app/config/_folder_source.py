"""Reads a folder of YAML files for Hydra, however an editor saved them."""

from __future__ import annotations

import glob
import re
from pathlib import Path

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource

from xltrain.app.config import _yaml, _yaml_text
from xltrain.app.config._folders import SUFFIXES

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
        text = _yaml_text.read(file)
        header = {"package": _package(text, config_path)}
        return ConfigResult(self.provider, self.full_path(), _yaml.parse(text, str(file)), header)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        entries = [entry for entry in Path(self.path, config_path).iterdir() if not entry.name.startswith((".", "__"))]
        groups = {entry.name for entry in entries if entry.is_dir()}
        configs = {entry.stem for entry in entries if entry.suffix.lower() in SUFFIXES}
        return sorted({ObjectType.GROUP: groups, ObjectType.CONFIG: configs, None: groups | configs}[results_filter])

    def _file(self, config_path: str) -> Path | None:
        path = Path(self.path, config_path)
        files = [path]
        if not config_path.lower().endswith(SUFFIXES):
            namesakes = sorted(path.parent.glob(f"{glob.escape(path.name)}.*"), reverse=True)
            files = [file for suffix in SUFFIXES for file in namesakes if file.name[len(path.name) :].lower() == suffix]
        return next(filter(Path.is_file, files), None)


def _package(text: str, config_path: str) -> str | None:
    for comment in _yaml_text.leading_comments(text):
        header = re.match(r"@package\s+(\S+)", comment)
        if header:
            return header[1]
    if config_path.startswith(_GLOBAL_GROUPS):
        return "_global_"
    return None
