"""The private parts of Hydra and OmegaConf that the command line uses."""

from __future__ import annotations

import argparse
import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.default_element import ResultDefault
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Override
from hydra.plugins.config_source import ConfigSource
from hydra.types import RunMode
from omegaconf import Container, DictConfig, Node

from xltrain._compat.patches import PATCHES, patched
from xltrain._compat.private import optional, required, unsupported

_COMMAND_LINE = "The command line"
_PARSE = "hydra._internal.config_loader_impl:ConfigLoaderImpl._parse_overrides_and_create_caching_repo"
_LOAD_FILE = "hydra._internal.config_loader_impl:ConfigLoaderImpl._load_single_config"
_MERGE = "hydra._internal.config_loader_impl:ConfigLoaderImpl._compose_config_from_defaults_list"
_RESOLVE = "omegaconf:Container.resolve_parse_tree"


@dataclass(frozen=True)
class ConfigFile:
    """One entry of the defaults list, loaded."""

    name: str
    """Such as `experiment/mnist`."""
    included_by: str | None
    folder: str
    """The search path entry that it was found in, with its scheme."""
    config: Container
    """The content, nested under the file's package. Changes to it reach the merge."""


class Composition:
    """One composition by Hydra's own loader, split into steps: `defaults_list`, `load`, `merge` and `finish`.

    `hydra.compose` with a search path plugin and a config source cannot take its place:

    - A source is asked for each file once, however often it is included, so it cannot enforce the limit on includes.
    - A source is not told a file's package or its position in the merge, and never sees the files that come from
      `hydra.searchpath`. Switching a group's option, and finding the keys that the user set, need all of that.
    - Nothing public runs between the merge and the overrides, where a resumed run's saved config comes in.
    - Sweepers and launchers do not call `compose`, but a `ConfigLoader`.

    `on_read(name, sources)` is called each time that Hydra asks for a file.
    """

    def __init__(
        self,
        loader: ConfigLoader,
        config_name: str | None,
        overrides: list[Override],
        on_read: Callable[[str, Sequence[ConfigSource]], None],
    ) -> None:
        self._loader = copy.copy(loader)  # Steps are replaced on this copy, and on nothing that is shared.
        self._config_name = config_name
        self._overrides = overrides
        search_path = [each.input_line for each in overrides if each.key_or_group == "hydra.searchpath"]
        _, self._repository = required(_PARSE, _COMMAND_LINE)(self._loader, config_name, search_path)
        read = self._repository.load_config

        def read_and_report(config_path: str) -> Any:
            on_read(config_path, self._repository.get_sources())
            return read(config_path)

        self._repository.load_config = read_and_report

    def defaults_list(self, run_mode: RunMode) -> Any:
        """Hydra's `DefaultsList`: its `defaults` are the files to merge, and its `config_overrides` set values."""
        return self._defaults_list(self._overrides, run_mode)

    def choices(self, overrides: list[Override]) -> dict[str, str | None]:
        """The option that each group would have under these other overrides."""
        return self._defaults_list(overrides, RunMode.MULTIRUN).overrides.known_choices

    def load(self, default: ResultDefault) -> ConfigFile:
        loaded = required(_LOAD_FILE, _COMMAND_LINE)(self._loader, default, self._repository)
        return ConfigFile(str(default.config_path), default.parent, loaded.path, loaded.config)

    def merge(self, files: list[ConfigFile]) -> DictConfig:
        defaults = [ResultDefault(config_path=file.name) for file in files]
        pending = iter(files)
        self._replace(_LOAD_FILE, lambda: next(pending))
        merged = required(_MERGE, _COMMAND_LINE)(self._loader, defaults, self._repository)
        if next(pending, None) is not None:
            raise unsupported(_LOAD_FILE, _COMMAND_LINE)
        return merged

    def finish(self, merged: DictConfig, run_mode: RunMode, from_shell: bool, validate_sweep_overrides: bool) -> None:
        """Apply the overrides that set values to `merged`, and fill in its `hydra` node."""
        self._replace(_PARSE, lambda: (self._overrides, self._repository))
        self._replace(_MERGE, lambda: merged)
        cfg = self._loader.load_configuration(self._config_name, [], run_mode, from_shell, validate_sweep_overrides)
        if cfg is not merged:
            raise unsupported(_MERGE, _COMMAND_LINE)

    def options(self, group: str) -> list[str]:
        return self._repository.get_group_options(group)

    def content(self, name: str) -> Container:
        """What a file holds, whether or not the defaults list has it."""
        loaded = self._repository.load_config(name)
        return DictConfig({}) if loaded is None else loaded.config

    def _defaults_list(self, overrides: list[Override], run_mode: RunMode) -> Any:
        self._replace(_PARSE, lambda: (overrides, self._repository))
        return self._loader.compute_defaults_list(self._config_name, [], run_mode)

    def _replace(self, method: str, result: Callable[[], Any]) -> None:
        """Make one of the loader's methods return `result()`."""
        required(method, _COMMAND_LINE)
        setattr(self._loader, method.rpartition(".")[2], lambda *args, **kwargs: result())


def standard_loader(search_path: ConfigSearchPath) -> ConfigLoader:
    """Hydra's own loader."""
    return required("hydra._internal.config_loader_impl:ConfigLoaderImpl", _COMMAND_LINE)(search_path)


def install_loader(loader: ConfigLoader) -> None:
    """Make `loader` the one behind `hydra.compose` and the functions below."""
    hydra = required("hydra._internal.hydra:Hydra", _COMMAND_LINE)("xltrain", loader)
    GlobalHydra.instance().clear()
    GlobalHydra.instance().initialize(hydra)


def argument_parser() -> argparse.ArgumentParser:
    """The parser of Hydra's flags."""
    return required("hydra._internal.utils:get_args_parser", _COMMAND_LINE)()


def hydra_callbacks(cfg: DictConfig) -> Any:
    """The callbacks under `hydra.callbacks`, as the one object that `HydraContext` takes."""
    return required("hydra._internal.callbacks:Callbacks", _COMMAND_LINE)(cfg)


def compose_sweep(config_name: str, overrides: list[str]) -> DictConfig:
    """The config of a sweep as a whole. Also sets up Hydra's own logging."""
    compose = required("hydra._internal.hydra:Hydra.compose_config", "A sweep")
    return compose(GlobalHydra.instance().hydra, config_name, overrides, RunMode.MULTIRUN, with_log_configuration=True)


def print_hydra_help(config_name: str, parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    show = required("hydra._internal.hydra:Hydra.hydra_help", "--hydra-help")
    show(GlobalHydra.instance().hydra, config_name, parser, args)


def print_info(topic: str, config_name: str, overrides: list[str]) -> None:
    show = required("hydra._internal.hydra:Hydra.show_info", "--info")
    show(GlobalHydra.instance().hydra, topic, config_name, overrides)


def print_completion(config_name: str, overrides: list[str]) -> None:
    show = required("hydra._internal.hydra:Hydra.shell_completion", "--shell-completion")
    show(GlobalHydra.instance().hydra, config_name, overrides)


@contextlib.contextmanager
def intercepting_interpolations(intercept: Callable[[Node, Callable[[], Any]], Any]) -> Iterator[None]:
    """In the block, OmegaConf evaluates each value that has a `${...}` by calling `intercept(node, evaluate)`."""

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def resolve(parent: Container, parse_tree: Any, node: Node, **options: Any) -> Any:
            return intercept(node, lambda: original(parent, parse_tree, node, **options))

        return resolve

    if optional(_RESOLVE) is None:  # Configs resolve to the same values without it.
        warnings.warn(str(unsupported(_RESOLVE, PATCHES[_RESOLVE])), stacklevel=3)
        yield
    else:
        with patched(_RESOLVE, wrap):
            yield


def dotted_key(node: Node) -> str:
    """Where `node` is in its config, for a message."""
    return node._get_full_key(None) if optional("omegaconf:Node._get_full_key") else "A key"
