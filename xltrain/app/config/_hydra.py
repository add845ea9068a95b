"""Sets Hydra up for the project in the working folder."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from hydra import version
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra

from xltrain.app.config._folder_source import FolderSource
from xltrain.app.config._folders import config_folders
from xltrain.app.config._loader import ProjectLoader
from xltrain.app.process import add_to_import_path
from xltrain.errors import ConfigError


def start(extra_folders: Sequence[Path] = ()) -> Hydra:
    """Hydra, which looks for configs in `extra_folders`, then in the project's, then among the bundled ones."""
    add_to_import_path(Path.cwd())
    version.setbase("1.3")
    SourcesRegistry.instance().register(FolderSource)
    search_path = create_config_search_path(None)
    for folder in reversed([*extra_folders, *config_folders(Path.cwd())]):
        if not folder.is_dir():
            raise ConfigError(f"The config folder {folder} does not exist. Give a folder of YAML files.")
        search_path.append("main", f"{FolderSource.scheme()}://{folder.absolute()}", SearchPathQuery(provider="hydra"))
    hydra = Hydra(task_name="xltrain", config_loader=ProjectLoader(search_path))
    GlobalHydra.instance().clear()
    GlobalHydra.instance().initialize(hydra)
    return hydra
