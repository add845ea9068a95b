"""Hydra's config loader, on which switching a group's option always works and a saved config can be the base."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository, IConfigRepository
from hydra._internal.defaults_list import DefaultsList, create_defaults_list
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.types import Override
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from xltrain._utils.bundled import bundled_root
from xltrain.app.config import _limits, _overrides, _resolvers, _secrets
from xltrain.app.config._folders import GROUPS
from xltrain.app.config._includes import CountingRepository
from xltrain.app.config._keys import as_written
from xltrain.app.config._origins import Origins, drop_inherited_capture
from xltrain.app.config._refusals import composing
from xltrain.app.config._switching import keep_what_applies
from xltrain.errors import ConfigError

# An option of these adds to what the experiment sets, and replaces nothing.
_ADDITIVE = ("callbacks", "debug")


class _Composition:
    """What Hydra's methods have to pass to each other while they compose one config."""

    def __init__(self, files: IConfigRepository, overrides: list[Override]) -> None:
        self.files = CountingRepository(files)
        self.overrides = overrides
        self.size = _limits.Size("With all its files, the config")
        self.is_merging = False
        self.switched: dict[str, DictConfig] = {}
        self.trackers: list[ResultDefault] = []
        self.names_objective = any(each.key_or_group == "objective" for each in overrides)
        self.origins = Origins()


class ProjectLoader(ConfigLoaderImpl):
    """Its every refusal is a `ConfigError`."""

    def __init__(self, config_search_path: ConfigSearchPath) -> None:
        super().__init__(config_search_path)
        self._base: dict[str, Any] | None = None
        self._current = _Composition(self.repository, [])

    def __getstate__(self) -> dict[str, Any]:
        """A launcher sends the loader along with each job, which has no use for the last composition's files."""
        return vars(self) | {"_current": _Composition(self.repository, [])}

    def load(self, name: str, overrides: Sequence[str], base: dict[str, Any] | None = None) -> DictConfig:
        """Compose one run's config. `base` takes the place of all that the files say, but for Hydra's own node."""
        self._base = base
        try:
            return self.load_configuration(name, list(overrides), RunMode.RUN)
        finally:
            self._base = None

    def load_configuration(self, *args: Any, **kwargs: Any) -> DictConfig:
        with composing():
            try:
                cfg = super().load_configuration(*args, **kwargs)
            except RecursionError:
                if self._current.is_merging:
                    raise
                raise self._current.files.endless() from None
            _keep_variables_out_of_hydras_files(cfg.hydra.job)
            written = OmegaConf.to_container(cfg)
        _limits.Size("The config").add_tree(written)
        origins = self._current.origins
        origins.add_typed(self._current.overrides)
        drop_inherited_capture(cfg, written, origins, self._base)
        origins.save_in(cfg.hydra)
        _secrets.note_variables(_but_for_folders(written))
        _resolvers.import_missing(cfg, written)
        return cfg

    def compute_defaults_list(self, *args: Any, **kwargs: Any) -> DefaultsList:
        with composing():
            try:
                return super().compute_defaults_list(*args, **kwargs)
            except RecursionError:
                raise self._current.files.endless() from None

    @property
    def names_objective(self) -> bool:
        """Whether the latest config has its `objective` from the user, and not from the bundled defaults."""
        return self._current.names_objective

    def is_group(self, override: Override) -> bool:
        """Whether it chooses a group's option, as opposed to setting a value."""
        if not self.repository.group_exists(override.key_or_group):
            return False
        return override.is_sweep_override() or not isinstance(override.value(), dict)

    def _parse_overrides_and_create_caching_repo(
        self, config_name: str | None, overrides: list[str]
    ) -> tuple[list[Override], CachingConfigRepository]:
        parsed = [_overrides.parse(line) for line in overrides]
        for override in parsed:
            _overrides.settle_group(override)
        self._current = _Composition(self.repository, parsed)
        self._process_config_searchpath(config_name, parsed, self._current.files)
        return parsed, self._current.files

    def _compose_config_from_defaults_list(self, defaults: list[ResultDefault], repo: IConfigRepository) -> DictConfig:
        current = self._current
        if len(defaults) > _limits.FILES:
            raise current.files.too_many()
        current.trackers = [each for each in defaults if _is_in("tracker", each.config_path)]
        current.trackers = [each for each in current.trackers if not _is_in("tracker", each.parent)]
        current.switched = self._switched_groups(defaults, repo)
        current.is_merging = True
        cfg = super()._compose_config_from_defaults_list(defaults, repo)
        if self._base is not None:
            for key in set(cfg) - {"hydra"}:
                del cfg[key]
            cfg.merge_with(_secrets.moved_out(self._base))
        self._settle_values(cfg, repo)
        return cfg

    def _settle_values(self, cfg: DictConfig, repo: IConfigRepository) -> None:
        overrides = self._current.overrides
        # While groups are being swept the keys are not known yet; each job checks its own.
        lenient = any(each.is_sweep_override() and self.is_group(each) for each in overrides)
        values = [each for each in overrides if not each.is_sweep_override() and not self.is_group(each)]
        for override in values:
            if not _overrides.settle_value(override, values, cfg, lenient):
                key = override.key_or_group
                advice = _option_with(key, repo) or _overrides.remedy_for(key, cfg)
                raise ConfigError(f"{key} is not a key of this config. {advice}")

    def _switched_groups(self, defaults: list[ResultDefault], repo: IConfigRepository) -> dict[str, DictConfig]:
        """The options that the command line chose in place of the experiment's, by group."""
        overrides = self._current.overrides
        choices = [each for each in overrides if each.key_or_group in GROUPS and self.is_group(each)]
        choices = [each for each in choices if each.key_or_group not in _ADDITIVE]
        if not choices or not any(_is_in("experiment", each.config_path) for each in defaults):
            return {}
        primary = next(default.config_path for default in defaults if default.primary)
        others = [each for each in overrides if each not in choices]
        own = create_defaults_list(repo, primary, others, prepend_hydra=True, skip_missing=True).overrides.known_choices
        switched = {}
        for group in {each.key_or_group for each in choices if not each.is_sweep_override()}:
            files = [default for default in defaults if _is_in(group, default.config_path)]
            if not files or files[-1].config_path != f"{group}/{own.get(group)}":
                parts = [self._load_single_config(default, repo).config for default in files]
                switched[group] = OmegaConf.select(OmegaConf.merge({group: {}}, *parts), group)
        return switched

    def _load_single_config(self, default: ResultDefault, repo: IConfigRepository) -> ConfigResult:
        loaded = super()._load_single_config(default, repo)
        config, current = loaded.config, self._current
        if not isinstance(config, DictConfig):
            return loaded
        if current.is_merging:
            values: Any = OmegaConf.to_container(config)
            current.size.add_tree(values)
            moved = _secrets.moved_out(values)
            if moved != values:
                config.merge_with(moved)
            is_bundled_base = default.config_path == "config" and loaded.path.endswith(str(bundled_root() / "conf"))
            current.names_objective |= "objective" in list(config) and not is_bundled_base
        if _is_in("experiment", default.config_path):
            for group, option in current.switched.items():
                if group in config:
                    keep_what_applies(config, group, option)
        if len(current.trackers) > 1 and default in current.trackers:
            _name_the_tracker(config, str(default.config_path).rpartition("/")[2])
        if current.is_merging and self._base is None:
            current.origins.add_file(str(default.config_path), loaded.path, as_written(config))
        return loaded


def _keep_variables_out_of_hydras_files(job: DictConfig) -> None:
    for name in job.env_copy:
        job.env_set[name] = f"${{oc.env:{name}}}"
    job.override_dirname = _secrets.with_variables_named(dict(job.items_ex(resolve=False))["override_dirname"])


def _but_for_folders(written: Any) -> dict[str, Any]:
    """A run's folder is no secret, wherever its name comes from."""
    return written | {"hydra": written["hydra"] | {"run": None, "sweep": None, "overrides": None}}


def _is_in(group: str, config_path: str | None) -> bool:
    return str(config_path).startswith(f"{group}/")


def _name_the_tracker(config: DictConfig, option: str) -> None:
    """Under `tracker=[a,b]`, two files with a `_target_` at their top would merge into one tracker."""
    node: Any = OmegaConf.to_container(config)
    tracker = node.get("tracker")
    if isinstance(tracker, dict) and "_target_" in tracker:
        config["tracker"] = {option: tracker}


def _option_with(key: str, repo: IConfigRepository) -> str | None:
    """Name the options that do have `key`, as for `dataset.root` without `dataset=mnist`."""
    group, _, name = key.partition(".")
    if group not in ("dataset", "model"):
        return None
    having = []
    for option in repo.get_group_options(group):
        with contextlib.suppress(ConfigError):
            loaded = repo.load_config(f"{group}/{option}")
            if loaded and name in list(loaded.config):  # type: ignore[call-overload]
                having.append(f"{group}={option}")
    if not having:
        return None
    return f"It comes with {' or '.join(having)}. To add it here, write +{key}=..."
