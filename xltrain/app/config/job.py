"""`Job`: one run's resolved and validated config, as plain data that can be sent to another process."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, read_write

from xltrain._utils.redaction import as_interpolations
from xltrain._utils.tree import branches, map_leaves, with_branches
from xltrain._utils.urls import checked_url, is_url
from xltrain.app.config.interpolation import literal, resolving
from xltrain.app.config.keys import Origins, unresolved_values
from xltrain.app.config.limits import SizeCounter
from xltrain.app.config.schema import Config
from xltrain.app.config.secrets import register_resolver_secrets
from xltrain.app.config.validate import validate
from xltrain.app.process import program_name

# These interpolations would resolve differently, or not at all, when the run is resumed.
_VOLATILE = re.compile(r"\$\{(now:|hydra:(job|sweep)\.)")


@dataclass(frozen=True)
class Job:
    """All that a process needs to carry out one run, without Hydra."""

    folder: Path
    """The run folder."""
    config: Config
    """What the run is built from."""
    resolved: dict[str, Any]
    """The config as the user laid it out, with its interpolations resolved. It becomes `run.config`."""
    unresolved: dict[str, Any]
    """The config to save. Its interpolations are kept, so they follow later overrides and keep secrets out of files."""
    choices: dict[str, Any]
    """The option of each config group."""
    overrides: list[str]
    origins: Origins
    project: Path
    """The folder that the command was started in."""
    program: str
    command: list[str]
    logging: dict[str, Any] | None
    """`hydra.job_logging`."""
    env: dict[str, str]
    """`hydra.job.env_set`."""
    is_in_sweep: bool = False
    direction_file: Path | None = None
    """If given, the job does not train, and only writes there whether its objective is best at its `min` or `max`."""
    trial_folder: Path | None = None
    """If given, the job is one trial of `mode=find_batch_size`, and leaves its outcome there."""
    doctor_paths: dict[str, bool] = field(default_factory=dict)
    """If given, the job checks these paths for `xltrain doctor` instead. True marks one that the user has named."""

    @classmethod
    def from_config(cls, cfg: DictConfig, folder: Path | str | None = None) -> Job:
        """Resolve and validate a composed config. One without a `hydra` node must be the running Hydra job's."""
        with resolving(), as_running(cfg, folder) as hydra:
            resolved, unresolved = resolved_values(cfg), unresolved_values(cfg)
            register_resolver_secrets(unresolved, resolved)
            choices = _resolve(hydra.runtime.choices)
            return cls(
                folder=Path(os.path.abspath(folder or hydra.runtime.output_dir)),
                config=_with_absolute_paths(validate(resolved), Path(hydra.runtime.cwd)),
                resolved=resolved,
                unresolved=_with_volatile_resolved(unresolved, resolved),
                choices={group: option for group, option in choices.items() if not group.startswith("hydra/")},
                overrides=cast(list[str], OmegaConf.to_container(hydra.overrides.task)),
                origins=Origins.load_from(hydra),
                project=Path(hydra.runtime.cwd),
                program=program_name(),
                command=list(sys.orig_argv),
                logging=_resolve(hydra.job_logging),
                env=_resolve(hydra.job.env_set),
            )

    @property
    def remote(self) -> str | None:
        """The URL of the run's remote copy, if one is kept."""
        return None if self.config.engine.fast_dev_run else self.config.engine.remote

    @property
    def has_datamodule(self) -> bool:
        """Whether `dataset` is one object that makes the loaders of all splits, as a Lightning DataModule does."""
        return (self.resolved.get("dataset") or {}).get("_target_") is not None

    def in_sweep(self, subdir: str) -> Job:
        """The same job as part of a sweep, with its own `subdir` under the sweep's remote."""
        if self.remote is None:
            return replace(self, is_in_sweep=True)
        parts = [urllib.parse.quote(part, safe="=,+") for part in Path(subdir).parts if part not in ("/", "..")]
        url = "/".join([self.remote, *parts])
        return replace(
            self,
            config=replace(self.config, engine=replace(self.config.engine, remote=url)),
            resolved=self.resolved | {"engine": self.resolved["engine"] | {"remote": url}},
            unresolved=self.unresolved | {"engine": self.unresolved["engine"] | {"remote": literal(url)}},
            is_in_sweep=True,
        )

    def resuming(self) -> Job:
        """The same job, resuming from its folder's newest checkpoint if there is one."""
        return replace(self, config=replace(self.config, resume="auto"), origins=Origins())


@contextlib.contextmanager
def as_running(cfg: DictConfig, folder: Path | str | None) -> Iterator[Any]:
    """Make `${hydra:...}` resolve as it will once `cfg` runs in `folder`. Yields the `hydra` node."""
    if "hydra" not in cfg:
        yield HydraConfig.get()
        return
    running = HydraConfig.instance().cfg
    try:
        with read_write(cfg.hydra):
            cfg.hydra.runtime.output_dir = literal(os.path.abspath(folder or cfg.hydra.run.dir))
        HydraConfig.instance().set_config(cfg)
        yield HydraConfig.get()
    finally:
        HydraConfig.instance().cfg = running
        OmegaConf.set_readonly(cfg.hydra, False)  # As it was before `set_config`.


def resolved_values(cfg: DictConfig) -> dict[str, Any]:
    """A composed config as plain dicts, with its interpolations resolved and without the `hydra` node."""
    values = {str(key): _resolve(cfg[key]) for key in cfg if key != "hydra"}
    SizeCounter("With its ${...} resolved, the config").add_tree(values)
    return values


def _resolve(node: Any) -> Any:
    if OmegaConf.is_config(node):
        return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
    return node


def _with_volatile_resolved(unresolved: Any, resolved: Any) -> Any:
    """`unresolved`, with the values that a resume could not reproduce, such as `${now:}`, taken from `resolved`."""
    children = branches(unresolved)
    if children is not None:
        return with_branches(
            unresolved, {key: _with_volatile_resolved(child, resolved[key]) for key, child in children.items()}
        )
    if isinstance(unresolved, str) and _VOLATILE.search(unresolved):
        return map_leaves(lambda leaf: as_interpolations(leaf) if isinstance(leaf, str) else leaf, resolved)
    return unresolved


def _with_absolute_paths(config: Config, cwd: Path) -> Config:
    """`hydra.job.chdir` would change what a relative path means, and no shell expands `resume=~/run`."""

    def absolute(key: str, path: str | None, *keywords: str) -> str | None:
        if path is None or path in keywords:
            return path
        if is_url(path):
            return checked_url(key, path)
        return os.path.abspath(cwd / os.path.expanduser(path))

    keywords = ["best", "last", "ema"]
    if not (cwd / "average").exists():
        keywords.append("average")
    return replace(
        config,
        resume=absolute("resume", config.resume, "auto"),
        init=absolute("init", config.init),
        checkpoint=absolute("checkpoint", config.checkpoint, *keywords),
    )
