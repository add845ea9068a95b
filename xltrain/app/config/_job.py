"""One validated run, as plain data that can travel to another process."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, read_write

from xltrain._utils.redaction import as_interpolations
from xltrain._utils.tree import branches, map_leaves, with_branches
from xltrain._utils.urls import checked_url, is_url
from xltrain.app.config._keys import as_written
from xltrain.app.config._limits import Size
from xltrain.app.config._origins import Origins
from xltrain.app.config._quoting import literal
from xltrain.app.config._refusals import resolving
from xltrain.app.config._schema import Config
from xltrain.app.config._secrets import note_results
from xltrain.app.config._validate import validate
from xltrain.app.process import program_name

# These would resolve differently, or not at all, when the run is resumed.
_PASSING = re.compile(r"\$\{(now:|hydra:(job|sweep)\.)")


@dataclass(frozen=True)
class Job:
    folder: Path
    config: Config
    values: dict[str, Any]
    """The config with its interpolations resolved."""
    written: dict[str, Any]
    """The config with its interpolations kept, so that they follow later overrides and secrets stay out of files."""
    choices: dict[str, Any]
    overrides: list[str]
    project: Path
    program: str
    command: list[str]
    logging: dict[str, Any] | None
    env: dict[str, str]
    origins: Origins
    is_in_sweep: bool = False
    direction_file: Path | None = None
    """If given, the job only writes there whether its objective is best at its `min` or its `max`."""

    @classmethod
    def from_config(cls, cfg: DictConfig, folder: Path | str | None = None) -> Job:
        """Resolve and validate a composed config. One without a hydra node must be the running Hydra job's."""
        with resolving(), as_running(cfg, folder) as hydra:
            values, written = resolved(cfg), as_written(cfg)
            note_results(written, values)
            choices = hydra.runtime.choices
            return cls(
                folder=Path(os.path.abspath(folder or hydra.runtime.output_dir)),
                config=_with_absolute_paths(validate(values), Path(hydra.runtime.cwd)),
                values=values,
                written=_pinned(written, values),
                choices={key: value for key, value in _plain(choices).items() if not key.startswith("hydra/")},
                overrides=cast(list[str], OmegaConf.to_container(hydra.overrides.task)),
                project=Path(hydra.runtime.cwd),
                program=program_name(),
                command=list(sys.orig_argv),
                logging=_plain(hydra.job_logging),
                env=_plain(hydra.job.env_set),
                origins=Origins.of(hydra),
            )

    @property
    def remote(self) -> str | None:
        """The URL of the run's copy, if one is kept."""
        url = self.config.engine.get("remote")
        if url is None or self.config.engine.get("fast_dev_run"):
            return None
        return checked_url("engine.remote", url)

    def in_sweep(self, subdir: str) -> Job:
        """The same job, with a folder of its own under the sweep's remote."""
        if self.remote is None:
            return replace(self, is_in_sweep=True)
        parts = [urllib.parse.quote(part, safe="=,+") for part in Path(subdir).parts if part not in ("/", "..")]
        url = "/".join([self.remote, *parts])
        return replace(
            self,
            config=replace(self.config, engine=self.config.engine | {"remote": url}),
            values=self.values | {"engine": self.values["engine"] | {"remote": url}},
            written=self.written | {"engine": self.written["engine"] | {"remote": literal(url)}},
            is_in_sweep=True,
        )

    def resuming(self) -> Job:
        """The same job, carrying on from its folder's newest checkpoint if there is one."""
        return replace(self, config=replace(self.config, resume="auto"), origins=Origins())


@contextlib.contextmanager
def as_running(cfg: DictConfig, folder: Path | str | None) -> Iterator[Any]:
    """Let `${hydra:...}` resolve as it will once `cfg` runs in `folder`. Yields Hydra's node."""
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


def resolved(cfg: DictConfig) -> dict[str, Any]:
    """`cfg` as plain values, with its interpolations resolved and without Hydra's own node."""
    values = {str(key): _plain(cfg[key]) for key in cfg if key != "hydra"}
    Size("With its ${...} resolved, the config").add_tree(values)
    return values


def _plain(node: Any) -> Any:
    if OmegaConf.is_config(node):
        return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
    return node


def _pinned(written: Any, value: Any) -> Any:
    children = branches(written)
    if children is not None:
        return with_branches(written, {key: _pinned(child, value[key]) for key, child in children.items()})
    if isinstance(written, str) and _PASSING.search(written):
        return map_leaves(lambda leaf: as_interpolations(leaf) if isinstance(leaf, str) else leaf, value)
    return written


def _with_absolute_paths(config: Config, cwd: Path) -> Config:
    """`hydra.job.chdir` would change what a relative path means, and no shell expands `resume=~/run`."""

    def absolute(key: str, *words: str) -> str | None:
        path: str | None = getattr(config, key)
        if path is None or path in words:
            return path
        if is_url(path):
            return checked_url(key, path)
        return os.path.abspath(cwd / os.path.expanduser(path))

    named = ["best", "last"]
    if not (cwd / "average").exists():
        named.append("average")
    return replace(
        config,
        resume=absolute("resume", "auto"),
        init=absolute("init"),
        checkpoint=absolute("checkpoint", *named),
    )
