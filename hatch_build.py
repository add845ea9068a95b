"""Ships conf/ and experiments/ inside the package, so that they take no top-level name in site-packages."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BundleHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # Hydra takes launchers only from this namespace package, which an editable install cannot redirect.
        folders = {"hydra_plugins/xltrain_launcher": "hydra_plugins/xltrain_launcher"}
        if version != "editable":
            folders |= {name: f"xltrain/_bundled/{name}" for name in ("conf", "experiments")}
        for source, target in folders.items():
            build_data["force_include"][str(Path(self.root, source))] = target
