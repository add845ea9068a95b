"""Sets Hydra up, with a config loader whose every refusal is a `ConfigError`."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository, IConfigRepository
from hydra._internal.defaults_list import create_defaults_list
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.default_element import ResultDefault
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from xltrain.app import _overrides
from xltrain.app._help import GROUPS
from xltrain.app._nearest import remedy
from xltrain.app._source import FolderSource
from xltrain.app._startup import config_folders, enter
from xltrain.errors import ConfigError

_PLUGINS = {
    "hydra/sweeper/optuna": "hydra-optuna-sweeper 'sqlalchemy<2'",
    "hydra/launcher/submitit_local": "hydra-submitit-launcher",
    "hydra/launcher/submitit_slurm": "hydra-submitit-launcher",
}


def start(extra_folders: Sequence[Path] = ()) -> Hydra:
    """Hydra for the project in the working folder."""
    enter(Path.cwd())
    version.setbase("1.3")
    SourcesRegistry.instance().register(FolderSource)
    search_path = create_config_search_path(None)
    for folder in reversed([*extra_folders, *config_folders(Path.cwd())]):
        if not folder.is_dir():
            raise ConfigError(f"The config folder {folder} does not exist. Give a folder of YAML files.")
        search_path.append("main", f"{FolderSource.scheme()}://{folder.absolute()}", SearchPathQuery(provider="hydra"))
    hydra = Hydra(task_name="xltrain", config_loader=Loader(search_path))
    GlobalHydra.instance().clear()
    GlobalHydra.instance().initialize(hydra)
    return hydra


def _run_name(*, _root_: DictConfig) -> str:
    choices = _root_.hydra.runtime.choices
    return str(choices.get("experiment") or choices.get("model") or "default")


# At import, so that a process that unpickles the loader has it too.
OmegaConf.register_new_resolver("run_name", _run_name, replace=True)


class Loader(ConfigLoaderImpl):
    """Hydra's loader, on which switching a group's option always works and a saved config can be the base."""

    def __init__(self, config_search_path: ConfigSearchPath) -> None:
        super().__init__(config_search_path)
        self._typed: list[Override] = []
        self._switched: dict[str, DictConfig] = {}
        self._base: dict[str, Any] | None = None

    def load_configuration(self, *args: Any, **kwargs: Any) -> DictConfig:
        with refusals():
            return super().load_configuration(*args, **kwargs)

    def load(self, name: str, overrides: Sequence[str], base: dict[str, Any] | None = None) -> DictConfig:
        """Compose one run's config. `base` takes the place of all that the files say, but for Hydra's own node."""
        self._base = base
        try:
            return self.load_configuration(name, list(overrides), RunMode.RUN)
        finally:
            self._base = None

    def is_group(self, override: Override) -> bool:
        """Whether it chooses a group's option, as opposed to setting a value."""
        if not self.repository.group_exists(override.key_or_group):
            return False
        return override.is_sweep_override() or not isinstance(override.value(), dict)

    def _parse_overrides_and_create_caching_repo(
        self, config_name: str | None, overrides: list[str]
    ) -> tuple[list[Override], CachingConfigRepository]:
        self._typed = [_overrides.parse(line) for line in overrides]
        for override in self._typed:
            _overrides.settle_group(override)
        repo = CachingConfigRepository(self.repository)
        self._process_config_searchpath(config_name, self._typed, repo)
        return self._typed, repo

    def _compose_config_from_defaults_list(self, defaults: list[ResultDefault], repo: IConfigRepository) -> DictConfig:
        self._switched = self._switched_groups(defaults, repo)
        cfg = super()._compose_config_from_defaults_list(defaults, repo)
        if self._base is not None:
            for key in set(cfg) - {"hydra"}:
                del cfg[key]
            cfg.merge_with(self._base)
        swept = {each.key_or_group for each in self._typed if each.is_sweep_override() and self.is_group(each)}
        values = [each for each in self._typed if not each.is_sweep_override() and not self.is_group(each)]
        for override in values:
            # While groups are being swept the keys are not known yet; each job checks its own.
            if not _overrides.settle_value(override, values, cfg, lenient=bool(swept)):
                key = override.key_or_group
                advice = _option_with(key, repo) or _overrides.remedy_for(key, cfg)
                raise ConfigError(f"{key} is not a key of this config. {advice}")
        return cfg

    def _switched_groups(self, defaults: list[ResultDefault], repo: IConfigRepository) -> dict[str, DictConfig]:
        """The options that the command line chose in place of the experiment's, by group."""
        typed = [each for each in self._typed if each.key_or_group in GROUPS and self.is_group(each)]
        typed = [each for each in typed if each.key_or_group not in ("callbacks", "debug")]
        if not typed or not any(map(_is_experiment, defaults)):
            return {}
        primary = next(default.config_path for default in defaults if default.primary)
        others = [each for each in self._typed if each not in typed]
        own = create_defaults_list(repo, primary, others, prepend_hydra=True, skip_missing=True).overrides.known_choices
        switched = {}
        for group in {each.key_or_group for each in typed if not each.is_sweep_override()}:
            files = [default for default in defaults if str(default.config_path).startswith(f"{group}/")]
            if f"{group}/{own.get(group)}" not in [default.config_path for default in files[-1:]]:
                parts = [super(Loader, self)._load_single_config(default, repo).config for default in files]
                switched[group] = OmegaConf.select(OmegaConf.merge({group: {}}, *parts), group)
        return switched

    def _load_single_config(self, default: ResultDefault, repo: IConfigRepository) -> ConfigResult:
        loaded = super()._load_single_config(default, repo)
        if _is_experiment(default) and isinstance(loaded.config, DictConfig):
            for group, option in self._switched.items():
                if group in loaded.config:
                    _keep_what_applies(loaded.config, group, option)
        return loaded


def _option_with(key: str, repo: IConfigRepository) -> str | None:
    """Name the options that do have `key`, as for `dataset.root` without `dataset=mnist`."""
    group, _, name = key.partition(".")
    having = []
    for option in repo.get_group_options(group) if group in ("dataset", "model") else ():
        with contextlib.suppress(ConfigError):
            loaded = repo.load_config(f"{group}/{option}")
            if loaded and name in list(loaded.config):  # type: ignore[call-overload]
                having.append(f"{group}={option}")
    return f"It comes with {' or '.join(having)}. To add it here, write +{key}=..." if having else None


def _is_experiment(default: ResultDefault) -> bool:
    return str(default.config_path).startswith("experiment/")


def _keep_what_applies(parent: DictConfig, name: Any, option: Any) -> None:
    """Drop those of an experiment's settings under `name` that were meant for another option than `option`."""
    node = dict(parent.items_ex(resolve=False))[name]
    if not isinstance(node, DictConfig) or not isinstance(option, DictConfig):
        return
    if name == "loader":
        if None in (node.get("batch_size", 1), option.get("batch_size", 1)):
            for stage in (node, *(node.get(split) for split in ("val", "test", "predict"))):
                (stage or {}).pop("batch_size", None)
    elif "_target_" in node and name not in ("optim", "schedule"):
        del parent[name]
    else:
        offered = dict(option.items_ex(resolve=False))
        for key in list(node):
            if key not in offered or key == "_target_" or (key == "name" and name in ("accel", "epoch")):
                del node[key]
            else:
                _keep_what_applies(node, key, offered[key])


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except MissingConfigException as error:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        if packages := _PLUGINS.get(f"{group}/{option}"):
            raise ConfigError(f"{group}={option} needs a Hydra plugin. Run: pip install {packages}") from None
        if error.options is None:
            raise ConfigError(str(error).partition("\nConfig search path")[0].strip()) from None
        where = re.match(r"In '(?!hydra/)(\w+/.*?)'", str(error))
        raise ConfigError(
            f"{group}={option}{f', chosen in {where[1]},' if where else ''} is not an option. "
            + remedy(option, error.options, f"{group}=")
        ) from None
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        reasons = (str(each).partition("\n    full_key")[0].strip() for each in (error, error.__cause__) if each)
        raise ConfigError("\n".join(filter(None, reasons)).replace("\\'", "'")) from None
